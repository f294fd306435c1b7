"""Step 2 of retrieval: which field or passage a question asks for, if any."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbvqa_hf.retrieval.chunking import split_text
from kbvqa_hf.retrieval.entities import Entity, Table
from kbvqa_hf.retrieval.index import DocumentIndex
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.retrieval.search import select_top_k
from kbvqa_hf.retrieval.terms import extract_stems, humanize_header
from kbvqa_hf.retrieval.weights import Features, compute_logits, compute_probabilities
from kbvqa_hf.schema import Passage

MAX_RERANKED_COLUMNS = 12
MAX_RERANKED_EXCERPTS = 16
TOPIC_PASSAGE_COUNT = 4
"""The number of passages that each search contributes to show whether the documents cover a question."""
MAX_EXAMPLE_CHARACTERS = 80


@dataclass(frozen=True)
class Column:
    table: Table
    header: str
    label: str
    """The header in words."""
    example: str


@dataclass(frozen=True)
class Excerpt:
    """Prose as the reader sees it. From a table row, that is one long cell without the others."""

    text: str
    passage: Passage
    is_general: bool = False
    """Whether it is about no entity."""
    logit: float = 0.0
    """The log-odds that it is on the question's topic."""


@dataclass(frozen=True)
class FieldSelection:
    """The columns of one table that a question may ask for."""

    table: Table
    logits: Mapping[str, float]
    """By header. "None of them" has the logit 0."""
    rows: tuple[Passage, ...] = ()
    """The passages that the matched entity has in this table."""

    def get_best_field(self) -> tuple[str, float]:
        """Return the most probable header, and its probability."""
        probabilities = compute_probabilities(np.array(list(self.logits.values())))
        return list(self.logits)[probabilities.argmax()], float(probabilities.max())


class Selector:
    def __init__(self, index: DocumentIndex, models: RetrievalModels) -> None:
        self.index, self.models = index, models
        self._columns = [column for table in index.tables.values() for column in _iter_columns(table)]
        self._column_embeddings: np.ndarray | None = None

    def select_fields(self, question: str, embedding: np.ndarray) -> list[FieldSelection]:
        """Return the tables that have columns near `question`, whose sentence embedding is `embedding`."""
        if not self._columns:
            return []
        columns, features = self.compute_column_features(question, embedding)
        selections: dict[int, tuple[Table, dict[str, float]]] = {}
        for column, logit in zip(columns, compute_logits("field", features).tolist(), strict=True):
            _, logits = selections.setdefault(id(column.table), (column.table, {}))
            logits[column.header] = max(logit, logits.get(column.header, logit))
        return [FieldSelection(table, logits) for table, logits in selections.values()]

    def compute_column_features(self, question: str, embedding: np.ndarray) -> tuple[list[Column], Features]:
        similarities = self._get_column_embeddings() @ embedding
        indices = select_top_k(similarities.sum(axis=1), MAX_RERANKED_COLUMNS)
        columns = [self._columns[index] for index in indices]
        statements = [f"The {column.label} of this is {column.example}." for column in columns]
        return columns, {
            "example_similarity": similarities[indices, 0],
            "question_similarity": similarities[indices, 1],
            "reranker": self.models.reranker.score_texts(question, statements),
            # A long question asks for more than a header says.
            "question_length": np.full(len(columns), np.log1p(len(extract_stems(question)))),
        }

    def compute_relevances(self, embedding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the question's cosine with each passage of prose, and its highest with each collection."""
        index = self.index
        relevances = np.zeros(index.collections.max() + 1, np.float32)
        similarities = (
            index.prose_embeddings.compute_similarities(embedding) if index.prose_embeddings else np.empty(0)
        )
        np.maximum.at(relevances, index.collections[index.prose_indices], similarities)
        if self._columns:
            numbers = {id(table): number for number, table in enumerate(index.tables.values())}
            column_similarities = self._get_column_embeddings()[:, 0] @ embedding
            np.maximum.at(relevances, [numbers[id(column.table)] for column in self._columns], column_similarities)
        return similarities, relevances

    def find_topic_excerpts(self, question: str, similarities: np.ndarray) -> list[Excerpt]:
        """Return the passages of prose that are nearest to `question`, whichever entity they are about."""
        index = self.index
        if not len(similarities):
            return []
        # The cosine breaks ties between passages that have the same words of the question.
        lexical_scores = index.prose_index.score_documents(extract_stems(question)) + similarities / 10
        general_positions = np.flatnonzero(index.is_general[index.prose_indices])
        searches = [
            select_top_k(similarities, TOPIC_PASSAGE_COUNT),
            select_top_k(lexical_scores, TOPIC_PASSAGE_COUNT),
            general_positions[select_top_k(similarities[general_positions], TOPIC_PASSAGE_COUNT)],
        ]
        return [
            Excerpt(index.passages[item].text, index.passages[item], bool(index.is_general[item]))
            for item in index.prose_indices[np.unique(np.concatenate(searches))]
        ]

    def find_entity_excerpts(self, entity: Entity, embedding: np.ndarray) -> list[Excerpt]:
        """Return the prose about `entity`, or of a lot of it, what is nearest to the question."""
        excerpts: dict[str, Excerpt] = {}
        for passage in map(self.index.passages.__getitem__, entity.passage_indices):
            if not passage.fields:
                excerpts.setdefault(passage.text, Excerpt(passage.text, passage))
                continue
            headers = self.index.tables[tuple(passage.fields)].prose_headers
            for header in sorted(headers):
                prefix = ": ".join(filter(None, [entity.name, humanize_header(header) if len(headers) > 1 else ""]))
                for _, chunk in split_text(passage.fields[header]):
                    if chunk in passage.text:  # A long row has several passages.
                        text = f"{prefix}: {chunk}" if prefix else chunk
                        excerpts.setdefault(text, Excerpt(text, passage))
        candidates = list(excerpts.values())
        if len(candidates) <= MAX_RERANKED_EXCERPTS:
            return candidates
        similarities = self.models.text_encoder.embed_cached(list(excerpts)) @ embedding
        return [candidates[index] for index in select_top_k(similarities, MAX_RERANKED_EXCERPTS)]

    def rerank_excerpts(self, question: str, embedding: np.ndarray, excerpts: Sequence[Excerpt]) -> list[Excerpt]:
        """Return `excerpts` with their logits, best first."""
        if not excerpts:
            return []
        logits = compute_logits("passage", self.compute_excerpt_features(question, embedding, excerpts))
        return [replace(excerpts[index], logit=float(logits[index])) for index in select_top_k(logits, len(logits))]

    def compute_excerpt_features(self, question: str, embedding: np.ndarray, excerpts: Sequence[Excerpt]) -> Features:
        texts, stems = [excerpt.text for excerpt in excerpts], set(extract_stems(question))
        return {
            "similarity": self.models.text_encoder.embed_cached(texts) @ embedding,
            "reranker": self.models.reranker.score_texts(question, texts),
            "coverage": np.array([len(stems.intersection(extract_stems(text))) / (len(stems) or 1) for text in texts]),
        }

    def _get_column_embeddings(self) -> np.ndarray:
        """Return two embeddings of each column: of its header with a value, and of the question that it answers."""
        if self._column_embeddings is None:
            texts = [
                text
                for column in self._columns
                for text in (f"{column.label}: {column.example}", f"What is the {column.label} of this?")
            ]
            self._column_embeddings = self.models.text_encoder.embed_cached(texts).reshape(len(self._columns), 2, -1)
        return self._column_embeddings


def _iter_columns(table: Table) -> Iterator[Column]:
    """Yield the columns of short cells. That of the names comes under its header, and also under "name"."""
    for header, example in table.examples.items():
        if header not in table.prose_headers:
            for label in dict.fromkeys([humanize_header(header), *(["name"] if header == table.name_header else [])]):
                yield Column(table, header, label, example[:MAX_EXAMPLE_CHARACTERS] or "unknown")
