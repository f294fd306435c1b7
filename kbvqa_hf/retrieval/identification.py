"""Step 1 of retrieval: which entity of the documents an image shows, if any."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from cachetools import LRUCache
from rapidfuzz import fuzz
from scipy.special import softmax

from kbvqa_hf.retrieval.entities import Entity, get_name_key
from kbvqa_hf.retrieval.identifiers import extract_codes
from kbvqa_hf.retrieval.image_index import average_views, create_query_views
from kbvqa_hf.retrieval.index import DocumentIndex
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.retrieval.search import select_top_k
from kbvqa_hf.retrieval.terms import (
    extract_content_words,
    extract_identifiers,
    extract_stems,
    refers_to_image,
    stem_word,
    tokenize,
)
from kbvqa_hf.retrieval.weights import Features, compute_logits, compute_probabilities, load_weights
from kbvqa_hf.schema import Passage, Scene
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.barcodes import read_barcodes

SHORTLIST_SIZE = 32
"""The number of entities that each search contributes."""
REPORTED_ENTITY_COUNT = 5
CONFIDENT_PROBABILITY = 0.85
"""The captioner and the detector do not run if the image-text encoder alone reaches this."""
PARTIAL_MATCH_PROBABILITY = 0.85
"""The probability that a `search_text` means an entity that only has its words."""
MIN_OTHER_SUBJECT_SCORE = 0.2
MAX_NAME_WORDS = 12
MAX_QUERY_CHARACTERS = 2000
MIN_FUZZY_CHARACTERS = 5
MIN_FUZZY_RATIO = 75
IMAGE_CACHE_SIZE = 1024


@dataclass(frozen=True)
class Query:
    question: str
    search_text: str
    image: DecodedImage | None
    get_scene: Callable[[Collection[str]], Scene]
    """Returns a scene with at least these fields, and runs only the models that they need."""


@dataclass(frozen=True)
class EntityMatch:
    entity: Entity
    score: float
    """The probability that the question is about this entity."""
    passage: Passage
    """Its first passage."""

    def to_dict(self) -> dict[str, Any]:
        """Return the match as evidence reports it."""
        source, location = self.passage.source, self.passage.location
        name = self.entity.name or ", ".join(filter(None, (source, location)))
        return {"name": name, "score": self.score, "source": source, "place": location}


class EntityMatcher:
    def __init__(self, index: DocumentIndex, models: RetrievalModels) -> None:
        self.index, self.models = index, models
        self._image_features: LRUCache[tuple[str, str], Any] = LRUCache(IMAGE_CACHE_SIZE)
        self._lock = threading.Lock()

    def match_entities(self, query: Query, relevances: np.ndarray, may_caption: bool) -> tuple[EntityMatch, ...]:
        """Return the most probable entities, best first. What their scores lack of 1 is the probability of none.

        Args:
            query: The question and its image.
            relevances: For each collection, how well its fields or passages fit the question.
            may_caption: Whether to use the caption and the objects if the other evidence is not decisive.
        """
        named, probability = self._find_named_entities(query)
        unknown_codes: list[str] = []
        if not named and self.index.entities:
            named, unknown_codes = self._find_coded_entities(query)
        if len(named) == 1:
            entities, scores = list(named.values()), np.array([probability])
        elif named:  # The image decides between them.
            indices, logits, _ = self._score_entities(query, relevances, may_caption, list(named))
            entities, scores = [named[index] for index in indices], probability * softmax(logits)
        elif self.index.entities:
            indices, logits, model_name = self._score_entities(query, relevances, may_caption)
            entities = [self.index.entities[index] for index in indices]
            scores = compute_entity_probabilities(logits, model_name)
        else:
            return ()
        matches = []
        for position in select_top_k(scores, REPORTED_ENTITY_COUNT):
            entity = entities[position]
            # An entity with another barcode or stock number than the legible one is another item.
            is_excluded = self.index.identifier_index.has_same_series(entity.passage_indices, unknown_codes)
            score = 0.0 if is_excluded else float(scores[position])
            matches.append(EntityMatch(entity, score, self.index.passages[entity.passage_indices[0]]))
        return tuple(sorted(matches, key=lambda match: -match.score))

    def compute_features(
        self, query: Query, relevances: np.ndarray, use_scene: bool, indices: Sequence[int] | None = None
    ) -> tuple[np.ndarray, Features]:
        """Return the indices of a shortlist of entities, or the given `indices`, and their features."""
        index, models = self.index, self.models
        scene = query.get_scene(("text", "caption", "objects") if use_scene else ("text",))
        mentions = [index.entities[group[0]].name for group in self._find_mentions(query.question)]
        text = " ".join([query.search_text, *mentions, *scene.text])[:MAX_QUERY_CHARACTERS]
        labels = " ".join(dict.fromkeys(item.label for item in scene.objects))
        name_scores = index.name_index.score_documents(extract_stems(text))
        shortlists = [_select_positive(name_scores)]
        if uses_image := self._uses_image(query):
            assert query.image is not None
            image_index, embedding = index.get_image_index(models), self.embed_image(query.image)
            shortlists.append(image_index.find_nearest(embedding, SHORTLIST_SIZE))
        if use_scene and (summary := f"{scene.caption} {labels}".strip()):
            [summary_embedding] = models.text_encoder.embed([summary])
            similarities = index.get_label_embeddings(models).compute_similarities(summary_embedding)
            shortlists.append(select_top_k(similarities, SHORTLIST_SIZE))
            shortlists.append(_select_positive(index.name_index.score_documents(extract_stems(summary))))
        else:
            similarities = np.zeros(len(index.entities))
        shortlist = np.unique(np.concatenate(shortlists)) if indices is None else np.asarray(indices)
        entities = [index.entities[entity_index] for entity_index in shortlist]
        text_weights, name_weights = self._match_names(entities, text, fuzzy=True)
        features = {
            "text_coverage": text_weights / name_weights,
            # Words in the image that another entity's name has, and this one's lacks, count against it.
            "text_shortfall": text_weights - text_weights.max(initial=0),
            "collection": np.array([relevances[index.get_collections(entity)].max() for entity in entities])
            - relevances.max(),
        }
        if uses_image:
            features |= image_index.compute_features(embedding, shortlist)
        if use_scene:
            features["scene"] = similarities[shortlist]
            for name, words in (("caption_coverage", scene.caption), ("object_coverage", labels)):
                features[name] = (self._match_names(entities, words)[0] / name_weights) ** 2
        return shortlist, features

    def embed_image(self, image: DecodedImage) -> np.ndarray:
        def embed_views() -> np.ndarray:
            return average_views(self.models.image_text_encoder.embed_images(create_query_views(image.image)))

        return self._run_cached("embedding", image, embed_views)

    def _uses_image(self, query: Query) -> bool:
        return query.image is not None and self.models.config.image_text_encoder is not None

    def _score_entities(
        self, query: Query, relevances: np.ndarray, may_caption: bool, candidates: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray, str]:
        """Return a shortlist of entities, their logits, and the name of the weights that gave them."""
        if candidates is not None and len(candidates) > 8 * SHORTLIST_SIZE:
            return np.asarray(candidates), np.zeros(len(candidates)), "scene"
        if self._uses_image(query):
            indices, features = self.compute_features(query, relevances, False, candidates)
            logits = compute_logits("image", features)
            is_confident = compute_entity_probabilities(logits, "image").max() >= CONFIDENT_PROBABILITY
            # A caption adds nothing to a reference image.
            if is_confident or not may_caption or features["has_images"][logits.argmax()]:
                return indices, logits, "image"
            scene = query.get_scene(("caption", "objects"))
            if not scene.caption and not scene.objects:
                return indices, logits, "image"
        model_name = "image_and_scene" if self._uses_image(query) else "scene"
        indices, features = self.compute_features(query, relevances, True, candidates)
        return indices, compute_logits(model_name, features), model_name

    def _find_named_entities(self, query: Query) -> tuple[dict[int, Entity], float]:
        """Return the entities that `search_text` or the question names, by index, and the probability of that."""
        index, text = self.index, query.search_text[:MAX_QUERY_CHARACTERS].strip()
        if text:
            if indices := index.entities_by_name.get(get_name_key(text)):
                return self._get_entities(indices), 1.0
            identifiers = extract_identifiers(text) if len(text.split()) == 1 else extract_codes(text)
            if passage_indices := index.identifier_index.find_passages(identifiers):
                return self._get_entities_of_passages(passage_indices, text), 1.0
            if not extract_codes(text):
                if passage_indices := index.value_index.find_documents(extract_stems(text)):
                    return self._get_entities_of_passages(passage_indices, text), PARTIAL_MATCH_PROBABILITY
                if mentions := self._find_mentions(text):
                    return self._get_entities(mentions[0]), PARTIAL_MATCH_PROBABILITY
        if passage_indices := index.identifier_index.find_passages(extract_codes(query.question)):
            return self._get_entities_of_passages(passage_indices, ""), 1.0
        mentions = [] if refers_to_image(query.question) else self._find_mentions(query.question)
        if len(mentions) == 1 and not self._names_another_subject(query.question, index.entities[mentions[0][0]].name):
            return self._get_entities(mentions[0]), 1.0
        return {}, 1.0

    def _names_another_subject(self, question: str, name: str) -> bool:
        """Return whether `question` is about more than `name`, as "the orange juice" and "the toy on the desk" are."""
        name_stems = set(extract_stems(name))
        nouns = [
            word
            for previous, word in pairwise(tokenize(question))
            if (previous == "the" or stem_word(previous) in name_stems)
            and not name_stems.issuperset(extract_stems(word))
        ]
        scores = self.models.subject_classifier.score_texts(nouns, use_cache=False)
        return any(score > MIN_OTHER_SUBJECT_SCORE for score in scores.values())

    def _find_coded_entities(self, query: Query) -> tuple[dict[int, Entity], list[str]]:
        """Return the entities whose barcode or stock number is legible, or else the codes that no entity has."""
        identifier_index, image = self.index.identifier_index, query.image
        barcode_texts = self._run_cached("barcodes", image, lambda: read_barcodes(image)) if image else ()
        barcodes = [code for text in barcode_texts for code in extract_identifiers(text) if len(code) > 3]

        def find_entities(codes: Sequence[str]) -> dict[int, Entity]:
            groups = [self._get_entities_of_passages(identifier_index.find_passages([code]), code) for code in codes]
            # A code that several entities have is not an identifier, but a batch or a shelf.
            return {index: entity for group in groups if len(group) == 1 for index, entity in group.items()}

        if entities := find_entities(barcodes):
            return entities, []
        lines = query.get_scene(("text",)).text
        # The digits below a barcode are printed in groups.
        lines += tuple(digits for line in lines if (digits := line.replace(" ", "")).isdigit())
        printed_codes = list(dict.fromkeys(extract_codes(" ".join(lines))))
        if entities := find_entities(printed_codes):
            return entities, []
        # A number that OCR reads may be anything, or have a wrong digit.
        codes = [*barcodes, *extract_codes(query.search_text), *(code for code in printed_codes if not code.isdigit())]
        return {}, [code for code in codes if not identifier_index.find_passages([code])]

    def _get_entities(self, indices: Sequence[int]) -> dict[int, Entity]:
        return {index: self.index.entities[index] for index in indices}

    def _get_entities_of_passages(self, passage_indices: Sequence[int], name: str) -> dict[int, Entity]:
        """Return the entities that these passages belong to, without their other rows in the same tables.

        If the passages are all loose prose, they are one entity called `name`.
        """
        index, matched_indices, loose_indices = self.index, defaultdict(set), []
        for passage_index in passage_indices:
            passage = index.passages[passage_index]
            owners = index.entities_by_passage.get(passage_index, [])
            if owners and (passage.fields or passage.images or index.entities[owners[-1]].name in passage.headings):
                matched_indices[owners[-1]].add(passage_index)
            else:
                loose_indices.append(passage_index)
        if not matched_indices:
            return {-1: Entity(name, loose_indices)} if loose_indices else {}
        entities = {}
        for entity_index, matched in matched_indices.items():
            entity, rows = index.entities[entity_index], [index.passages[item] for item in matched]
            headers = {tuple(row.fields) for row in rows if row.fields}
            locations = {(row.source, row.location) for row in rows}
            retained_indices = [
                item
                for item in entity.passage_indices
                if tuple((passage := index.passages[item]).fields) not in headers
                or (passage.source, passage.location) in locations
            ]
            extra_indices = loose_indices if len(matched_indices) == 1 else []
            entities[entity_index] = replace(entity, passage_indices=retained_indices + extra_indices)
        return entities

    def _find_mentions(self, text: str) -> list[list[int]]:
        """Return the entities of each name that `text` has in full, the longest name first."""
        words, names = tokenize(text[:MAX_QUERY_CHARACTERS]), self.index.entities_by_name
        mentions, used_positions = [], set[int]()
        for length in range(min(len(words), MAX_NAME_WORDS), 0, -1):
            for start in range(len(words) - length + 1):
                phrase, positions = " ".join(words[start : start + length]), range(start, start + length)
                key = get_name_key(phrase)
                if key in names and used_positions.isdisjoint(positions) and extract_content_words(phrase):
                    mentions.append(names[key])
                    used_positions.update(positions)
        return mentions

    def _match_names(
        self, entities: Sequence[Entity], text: str, fuzzy: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return for each entity the weight of its name's words that `text` has, and that of all of them."""
        stems, letters = set(extract_stems(text)), "".join(tokenize(text))

        def match_word(word: str) -> float:
            if stem_word(word) in stems:
                return 1.0
            if fuzzy and MIN_FUZZY_CHARACTERS <= len(word) <= len(letters) and word.isalpha():
                return fuzz.partial_ratio(word, letters, score_cutoff=MIN_FUZZY_RATIO) / 100
            return 0.0

        matched, totals = np.zeros((2, len(entities)))
        for row, entity in enumerate(entities):
            for word in set(extract_content_words(entity.name)):
                weight = self.index.name_index.compute_idf(stem_word(word))
                matched[row] += weight * match_word(word)
                totals[row] += weight
        return matched, totals.clip(1e-6)

    def _run_cached[Result](self, name: str, image: DecodedImage, run: Callable[[], Result]) -> Result:
        with self._lock:
            if (name, image.hash) not in self._image_features:
                self._image_features[name, image.hash] = run()
            return self._image_features[name, image.hash]


def compute_entity_probabilities(logits: np.ndarray, model_name: str) -> np.ndarray:
    """Return each entity's probability. The logit of "none" rises with the best, for unlisted look-alikes."""
    if not len(logits):
        return logits
    return compute_probabilities(logits, load_weights()[model_name]["look_alike"] * logits.max())


def _select_positive(scores: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(scores)
    return indices[select_top_k(scores[indices], SHORTLIST_SIZE)]
