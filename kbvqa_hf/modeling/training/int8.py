"""int8 matrix products for the frozen linear layers, in the forward and the backward pass, on x86 CPUs."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.runtime.quantization import InputTransform, iter_float_chunks
from kbvqa_hf.utils.devices import DeviceConfig

MIN_HIDDEN_SIZE = 512
"""In a narrower model, the rounding costs more than the int8 products save."""
PROJECTION_NAME = re.compile(r".*\.\d+\.(self_attn|mlp)\.\w+_proj(\.base_layer)?")
ZERO_POINT = 128
"""x86 multiplies unsigned activations by signed weights."""


def should_use_int8(recipe: Recipe, config: PreTrainedConfig, device_config: DeviceConfig) -> bool:
    """Return whether `recipe.dtype` asks for int8 products, or is "auto" where float32 is the alternative.

    Raises:
        ValueError: If `recipe.dtype` is "int8" and the device or `recipe.bits` rules that out.
    """
    is_x86 = device_config.device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    is_quantized = recipe.bits or hasattr(config, "quantization_config")
    is_available = is_x86 and torch.backends.mkldnn.is_available() and not is_quantized
    if recipe.dtype == "int8" and not is_available:
        raise ValueError('A `dtype` of "int8" needs an x86 CPU and a model without `bits`. Set it to "auto".')
    is_faster = device_config.dtype == torch.float32 and config.get_text_config().hidden_size >= MIN_HIDDEN_SIZE
    return recipe.dtype == "int8" or (recipe.dtype == "auto" and is_available and is_faster)


def find_projections(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers of attention and the MLPs by name. Other modules may read a weight directly."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, UpcastLinear) and PROJECTION_NAME.fullmatch(name)
    }


class UpcastLinear(nn.Linear):
    """A linear layer that stores its weight in half precision and computes in float32."""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.cat([inputs @ chunk.T for chunk in iter_float_chunks(self.weight)], dim=-1)
        return outputs if self.bias is None else outputs + self.bias


def upcast_to_float32(model: nn.Module) -> None:
    """Make `model` compute in float32. The projections keep their stored weights, which stay mapped from disk."""
    layers = [layer for layer in find_projections(model).values() if layer.weight.dtype != torch.float32]
    for layer in layers:
        layer.__class__ = UpcastLinear
    stored_weights = {layer.weight for layer in layers}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in stored_weights:
            tensor.data = tensor.data.float()


@contextmanager
def use_int8_products(model: nn.Module) -> Iterator[None]:
    """Run the frozen projections of `model` in int8 within the block. The first forward pass calibrates them."""
    layers = [layer for layer in find_projections(model).values() if not layer.weight.requires_grad]
    original_forwards = {layer: vars(layer).get("forward") for layer in layers}  # accelerate's hooks set these.
    for layer in layers:
        layer.forward = Int8Forward(layer)
    try:
        yield
    finally:
        for layer, forward in original_forwards.items():
            del layer.forward
            if forward:
                layer.forward = forward


class Int8Product:
    """Computes `inputs @ weight.T` in int8. The channels are centered and scaled for `sample`, if there is one."""

    def __init__(self, weight: Tensor, sample: Tensor | None = None) -> None:
        self.transform = InputTransform.fit(sample, [weight])
        quantized = self.transform.quantize_weight(weight, None)
        self.weight_scales, self.offset = quantized.scales, quantized.offsets
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized.values.T, None)
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.shift = -self.transform.center * self.transform.smoothing_scale

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = self.transform.rotate(torch.addcmul(self.shift, inputs.flatten(0, -2), self.transform.smoothing_scale))
        scales = compute_row_maxima(rows) / 127
        levels = rows.div_(scales).add_(ZERO_POINT + 0.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, ZERO_POINT, self.packed_weight, self.weight_scales, self.weight_zero_points,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self.offset, product, scales, out=product).unflatten(0, inputs.shape[:-1])


def compute_row_maxima(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_min(1e-30)


class Int8Forward:
    """Replaces the `forward` of a frozen layer. Its first input is the calibration sample."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.forward_product: Int8Product | None = None

    @cached_property
    def backward_product(self) -> Int8Product:
        """Created on demand, since no gradient reaches the layers below the adapters."""
        return Int8Product(self.layer.weight.T)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.forward_product is None:
            self.forward_product = Int8Product(self.layer.weight, inputs.detach().flatten(0, -2))
        outputs = Int8Function.apply(inputs, self)
        return outputs if self.layer.bias is None else outputs + self.layer.bias


class Int8Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Int8Forward) -> Tensor:
        context.layer = layer
        assert layer.forward_product is not None
        return layer.forward_product(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.backward_product(gradient), None
