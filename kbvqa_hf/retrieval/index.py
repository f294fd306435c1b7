"""The entities of a set of documents, with the indexes that find them and their passages."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from kbvqa_hf.retrieval.entities import Entity, describe_tables, get_name_key, group_entities
from kbvqa_hf.retrieval.identifiers import IdentifierIndex
from kbvqa_hf.retrieval.image_index import ImageIndex
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.retrieval.search import EmbeddingMatrix, InvertedIndex
from kbvqa_hf.retrieval.subjects import find_subjects
from kbvqa_hf.retrieval.terms import extract_stems
from kbvqa_hf.schema import Passage

MIN_COLLECTION_ENTITIES = 5
"""A file of prose with fewer entities, such as one article, is not a collection of items of one kind."""


class DocumentIndex:
    """Holds no model, so pipelines with other settings can share it.

    Attributes:
        tables: The tables, by their headers.
        entities: The entities, in document order.
        prose_indices: The indices of the passages that are not table rows.
        prose_embeddings: The sentence embeddings of those passages, or None if there are none.
        is_general: For each passage, whether it is about no entity.
        collections: For each passage, the number of its table, or of its file if that lists items of one kind.
    """

    def __init__(self, passages: Sequence[Passage], models: RetrievalModels, on_skip: Callable[[str], None]) -> None:
        self.passages, self._on_skip = passages, on_skip
        self.tables = describe_tables(passages)
        self.prose_indices = np.array([index for index, passage in enumerate(passages) if not passage.fields], int)
        prose = [passages[index] for index in self.prose_indices]
        subjects = find_subjects(prose, models.subject_classifier) if prose else []
        self.entities = group_entities(
            passages, self.tables, dict(zip(self.prose_indices.tolist(), subjects, strict=True))
        )
        self.entities_by_passage: dict[int, list[int]] = defaultdict(list)
        self.entities_by_name: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for entity_index, entity in enumerate(self.entities):
            self.entities_by_name[get_name_key(entity.name)].append(entity_index)
            for index in entity.passage_indices:
                self.entities_by_passage[index].append(entity_index)
        self.is_general = np.array([index not in self.entities_by_passage for index in range(len(passages))])
        self.collections = self._number_collections()
        self.name_index = InvertedIndex(extract_stems(entity.name) for entity in self.entities)
        self.prose_index = InvertedIndex(extract_stems(passage.text) for passage in prose)
        self.identifier_index = IdentifierIndex(passages)
        texts = [passage.text for passage in prose]
        self.prose_embeddings = EmbeddingMatrix(models.text_encoder.embed_cached(texts)) if prose else None
        self._image_indexes: dict[Hashable, ImageIndex] = {}
        self._label_embeddings: EmbeddingMatrix | None = None
        self._lock = threading.Lock()

    @cached_property
    def value_index(self) -> InvertedIndex:
        """For each passage, the words of its short cells, or of its text if it is prose."""

        def get_text(passage: Passage) -> str:
            if not passage.fields:
                return passage.text
            return " ".join(self.tables[tuple(passage.fields)].get_values(passage).values())

        return InvertedIndex(extract_stems(get_text(passage)) for passage in self.passages)

    def get_image_index(self, models: RetrievalModels) -> ImageIndex:
        """Return the entities' embeddings under the image-text encoder of `models`, computing them on first use."""
        key = models.get_model_key(str(models.config.image_text_encoder))
        with self._lock:
            if key not in self._image_indexes:
                self._image_indexes[key] = ImageIndex.build(self.entities, models.image_text_encoder, self._on_skip)
            return self._image_indexes[key]

    def get_label_embeddings(self, models: RetrievalModels) -> EmbeddingMatrix:
        """Return the sentence embeddings of the entities' names, computing them on first use."""
        with self._lock:
            if self._label_embeddings is None:
                labels = [entity.name for entity in self.entities]
                self._label_embeddings = EmbeddingMatrix(models.text_encoder.embed_cached(labels))
            return self._label_embeddings

    def get_collections(self, entity: Entity) -> np.ndarray:
        return np.unique(self.collections[entity.passage_indices])

    def _number_collections(self) -> np.ndarray:
        """Number the tables from 0 in their order, and then the files of prose."""
        entities_by_source: dict[str, set[int]] = defaultdict(set)
        for index in self.prose_indices.tolist():
            entities_by_source[self.passages[index].source].update(self.entities_by_passage.get(index, ()))
        numbers: dict[Hashable, int] = {headers: number for number, headers in enumerate(self.tables)}

        def get_key(passage: Passage) -> Hashable:
            if passage.fields:
                return tuple(passage.fields)
            return passage.source if len(entities_by_source[passage.source]) >= MIN_COLLECTION_ENTITIES else None

        return np.array([numbers.setdefault(get_key(passage), len(numbers)) for passage in self.passages])
