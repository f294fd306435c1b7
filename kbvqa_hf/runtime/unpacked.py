"""Backends that give each branch of a token tree its own row, for models that a tree mask does not fit."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from kbvqa_hf.runtime.forward import estimate_bytes_per_token, forward_with_hidden_states, prefill_root
from kbvqa_hf.runtime.token_tree import TokenNode, iter_with_ancestors

MAX_ROWS_PER_PASS = 10
MAX_CACHED_TOKENS_PER_PASS = 8192
"""Each row continues its own copy of the prefix's cache."""
TOKEN_TYPE_INPUTS = {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"}
PER_TOKEN_INPUTS = {"input_ids", "attention_mask", "cross_attention_mask", *TOKEN_TYPE_INPUTS}

type Output = tuple[Tensor, Tensor]


def is_prefix_lm_input(model_inputs: Mapping[str, Any]) -> bool:
    """Return whether the whole prompt attends bidirectionally, which PaliGemma marks with the token type 0."""
    return "token_type_ids" in model_inputs and not model_inputs["token_type_ids"].any()


def replace_tokens(model_inputs: Mapping[str, Any], span: slice, tokens: Sequence[int]) -> dict[str, Any]:
    """Return `model_inputs` with text `tokens` in `span`. Their masks and types are those of the last token."""
    inputs = dict(model_inputs)
    start, stop, _ = span.indices(inputs["input_ids"].shape[1])
    for name in PER_TOKEN_INPUTS & inputs.keys():
        values = inputs[name]
        new_values = values.new_tensor([tokens]) if name == "input_ids" else values[:, [-1] * len(tokens)]
        inputs[name] = torch.cat([values[:, :start], new_values, values[:, stop:]], dim=1)
    return inputs


def append_tokens(model_inputs: Mapping[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    """Return `model_inputs` with `tokens` as the start of the model's reply."""
    if "decoder_input_ids" in model_inputs:
        start = model_inputs["decoder_input_ids"]
        return {**model_inputs, "decoder_input_ids": torch.cat([start, start.new_tensor([tokens])], dim=1)}
    length = model_inputs["input_ids"].shape[1]
    inputs = replace_tokens(model_inputs, slice(length, None), tokens)
    for name in TOKEN_TYPE_INPUTS & inputs.keys():  # The last token may have been part of the image.
        inputs[name][:, length:] = int(name == "token_type_ids" and is_prefix_lm_input(model_inputs))
    return inputs


def build_inputs(model: PreTrainedModel, paths: Sequence[Sequence[TokenNode]]) -> dict[str, Tensor]:
    """Return one row for each path. Rows are padded on the right, which no earlier token can see."""
    as_embeddings = any(isinstance(node.tokens, Tensor) for path in paths for node in path)

    def convert(tokens: Sequence[int] | Tensor) -> Tensor:
        if isinstance(tokens, Tensor):
            return tokens
        token_ids = torch.tensor(tokens, device=model.device)
        return model.get_input_embeddings()(token_ids) if as_embeddings else token_ids

    rows = pad_sequence([torch.cat([convert(node.tokens) for node in path]) for path in paths], batch_first=True)
    return {"inputs_embeds" if as_embeddings else "input_ids": rows}


def concatenate_outputs(outputs: Sequence[Output]) -> Output:
    return torch.cat([logits for logits, _ in outputs]), torch.cat([hidden_states for _, hidden_states in outputs])


class UncachedBackend:
    """One plain forward pass for each node. Correct for every architecture, and the reference for the others."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.device, self.bytes_per_token = model, model.device, estimate_bytes_per_token(model)

    def create_session(self) -> UncachedBackend:
        return self

    def forward(self, nodes: Sequence[TokenNode]) -> Output:
        outputs = []
        for node in nodes:
            output, hidden_states = forward_with_hidden_states(
                self.model, **self._build_inputs(node.get_path()), use_cache=False, logits_to_keep=node.output_count
            )
            outputs.append((output.logits[0, -node.output_count :], hidden_states[0, -node.output_count :]))
        return concatenate_outputs(outputs)

    def _build_inputs(self, path: Sequence[TokenNode]) -> dict[str, Any]:
        if path[0].model_inputs is None:
            return build_inputs(self.model, [path])
        return append_tokens(path[0].model_inputs, [token for node in path[1:] for token in node.tokens])


class CachedBackend:
    """Branches continue copies of their prefix's cache, in one batch. For recurrence, convolution or an encoder."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.device, self.bytes_per_token = model, model.device, estimate_bytes_per_token(model)

    def create_session(self) -> CachedSession:
        return CachedSession(self.model)


class CachedSession:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.caches: dict[TokenNode, Cache] = {}
        self.visited: set[TokenNode] = set()

    def forward(self, nodes: Sequence[TokenNode]) -> Output:
        new_nodes = [node for node in iter_with_ancestors(nodes) if node not in self.visited]
        self.visited.update(new_nodes)
        parents = {node.parent for node in new_nodes}
        outputs: dict[TokenNode, Output] = {}
        leaves: dict[TokenNode, list[TokenNode]] = defaultdict(list)
        for node in new_nodes:
            if node.kv_cache is not None:
                self.caches[node] = node.kv_cache
            elif node.parent is None or node in parents:
                outputs |= self._run([node], self._find_cached_ancestor(node))
            elif prefix := self._find_cached_ancestor(node):
                leaves[prefix].append(node)
        for prefix, siblings in leaves.items():
            prefix_length = sum(len(node.tokens) for node in prefix.get_path())
            row_count = min(max(MAX_CACHED_TOKENS_PER_PASS // prefix_length, 1), MAX_ROWS_PER_PASS)
            for start in range(0, len(siblings), row_count):
                outputs |= self._run(siblings[start : start + row_count], prefix)
        return concatenate_outputs([outputs[node] for node in nodes])

    def _find_cached_ancestor(self, node: TokenNode) -> TokenNode | None:
        return next((ancestor for ancestor in reversed(node.get_path()[:-1]) if ancestor in self.caches), None)

    def _run(self, nodes: Sequence[TokenNode], prefix: TokenNode | None) -> dict[TokenNode, Output]:
        """Run the tokens between `prefix` and each node. A node that runs alone keeps its cache."""
        first = nodes[0]
        if first.model_inputs is not None:
            logits, hidden_state, cache = prefill_root(self.model, first)
            outputs = {first: (logits, hidden_state)}
        else:
            outputs, cache = self._continue_prefix(nodes, prefix)
        if len(nodes) == 1:
            self.caches[first] = cache
            first.kv_cache = cache if first.is_persistent else None
            if prefix and prefix.parent and len(prefix.tokens) == 1:  # Or a long text would hold a cache per token.
                del self.caches[prefix]
        return outputs

    def _continue_prefix(
        self, nodes: Sequence[TokenNode], prefix: TokenNode | None
    ) -> tuple[dict[TokenNode, Output], Cache]:
        paths = [node.get_path()[len(prefix.get_path()) if prefix else 0 :] for node in nodes]
        lengths = [sum(len(member.tokens) for member in path) for path in paths]
        inputs: dict[str, Any] = build_inputs(self.model, paths)
        inputs = self._add_cross_attention_inputs(inputs, nodes[0].get_path()[0], paths[0][0].get_start_position())
        if prefix:
            inputs["cache"] = copy.deepcopy(self.caches[prefix])
            if len(nodes) > 1:
                inputs["cache"].reorder_cache(torch.zeros(len(nodes), dtype=torch.long, device=self.model.device))
        if "position_ids" in inspect.signature(self.model.forward).parameters and "encoder_outputs" not in inputs:
            positions = paths[0][0].get_start_position() + torch.arange(max(lengths), device=self.model.device)
            inputs["position_ids"] = positions.expand(len(nodes), -1)
        offsets = [length - node.output_count - max(lengths) for node, length in zip(nodes, lengths, strict=True)]
        output, hidden_states = forward_with_hidden_states(
            self.model, **inputs, use_cache=True, logits_to_keep=-min(offsets)
        )
        outputs = {
            node: (output.logits[row, offset:][: node.output_count], hidden_states[row, offset:][: node.output_count])
            for row, (node, offset) in enumerate(zip(nodes, offsets, strict=True))
        }
        return outputs, output.cache

    def _add_cross_attention_inputs(self, inputs: dict[str, Any], root: TokenNode, start: int) -> dict[str, Any]:
        root_inputs = root.model_inputs or {}
        if "decoder_input_ids" in root_inputs:
            # The cache holds the cross-attention's keys and values, so only the shape of the encoder's output is read.
            shape = len(inputs["input_ids"]), len(root.tokens), self.model.config.get_text_config().hidden_size
            states = torch.zeros((), dtype=self.model.dtype, device=self.model.device).expand(shape)
            return {"decoder_input_ids": inputs["input_ids"], "encoder_outputs": BaseModelOutput(states)}
        if "cross_attention_mask" in root_inputs:
            row_count, length = inputs["input_ids"].shape
            mask = root_inputs["cross_attention_mask"][:, -1:].expand(row_count, start + length, -1, -1)
            return inputs | {"cross_attention_mask": mask}
        return inputs
