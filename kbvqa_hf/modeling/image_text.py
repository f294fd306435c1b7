"""Answers that are text in the image: when OCR is needed, and how it spells an answer."""

import re
from collections.abc import Sequence

from kbvqa_hf.normalization import find_answer_span, is_code

TEXT_QUESTION = re.compile(
    r"\b(says?|writ(ten|ing)|printed|reads?|text|words?|spell(ed)?|title|headline|code|password|e-?mail|url|website"
    r"|address|(phone|serial|order|invoice|tracking|model|plate|reference) number|license plate)\b",
    re.IGNORECASE,
)
NON_ANSWERS = frozenset(
    {"unanswerable", "unsuitable", "unsuitable image", "answering does not require reading text in the image"}
)
"""The labels that VizWiz and TextVQA have for unusable questions. Models that were trained on them generate them."""


def requires_ocr(question: str, answer: str) -> bool:
    """Return whether the captioner's `answer` is probably transcribed, where it makes errors with confidence.

    >>> requires_ocr("What does the sign say?", "stop"), requires_ocr("Which bus is this?", "X41")
    (True, True)
    >>> requires_ocr("How many dogs are there?", "2")
    False
    """
    return bool(TEXT_QUESTION.search(question)) or any(map(is_code, answer.split()))


def is_non_answer(answer: str, question: str) -> bool:
    """Return whether `answer` only declines to answer, and `question` does not offer that reply."""
    return answer.lower() in NON_ANSWERS and answer.lower() not in question.lower()


def find_ocr_spelling(answer: str, lines: Sequence[str]) -> str | None:
    """Return `answer` as the OCR `lines` spell it, if they have it. A single character is too weak a match.

    >>> find_ocr_spelling("fm-48213-kq", ["S/N FM-48213-KQ"])
    'FM-48213-KQ'
    """
    return find_answer_span(answer, " ".join(lines)) if len(answer) > 1 else None
