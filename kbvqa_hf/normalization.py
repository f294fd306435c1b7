"""Normalization and stemming of answers."""

import re
import string
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

_PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`,?!')
_COMMA_IN_NUMBER = re.compile(r"\d,\d")
_PERIOD = re.compile(r"\.(?!\d)")
_ARTICLES = frozenset({"a", "an", "the"})
_ASCII_EQUIVALENTS = {0x2019: "'", **{0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}}  # curly, full-width
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# The contractions that the VQA challenge's script restores. It omits those that spell another word, such as "it's".
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd
    he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've
    needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've
    somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's
    there'd there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't
    what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're
    why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
_WORD_REPLACEMENTS = {
    **{word[:i] + word[i + 1 :]: word for word in _CONTRACTIONS.split() for i, mark in enumerate(word) if mark == "'"},
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    "none": "0",
    "somebody'd": "somebodyd",  # The script has this entry reversed.
}
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SQUAD_ARTICLE = re.compile(r"\b(a|an|the)\b")

_STRICT_REPLACEMENTS = {
    re.compile(r"[\u2010-\u2014\u2212]"): "-",  # Unicode dashes and minus
    re.compile(r"""^(["'])(.*)\1\.?$"""): r"\2",  # enclosing quotes
    re.compile(r"(?<!\S)(?:the(?!\S)|an?\s+(?=[^\W\d]))"): "",  # articles, but not the "a" of "vitamin a" or "a 41"
    re.compile(r"(?<=[^\W\d])\.(?!\d)|(?<=\w)'(?=[^\W\d])"): "",  # "u.s.", "don't"
    re.compile(r"(?<![\w.])\.(?=\d)"): "0.",  # ".5"
    re.compile(r"(?<=\d) ([-/]) (?=\d)"): r"\1",  # "1 - 2"
}
_CODE = re.compile(r"[A-Za-z]-?\d|\d-?[A-Za-z]+\d|\d[A-Z]|\d{5}|\d-\d{3}|\w@\w|\w\w\.[a-z]{2}|://")
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_STRICT_TOKEN = re.compile(
    r"""
    \d+(?:[-.,/:]\d+)*["']?      # a number, fraction, range or time; feet or inches
    | [^\W\d_]+                  # a word
    | (?<!\w)-(?=[^\w\s]?\d)     # a minus sign
    | (?<=\w)-(?=\.?$)        # the minus of a grade or blood type
    | [%\#&@]
    | (?P<other>\S)
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=2**16)
def normalize_answer(text: str) -> str:
    """Return an answer as the VQA challenge's script normalizes it.

    >>> normalize_answer("Two teddy-bears.")
    '2 teddy bears'
    """
    text = text.replace("\n", " ").replace("\t", " ").strip()
    if marks := _PUNCTUATION.intersection(text):
        delete_all = _COMMA_IN_NUMBER.search(text)
        text = text.translate(
            {ord(mark): "" if delete_all or f"{mark} " in text or f" {mark}" in text else " " for mark in marks}
        )
    words = _PERIOD.sub("", text).lower().split()
    return " ".join([_WORD_REPLACEMENTS.get(word, word) for word in words if word not in _ARTICLES])


@lru_cache(maxsize=2**16)
def normalize_squad_answer(text: str) -> str:
    """Return an answer in lower case, without ASCII punctuation and articles, as SQuAD's script does."""
    return " ".join(_SQUAD_ARTICLE.sub(" ", text.lower().translate(_DELETE_PUNCTUATION)).split())


@lru_cache(maxsize=2**16)
def normalize_strict_answer(text: str) -> str:
    """Return an answer without case, punctuation and articles, but with its signs, symbols and number formats.

    >>> normalize_strict_answer("The two T-shirts, at -1,200.50 or 1/2 off.")
    '2 t shirts at - 1200.50 or 1/2 off'
    """
    original = text = normalize_unicode(text).casefold().strip()
    for pattern, replacement in _STRICT_REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    text = _GROUPED_NUMBER.sub(lambda match: match[0].replace(",", ""), text)
    tokens = [
        str(_NUMBER_WORDS.index(match[0])) if match[0] in _NUMBER_WORDS else match[0]
        for match in _STRICT_TOKEN.finditer(text)
        if not (match["other"] and unicodedata.category(match[0]).startswith("P"))
    ]
    return " ".join(tokens) or original.strip(".")


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, with ASCII apostrophes and no full-width characters. NFKC would turn 10² into 102."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_ASCII_EQUIVALENTS)


@lru_cache(maxsize=2**16)
def canonicalize_answer(text: str) -> str:
    """Return the VQA normalization of an answer, unless it is empty: the answer "A" must not equal "the"."""
    text = normalize_unicode(text)
    return normalize_answer(text) or text.lower().strip().strip(".")


def find_answer_span(answer: str, text: str) -> str | None:
    """Return `answer` as `text` spells it, if `text` has it as whole words and numbers.

    >>> find_answer_span("aisle 39", "It is in Aisle 39."), find_answer_span("12", "It weighs 12.5 kg, not 128.")
    ('Aisle 39', None)
    """
    words = answer.split()
    pattern = r"(?<![a-z\d])(?<!\d[.,:])" + r"\s*".join(map(re.escape, words)) + r"(?![a-z\d]|[.,:]\d)"
    match = re.search(pattern, text, re.IGNORECASE) if any(map(str.isalnum, answer)) else None
    return match[0] if match else None


def is_code(word: str) -> bool:
    """Return whether `word` is an identifier or an address, whose letter case and every character matter.

    >>> [is_code(word) for word in ("FM-48213", "ada@example.org", "example.org", "90210", "1950s", "21st", "U.S.")]
    [True, True, True, True, False, False, False]
    """
    return bool(_CODE.search(word))


def parse_counts(choices: Sequence[str]) -> list[str]:
    """Return `choices` in digits if they are all different whole numbers, and otherwise an empty list.

    >>> parse_counts(["None", "Two", "3"]), parse_counts(["two", "many"])
    (['0', '2', '3'], [])
    """
    counts = [normalize_answer(choice) if choice.isalnum() else "" for choice in choices]
    return counts if all(map(str.isdecimal, counts)) and len(set(counts)) == len(set(choices)) else []


def lowercase_answer(text: str) -> str:
    """Return `text` in lower case, like the benchmarks' references, except for its codes."""
    return " ".join(word if is_code(word) else word.lower() for word in text.split(" "))


def stem_answer(text: str) -> str:
    """Return an answer as OK-VQA's official references spell it: without -s or -ing, unless it has a digit.

    >>> stem_answer("Riding horses"), stem_answer("15 years")
    ('ride horse', '15 years')
    """
    answer = canonicalize_answer(text)
    return answer if re.search(r"\d", answer) else " ".join(map(strip_inflection, answer.split()))


@lru_cache(maxsize=2**16)
def strip_inflection(word: str) -> str:
    """Return `word` without its -s or -ing suffix, if the remainder is an English word."""
    if word.endswith("ing") and (stem := compute_porter_stem(word)) != word:
        candidates = [re.sub("(?<=[^k])i$", "y", stem), stem + "e"]
    elif len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us", "'s")):
        candidates = [re.sub("(?<=..)ies$", "y", word), re.sub("(?<=[hosx])es$", "", word), word[:-1]]
    else:
        return word
    return next((root for root in candidates if root != word and root in get_english_words()), word)


@lru_cache(maxsize=2**16)
def compute_porter_stem(word: str) -> str:
    """Return the stem of `word` by the Porter2 algorithm, which distinguishes "news" from "new"."""
    from snowballstemmer import stemmer

    return str(stemmer("english").stemWord(word))  # A stemmer is stateful, so threads cannot share one.


@cache
def get_english_words() -> Collection[str]:
    """Return pyspellchecker's list of about 160,000 English words and names, in lower case."""
    from spellchecker import SpellChecker

    return SpellChecker().word_frequency.dictionary.keys()
