"""Matching that tolerates inflections, compounds, word order and typos, but not a different number or word."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter

from rapidfuzz import process
from rapidfuzz.distance import OSA

from kbvqa_hf.normalization import (
    canonicalize_answer,
    compute_porter_stem,
    get_english_words,
    normalize_answer,
    normalize_unicode,
    strip_inflection,
)

MAX_EDIT_DISTANCE = 3
MIN_COMPOUND_PART_LENGTH = 4

_NUMBER = re.compile(
    r"(?:(?<!\S)-)?\.?\d+(?:[.,/:]\d+)*"
    r"|\b(?:none|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty"
    r"|(?:hundred|thousand|(?:m|b|tr)illion)s?|(?:thir|fou?r|fif|six|seven|eigh|nine)(?:teen|ty))\b"
)
_THOUSANDS_SEPARATOR = re.compile(r",(?=\d{3}\b)")


@dataclass(frozen=True)
class _ParsedAnswer:
    words: tuple[str, ...]
    numbers: tuple[str, ...]
    match_keys: frozenset[str]
    """Two answers that share a key differ only in inflection, spacing or word order."""


@lru_cache(maxsize=2**16)
def is_lenient_match(prediction: str, reference: str) -> bool:
    """Return whether two answers match under the `lenient` protocol. The relation is symmetric.

    >>> is_lenient_match("bicylc", "bicycle"), is_lenient_match("horse", "house")
    (True, False)
    """
    first, second = _parse_answer(prediction), _parse_answer(reference)
    if not first.words or first.numbers != second.numbers:
        return False
    if not first.match_keys.isdisjoint(second.match_keys):
        return True
    return len(first.words) == len(second.words) and all(map(_is_same_word, first.words, second.words))


@lru_cache(maxsize=2**16)
def _parse_answer(text: str) -> _ParsedAnswer:
    # Numbers come from the original text, because VQA normalization turns "-5" into "5" and "1/2" into "1 2".
    numbers = tuple(
        normalize_answer(number) if number.isalpha() else _THOUSANDS_SEPARATOR.sub("", number)
        for number in _NUMBER.findall(normalize_unicode(text).lower())
    )
    words = tuple(canonicalize_answer(text).replace("'", "").split())
    stems = list(map(compute_porter_stem, words))
    match_keys = {"".join(stems), "".join(words)}
    if len(words) > 1 and len(words[-1]) > 2:  # The "e" of "vitamin e" is not a suffix.
        match_keys.add(compute_porter_stem("".join(words)))
    if len(numbers) < 2:  # "5 feet 2 inches" is not "5 inches 2 feet".
        match_keys.add(" ".join(sorted(stems)))
    return _ParsedAnswer(words, numbers, frozenset(match_keys))


def _is_same_word(first: str, second: str) -> bool:
    return (
        compute_porter_stem(first) == compute_porter_stem(second) or _is_typo(first, second) or _is_typo(second, first)
    )


def _is_typo(word: str, correction: str) -> bool:
    """Return whether `word` is not English, and no English word with its initial is closer to it than `correction`."""
    if word[0] != correction[0] or not word.isalpha():
        return False
    distance = OSA.distance(word, correction, score_cutoff=MAX_EDIT_DISTANCE)
    max_distance = min(len(correction) // 2 - 1, MAX_EDIT_DISTANCE)  # 1 from four letters, 2 from six, 3 from eight
    if distance > max_distance or _is_english_word(word) or not _is_english_word(correction):
        return False
    candidates = _group_words_by_initial().get(word[0], [])
    return not process.extractOne(word, candidates, scorer=OSA.distance, score_cutoff=distance - 1)


@cache
def _group_words_by_initial() -> dict[str, list[str]]:
    return {initial: list(words) for initial, words in groupby(sorted(get_english_words()), key=itemgetter(0))}


def _is_english_word(word: str) -> bool:
    """Return whether `word` is in the word list, or is an inflection ("texting") or compound ("paddleboat") of it."""
    words, root = get_english_words(), strip_inflection(word)
    split_indices = range(MIN_COMPOUND_PART_LENGTH, len(root) - MIN_COMPOUND_PART_LENGTH + 1)
    return root in words or any(root[:index] in words and root[index:] in words for index in split_indices)
