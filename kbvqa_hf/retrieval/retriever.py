"""Retrieval from the user's documents: identify the entity in the image, then select its field or passages."""

import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image
from scipy.special import expit

from kbvqa_hf.retrieval.identification import EntityMatch, EntityMatcher, Query
from kbvqa_hf.retrieval.index import DocumentIndex
from kbvqa_hf.retrieval.loaders import DocumentSource, load_documents
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.retrieval.selection import Excerpt, FieldSelection, Selector
from kbvqa_hf.retrieval.text_encoder import DEFAULT_TEXT_ENCODER
from kbvqa_hf.schema import Passage
from kbvqa_hf.utils.hub import get_revision
from kbvqa_hf.utils.images import ImageLoadError, load_image

MIN_RELEVANCE = 0.02
"""A field or passage with a lower probability is not read."""
MIN_ENTITY_PROBABILITY = 0.4
"""The fields and passages of a less probable entity are not read."""


@dataclass(frozen=True)
class Retrieval:
    """What the documents have for one question."""

    entities: tuple[EntityMatch, ...] = ()
    """The entities that were considered, best first."""
    match: EntityMatch | None = None
    """The best of them, if it is probable enough."""
    fields: FieldSelection | None = None
    excerpts: tuple[Excerpt, ...] = ()
    """The relevant prose about `match` or about no entity, best first."""
    topic_probability: float = 0.0
    """The probability that the prose answers this question for some entity."""

    @property
    def passages(self) -> list[Passage]:
        """The selected row and passages, each scored by the probability of its entity times that of its relevance."""
        entity_score = self.match.score if self.match else 0.0
        passages = [
            replace(excerpt.passage, score=float(expit(excerpt.logit)) * (1.0 if excerpt.is_general else entity_score))
            for excerpt in self.excerpts
        ]
        if self.fields and self.fields.rows:
            passages.append(replace(self.fields.rows[0], score=entity_score * self.fields.get_best_field()[1]))
        passages.sort(key=lambda passage: -passage.score)
        return list({passage.text: passage for passage in reversed(passages)}.values())[::-1]

    def get_subject(self, passage: Passage) -> str:
        """Return the name of the matched entity, or "" if `passage` is about no entity."""
        is_general = any(excerpt.is_general and excerpt.passage == passage for excerpt in self.excerpts)
        return self.match.entity.name if self.match and not is_general else ""


class DocumentRetriever:
    """The user's documents, as a value for `knowledge=`. Pipelines that are given the same one share its index.

    Args:
        source: A directory, a file, a `Dataset`, a `DataFrame`, or a list of strings, rows (dicts) and `Path`s.
        on_skip: Called with a message for each skipped file, page or reference image. An image that cannot be decoded
            is reported when a pipeline indexes it.
        allow_external_images: Whether a reference image may be a URL, or a path outside its document's directory.
            Pass False for documents that other people upload.

    Raises:
        FileNotFoundError: If a path does not exist.
        ValueError: If a file that `source` names cannot be read, or there is no text at all, or too much.

    Example:
        >>> len(DocumentRetriever([{"name": "blue vase", "shelf": "4C"}, "The shop opens at nine."]).passages)
        2
    """

    def __init__(
        self,
        source: DocumentSource,
        *,
        on_skip: Callable[[str], None] = warnings.warn,
        allow_external_images: bool = True,
    ) -> None:
        self.passages = load_documents(source, on_skip=on_skip, allow_external_images=allow_external_images)
        self._on_skip = on_skip
        self._index: DocumentIndex | None = None
        self._lock = threading.Lock()

    def get_index(self, models: RetrievalModels) -> DocumentIndex:
        """Return the index, building it on first use."""
        with self._lock:
            if self._index is None:
                self._index = DocumentIndex(self.passages, models, self._on_skip)
            return self._index

    def get_reference_image(self, item: Mapping[str, Any]) -> Image.Image | None:
        """Return the first readable reference image of the entity that a citation, passage or entity match is of."""
        if self._index is None:
            return None
        for index, passage in enumerate(self.passages):
            if (passage.source, passage.location) != (item["source"], item["place"]):
                continue
            entities = [self._index.entities[owner] for owner in self._index.entities_by_passage.get(index, ())]
            for entity in entities if item.get("text", passage.text) == passage.text else ():
                for source in entity.images if not entity.name or item.get("name", entity.name) == entity.name else ():
                    try:
                        return load_image(source).image
                    except ImageLoadError:
                        continue
        return None

    @cached_property
    def digest(self) -> str:
        """Identifies the text of the documents."""
        digest = hashlib.sha256()
        for passage in self.passages:
            digest.update(json.dumps([passage.text, passage.source, passage.location]).encode())
        return digest.hexdigest()[:32]


class DocumentSearch:
    """Searches the documents of `retriever` with `models`. Prose and reference images are indexed at once."""

    def __init__(self, retriever: DocumentRetriever, models: RetrievalModels) -> None:
        self.retriever, self.models = retriever, models
        self.index = index = retriever.get_index(models)
        self.matcher, self.selector = EntityMatcher(index, models), Selector(index, models)
        self._has_prose_cells = any(table.prose_headers for table in index.tables.values())
        self._uses_images = bool(models.config.image_text_encoder) and any(entity.images for entity in index.entities)
        if self._uses_images:
            index.get_image_index(models)

    def search(self, query: Query, excerpt_count: int) -> Retrieval:
        """Return what the documents have for `query`. The image is not looked at if they cannot have the answer."""
        question, selector = query.question, self.selector
        [embedding] = self.models.text_encoder.embed([question])
        similarities, relevances = selector.compute_relevances(embedding)
        selections = [
            item for item in selector.select_fields(question, embedding) if item.get_best_field()[1] >= MIN_RELEVANCE
        ]
        excerpts = selector.rerank_excerpts(question, embedding, selector.find_topic_excerpts(question, similarities))
        topic_probability = float(expit(excerpts[0].logit)) if excerpts else 0.0
        is_on_topic = bool(selections) or topic_probability >= MIN_RELEVANCE
        if not (is_on_topic or self._has_prose_cells or query.search_text):
            return Retrieval()
        entities = self.matcher.match_entities(query, relevances, may_caption=is_on_topic)
        match = entities[0] if entities and entities[0].score >= MIN_ENTITY_PROBABILITY else None
        excerpts = [excerpt for excerpt in excerpts if excerpt.is_general]
        if match:
            own = selector.rerank_excerpts(question, embedding, selector.find_entity_excerpts(match.entity, embedding))
            own_texts = {excerpt.text for excerpt in own}
            excerpts = own + [excerpt for excerpt in excerpts if excerpt.text not in own_texts]
            excerpts.sort(key=lambda excerpt: -excerpt.logit)
        relevant = [excerpt for excerpt in excerpts[:excerpt_count] if expit(excerpt.logit) >= MIN_RELEVANCE]
        return Retrieval(entities, match, self._select_table(selections, match), tuple(relevant), topic_probability)

    def provenance(self) -> dict[str, Any]:
        """Return what determines the results, so that a resumed run notices a change."""
        config, hub = self.models.config, self.models.extractor.hub
        model_ids = [config.reranker, config.image_text_encoder if self._uses_images else None]
        record = {
            "passages": len(self.retriever.passages),
            "digest": self.retriever.digest,
            "embedder": DEFAULT_TEXT_ENCODER,
            "revisions": {name: get_revision(name, **hub.get_kwargs(name)) for name in model_ids if name},
        }
        return record | ({"image_digest": self.index.get_image_index(self.models).digest} if self._uses_images else {})

    def _select_table(self, selections: list[FieldSelection], match: EntityMatch | None) -> FieldSelection | None:
        """Return the table that best fits the question. One in which the entity has a row counts double."""
        passages = [self.index.passages[index] for index in match.entity.passage_indices] if match else []
        candidates = [
            replace(
                item, rows=tuple(row for row in passages if self.index.tables.get(tuple(row.fields)) is item.table)
            )
            for item in selections
        ]
        return max(candidates, key=lambda item: item.get_best_field()[1] * (2 if item.rows else 1), default=None)
