"""Validation and parsing of the metrics' input columns. An error names the column and the row."""

from collections.abc import Collection, Mapping, Set
from typing import Any, TypeGuard


def parse_predictions(predictions: object) -> list[str | None]:
    """Return each prediction as a string, or as None for an abstention.

    A prediction is a string, None, a dict with an `answer`, or the pipeline's ranked list of such dicts.

    >>> parse_predictions(["cat", None, [{"answer": "dog", "score": 0.6}, {"answer": "fox", "score": 0.1}]])
    ['cat', None, 'dog']
    """
    answers = []
    for index, prediction in enumerate(require_list("predictions", predictions)):
        if isinstance(prediction, list | tuple) and all(isinstance(item, Mapping) for item in prediction):
            prediction = prediction[0] if prediction else None
        if isinstance(prediction, Mapping):
            prediction = prediction.get("answer", prediction)
        if prediction is not None and not isinstance(prediction, str):
            raise ValueError(
                f"predictions[{index}] is {prediction!r:.80}. Expected a string, None or the pipeline's output."
            )
        answers.append(prediction)
    return answers


def parse_references(references: object, stemmed: bool = False) -> list[list[str]]:
    """Return each question's references as a list of strings.

    A question's references are strings or VQA answer dicts, or a dict of lists as `datasets` may transpose those.
    OK-VQA's dicts have two forms: `stemmed` selects `answer` instead of `raw_answer`.

    >>> parse_references([["cat"], [{"answer": "race", "raw_answer": "racing"}], {"answer": ["oak", "elm"]}])
    [['cat'], ['racing'], ['oak', 'elm']]
    """
    keys = ("answer",) if stemmed else ("raw_answer", "answer")

    def unwrap(value: object) -> object:
        return next((value[key] for key in keys if key in value), value) if isinstance(value, Mapping) else value

    rows = []
    for index, row in enumerate(require_list("references", references)):
        if type(row) is not list or set(map(type, row)) != {str}:
            answers = unwrap(row)
            if not is_list(answers) or not len(answers):
                raise ValueError(
                    f'references[{index}] is {row!r:.80}. Expected a list of one or more answers, such as ["cat"].'
                )
            row = list(map(unwrap, answers))
            validate_texts(f"references[{index}]", row)
        rows.append(row)
    return rows


def validate_columns(**columns: object) -> None:
    """Raise a ValueError unless all `columns` are lists of the same length."""
    lengths = {name: len(require_list(name, column)) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} {name}" for name, length in lengths.items())
        raise ValueError(f"Got {counts}: row {min(lengths.values())} is the first that is incomplete.")


def validate_texts(name: str, values: Collection[object]) -> None:
    """Raise a ValueError unless all `values` of the column `name` are strings."""
    for index, value in enumerate(values):
        if not isinstance(value, str):
            raise ValueError(f"{name}[{index}] is {value!r:.80}. Expected a string.")


def require_list(name: str, column: object) -> Collection[Any]:
    """Return `column`, or raise a ValueError if it is not a list."""
    if not is_list(column):
        raise ValueError(f"{name} is {column!r:.80}. Expected a list with one entry for each question.")
    return column


def is_list(value: object) -> TypeGuard[Collection[Any]]:
    """Return whether `value` is an ordered collection, such as a list, an array or a dataset column."""
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping | Set)
