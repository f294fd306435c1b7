"""Reading of reference answers."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from kbvqa_hf.data.question_tables import match_columns, parse_list_cell, parse_text_cell
from kbvqa_hf.data.questions import Question
from kbvqa_hf.data.source_types import BenchmarkSource, DataSource
from kbvqa_hf.data.sources import SourceLike, resolve_source
from kbvqa_hf.evaluation.keys import KeyColumns, normalize_id
from kbvqa_hf.metrics.infoseek_protocol import InfoSeekReference, parse_infoseek_reference
from kbvqa_hf.utils.errors import prefix_errors

REFERENCE_COLUMNS = (
    "question", "answers", "stemmed_answers", "category", "choices", "correct_choice_idx", "difficult_direct_answer",
    "answer_eval", "data_split", "question_type", "id", "index",
)  # fmt: skip
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Reference:
    question_id: str
    question: str
    answers: list[str]
    """Empty if the question has none."""
    stemmed_answers: list[str]
    category: str
    choices: list[str]
    correct_choice: str | None
    difficult: bool
    image: str
    """The path or URL of the image. Empty if it is embedded in the source, or absent."""
    infoseek: InfoSeekReference | None

    @property
    def is_labeled(self) -> bool:
        return bool(self.answers or self.infoseek) or self.correct_choice is not None


@dataclass(frozen=True)
class References:
    source: DataSource
    name: str
    """The source as the caller named it."""
    split: str | None
    by_id: dict[str, Reference]
    keys: KeyColumns
    answers_field: str
    """The source's name for the answers."""
    stemmed_field: str


def read_references(
    source: SourceLike, split: str | None = None, config: str | None = None, key_columns: Collection[str] = ()
) -> References:
    """Read the questions and answers of any source that `resolve_source` accepts. No image is read.

    Args:
        source: The source. A local path takes precedence over the names "okvqa" and "aokvqa".
        split: By default the only split, or else `validation`.
        config: The config of a Hub dataset.
        key_columns: Other columns to read from a built dataset, because the predictions have them.

    Raises:
        ValueError: If the source has no answers, or a row is malformed.
    """
    is_local = isinstance(source, str) and Path(source).exists()
    data_source = resolve_source(Path(str(source)) if is_local else source, config=config)
    name = str(source) if isinstance(source, str | os.PathLike) else data_source.name
    split = data_source.select_split(split)
    rows = data_source.read_rows(split, required=("answers",), columns=[*REFERENCE_COLUMNS, *key_columns])
    if (first_row := next(rows, None)) is None:
        raise ValueError(f"{name} has no questions.")
    source_columns = match_columns(list(first_row.cells or first_row.values))
    answer_columns = source_columns.get("answers", [])

    by_id, keys = {}, KeyColumns()
    for row in chain([first_row], rows):
        with prefix_errors(f"{name}, {row.location}"):
            reference = _parse_row(row, answer_columns)
            if reference.question_id in by_id:
                raise ValueError(f"question_id {reference.question_id!r} appears twice.")
        by_id[reference.question_id] = reference
        key_cells = row.values | {"image": row.values.get("photo_name"), "photo_name": None}
        # Without the column, `question_id` is only the row's position.
        keys.append_row(key_cells if "question_id" in source_columns else key_cells | {"question_id": None})
    if not any(reference.is_labeled for reference in by_id.values()):
        raise ValueError(f"{name} has no answers to score against. Those of a test split are private.")
    return References(data_source, name, split, by_id, keys, *_name_fields(data_source, first_row, answer_columns))


def _parse_row(row: Question, answer_columns: Sequence[str]) -> Reference:
    if row.error:
        raise ValueError(row.error)
    for column in answer_columns:
        if row.cells and isinstance(cell := row.cells[column], list) and None in cell:
            raise ValueError(f"{column} holds a null instead of an answer. Remove it.")
    return parse_reference(row.values | {"image": row.image})


def _name_fields(source: DataSource, row: Question, answer_columns: Sequence[str]) -> tuple[str, str]:
    """Return the source's names for the answers and for the stemmed answers."""
    if isinstance(source, BenchmarkSource):
        return "raw_answer" if source.benchmark == "okvqa" else "direct_answers", "answer"
    cell = row.cells[answer_columns[0]] if row.cells else None
    if isinstance(cell, list) and any(isinstance(item, dict) and "raw_answer" in item for item in cell):
        return "raw_answer", "answer"
    return ", ".join(answer_columns), "stemmed_answers"


def parse_reference(row: Mapping[str, Any]) -> Reference:
    """Return the reference in a row that has the standard column names.

    Raises:
        ValueError: If a column has the wrong type, or `correct_choice_idx` is out of range.
    """
    answers, choices = row.get("answers") or [], row.get("choices") or []
    for texts in (answers, choices):
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"expected a list of strings, but got {texts!r:.80}.")
    index = row.get("correct_choice_idx")
    if index is not None and index not in range(len(choices)):
        raise ValueError(f"correct_choice_idx is {index!r}, but there are {len(choices)} choices, indexed from 0.")
    correct_choices = set(answers).intersection(choices) if index is None else {choices[index]}
    difficult = parse_text_cell(row.get("difficult_direct_answer") or False).lower()
    if difficult not in BOOLEANS:
        raise ValueError(f"difficult_direct_answer is {difficult!r}. Write true or false.")
    stemmed_answers = row.get("stemmed_answers") or []
    return Reference(
        question_id=normalize_id(row["question_id"]),
        question=row.get("question") or "",
        answers=answers,
        stemmed_answers=stemmed_answers
        if isinstance(stemmed_answers, list)
        else parse_list_cell(stemmed_answers) or [],
        category=row.get("category") or "",
        choices=choices,
        correct_choice=correct_choices.pop() if len(correct_choices) == 1 else None,
        difficult=BOOLEANS[difficult],
        image=image if isinstance(image := row.get("image"), str) else "",
        infoseek=parse_infoseek_reference(row) if row.get("answer_eval") and row.get("data_split") else None,
    )
