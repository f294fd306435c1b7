"""Tables of images and questions, parsed into rows with the standard column names."""

import ast
import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from kbvqa_hf.data.formats import (
    COLUMN_NAMES,
    QUESTION_FORMATS,
    apply_format,
    join_companion_file,
    open_question_table,
)
from kbvqa_hf.utils.tables import Table, TableRow, is_empty, normalize_column_name

NUMBERED_COLUMNS = {
    "answers": re.compile(r"(answer|reference)s?\d+"),
    "choices": re.compile(r"(choice|option)(\d+|[a-j])"),
}
"""Normalized names of columns that each hold one item of a list."""
MAX_IMAGE_REFERENCE_LENGTH = 64
"""In VLMEvalKit's tables, an `image` cell up to this length may be the `index` of the row that holds the image."""

_BASE64_IMAGE = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk.{6}AAAA|SUkqA|TU0AK)[A-Za-z0-9+/\s]{24,}={0,2}")
_SERIALIZED_LIST = re.compile(r"\[.*\]|\{\s*['\"]\w+['\"]\s*:.*\}", re.DOTALL)
# A Python literal or closing bracket and, in group 2, whitespace that separates it from the next item.
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++|[\]}])(\s++(?=['"\w{\[-]))?""")
_CHOICE_LETTER = re.compile(r"\(?([a-z])(?:[.):]+(?:\s+(.*))?)?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class QuestionRow:
    line: int
    values: dict[str, Any]
    """The standard columns that the table has, then its other columns. `question_id` is text, and defaults to the
    row's position. `answers` and `choices` are lists of strings, or None."""
    cells: dict[str, Any]
    """The unparsed cells, under the table's own column names. Only a base64 image is decoded."""
    error: str = ""
    """Why the row could not be parsed."""


def read_questions(path: str | Path, required: Sequence[str] = ("image", "question")) -> Iterator[QuestionRow]:
    """Yield the rows of a question table, or of a file in one of `formats.QUESTION_FORMATS`.

    Args:
        path: A CSV, TSV, JSONL, JSON, Parquet or xlsx file.
        required: The standard columns that the table must have.

    Raises:
        ValueError: If the file is not a table, lacks a `required` column or repeats a `question_id`.
    """
    yield from parse_question_rows(join_companion_file(open_question_table(Path(path), required)), required)


def parse_question_rows(table: Table, required: Sequence[str] = ("image", "question")) -> Iterator[QuestionRow]:
    """Yield the rows of `table` under the standard column names. A row that cannot be parsed has an `error`.

    Args:
        table: Any table. Its `path` names it in error messages.
        required: The standard columns that the table must have.

    Raises:
        ValueError: If `table` lacks a `required` column or repeats a `question_id`.
    """
    table = apply_format(table, QUESTION_FORMATS)
    source_columns = match_columns(table.columns)
    _validate_columns(table, source_columns, required)
    decode_image = _create_image_decoder(table, source_columns)
    line_by_id: dict[str, int] = {}
    for position, row in enumerate(table, 1):
        question = _parse_row(decode_image(row), position, source_columns)
        question_id = question.values["question_id"]
        if line_by_id.setdefault(question_id, row.line) != row.line:
            raise ValueError(
                f"{table.path}: rows {line_by_id[question_id]} and {row.line} have the same question_id, "
                f"{question_id!r}. Make the ids unique, or remove the column."
            )
        yield question


def match_columns(columns: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each standard column that is present, its source column or its numbered source columns.

    >>> match_columns(["Photo", "Answer", "Answer 2", "A", "B"])
    {'image': ['Photo'], 'answers': ['Answer', 'Answer 2'], 'choices': ['A', 'B']}
    """
    by_name = {normalize_column_name(column): column for column in columns}
    source_columns = {}
    for name, aliases in COLUMN_NAMES.items():
        matches = [alias for alias in map(normalize_column_name, aliases) if alias in by_name][:1]
        is_list_column = bool(matches) and matches[0].endswith("s")
        if name in NUMBERED_COLUMNS and not is_list_column:
            matches += filter(NUMBERED_COLUMNS[name].fullmatch, by_name)
        if name == "choices" and not matches and {"a", "b"} <= by_name.keys():
            matches = list(takewhile(by_name.__contains__, ascii_lowercase))
        if matches:
            source_columns[name] = [by_name[match] for match in matches]
    return source_columns


def _validate_columns(table: Table, source_columns: Mapping[str, list[str]], required: Sequence[str]) -> None:
    for name in required:
        if name not in source_columns:
            raise ValueError(
                f"{table.path} has no {name!r} column. Its columns are: {', '.join(table.columns[:20])}. "
                f"Name one of them {' or '.join(COLUMN_NAMES[name][:2])}."
            )
    for columns in source_columns.values():
        for column in columns:
            if (duplicate := table.find_column(column)) != column:
                raise ValueError(f"{table.path} has both {duplicate!r} and {column!r}. Rename or remove one.")


def _create_image_decoder(table: Table, source_columns: Mapping[str, list[str]]) -> Callable[[TableRow], TableRow]:
    """Return a function that replaces a row's base64 image, or its reference to another row's, with the bytes."""
    (column,) = source_columns.get("image", [""])

    @cache
    def index_images() -> dict[str, str]:
        return {str(row.cells["index"]): row.cells[column] for row in table if isinstance(row.cells[column], str)}

    def decode_image(row: TableRow) -> TableRow:
        cell = row.cells.get(column)
        if not isinstance(cell, str):
            return row
        if "index" in row.cells and len(cell) <= MAX_IMAGE_REFERENCE_LENGTH:
            cell = index_images().get(cell, cell)
        if not _BASE64_IMAGE.fullmatch(cell):
            return row
        try:
            image = {"bytes": base64.b64decode(cell), "path": None}
        except ValueError as error:
            return TableRow(row.line, row.cells | {column: None}, f"{column}: the base64 data is truncated ({error}).")
        return TableRow(row.line, row.cells | {column: image}, row.error)

    return decode_image


def _parse_row(row: TableRow, position: int, source_columns: Mapping[str, list[str]]) -> QuestionRow:
    values: dict[str, Any] = {"question_id": None}
    row_error = row.error
    for name, columns in source_columns.items():
        cell = row.cells[columns[0]] if len(columns) == 1 else [row.cells[column] for column in columns]
        try:
            values[name] = None if cell is None else CELL_PARSERS.get(name, parse_text_cell)(cell)
        except ValueError as error:
            values[name] = None
            row_error = row_error or f"{columns[0]}: {error}"
    if not values["question_id"]:
        values["question_id"] = f"row-{position}" if "question_id" in source_columns else str(position)
    if "choices" in values and "answers" in values and values.get("correct_choice_idx") is None:
        values |= _resolve_letter_answer(values, has_letter_columns(source_columns))
    parsed_columns = {column for columns in source_columns.values() for column in columns}
    other_cells = {column: cell for column, cell in row.cells.items() if column not in parsed_columns}
    return QuestionRow(row.line, values | other_cells, row.cells, row_error)


def has_letter_columns(source_columns: Mapping[str, list[str]]) -> bool:
    """Return whether the choices are in columns named `A`, `B` and so on."""
    return "choices" in source_columns and normalize_column_name(source_columns["choices"][0]) == "a"


def _resolve_letter_answer(values: Mapping[str, Any], letter_columns: bool) -> dict[str, Any]:
    """Return `answers` and `correct_choice_idx` for an answer that is the letter of a choice."""
    answers, choices = values["answers"] or [], values["choices"] or []
    index = None
    if len(answers) == 1 and (letter_columns or answers[0] not in choices):
        index = parse_choice_letter(answers[0], choices)
    if index is None:
        return {"correct_choice_idx": None}
    return {"answers": [choices[index]], "correct_choice_idx": index}


def parse_choice_letter(text: str, choices: Sequence[str]) -> int | None:
    """Return the index of the choice that `text` names by its letter, or None.

    >>> [parse_choice_letter(text, ["red", "blue"]) for text in ("B", "(b)", "B. blue", "B. red", "C", "a cat")]
    [1, 1, 1, None, None, None]
    """
    if not (match := _CHOICE_LETTER.fullmatch(text.strip())):
        return None
    index = ascii_lowercase.find(match[1].lower())
    if index not in range(len(choices)) or not choices[index]:
        return None
    if match[2] and match[2].casefold().rstrip(".") != choices[index].casefold().rstrip("."):
        return None
    return index


def parse_text_cell(cell: object) -> str:
    """Return a scalar cell as text. A float such as 3.0, which is how data frames store 3, becomes "3"."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"expected text, not a {type(cell).__name__}.")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def parse_list_cell(cell: object) -> list[str] | None:
    """Return the non-empty items of a list cell, or None if there are none.

    The cell is a list, a list printed by JSON, Python or NumPy, or text separated by `|`, `;` or line breaks. Items
    may be VQA answer dicts, also transposed into a dict of lists.
    """
    return [item for item in _split_cell(cell) if item] or None


def parse_choices_cell(cell: object) -> list[str] | None:
    """Return the items of a list cell. Blank ones before the last stay, so that `correct_choice_idx` is valid."""
    items = _split_cell(cell)
    while items and not items[-1]:
        items.pop()
    return items or None


def _split_cell(cell: object) -> list[str]:
    if isinstance(cell, str):
        text = cell.strip()
        separator = next((separator for separator in "|;" if separator in text), "\n")
        cell = _parse_serialized_list(text) if _SERIALIZED_LIST.fullmatch(text) else text.split(separator)
    cell = _unwrap_answer(cell)
    items = map(_unwrap_answer, cell if isinstance(cell, list) else [cell])
    return ["" if is_empty(item) else parse_text_cell(item) for item in items]


def _unwrap_answer(item: object) -> object:
    if not isinstance(item, dict):
        return item
    return next((item[key] for key in ("raw_answer", "answer", "text") if key in item), item)


def _parse_serialized_list(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # NumPy prints no commas, and Python would concatenate adjacent strings.
    source = _LIST_ITEM.sub(lambda match: f"{match[1]}, " if match[2] else match[1], text)
    try:
        return ast.literal_eval(source)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise ValueError(f'{text[:60]!r} is not a list. Write ["a", "b"] or a|b.') from None


def _parse_index_cell(cell: object) -> int:
    if not re.fullmatch(r"\d{1,4}(\.0)?", text := parse_text_cell(cell)):
        raise ValueError(f"{text!r} is not a zero-based index into the choices.")
    return int(float(text))


def _parse_image_cell(cell: object) -> object:
    """Return a path or URL, or `{"bytes", "path"}` for an embedded image."""
    if isinstance(cell, dict):
        return cell if cell.get("bytes") else cell.get("path")
    return {"bytes": cell, "path": None} if isinstance(cell, bytes) else parse_text_cell(cell)


CELL_PARSERS: dict[str, Callable[[object], object]] = {
    "answers": parse_list_cell,
    "choices": parse_choices_cell,
    "correct_choice_idx": _parse_index_cell,
    "image": _parse_image_cell,
}
