"""Pairing of predictions with references, and selection of the questions to score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from kbvqa_hf.evaluation.predictions import Prediction, Predictions
from kbvqa_hf.evaluation.references import Reference, References
from kbvqa_hf.utils.tables import normalize_column_name

POSITION = "position"
SUBSET_HINT = "Pass `subset=True` to score only the questions that have both a prediction and references."

STANDARD_KEYS = (
    ("question_id",), ("image", "question"), ("image name", "question"), ("id",), ("image",), ("image name",),
    ("question",),
)  # fmt: skip
"""The keys that are tried first, in order. Any other column that both files have is tried after them."""


@dataclass(frozen=True)
class Pairing:
    predictions: Predictions
    key_name: str
    """The columns by which the rows are paired, or `POSITION`."""
    by_id: dict[str, Prediction]
    """The paired predictions, by their reference's `question_id`."""
    unpaired: list[str]
    """The key and row of each prediction that has no reference."""
    reference_keys: dict[str, str]
    """Each reference's key, by its `question_id`."""
    error: str
    """The first pair that contradicts the key, if any."""


@dataclass(frozen=True)
class _Key:
    name: str
    reference_values: Sequence[str]
    prediction_values: Sequence[str]


def pair_predictions(references: References, predictions: Predictions) -> Pairing:
    """Pair each prediction with its reference, by a key column that both have or else by position.

    The first key that pairs every prediction without a contradiction is used. Failing that, it is `question_id`, or
    the key that pairs the most.

    Raises:
        ValueError: If the key repeats or has no value in common, the paired rows have different questions or images,
            or rows that are paired by position differ in number.
    """
    pairings = []
    for key in _iter_shared_keys(references, predictions):
        pairing = _pair_by_key(references, predictions, key)
        if not pairing.unpaired and not pairing.error:
            return pairing
        pairings.append(pairing)
    if pairings and pairings[0].key_name == "question_id":
        # Ids take precedence over the questions' wording.
        pairing = _pair_by_key(references, predictions, next(_iter_shared_keys(references, predictions)), verify=False)
    elif pairings:
        pairing = max(pairings, key=lambda pairing: len(pairing.by_id))
    else:
        pairing = _pair_by_key(references, predictions, _get_position_key(references, predictions))
    if not pairing.by_id:
        raise ValueError(
            f"{predictions.path} and {references.name} share no {pairing.key_name}: the first are "
            f"{pairing.unpaired[0]} and {next(iter(pairing.reference_keys.values()))!r:.80}. "
            "Check the dataset and the split."
        )
    if pairing.error:
        raise ValueError(f"{predictions.path}, {pairing.error}")
    return pairing


def _iter_shared_keys(references: References, predictions: Predictions) -> Iterator[_Key]:
    """Yield the keys that both files have, and that identify each reference."""
    get_reference_keys, get_prediction_keys = cache(references.keys.get_keys), cache(predictions.keys.get_keys)

    def create_key(names: Sequence[str], prediction_names: Sequence[str] = ()) -> _Key | None:
        prediction_columns = list(map(get_prediction_keys, prediction_names or names))
        if not all(map(any, prediction_columns)):
            return None
        reference_columns = list(map(get_reference_keys, names))
        reference_values = list(map(" | ".join, zip(*reference_columns, strict=True)))
        if not all(map(all, reference_columns)) or len(set(reference_values)) < len(reference_values):
            return None
        name = " and ".join(names) + (f" ({prediction_names[0]} in the predictions)" if prediction_names else "")
        return _Key(name, reference_values, list(map(" | ".join, zip(*prediction_columns, strict=True))))

    yield from filter(None, map(create_key, STANDARD_KEYS))
    other_columns = [column for column in references.keys.cells if not any(column in key for key in STANDARD_KEYS)]
    # A column called `index` may only count the rows, so it comes last.
    for column in sorted(other_columns, key=lambda column: normalize_column_name(column) == "index"):
        key = create_key([column])
        # A column such as `date` may have the same name in both files by coincidence.
        if key and (column.lower().endswith("id") or not set(key.reference_values).isdisjoint(key.prediction_values)):
            yield key
    if not predictions.keys.find_column("question_id") and (key := create_key(["question_id"], ["id"])):
        yield key
    # These count only if they pair every prediction, since either side may be a row counter.
    for name, prediction_name in (("question_id", "index"), ("id", "question_id"), ("index", "question_id")):
        if (key := create_key([name], [prediction_name])) and set(key.prediction_values) <= set(key.reference_values):
            yield key


def _get_position_key(references: References, predictions: Predictions) -> _Key:
    positions = [str(position) for position in range(1, len(references.by_id) + 1)]
    if predictions.keys.find_column("doc_id"):  # lmms-eval counts from 0, and its processes log in any order.
        return _Key(POSITION, list(map(str, range(len(positions)))), predictions.keys.get_keys("doc_id"))
    # For a table without ids, `kbvqa predict` writes each row's position as its `question_id`.
    question_ids = predictions.keys.get_keys("question_id")
    if set(question_ids) <= set(positions):
        return _Key(POSITION, positions, question_ids)
    if len(predictions.rows) != len(positions):
        raise ValueError(
            f"{predictions.path} has {len(predictions.rows):,} rows and {references.name} has {len(positions):,}, "
            "not counting empty ones, and they share no key column. Add question_id to both."
        )
    return _Key(POSITION, positions, positions)


def _pair_by_key(references: References, predictions: Predictions, key: _Key, verify: bool = True) -> Pairing:
    question_ids = list(references.by_id)
    reference_indices = {value: index for index, value in enumerate(key.reference_values)}
    by_id: dict[str, Prediction] = {}
    index_pairs, unpaired, error = [], [], ""
    for index, (value, prediction) in enumerate(zip(key.prediction_values, predictions.rows, strict=True)):
        if value not in reference_indices:
            unpaired.append(f"{value!r:.80} (row {prediction.line})")
        elif (first := by_id.setdefault(question_ids[reference_indices[value]], prediction)) is prediction:
            index_pairs.append((index, reference_indices[value]))
        else:
            error = error or f"row {prediction.line}: {key.name} {value!r:.80} is also in row {first.line}. Keep one."
    if verify and not error:
        error = _find_contradiction(references, predictions, index_pairs, key.name)
    reference_keys = dict(zip(question_ids, key.reference_values, strict=True))
    return Pairing(predictions, key.name, by_id, unpaired, reference_keys, error)


def _find_contradiction(
    references: References, predictions: Predictions, index_pairs: Sequence[tuple[int, int]], key_name: str
) -> str:
    """Describe the first pair whose question or image differs, or return "". A prompt may add to the question."""
    for name, reference_name in (("question", "question"), ("prompt", "question"), ("image name", "image name")):
        if not any(values := predictions.keys.get_keys(name)):
            continue
        reference_values = references.keys.get_keys(reference_name)
        for index, reference_index in index_pairs:
            value, expected = values[index], reference_values[reference_index]
            if value and expected and (expected not in value if reference_name == "question" else expected != value):
                return (
                    f"row {predictions.rows[index].line} has the {name} {value!r:.80}, but the row of "
                    f"{references.name} with the same {key_name} has {expected!r:.80}. "
                    "Add question_id to both, or give them the same order."
                )
    return ""


def select_questions(
    references: References, pairings: Sequence[Pairing], *, subset: bool, unanswerable: bool, optional_difficult: bool
) -> list[Reference]:
    """Return the questions to score.

    Args:
        references: All questions.
        pairings: Each prediction file's pairing with `references`.
        subset: Whether to skip questions that lack a prediction or references, and predictions that lack a question.
        unanswerable: Whether a question without references is scored, as one whose correct answer is none.
        optional_difficult: Whether a difficult question may lack a prediction.

    Raises:
        ValueError: If no question is left, or one would be skipped and `subset` is False.
    """
    questions = list(references.by_id.values())
    unlabeled_ids = [question.question_id for question in questions if not question.is_labeled]
    if unlabeled_ids and not subset and not unanswerable:
        raise ValueError(
            f"{references.name}: question {unlabeled_ids[0]!r} has no answers. If its correct answer is none, pass "
            f"`unanswerable=True`. {SUBSET_HINT}"
        )
    for pairing in [] if subset else pairings:
        missing_keys = [
            f"{pairing.reference_keys[question.question_id]!r:.80}"
            for question in questions
            if question.question_id not in pairing.by_id and not (optional_difficult and question.difficult)
        ]
        problems = [f"lacks {_format_keys(missing_keys)} of {references.name}"] if missing_keys else []
        if pairing.unpaired:
            problems.append(f"has {_format_keys(pairing.unpaired)} that {references.name} lacks")
        if problems:
            raise ValueError(
                f"{pairing.predictions.path}, paired by {pairing.key_name}, {', and '.join(problems)}. {SUBSET_HINT}"
            )
    selected_questions = [
        question
        for question in questions
        if (question.is_labeled or unanswerable) and all(question.question_id in pairing.by_id for pairing in pairings)
    ]
    if not selected_questions:
        raise ValueError(f"No question of {references.name} has both answers and a prediction in every file.")
    return selected_questions


def format_question_count(count: int) -> str:
    return "1 question" if count == 1 else f"{count:,} questions"


def _format_keys(keys: Sequence[str]) -> str:
    examples = [*keys[:3], "..."] if len(keys) > 3 else keys
    return f"{format_question_count(len(keys))} ({', '.join(examples)})"
