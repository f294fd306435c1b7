"""Training examples: a question as the pipeline will ask it, with its reference answers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbvqa_hf.normalization import canonicalize_answer
from kbvqa_hf.schema import Context, Passage

type Row = Mapping[str, Any]
"""A row of a built dataset, or of a benchmark's official files."""

CONTEXT_COLUMNS = ["question", "photo_hash", "caption", "objects", "photo_text", "guided_captions"]
"""The columns that reach the prompt. The captioner's candidates do not: it was trained on these questions."""
IMAGE_KEY_COLUMNS = ["image_id", "photo_hash"]
"""COCO's id identifies an image across resized copies, and the hash across renamed ones."""


@dataclass(frozen=True)
class TrainingExample:
    context: Context
    answers: tuple[str, ...]
    """The references as typed, with repetitions. Empty for a question that is only to be predicted."""
    choices: tuple[str, ...] = ()
    passages: tuple[Passage, ...] = ()
    kind: str = "photo"
    negatives: tuple[str, ...] = ()
    """Plausible answers that match no reference, the hardest first."""
    shows_objects: bool = False
    """Whether the prompt has the objects even if the setting `show` omits them."""


def create_example(row: Row, kind: str = "photo") -> TrainingExample:
    """Return a row as a direct-answer example, or as a multiple-choice example if it has no `answers`."""
    answers = tuple(answer for answer in row.get("answers") or () if answer and answer.strip())
    choices = tuple(filter(str.strip, row.get("choices") or ()))
    context = Context.from_row({name: row[name] for name in CONTEXT_COLUMNS if name in row})
    example = TrainingExample(context, answers, kind=kind)
    if answers or not choices:
        candidates = [candidate["answer"] for candidate in row.get("candidates") or ()]
        return replace(example, negatives=select_negatives(candidates, answers))
    index = row.get("correct_choice_idx")
    if index in range(len(row["choices"])) and row["choices"][index].strip():
        answers = (row["choices"][index],)
    return replace(
        example, answers=answers, choices=choices, kind="choice", negatives=select_negatives(choices, answers)
    )


def create_choice_example(row: Row) -> TrainingExample:
    """Return a row as a multiple-choice example. It has no answers unless the row has a correct choice."""
    return create_example({**row, "answers": None})


def get_image_keys(row: Row) -> tuple[str, ...]:
    """Return the values that identify a row's image. Two rows have the same image if they share any."""
    return tuple(f"{name}:{row[name]}" for name in IMAGE_KEY_COLUMNS if row.get(name) not in (None, ""))


def select_negatives(candidates: Iterable[str], answers: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct candidates that match none of `answers`, in their original order.

    >>> select_negatives(["Two", "three", "3", "four"], ["2"])
    ('three', 'four')
    """
    excluded_forms = {"", *map(canonicalize_answer, answers)}
    negatives: dict[str, str] = {}
    for candidate in candidates:
        negatives.setdefault(canonicalize_answer(candidate), candidate)
    return tuple(candidate for form, candidate in negatives.items() if form not in excluded_forms)


def compute_answer_distribution(answers: Iterable[str], target: str = "all") -> list[tuple[str, float]]:
    """Return each distinct answer in its most frequent spelling, with its probability, most frequent first.

    >>> compute_answer_distribution(["two", "2", "two", "three"])
    [('two', 0.75), ('three', 0.25)]
    """
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer in answers:
        spellings[canonicalize_answer(answer)][answer.strip()] += 1
    groups = sorted(spellings.values(), key=lambda group: -group.total())
    if target == "most_frequent":
        groups = groups[:1]
    total = sum(group.total() for group in groups)
    return [(group.most_common(1)[0][0], group.total() / total) for group in groups]
