"""The backend that packs a whole token tree into one sequence, under a tree attention mask."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kbvqa_hf.runtime.forward import estimate_bytes_per_token, forward_with_hidden_states, prefill_root
from kbvqa_hf.runtime.token_tree import TokenNode, TreeLayout, iter_with_ancestors

TOKENS_PER_PASS_ON_CPU = 320
TOKENS_PER_PASS_ON_ACCELERATOR = 4096
"""Longer inputs take several passes, which bounds the activations and the attention scores."""


def supports_tree_attention(model: PreTrainedModel) -> bool:
    """Return whether a 4-D mask and positions determine all that a token sees: no recurrence, convolution or ALiBi."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    return (
        layer_types <= {"full_attention", "sliding_attention"}
        and not model.config.is_encoder_decoder
        and model.is_backend_compatible()
        and config._attn_implementation in ("sdpa", "eager")
        and {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
        and not getattr(config, "num_kv_shared_layers", 0)
        and not getattr(config, "kv_lora_rank", None)
    )


def build_attention_mask(model: PreTrainedModel, positions: Tensor, visible: Tensor) -> Tensor | dict[str, Tensor]:
    """Convert a tree mask for `model`. transformers applies no sliding window to a 4-D mask, so this does."""

    def create_additive_mask(allowed: Tensor) -> Tensor:
        dtype = model.dtype
        mask = torch.zeros(allowed.shape, dtype=dtype, device=model.device)
        return mask.masked_fill_(~allowed.to(model.device), torch.finfo(dtype).min / 2)[None, None]

    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    if not getattr(config, "sliding_window", None) or (layer_types and "sliding_attention" not in layer_types):
        return create_additive_mask(visible)
    windowed = create_additive_mask(visible & (positions[-len(visible) :, None] - positions < config.sliding_window))
    return (
        {"full_attention": create_additive_mask(visible), "sliding_attention": windowed} if layer_types else windowed
    )


class PackedBackend(ABC):
    """A language model that runs a packed sequence against a preallocated KV cache."""

    device: torch.device
    bytes_per_token: int
    kv_shape: tuple[int, int, int]
    """Twice the number of layers, the number of key-value heads, and their size."""
    kv_dtype: torch.dtype

    def create_session(self) -> PackedSession:
        return PackedSession(self)

    @abstractmethod
    def embed(self, token_ids: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def step(
        self, inputs: Tensor, positions: Tensor, mask: np.ndarray, output_indices: list[int], kv_cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one forward pass, and return the logits and hidden states at `output_indices`.

        Args:
            inputs: The new tokens' ids or embeddings.
            positions: The position of each slot of `kv_cache`.
            mask: For each new token, the slots that it attends to.
            output_indices: Indices into `inputs`.
            kv_cache: A tensor of (2 * layers, slots, heads, head size). The new tokens' entries are written last.
        """

    def prefill(self, root: TokenNode) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last logits, the last hidden state and the KV cache of a node that has `model_inputs`."""
        raise NotImplementedError(f"{type(self).__name__} takes images as embeddings only.")


class PackedSession:
    """An append-only KV cache, so that a decoding step copies nothing but its own tokens."""

    def __init__(self, backend: PackedBackend) -> None:
        self.backend, self.layout = backend, TreeLayout()
        layer_count, *head_shape = backend.kv_shape
        self.kv_cache = torch.empty(layer_count, 0, *head_shape, dtype=backend.kv_dtype, device=backend.device)

    def forward(self, nodes: Sequence[TokenNode]) -> tuple[Tensor, Tensor]:
        new_nodes = [node for node in iter_with_ancestors(nodes) if node not in self.layout.slots]
        self._reserve(sum(len(node.tokens) for node in new_nodes))
        outputs = self._add_precomputed(new_nodes)
        pending = [node for node in new_nodes if node not in self.layout.slots]
        start = len(self.layout)
        for node in pending:
            self.layout.add(node)
        computed = [node for node in nodes if node not in outputs]
        output_slots = [slot for node in computed for slot in self.layout.slots[node][-node.output_count :]]
        if pending:
            logits, hidden_states = self._run_passes(self._concatenate_inputs(pending), start, output_slots)
            for node in pending:
                if node.is_persistent:
                    slots = self.layout.slots[node]
                    node.kv_cache = self.kv_cache[:, slots.start : slots.stop].clone()
            if len(computed) == len(nodes):
                return logits, hidden_states
            counts = [node.output_count for node in computed]
            outputs |= zip(computed, zip(logits.split(counts), hidden_states.split(counts), strict=True), strict=True)
        return torch.cat([outputs[node][0] for node in nodes]), torch.cat([outputs[node][1] for node in nodes])

    def _reserve(self, token_count: int) -> None:
        used, required = len(self.layout), len(self.layout) + token_count
        if required > self.kv_cache.shape[1]:
            layer_count, _, *head_shape = self.kv_cache.shape
            kv_cache = self.kv_cache.new_empty(layer_count, required + required // 3, *head_shape)
            kv_cache[:, :used] = self.kv_cache[:, :used]
            self.kv_cache = kv_cache

    def _add_precomputed(self, nodes: Sequence[TokenNode]) -> dict[TokenNode, tuple[Tensor, Tensor]]:
        """Add the roots that have a KV cache or need the model's own prefill, and return the outputs of the latter."""
        outputs = {}
        for node in nodes:
            kv_cache = node.kv_cache
            if kv_cache is None and node.model_inputs is not None:
                logits, hidden_state, kv_cache = self.backend.prefill(node)
                outputs[node] = logits, hidden_state
                node.kv_cache = kv_cache if node.is_persistent else None
            if kv_cache is not None:
                slots = self.layout.add(node)
                self.kv_cache[:, slots.start : slots.stop] = kv_cache
        return outputs

    def _concatenate_inputs(self, nodes: Sequence[TokenNode]) -> Tensor:
        """Return token ids if possible, since models with per-layer embeddings are wrong without them."""
        if not any(isinstance(node.tokens, Tensor) for node in nodes):
            return torch.tensor([token for node in nodes for token in node.tokens], device=self.backend.device)
        embeddings: list[Tensor] = []
        for is_embedded, group in groupby(nodes, lambda node: isinstance(node.tokens, Tensor)):
            sequences = [node.tokens for node in group]
            embeddings += sequences if is_embedded else [self.backend.embed([t for ids in sequences for t in ids])]
        return torch.cat(embeddings)

    def _run_passes(self, inputs: Tensor, start: int, output_slots: list[int]) -> tuple[Tensor, Tensor]:
        limit = TOKENS_PER_PASS_ON_CPU if self.backend.device.type == "cpu" else TOKENS_PER_PASS_ON_ACCELERATOR
        pass_length = math.ceil(len(inputs) / math.ceil(len(inputs) / limit))
        sorted_slots, outputs = sorted(output_slots), []
        for offset in range(0, len(inputs), pass_length):
            chunk = inputs[offset : offset + pass_length]
            queries = range(start + offset, start + offset + len(chunk))
            keys, mask = self.layout.build_mask(queries)
            indices = [slot - queries.start for slot in sorted_slots if slot in queries]
            positions = torch.tensor(self.layout.positions[keys.start : keys.stop])
            kv_cache = self.kv_cache[:, keys.start : keys.stop]
            logits, hidden_states = self.backend.step(chunk, positions, mask, indices or [0], kv_cache)
            outputs.append((logits[: len(indices)], hidden_states[: len(indices)]))
        logits, hidden_states = outputs[0] if len(outputs) == 1 else map(torch.cat, zip(*outputs, strict=True))
        if sorted_slots == output_slots:
            return logits, hidden_states
        order = np.searchsorted(sorted_slots, output_slots).tolist()
        return logits[order], hidden_states[order]


class PreallocatedCache(DynamicCache):
    """Writes each layer's new keys and values to the end of a given tensor, and returns views of it."""

    def __init__(self, kv_cache: Tensor) -> None:
        super().__init__()
        self.kv_cache = kv_cache

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.kv_cache[2 * layer : 2 * layer + 2, None].transpose(2, 3)
        all_keys[:, :, -keys.shape[2] :] = keys
        all_values[:, :, -keys.shape[2] :] = values
        return all_keys.to(keys), all_values.to(values)


class TorchPackedBackend(PackedBackend):
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.model, self.device, self.bytes_per_token = model, model.device, estimate_bytes_per_token(model)
        self.kv_shape = 2 * config.num_hidden_layers, head_count, head_size
        self.kv_dtype = model.dtype

    def embed(self, token_ids: Sequence[int]) -> Tensor:
        return self.model.get_input_embeddings()(torch.tensor(token_ids, device=self.device))

    def step(
        self, inputs: Tensor, positions: Tensor, mask: np.ndarray, output_indices: list[int], kv_cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, hidden_states = forward_with_hidden_states(
            self.model,
            **{"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs[None]},
            position_ids=positions[None, -len(inputs) :].to(self.device),
            attention_mask=build_attention_mask(self.model, positions, torch.from_numpy(mask)),
            logits_to_keep=torch.tensor(output_indices, device=self.device),
            cache=PreallocatedCache(kv_cache),
            use_cache=True,
        )
        return output.logits[0], hidden_states[0]

    def prefill(self, root: TokenNode) -> tuple[Tensor, Tensor, Tensor]:
        # A cache without a config keeps every token, also in sliding-window layers.
        logits, hidden_state, cache = prefill_root(self.model, root, DynamicCache())
        entries = [entry[0].to(self.device) for layer in cache.layers for entry in (layer.keys, layer.values)]
        return logits, hidden_state, torch.stack(entries).transpose(1, 2)
