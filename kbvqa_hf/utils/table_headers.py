"""Locating and naming the header in a grid of cells, below any titles."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

HEADER_SEARCH_ROWS = 30
MAX_UNIT_LENGTH = 12

_NUMBER_OR_DATE = re.compile(r"(?!(?:19|20)\d\d$)\W*\d[\d\W]*")
"""A year is excluded, because it is a common column name."""


class MergedText(str):
    """The copy of a merged cell's text in each further position that the cell spans."""


class GridRow(NamedTuple):
    """A row that is not empty. Its cells are text, or None."""

    line: int
    cells: Sequence[str | None]


@dataclass(frozen=True)
class Header:
    start: int
    """The index of the header's first row in the grid."""
    end: int
    """The index of the first data row."""
    names: dict[int, str]
    """The name of each column that has one, by index. Names may repeat."""
    groups: dict[int, str]
    """In a two-row header, the upper name of each column that shares it with others."""


def normalize_column_name(name: object) -> str:
    """Return `name` without case, spacing and punctuation.

    >>> {normalize_column_name(name) for name in ("Question ID", "question_id", "questionId")}
    {'questionid'}
    """
    return re.sub(r"[\W_]+", "", str(name).casefold())


def is_empty(cell: Any) -> bool:
    """Return whether `cell` is None, NaN or whitespace."""
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def count_expected_names(names: Iterable[str | None], expected: Collection[str]) -> int:
    """Return how many of the normalized names in `expected` occur in `names`."""
    if not expected:
        return 0
    return len({normalize_column_name(name) for name in names if name and len(name) < 200}.intersection(expected))


def find_header(rows: Sequence[GridRow], expected: Collection[str] = ()) -> Header:
    """Return the header: the first row with the most `expected` names, or else the first row that is not a title."""
    rows = rows[:HEADER_SEARCH_ROWS]
    ranks = [(count_expected_names(row.cells, expected), len(_get_texts(row)) > 1) for row in rows]
    if max(ranks)[0]:
        index = ranks.index(max(ranks))
    else:
        index = next(
            index for index in range(len(rows)) if _has_subheader(rows[index:]) or not _is_title(rows[index:])
        )
    if _has_subheader(rows[index:]):
        return _join_header_rows(rows, index, keep_groups=True)
    if index > 0 and _has_subheader(rows[index - 1 :]):
        return _join_header_rows(rows, index - 1, keep_groups=True)
    if index > 0 and rows[index - 1].line == rows[index].line - 1 and _is_group_row(rows[index - 1]):
        return _join_header_rows(rows, index - 1, keep_groups=False)
    names = {column: cell.strip() for column, cell in enumerate(rows[index].cells) if cell and cell.strip()}
    if not expected and (units := _get_units(rows[index + 1 :])) and units.keys() <= names.keys():
        names |= {column: f"{names[column]} ({unit.strip('()[]')})" for column, unit in units.items()}
        return Header(index, index + 2, names, {})
    return Header(index, index + 1, names, {})


def number_duplicates(names: Iterable[str]) -> list[str]:
    """Return `names`, each made unique.

    >>> number_duplicates(["unit", "weight", "unit"])
    ['unit', 'weight', 'unit (2)']
    """
    unique_names: dict[str, None] = {}
    counts = Counter[str]()
    for name in names:
        unique_name = name
        while unique_name in unique_names:
            counts[name] += 1
            unique_name = f"{name} ({counts[name] + 1})"
        unique_names[unique_name] = None
    return list(unique_names)


def _get_texts(row: GridRow) -> dict[int, str]:
    """Return the cells that have text of their own, by column."""
    cells = enumerate(row.cells)
    return {column: cell.strip() for column, cell in cells if cell and cell.strip() and type(cell) is not MergedText}


def is_number_or_date(text: str) -> bool:
    """Return whether `text` is digits with punctuation or a currency symbol, and is therefore not a column name."""
    return len(text) < 40 and _NUMBER_OR_DATE.fullmatch(text) is not None


def _is_title(rows: Sequence[GridRow]) -> bool:
    """Return whether `rows[0]` is a title or a note above the header, judging by the rows below it."""
    texts, *below = map(_get_texts, rows)
    values = list(texts.values())
    wide_rows = [index for index, row in enumerate(below) if len(row) > 1]
    if not wide_rows:
        return False
    if len(values) <= 1:
        return 2 * len(wide_rows) >= len(below) - wide_rows[0]
    if values[0].endswith(":") and not values[1].endswith(":"):  # A label and its value, as in `Date:,May`.
        return any(len(row) > 1 and not row[min(row)].endswith(":") for row in below[:-1])
    precedes_gap = len(rows) > 2 and rows[1].line - rows[0].line > rows[2].line - rows[1].line
    min_width = len(texts) if precedes_gap or any(map(is_number_or_date, values)) else len(texts) + 1
    index = next((index for index, row in enumerate(below) if len(row) >= min_width), None)
    if index is None or any(map(is_number_or_date, below[index].values())):
        return False
    body = below[index + 1 :]
    for column in below[index]:
        cells = [row[column] for row in body if column in row]
        if 2 * sum(map(is_number_or_date, cells)) > len(cells):
            return True  # Text above a column of numbers is its name.
        # A header names every column that is mostly filled, except a data frame's index.
        if column > 0 and column not in texts and 2 * len(cells) > len(body):
            return True
    return False


def _get_units(rows: Sequence[GridRow]) -> dict[int, str]:
    """Return the cells of `rows[0]` if it has only units, such as `kg`, above columns of numbers."""
    if len(rows) < 2:
        return {}
    units, *body = map(_get_texts, rows)
    for column, unit in units.items():
        number_count = sum(is_number_or_date(row.get(column, "")) for row in body)
        if len(unit) > MAX_UNIT_LENGTH or is_number_or_date(unit) or 2 * number_count <= len(body):
            return {}
    return units if len(units) < len(body[0]) else {}


def _is_group_row(row: GridRow) -> bool:
    """Return whether `row` has several names, or one merged cell that starts after the first column."""
    texts = _get_texts(row)
    if any(text.endswith(":") or is_number_or_date(text) for text in texts.values()):
        return False
    return len(texts) > 1 or (0 not in texts and any(type(cell) is MergedText for cell in row.cells))


def _get_spans(upper: dict[int, str], lower: dict[int, str]) -> dict[int, list[int]]:
    """Map each named column of the `upper` header row to the named columns of `lower` that it extends over."""
    spans: dict[int, list[int]] = {}
    for column in sorted(upper.keys() | lower.keys()):
        if column in upper:
            spans[column] = []
        if spans and column in lower:
            spans[next(reversed(spans))].append(column)
    return spans


def _has_subheader(rows: Sequence[GridRow]) -> bool:
    """Return whether `rows[1]` only subdivides some columns of `rows[0]`, as in `name,price,` above `,net,gross`."""
    if len(rows) < 3 or rows[1].line != rows[0].line + 1:
        return False
    upper, lower = _get_texts(rows[0]), _get_texts(rows[1])
    spans = _get_spans(upper, lower)
    divided = {start: columns for start, columns in spans.items() if columns}
    return (
        0 < len(divided) < len(spans)
        and min(lower) >= min(upper)
        and all(len(columns) > 1 and columns[0] == start for start, columns in divided.items())
        and any(start in _get_texts(rows[2]) for start in spans.keys() - divided.keys())
    )


def _join_header_rows(rows: Sequence[GridRow], start: int, keep_groups: bool) -> Header:
    """Name the columns of a two-row header. Without `keep_groups`, an upper name is kept only where it is needed."""
    upper, lower = _get_texts(rows[start]), _get_texts(rows[start + 1])
    counts = Counter(lower.values())
    keep_groups = keep_groups or len(upper) == 1
    names, groups = dict(lower), dict[int, str]()
    for first_column, columns in _get_spans(upper, lower).items():
        group = upper[first_column]
        merged_columns = [column for column in columns if rows[start].cells[column : column + 1] == [group]]
        columns = merged_columns if len(merged_columns) > 1 else columns
        if not columns and keep_groups:
            names[first_column] = group
        elif keep_groups or any(counts[lower[column]] > 1 for column in columns):
            names |= {column: f"{group} {lower[column]}" for column in columns}
            groups |= dict.fromkeys(columns, group)
    return Header(start, start + 2, dict(sorted(names.items())), groups)
