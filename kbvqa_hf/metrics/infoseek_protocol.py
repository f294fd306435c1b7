"""InfoSeek's scoring protocol (Chen et al., EMNLP 2023), with the results of its official script."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, harmonic_mean
from typing import Any

from kbvqa_hf.metrics.columns import is_list
from kbvqa_hf.normalization import normalize_squad_answer

SPLITS = ("unseen_question", "unseen_entity")
MIN_RANGE_IOU = 0.5
EPSILON = 1e-12

_RANGE_HYPHEN = re.compile(r"(?<=\d)-")
_NUMBER = re.compile(r"[-+]?\.?\d+(?:,\d{3})*\.?\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class InfoSeekReference:
    split: str
    """One of `SPLITS`, or the row's `data_split` if it names neither."""
    question_type: str
    """One of "string", "time" and "numerical", or empty if the row has none."""
    answers: tuple[str, ...] = ()
    numeric_range: tuple[float, float] | None = None


def parse_infoseek_reference(row: Mapping[str, Any]) -> InfoSeekReference:
    """Return the reference in a row of InfoSeek's annotations.

    Args:
        row: Has `answer_eval` (also as JSON text), `data_split` and, optionally, `question_type`.

    Raises:
        ValueError: If a field is missing or malformed.
    """
    if not isinstance(row, Mapping) or row.get("answer_eval") is None or not row.get("data_split"):
        raise ValueError("expected a row of InfoSeek's annotations, with answer_eval and data_split.")
    data_split, value = str(row["data_split"]), row["answer_eval"]
    split = next(filter(data_split.endswith, SPLITS), data_split)
    question_type = str(row.get("question_type") or "").lower()
    try:
        items = json.loads(value) if isinstance(value, str) else value
        items = list(items) if is_list(items) else [items]
        if isinstance(items[0], Mapping) or question_type == "numerical":
            low, high = map(float, items[0]["range"][:2])
            return InfoSeekReference(split, question_type, numeric_range=(low, high))
        if all(isinstance(item, str) for item in items):
            return InfoSeekReference(split, question_type, answers=tuple(items))
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(f'answer_eval is {value!r:.80}. Expected a list of strings, or [{{"range": [low, high]}}].')


def score_infoseek_answer(prediction: str | None, reference: InfoSeekReference) -> float:
    """Return 1 if `prediction` is correct, and 0 if it is wrong or None.

    >>> reference = InfoSeekReference("unseen_entity", "numerical", numeric_range=(900, 1100))
    >>> [score_infoseek_answer(text, reference) for text in ("about 1,050 m", "950-1150", "1100 to 2000")]
    [1.0, 1.0, 0.0]
    """
    if prediction is None:
        return 0.0
    if reference.numeric_range is None:
        return float(normalize_squad_answer(prediction) in map(normalize_squad_answer, reference.answers))
    start, end = _extract_range(prediction)
    low, high = reference.numeric_range
    if low <= start and end <= high:
        return 1.0
    low, high = sorted((low, high))
    intersection = max(0.0, min(end, high) - max(start, low))
    union = (end - start + EPSILON) + (high - low + EPSILON) - intersection
    return float(union > 0 and intersection / union >= MIN_RANGE_IOU - EPSILON)


def _extract_range(prediction: str) -> tuple[float, float]:
    """Return the first two numbers as a range. One number or a descending pair is a point, and no number is 0."""
    numbers = []
    for token in _NUMBER.findall(_RANGE_HYPHEN.sub(" - ", prediction))[:2]:
        digits = token.replace(",", "").strip(".")  # Like the official script, this reads ".5" as 5.
        numbers.append(float(".".join(digits.split(".")[:2])))
    return (numbers[0], max(numbers)) if numbers else (0.0, 0.0)


def group_by_split(scores: Sequence[float], references: Sequence[InfoSeekReference]) -> dict[str, list[float]]:
    """Return `scores` grouped by their references' splits."""
    groups: dict[str, list[float]] = {}
    for score, reference in zip(scores, references, strict=True):
        groups.setdefault(reference.split, []).append(score)
    return dict(sorted(groups.items()))


def compute_infoseek_score(scores_by_split: Mapping[str, Sequence[float]]) -> float:
    """Return the harmonic mean of the splits' accuracies. Each, and the result, is rounded to 0.01 percent."""
    percentages = [round(fmean(scores) * 100, 2) for scores in scores_by_split.values()]
    return round(round(harmonic_mean(percentages), 2) / 100, 4)
