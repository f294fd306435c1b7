"""Finding what a passage of prose is about: the headings and phrases that name something an image can show."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from statistics import median
from typing import NamedTuple

import numpy as np

from kbvqa_hf.retrieval.terms import extract_phrases, extract_stems, humanize_header
from kbvqa_hf.retrieval.text_encoder import TextEncoder
from kbvqa_hf.schema import Passage

SUBJECT_EXAMPLES = (
    "cat, goldfish, squirrel, sparrow, beetle, gazelle, wombat, lemur, ox, trout, oak, tulip, fern, apple, bread, "
    "soup, cheese, coffee, ravioli, strudel, beer, hammer, drill, ladder, pump, valve, generator, truck, boat, van, "
    "taxi, wagon, jet, chair, lamp, oven, freezer, wardrobe, shelving unit, mixer, camera, router, scanner, monitor, "
    "violin, shoe, jacket, necklace, wallet, satchel, bottle, candle, doll, folder, painting, sculpture, poster, "
    "bridge, lighthouse, chapel, mailbox, ticket machine, road sign, dustbin, chess, yoga, karate, netball, hiking, "
    "fire extinguisher, electric guitar, lemon tart, arctic hare, Bella, Max, Luna, Oscar, Baker Street, "
    "Lake Victoria, Mona Lisa, Kyoto, Windsor Castle, Orion, Zephyr, Vasa, Kinkaku-ji, Quercus robur, Model X200"
)
OTHER_EXAMPLES = (
    "owner, manager, supplier, staff, visitors, customers, driver, cook, teacher, doctor, engineer, volunteer, "
    "member, price, costs, charge, delivery, returns, refund, invoice, policy, warranty, order, payment, schedule, "
    "license, Monday, morning, days, year, winter, room, shelf, aisle, office, shop, site, area, entrance, hours, "
    "kept, stored, made, belongs, takes, needs, bought, cleaned, checked, fed, opens, looks, serves, runs, plays, "
    "eats, weighs, sells, holds, gathers, teaches, repairs, painted, built, died, walked, arrives, must, every, "
    "always, usually, somebody, good, large, long, new, available, free, contact, notes, handbook, overview, "
    "history, description, care, maintenance, instructions, inventory, catalog, safety, diet, location, "
    "specifications, introduction, questions, data, index, document, animals, products, items, equipment, vehicles, "
    "food, plants, activities, collection, our team, general information, getting started"
)
RIDGE_PENALTY = 1.0
MIN_PHRASE_SCORE = -0.25
"""Scores run from about -1 to 1. A missed phrase loses answers, while a false one only fails to match any image."""
CLEAR_SCORE = 0.4
"""A text with at least this score is clearly a subject, and one below its negative is clearly not."""
MAX_WORD_CONTEXTS = 10
"""A word in this many different phrases states facts ("tennis costs", "golf costs"), unless it is a clear subject."""
MIN_ATTRIBUTE_PARTNERS = 5
"""A phrase that is stated of this many rarer subjects, as an enclosure is of animals, is their attribute."""


class SubjectClassifier:
    """A ridge classifier on sentence embeddings, which tells "okapi" and "Rex" from "owner" and "Opening hours"."""

    def __init__(self, encoder: TextEncoder) -> None:
        subjects, others = SUBJECT_EXAMPLES.split(", "), OTHER_EXAMPLES.split(", ")
        embeddings = encoder.embed_cached(subjects + others)
        targets = np.repeat([1.0, -1.0], [len(subjects), len(others)])
        self._encoder, self._center = encoder, embeddings.mean(axis=0)
        centered = embeddings - self._center
        gram = centered @ centered.T + RIDGE_PENALTY * np.eye(len(targets))
        self._weights = centered.T @ np.linalg.solve(gram, targets - targets.mean())

    def score_texts(self, texts: Iterable[str], use_cache: bool = True) -> dict[str, float]:
        unique_texts = list(dict.fromkeys(texts))
        embed = self._encoder.embed_cached if use_cache else self._encoder.embed
        scores = (embed(unique_texts) - self._center) @ self._weights
        return dict(zip(unique_texts, scores.tolist(), strict=True))


class Phrase(NamedTuple):
    text: str
    score: float
    is_first: bool
    """Whether its passage starts with it."""


def find_subjects(passages: Sequence[Passage], classifier: SubjectClassifier) -> list[list[str]]:
    """Return the names of what each passage may be about. A passage with none applies to any item.

    These are its headings that name a subject, or else its file's name if that does, or else its own phrases.
    """
    phrases = _find_subject_phrases(list(map(remove_headings, passages)), classifier)
    paths = [(_get_file_title(passage.source), *passage.headings) for passage in passages]
    scores = classifier.score_texts(title for path in paths for title in path)
    leading_scores, parents = defaultdict(list), defaultdict(set)
    for path, own_phrases in zip(paths, phrases, strict=True):
        for depth, title in enumerate(path):
            leading_phrases = (item for item in own_phrases if item.is_first and not _is_part(item.text, title))
            leading_scores[title].append(next((item.score for item in leading_phrases), -1.0))
            parents[title].add(path[1:depth])

    def is_subject(title: str, min_score: float) -> bool:
        is_category = median(leading_scores[title]) > scores[title]  # As "Birds" is, over a line on each bird.
        is_repeated = len(parents[title]) > 1 and scores[title] < CLEAR_SCORE  # As "Habitat" is, under each bird.
        return bool(title) and scores[title] > min_score and not is_category and not is_repeated

    subject_headings = {title for title in scores if is_subject(title, 0.0)}
    subject_files = {title for title in scores if is_subject(title, CLEAR_SCORE)}  # Many file names are arbitrary.
    return [
        [heading for heading in path[1:] if heading in subject_headings]
        or [title for title in path[:1] if title in subject_files]
        or [phrase.text for phrase in own_phrases]
        for path, own_phrases in zip(paths, phrases, strict=True)
    ]


def remove_headings(passage: Passage) -> str:
    return passage.text.removeprefix(f"{' / '.join(passage.headings)}: ")


def _get_file_title(source: str) -> str:
    path = PurePosixPath(source)
    return humanize_header(path.stem.replace("-", " ")) if path.suffix else ""


def _is_part(phrase: str, title: str) -> bool:
    return set(extract_stems(title)).issuperset(extract_stems(phrase))


def _find_subject_phrases(texts: Sequence[str], classifier: SubjectClassifier) -> list[list[Phrase]]:
    runs_by_text = list(map(extract_phrases, texts))
    contexts = defaultdict(set)
    for runs in runs_by_text:
        for run in runs:
            for word in run:
                contexts[word.lower()].add(tuple(run))
    word_scores = classifier.score_texts(contexts)

    def is_separator(word: str) -> bool:
        score = word_scores[word.lower()]
        is_verb = word.endswith(("s", "ed")) and score < -CLEAR_SCORE
        return is_verb or (len(contexts[word.lower()]) >= MAX_WORD_CONTEXTS and score < CLEAR_SCORE)

    def split_run(run: Sequence[str]) -> list[str]:
        if len(run) > 1 and run[-1][0].isupper():
            return [" ".join(run)]
        return ["" if separates else " ".join(words) for separates, words in groupby(run, is_separator)]

    candidates = [[text for run in runs for text in split_run(run)] for runs in runs_by_text]
    scores = classifier.score_texts(text for phrase_texts in candidates for text in phrase_texts if text)
    subjects = []
    for phrase_texts in candidates:
        phrases = [Phrase(text, scores[text], index == 0) for index, text in enumerate(phrase_texts) if text]
        # A proper name that comes later is a value: "The cat is fed by Anna Berg."
        subjects.append(
            [item for item in phrases if item.score > MIN_PHRASE_SCORE and (item.is_first or not item.text.istitle())]
        )
    return _drop_attributes(subjects)


def _drop_attributes(subjects: Sequence[Sequence[Phrase]]) -> list[list[Phrase]]:
    groups = defaultdict(list)
    for phrases in subjects:
        names = {phrase.text.lower() for phrase in phrases}
        for name in names:
            groups[name].append(names)

    def is_attribute(name: str) -> bool:
        partners = [{other for other in names if 2 * len(groups[other]) < len(groups[name])} for names in groups[name]]
        return len(set().union(*partners)) >= MIN_ATTRIBUTE_PARTNERS and sum(map(bool, partners)) > 0.8 * len(partners)

    attributes = set(filter(is_attribute, groups))
    return [[item for item in phrases if item.text.lower() not in attributes] for phrases in subjects]
