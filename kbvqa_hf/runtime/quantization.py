"""Int8 quantization of linear layers, for weights and activations.

A few channels of a transformer's activations are hundreds of times larger than the rest, so direct rounding destroys
them. Three steps that leave the product unchanged come first: channels are centered and rescaled against the weights
(as in SmoothQuant), blocks of channels are mixed by a Hadamard matrix (as in QuaRot), and each token gets its own
scale, so that no token's rounding depends on another's.
"""

import math
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from scipy.linalg import hadamard
from torch import Tensor

MAX_BLOCK_SIZE = 64
CHUNK_ELEMENT_COUNT = 2**19


def get_weight_limit() -> int:
    """Return the largest quantized weight. Without VNNI, x86 sums pairs of products in 16 bits, too few for 127."""
    capabilities = torch.cpu.get_capabilities()
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return 63 if is_x86 and not (capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")) else 127


def iter_float_chunks(weight: Tensor) -> Iterator[Tensor]:
    """Yield the rows of `weight` as float32 copies that fit the CPU cache. A whole copy is several times slower."""
    for chunk in weight.split(max(CHUNK_ELEMENT_COUNT // weight.shape[1], 1)):
        yield chunk.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@dataclass(frozen=True)
class QuantizedWeight:
    values: Tensor
    """Int8, of (input channels, output channels)."""
    scales: Tensor
    """One for each output channel."""
    offsets: Tensor
    """The bias, and the product with the center that was subtracted from the input."""


@dataclass(frozen=True)
class InputTransform:
    """`rotate((inputs - center) * smoothing_scale)`, for an input that one or more linear layers share."""

    center: Tensor
    smoothing_scale: Tensor
    rotation: Tensor

    @classmethod
    def fit(cls, sample: Tensor | None, weights: Sequence[Tensor]) -> InputTransform:
        """Fit the transform to `sample`, an input of the layers that have `weights`, or else to white noise."""
        channel_count = weights[0].shape[1]
        center, variance = torch.zeros(channel_count), torch.ones(channel_count)
        if sample is not None:
            # Medians are used, since a few tokens, above all the first, are as far out of scale as the channels.
            sample = sample.reshape(-1, channel_count)
            norms = sample.norm(dim=1, keepdim=True).clamp_min(1e-12)
            variance, center = torch.var_mean(sample * (norms.median() / norms).clamp_max(1), dim=0, correction=0)
        energies = [chunk.square_().sum(0) for weight in weights for chunk in iter_float_chunks(weight)]
        weight_energy = torch.stack(energies).sum(0)
        variance += 0.25 * variance.median() + 1e-12
        weight_energy += 0.01 * weight_energy.median() + 1e-12
        ratio = weight_energy / variance
        block_size = math.gcd(MAX_BLOCK_SIZE, channel_count)
        rotation = torch.from_numpy(hadamard(block_size)).float() / math.sqrt(block_size)
        return cls(center, (ratio / ratio.median()) ** 0.25, rotation)

    def quantize_weight(self, weight: Tensor, bias: Tensor | None) -> QuantizedWeight:
        """Return `weight` for inputs that went through this transform."""
        values, scales, offsets = [], [], []
        for rows in iter_float_chunks(weight):
            offsets.append(rows @ self.center)
            rotated = self.rotate(rows / self.smoothing_scale)
            scales.append(rotated.abs().amax(1).clamp_min(1e-12) / get_weight_limit())
            values.append(rotated.div_(scales[-1][:, None]).round_().to(torch.int8))
        offset = torch.cat(offsets)
        return QuantizedWeight(torch.cat(values).T, torch.cat(scales), offset if bias is None else offset + bias)

    def rotate(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view_as(rows)
