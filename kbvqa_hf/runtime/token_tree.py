"""A tree of token sequences. A prefix that many continuations share, such as an image or a prompt, is one node."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class TokenNode:
    """Tokens that attend to their ancestors and, causally, to themselves."""

    tokens: Sequence[int] | Tensor
    """Token ids, or their embeddings."""
    parent: TokenNode | None = None
    output_count: int = 1
    """The number of final tokens after which the next token is predicted."""
    top_k: int = 0
    """The number of most probable tokens that each prediction lists."""
    target_tokens: Collection[int] = ()
    """Other tokens whose log-probabilities are needed."""
    returns_hidden_state: bool = False
    is_persistent: bool = False
    """Whether the KV cache outlives a `Decoder.run`, so that later runs reuse it."""
    model_inputs: Mapping[str, Any] | None = field(default=None, repr=False)
    """For a root that holds an image: the keyword arguments with which the model processes `tokens`."""
    position_offset: int = 0
    """For a root: the shift of all later positions. Multimodal RoPE gives an image fewer positions than tokens."""
    kv_cache: Any = field(default=None, repr=False)
    """Its format belongs to the backend."""

    def get_path(self) -> list[TokenNode]:
        """Return the nodes from the root to this one."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    def get_start_position(self) -> int:
        path = self.get_path()
        return path[0].position_offset + sum(len(node.tokens) for node in path[:-1])


@dataclass(frozen=True)
class NextToken:
    """The part of a next-token distribution that a node requested, as log-probabilities."""

    stop_logprob: float
    """Of any stop token."""
    best_stop_logprob: float
    top_tokens: list[tuple[int, float]]
    """The most probable tokens that are not stop tokens, in descending order."""
    target_logprobs: np.ndarray
    target_columns: Mapping[int, int]
    hidden_state: np.ndarray
    """The input of the output layer. Empty unless it was requested."""

    def get_logprob(self, token: int) -> float:
        return float(self.target_logprobs[self.target_columns[token]])


type DecodingTask[Result] = Generator[Sequence[TokenNode], Sequence[Sequence[NextToken]], Result]
"""Yields the nodes that it needs, and receives each node's predictions. Tasks share the model's forward passes."""


def iter_with_ancestors(nodes: Iterable[TokenNode]) -> Iterator[TokenNode]:
    """Yield `nodes` and their ancestors, each once, parents first."""
    yield from dict.fromkeys(member for node in nodes for member in node.get_path())


class TreeLayout:
    """Nodes packed into one sequence without padding. A token's index in that sequence is its slot."""

    def __init__(self) -> None:
        self.slots: dict[TokenNode, range] = {}
        self.positions: list[int] = []
        self._owners: list[TokenNode] = []

    def __len__(self) -> int:
        return len(self.positions)

    def add(self, node: TokenNode) -> range:
        """Append `node`, whose ancestors must be in the layout, and return its slots."""
        start, length = node.get_start_position(), len(node.tokens)
        self.slots[node] = range(len(self), len(self) + length)
        self.positions += range(start, start + length)
        self._owners += [node] * length
        return self.slots[node]

    def build_mask(self, queries: range) -> tuple[range, np.ndarray]:
        """Return the slots that `queries` attend to, which end with `queries`, and the mask over those slots."""
        nodes = dict.fromkeys(self._owners[queries.start : queries.stop])
        paths = [[self.slots[member] for member in node.get_path()] for node in nodes]
        keys = range(min(queries.start, *(path[0].start for path in paths)), queries.stop)
        mask = np.zeros((len(queries), len(keys)), bool)
        for path in paths:
            rows = slice(max(path[-1].start - queries.start, 0), path[-1].stop - queries.start)
            for slots in path:
                mask[rows, slots.start - keys.start : slots.stop - keys.start] = True
        mask[:, -len(queries) :] &= np.tri(len(queries), dtype=bool)
        return keys, mask


def build_tree_mask(nodes: Sequence[TokenNode]) -> tuple[Tensor, Tensor]:
    """Pack `nodes`, parents first, and return each token's position and the square visibility mask."""
    layout = TreeLayout()
    for node in nodes:
        layout.add(node)
    return torch.tensor(layout.positions), torch.from_numpy(layout.build_mask(range(len(layout)))[1])
