"""Reading of prediction files: tables, the benchmarks' submission formats, and the output of other tools."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from kbvqa_hf.data.formats import COLUMN_NAMES, PREDICTION_FORMATS, apply_format, create_table, read_json_object
from kbvqa_hf.data.question_tables import (
    has_letter_columns,
    match_columns,
    parse_choice_letter,
    parse_choices_cell,
    parse_text_cell,
)
from kbvqa_hf.evaluation.keys import KeyColumns, normalize_id
from kbvqa_hf.evaluation.references import Reference
from kbvqa_hf.normalization import normalize_strict_answer
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.tables import Table, read_table

PREDICTION_COLUMNS = {
    "question_id": COLUMN_NAMES["question_id"],
    "question": COLUMN_NAMES["question"],
    "image": (*COLUMN_NAMES["image"], "photo_name"),
    "answer": ("prediction", "predicted_answer", "direct_answer", "answer"),
    **{name: (name,) for name in ("multiple_choice", "score", "prompt_tokens", "evidence", "citation", "error")},
}
"""The aliases of each column, in order of precedence. Beside a `prediction`, an `answer` is usually the reference."""


@dataclass(frozen=True, slots=True)
class Prediction:
    line: int
    question: str
    answer: str | None
    """None if `kbvqa predict` abstained or failed. In other files that is "", which the official scripts score."""
    choice: str | None
    """None if the file has no multiple-choice predictions."""
    score: float | None
    prompt_tokens: float | None
    evidence: object
    is_cited: bool
    has_failed: bool

    @property
    def is_answered(self) -> bool:
        return bool(self.answer and self.answer.strip())


@dataclass(frozen=True)
class Predictions:
    path: Path
    rows: list[Prediction]
    keys: KeyColumns
    columns: dict[str, str]
    """The file's name for each of `PREDICTION_COLUMNS` that it has."""

    @property
    def has_abstentions(self) -> bool:
        """Whether a row that did not fail has no answer, or the file has citations and so could abstain."""
        if "answer" not in self.columns:
            return False
        return "citation" in self.columns or any(not row.is_answered and not row.has_failed for row in self.rows)


def read_predictions(path: str | Path) -> Predictions:
    """Read a table of predictions, A-OKVQA's submission format, or one of `formats.PREDICTION_FORMATS`.

    Raises:
        ValueError: If the file has no predictions, or a row is malformed or has a missing or repeated `question_id`.
    """
    path = Path(path).expanduser()
    table = apply_format(_open_table(path), PREDICTION_FORMATS)
    columns = {name: column for name, aliases in PREDICTION_COLUMNS.items() if (column := table.find_column(*aliases))}
    if {"answer", "error"} <= set(table.columns):  # `kbvqa predict` copies an input column called `prediction` too.
        columns["answer"] = "answer"
    if not columns.keys() & {"answer", "multiple_choice"}:
        raise ValueError(f"{path} has no column named answer or prediction. It has: {', '.join(table.columns[:20])}.")
    question_columns = match_columns(table.columns)
    has_letters = has_letter_columns(question_columns) and "multiple_choice" not in columns
    other_columns = [column for column in table.columns if column not in columns.values()]
    key_columns = {column: column for column in other_columns}
    key_columns |= {name: columns[name] for name in ("question_id", "question", "image") if name in columns}

    rows, keys = [], KeyColumns()
    line_by_id: dict[str, int] = {}
    for row in table:
        cells = {name: row.cells[column] for name, column in columns.items()}
        with prefix_errors(f"{path}, row {row.line}"):
            if "question_id" in cells:
                _register_id(cells["question_id"], row.line, line_by_id)
            if has_letters and isinstance(cells["answer"], str):  # VLMEvalKit's results repeat the choices.
                choices = parse_choices_cell([row.cells[column] for column in question_columns["choices"]]) or []
                index = parse_choice_letter(cells["answer"], choices)
                cells["answer"] = cells["answer"] if index is None else choices[index]
            rows.append(_parse_prediction(row.line, cells))
        keys.append_row({name: row.cells[column] for name, column in key_columns.items()})
    if not rows:
        raise ValueError(f"{path} has no predictions.")
    return Predictions(path, rows, keys, columns)


def _open_table(path: Path) -> Table:
    """Open a table, or `{id: {"direct_answer": ..., "multiple_choice": ...}}` or `{id: answer}` as one."""
    expected = [*chain.from_iterable(PREDICTION_COLUMNS.values()), "id", "index", "data_id", "doc_id"]
    document = read_json_object(path)
    if not document or document.keys() & {*expected} or any(isinstance(entry, list) for entry in document.values()):
        return read_table(path, expected, required=[(*PREDICTION_COLUMNS["answer"], "multiple_choice")])
    records = [
        (entry if isinstance(entry, dict) else {"answer": entry}) | {"question_id": question_id}
        for question_id, entry in document.items()
    ]
    return create_table(path, records)


def _register_id(cell: object, line: int, line_by_id: dict[str, int]) -> None:
    if cell is None:
        raise ValueError("it has no question_id.")
    question_id = normalize_id(cell)
    if line_by_id.setdefault(question_id, line) != line:
        raise ValueError(f"question_id {question_id!r} is also in row {line_by_id[question_id]}. Keep one.")


def _parse_prediction(line: int, cells: Mapping[str, object]) -> Prediction:
    is_from_pipeline = "error" in cells or "citation" in cells
    return Prediction(
        line,
        question=_parse_text(cells.get("question")),
        answer=None if is_from_pipeline and cells.get("answer") is None else _parse_text(cells.get("answer")),
        choice=_parse_text(cells["multiple_choice"]) if "multiple_choice" in cells else None,
        score=_parse_number(cells.get("score")),
        prompt_tokens=_parse_number(cells.get("prompt_tokens")),
        evidence=cells.get("evidence"),
        is_cited=cells.get("citation") not in (None, {}, "null", "None"),
        has_failed=bool(cells.get("error")),
    )


def _parse_text(cell: object) -> str:
    """Return a cell as text. Whitespace stays, because the `aokvqa` protocol compares exact strings."""
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else parse_text_cell(cell)


def _parse_number(cell: object) -> float | None:
    """Return a finite number or None. Only the report's plots use it, so other content is not an error."""
    if cell is not None:
        with suppress(ValueError):
            if math.isfinite(number := float(str(cell).replace(",", "."))):
                return number
    return None


def resolve_choice(prediction: Prediction, reference: Reference) -> Prediction:
    """Return `prediction` with its answer as its choice, if the question's only reference is one of its choices.

    The answer may be the choice's text or its letter.
    """
    is_multiple_choice = reference.correct_choice is not None and reference.answers in ([], [reference.correct_choice])
    if prediction.choice is not None or not is_multiple_choice:
        return prediction
    answer, choices = prediction.answer or "", reference.choices
    if answer in choices:
        return replace(prediction, choice=answer)
    normalized = normalize_strict_answer(answer)
    matches = [choice for choice in choices if normalize_strict_answer(choice) == normalized]
    if not matches and (index := parse_choice_letter(answer, choices)) is not None:
        return replace(prediction, answer=choices[index], choice=choices[index])
    return replace(prediction, choice=matches[0] if len(set(matches)) == 1 else answer)
