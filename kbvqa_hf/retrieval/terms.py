"""The words, phrases and identifiers by which text is matched."""

import re
import unicodedata
from functools import cache
from itertools import groupby

from kbvqa_hf.normalization import compute_porter_stem
from kbvqa_hf.utils.imports import import_optional

MAX_STEMMED_CHARACTERS = 40
MODAL_VERBS = frozenset({"must", "may", "might", "shall", "could", "would"})
AUXILIARY_VERBS = MODAL_VERBS | {
    "is",
    "are",
    "was",
    "were",
    "do",
    "does",
    "did",
    "has",
    "have",
    "can",
    "will",
    "should",
}
OPEN_QUESTION_WORDS = frozenset({"or", "who", "what", "which", "when", "where", "why", "how"})
DEICTIC_WORDS = frozenset({
    "this", "these", "that", "those", "it", "its", "they", "them", "their", "he", "him", "his", "she", "her", "here",
    "shown", "pictured", "photo", "picture", "image", "one", "ones", "thing", "things",
})  # fmt: skip

_WORD = re.compile(r"[^\W_]+")
_JOINED_WORDS = re.compile(r"[^\W_]+(?:[-_./][^\W_]+)*")
_WORD_OR_PUNCTUATION = re.compile(r"[^\W_]+(?:-[^\W_]+)*|[^\w\s]")
_WORD_BOUNDARY = re.compile(r"_|(?<=[a-z])(?=[A-Z][a-z])")
_DASHES = str.maketrans("\u2010\u2011\u2012\u2013", "----")


def fold_text(text: str) -> str:
    """Return `text` without case and accents."""
    if text.isascii():
        return text.lower()
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold())).translate(_DASHES)


def tokenize(text: str) -> list[str]:
    return _WORD.findall(fold_text(text))


def extract_content_words(text: str) -> list[str]:
    return [word for word in tokenize(text) if word not in get_stop_words()]


def extract_stems(text: str) -> list[str]:
    """Return the stems of the content words.

    >>> extract_stems("Who supplies the cafés?")
    ['suppli', 'cafe']
    """
    return list(map(stem_word, extract_content_words(text)))


def stem_word(word: str) -> str:
    return compute_porter_stem(word) if word.isalpha() and len(word) < MAX_STEMMED_CHARACTERS else word


def extract_phrases(text: str) -> list[list[str]]:
    """Return the runs of words between stop words, quantities, punctuation and the edges of proper names.

    >>> extract_phrases("Fresh bread is baked by chef Anna Berg at 6.")
    [['Fresh', 'bread'], ['baked'], ['chef'], ['Anna', 'Berg']]
    """
    tokens = _WORD_OR_PUNCTUATION.findall(text)

    def classify_token(index: int) -> str | None:
        token = tokens[index]
        is_unit = index > 0 and tokens[index - 1].isdigit()
        if is_unit or not token.replace("-", "").isalpha() or token.lower() in get_stop_words():
            return None
        starts_sentence = index == 0 or tokens[index - 1] in ".:!?"
        is_capitalized = (tokens[index + 1 : index + 2] or [""])[0] if starts_sentence else token
        return "proper" if token[0].isupper() and is_capitalized[:1].isupper() else "common"

    return [[tokens[index] for index in run] for kind, run in groupby(range(len(tokens)), classify_token) if kind]


def extract_identifiers(text: str) -> list[str]:
    """Return each token that has a digit, without case and dashes. A barcode loses its leading zeros.

    >>> extract_identifiers("VZ-104, vz104-B or 0012345678905")
    ['vz104', 'vz104b', '12345678905']
    """
    tokens = (re.sub("[-_]", "", token) for token in _JOINED_WORDS.findall(fold_text(text)) if not token.isalpha())
    # UPC-A, EAN-13 and GTIN-14 write one number with different padding, which spreadsheets also drop.
    return [
        token.lstrip("0") if token.isdigit() and len(token) > 10 else token
        for token in tokens
        if re.search(r"\d", token)
    ]


def get_identifier_pattern(identifier: str) -> str:
    """Return what the identifiers of one series share. All barcodes are one series.

    >>> get_identifier_pattern("vz104"), get_identifier_pattern("7310865004703")
    ('vz000', 'barcode')
    """
    return "barcode" if identifier.isdigit() and len(identifier) >= 8 else re.sub(r"\d", "0", identifier)


def humanize_header(header: str) -> str:
    """Return a column's header as lowercase words.

    >>> humanize_header("unitPrice_EUR")
    'unit price eur'
    """
    return " ".join(_WORD_BOUNDARY.sub(" ", header).lower().split()) or header


def is_yes_no_question(question: str) -> bool:
    """Return whether `question` starts with an auxiliary verb, and neither offers options nor asks politely.

    >>> [is_yes_no_question(text) for text in ("Is it new?", "Is it new or used?", "Can you say who made it?")]
    [True, False, False]
    """
    words = tokenize(question)
    return (
        bool(words) and words[0] in AUXILIARY_VERBS and OPEN_QUESTION_WORDS.isdisjoint(words) and words[1:2] != ["you"]
    )


def refers_to_image(question: str) -> bool:
    return not DEICTIC_WORDS.isdisjoint(tokenize(question))


@cache
def get_stop_words() -> frozenset[str]:
    return frozenset(import_optional("bm25s.stopwords", "documents").STOPWORDS_EN_PLUS) | MODAL_VERBS
