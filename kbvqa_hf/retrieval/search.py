"""Exact nearest-neighbor search over embeddings, and an inverted index of words."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch


class EmbeddingMatrix:
    """Embeddings in float16, which halves the memory that a search reads."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self._values = torch.from_numpy(embeddings).half()

    def compute_similarities(self, query: np.ndarray) -> np.ndarray:
        """Return every row's product with `query`, to three digits."""
        # In torch, since numpy has no fast float16, and its idle threads would slow the models.
        return (self._values @ torch.from_numpy(query).half()).float().numpy()

    def get_rows(self, indices: np.ndarray | slice) -> np.ndarray:
        return self._values[indices].float().numpy()


class InvertedIndex:
    """For each term, the indices of the documents that have it."""

    def __init__(self, documents: Iterable[Iterable[str]]) -> None:
        self.postings: dict[str, list[int]] = defaultdict(list)
        self.document_count = 0
        for terms in documents:
            for term in set(terms):
                self.postings[term].append(self.document_count)
            self.document_count += 1

    def find_documents(self, terms: Iterable[str]) -> list[int]:
        """Return the documents that have all of `terms`."""
        postings = sorted((self.postings.get(term, []) for term in terms), key=len)
        return sorted(set(postings[0]).intersection(*postings[1:])) if postings else []

    def compute_idf(self, term: str) -> float:
        """Return a weight of 1 for a term of one document, which falls as more have it, whatever their total."""
        return 1 / (1 + math.log(len(self.postings.get(term, ())) or 1))

    def score_documents(self, terms: Iterable[str], max_frequency: int = 1000) -> np.ndarray:
        """Return each document's sum of the weights of its `terms`. More frequent terms are ignored."""
        scores = np.zeros(self.document_count, np.float32)
        for term in set(terms):
            if len(postings := self.postings.get(term, [])) <= max_frequency:
                scores[postings] += self.compute_idf(term)
        return scores


def select_top_k(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest scores, best first.

    >>> select_top_k(np.array([0.1, 0.9, 0.5]), 2).tolist()
    [1, 2]
    """
    indices = np.sort(np.argpartition(-scores, count)[:count]) if count < len(scores) else np.arange(len(scores))
    return indices[np.argsort(-scores[indices], kind="stable")]
