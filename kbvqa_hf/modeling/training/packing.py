"""Micro-batches: the inputs of one forward and backward pass, and their loss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kbvqa_hf.modeling.training.encoding import TokenizedExample
from kbvqa_hf.runtime.packed import build_attention_mask

POSITIONWISE_MODULES = ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
"""In the last decoder layer, no other position depends on these modules' output."""


@dataclass(frozen=True)
class MicroBatch:
    examples: Sequence[TokenizedExample]
    inputs: dict[str, Any]
    logit_indices: list[int]
    """For each token of each completion, in order, the row of the flattened logits that predicts it."""

    def compute_loss(self, model: nn.Module, listwise_weight: float = 0.0) -> Tensor:
        """Return the examples' summed cross-entropy, plus `listwise_weight` times their summed listwise loss.

        The listwise loss is the cross-entropy between the references' weights and a softmax over the sequence
        log-probabilities of the references and the hard negatives.
        """
        logits = model(**self.inputs, use_cache=False).logits.flatten(0, 1)
        completions = [completion for example in self.examples for completion in example.completions]
        target_ids = [token_id for completion in completions for token_id in completion.token_ids]
        token_losses = nn.functional.cross_entropy(
            logits[self.logit_indices].float(), torch.tensor(target_ids, device=logits.device), reduction="none"
        )
        lengths = [len(completion.token_ids) for completion in completions]
        logprobs = -nn.utils.rnn.pad_sequence(token_losses.split(lengths), batch_first=True).sum(1)
        weights = torch.tensor([completion.weight for completion in completions], device=logits.device)
        loss = -(weights * logprobs).sum()
        counts = [len(example.completions) for example in self.examples]
        for example, scores, targets in zip(self.examples, logprobs.split(counts), weights.split(counts), strict=True):
            if example.has_negatives:
                loss = loss - listwise_weight * (targets * scores.log_softmax(0)).sum()
        return loss


def partition_examples(examples: Sequence[TokenizedExample], tokens_per_pass: int) -> list[list[TokenizedExample]]:
    """Split `examples` into groups of similar size, since a small last group would cost nearly a full pass."""
    group_count = min(math.ceil(sum(example.token_count for example in examples) / tokens_per_pass), len(examples))
    groups: list[list[TokenizedExample]] = [[] for _ in range(group_count)]
    for example in sorted(examples, key=lambda example: -example.token_count):
        min(groups, key=lambda group: sum(member.token_count for member in group)).append(example)
    return groups


def pack_examples(examples: Sequence[TokenizedExample], model: PreTrainedModel) -> MicroBatch:
    """Pack `examples` as a prefix tree in one unpadded sequence, where a token attends only to its ancestors."""
    root = -1
    nodes: dict[tuple[int, int], int] = {}  # Maps a parent's index and a token id to the child's index.

    def insert_tokens(parent: int, token_ids: Sequence[int]) -> list[int]:
        path = [parent]
        for token_id in token_ids:
            path.append(nodes.setdefault((path[-1], token_id), len(nodes)))
        return path

    loss_indices = []
    for example in examples:
        prompt_end = insert_tokens(root, example.prompt_ids)[-1]
        for completion in example.completions:
            loss_indices += insert_tokens(prompt_end, completion.token_ids[:-1])
    ancestors = np.eye(len(nodes), dtype=bool)
    for (parent, _), index in nodes.items():
        if parent != root:
            ancestors[index] |= ancestors[parent]
    visibility_mask = torch.from_numpy(ancestors)
    positions = visibility_mask.sum(1) - 1
    logits_to_keep, logit_indices = torch.tensor(loss_indices).unique(return_inverse=True)
    inputs = {
        "input_ids": torch.tensor([[token_id for _, token_id in nodes]], device=model.device),
        "position_ids": positions[None].to(model.device),
        "attention_mask": build_attention_mask(model, positions, visibility_mask),
        "logits_to_keep": logits_to_keep.to(model.device),
    }
    return MicroBatch(examples, inputs, logit_indices.tolist())


def pad_examples(
    examples: Sequence[TokenizedExample], model: PreTrainedModel, tokens_per_pass: int
) -> list[MicroBatch]:
    """Give each completion a padded sequence, for models whose tokens an attention mask cannot separate."""
    remaining = [example for example in examples if example.has_negatives]  # Their softmax needs one pass.
    for example in examples:
        if not example.has_negatives:
            remaining += [replace(example, completions=(completion,)) for completion in example.completions]
    remaining.sort(key=lambda example: example.length)
    batches = []
    while remaining:
        group = [remaining.pop()]
        width = group[0].length - 1
        while remaining and width * sum(len(item.completions) for item in group + remaining[-1:]) <= tokens_per_pass:
            group.append(remaining.pop())
        pairs = [(example.prompt_ids, completion) for example in group for completion in example.completions]
        input_ids, attention_mask = torch.zeros(2, len(pairs), width, dtype=torch.long)
        logit_indices: list[int] = []
        for index, (prompt_ids, completion) in enumerate(pairs):
            token_ids = (*prompt_ids, *completion.token_ids[:-1])
            input_ids[index, : len(token_ids)] = torch.tensor(token_ids)
            attention_mask[index, : len(token_ids)] = 1
            logit_indices += range(index * width + len(prompt_ids) - 1, index * width + len(token_ids))
        inputs = {"input_ids": input_ids.to(model.device), "attention_mask": attention_mask.to(model.device)}
        batches.append(MicroBatch(group, inputs, logit_indices))
    return batches


@contextmanager
def skip_unused_positions(model: PreTrainedModel, batch: MicroBatch) -> Iterator[None]:
    """Run the last decoder layer's `POSITIONWISE_MODULES` only at the positions of `batch` that have a loss."""
    indices, layers = batch.inputs.get("logits_to_keep"), getattr(model.get_decoder(), "layers", [])
    # A model with fewer layers than its config counts runs them in a loop.
    if indices is None or len(layers) != model.config.get_text_config().num_hidden_layers:
        yield
        return

    def gather_inputs(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        return args[0][:, indices.to(args[0].device)]

    def scatter_outputs(_: nn.Module, args: tuple[Tensor], outputs: Tensor) -> Tensor:
        zeros = outputs.new_zeros(*batch.inputs["input_ids"].shape, outputs.shape[-1])
        return zeros.index_copy(1, indices.to(outputs.device), outputs)

    with ExitStack() as hooks:
        for name, module in layers[-1].named_modules():
            if name in POSITIONWISE_MODULES:
                hooks.enter_context(module.register_forward_pre_hook(gather_inputs))
                hooks.enter_context(module.register_forward_hook(scatter_outputs))
        yield
