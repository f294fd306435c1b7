"""The scheduler that runs decoding tasks on a backend, under a memory budget."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kbvqa_hf.runtime.heap import trim_heap_periodically
from kbvqa_hf.runtime.token_tree import DecodingTask, NextToken, TokenNode, iter_with_ancestors

KV_CACHE_BYTES = 2**30
"""The limit on the KV cache of the tasks that run together, and separately on that of the persistent nodes. On a
CUDA device it is a tenth of the device's memory, if that is more."""
MAX_GROUP_TOKENS_ON_CPU = 1024
MAX_GROUP_TOKENS_ON_ACCELERATOR = 16_384
"""More tasks in a group make larger matrix products, but spend more on pairs of tokens that are masked out."""
MAX_GROUP_BYTES_ON_CPU = 2**27
"""The KV cache that further tasks may add to a group's first. A CPU gains little from larger groups."""
RESERVED_TOKENS = 24
"""The growth of a task after its first request, as admission estimates it."""


class Session(Protocol):
    """The KV cache of one group of tasks."""

    def forward(self, nodes: Sequence[TokenNode]) -> tuple[Tensor, Tensor]:
        """Return the logits and the final hidden states at each node's outputs, concatenated in order."""


class Backend(Protocol):
    device: torch.device
    bytes_per_token: int

    def create_session(self) -> Session: ...


class Decoder:
    """Runs decoding tasks in groups that share forward passes. Threads may share it."""

    def __init__(self, backend: Backend, stop_token_ids: Sequence[int]) -> None:
        self.backend, self.stop_token_ids = backend, list(stop_token_ids)
        self._persistent_nodes: WeakKeyDictionary[TokenNode, None] = WeakKeyDictionary()
        self._lock = threading.Lock()

    @torch.no_grad()
    def run[Result](self, tasks: Sequence[DecodingTask[Result]]) -> list[Result]:
        """Return the result of each task.

        Raises:
            RuntimeError: If the model's logits are not numbers.
        """
        results: dict[int, Result] = {}

        def advance(replies: Mapping[int, Any]) -> dict[int, Sequence[TokenNode]]:
            requests = {}
            for index, reply in replies.items():
                try:
                    requests[index] = tasks[index].send(reply)
                except StopIteration as stop:
                    results[index] = stop.value
            return requests

        with self._lock:
            for requests in self._split_into_groups(advance(dict.fromkeys(range(len(tasks))))):
                first_nodes = list(iter_with_ancestors(node for nodes in requests.values() for node in nodes))
                session = self.backend.create_session()
                while requests:
                    outputs = self._predict(session, [node for nodes in requests.values() for node in nodes])
                    requests = advance({index: [outputs[node] for node in nodes] for index, nodes in requests.items()})
                del session
                self._evict_caches([node for node in first_nodes if node.is_persistent])
        trim_heap_periodically()
        return [results[index] for index in range(len(tasks))]

    def _get_token_budget(self) -> int:
        budget, device = KV_CACHE_BYTES, self.backend.device
        if device.type == "cuda":
            budget = max(budget, torch.cuda.get_device_properties(device).total_memory // 10)
        return budget // self.backend.bytes_per_token

    def _split_into_groups(
        self, requests: Mapping[int, Sequence[TokenNode]]
    ) -> Iterator[dict[int, Sequence[TokenNode]]]:
        """Admit tasks in order. A task that exceeds the budget by itself runs alone."""
        max_added_tokens = MAX_GROUP_TOKENS_ON_ACCELERATOR
        if self.backend.device.type == "cpu":
            max_added_tokens = min(MAX_GROUP_TOKENS_ON_CPU, MAX_GROUP_BYTES_ON_CPU // self.backend.bytes_per_token)
        group: dict[int, Sequence[TokenNode]] = {}
        admitted: set[TokenNode] = set()
        token_count, limit, budget = 0, 0, self._get_token_budget()
        for index, nodes in requests.items():
            lengths = {node: len(node.tokens) for node in iter_with_ancestors(nodes)}
            token_count += RESERVED_TOKENS + sum(length for node, length in lengths.items() if node not in admitted)
            if group and token_count > limit:
                yield group
                group, admitted = {}, set()
            if not group:
                token_count = RESERVED_TOKENS + sum(lengths.values())
                limit = min(budget, token_count + max_added_tokens)
            group[index] = nodes
            admitted.update(lengths)
        if group:
            yield group

    def _evict_caches(self, used_nodes: Sequence[TokenNode]) -> None:
        """Drop the least recently used persistent caches that exceed the budget. They are recomputed on demand."""
        for node in used_nodes:
            self._persistent_nodes.pop(node, None)
            self._persistent_nodes[node] = None
        token_count, budget = 0, self._get_token_budget()
        for index, node in enumerate(reversed(list(self._persistent_nodes))):
            token_count += len(node.tokens)
            if index and token_count > budget:
                node.kv_cache = None
                del self._persistent_nodes[node]

    def _predict(self, session: Session, nodes: Sequence[TokenNode]) -> dict[TokenNode, list[NextToken]]:
        """Reduce the logits on the model's device, so that one small tensor is copied to the host."""
        logits, hidden_states = session.forward(nodes)
        logprobs = logits.float().log_softmax(-1)
        targets = list({token for node in nodes for token in node.target_tokens})
        target_logprobs, stop_logprobs = logprobs[:, targets], logprobs[:, self.stop_token_ids]
        logprobs[:, self.stop_token_ids] = -torch.inf
        top = logprobs.topk(min(max(node.top_k for node in nodes), logprobs.shape[1]))
        hidden_size = hidden_states.shape[1] if any(node.returns_hidden_state for node in nodes) else 0
        columns = [
            torch.stack([stop_logprobs.logsumexp(-1), stop_logprobs.amax(-1)], dim=1),
            top.indices.float(),
            top.values,
            target_logprobs,
            hidden_states[:, :hidden_size].to(logprobs),
        ]
        table = torch.cat(columns, dim=1).cpu().numpy()
        if np.isnan(table).any():
            raise RuntimeError(
                f"The model's logits are NaN in {logits.dtype}. Its weights are damaged, or it overflows in that "
                'precision: pass `dtype="bfloat16"` or `dtype="float32"`.'
            )
        target_columns = {token: column for column, token in enumerate(targets)}
        blocks = np.split(table, np.cumsum([block.shape[1] for block in columns[:-1]]), axis=1)
        predictions = (
            NextToken(
                float(stops[0]),
                float(stops[1]),
                list(zip(top_ids.astype(int).tolist(), top_values.tolist(), strict=True)),
                target_values,
                target_columns,
                hidden_state,
            )
            for stops, top_ids, top_values, target_values, hidden_state in zip(*blocks, strict=True)
        )
        return {node: list(islice(predictions, node.output_count)) for node in nodes}
