"""The sheets of an Excel workbook, as grids of displayed text."""

import bisect
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange

from kbvqa_hf.utils.number_formats import format_value
from kbvqa_hf.utils.table_headers import GridRow, MergedText

BUILTIN_FORMAT_OVERRIDES = {
    # These dates follow the reader's locale, so they are written in ISO 8601.
    **dict.fromkeys((14, *range(27, 32), 36, *range(50, 55), 57, 58), "yyyy-mm-dd"),
    22: "yyyy-mm-dd hh:mm",
    # openpyxl's codes for these two lack their separators.
    44: '"$"#,##0.00;"$"(#,##0.00);"$"-',
    47: "mm:ss.0",
}
DEFAULT_DATETIME_FORMATS = ("yyyy-mm-dd h:mm:ss", "yyyy-mm-dd hh:mm:ss")
"""openpyxl and pandas give these to every datetime, so a date without a time would gain a midnight."""

type SparseCells = dict[int, dict[int, str]]
"""Text by row number and column number, both counted from 1."""


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: list[GridRow]
    """Without the columns that are empty throughout."""
    hidden_row_count: int
    """How many of `rows` are hidden or filtered out."""
    unevaluated_formulas: dict[int, int]
    """For each column index, the first row that has a formula without a saved result."""


class _SheetParser(WorkSheetParser):
    """openpyxl's streaming parser. Its public readers pad each row to its last styled cell, or hold every cell."""

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell = super().parse_cell(element)
        is_missing = cell["value"] is None and element.get("t") != "str"
        cell["is_unevaluated"] = is_missing and element.find(FORMULA_TAG) is not None
        return cell


def read_sheets(path: Path, include_hidden: bool, max_bytes: int) -> list[Sheet]:
    """Return the visible sheets that have text. `include_hidden` keeps their hidden and struck-out cells."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        if unpacked_bytes <= max_bytes:
            # openpyxl warns about each feature that it would drop on saving.
            with warnings.catch_warnings(), path.open("rb") as file:
                warnings.filterwarnings("ignore", module="openpyxl")
                with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
                    visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                    sheets = [_read_sheet(sheet, include_hidden) for sheet in visible_sheets]
            return [sheet for sheet in sheets if sheet.rows]
    except PermissionError:
        raise
    except Exception as error:  # A damaged file raises zlib, XML, key, index and type errors.
        raise ValueError(
            f"{path} is not an Excel workbook that can be read ({error}). Save it again as .xlsx, without a password."
        ) from error
    raise ValueError(f"{path} is over {max_bytes >> 20} MB when unpacked. Split it, or save it as Parquet.")


def _read_sheet(worksheet: ReadOnlyWorksheet, include_hidden: bool) -> Sheet:
    @cache
    def get_format(style_id: int) -> str:
        cell = ReadOnlyCell(worksheet, 1, 1, None, style_id=style_id)
        if cell.font.strike and not include_hidden:
            return ";;;"
        return BUILTIN_FORMAT_OVERRIDES.get(cell.style_array.numFmtId) or cell.number_format

    texts: SparseCells = {}
    unevaluated_cells = []
    epoch = worksheet.parent.epoch
    with worksheet._get_source() as source:
        parser = _SheetParser(source, worksheet._shared_strings, data_only=True)
        for line, cells in parser.parse():
            for cell in cells:
                if cell["is_unevaluated"]:
                    unevaluated_cells.append((line, cell["column"]))
                elif cell["value"] is not None:
                    text = _format_cell(cell["value"], get_format(cell["style_id"] or 0), epoch)
                    if not text and include_hidden:
                        text = _format_cell(cell["value"], "General", epoch)
                    if text.strip():
                        texts.setdefault(line, {})[cell["column"]] = text

    hidden_lines = {int(line) for line, row in parser.row_dimensions.items() if _is_hidden(row, "ht")}
    hidden_columns = {
        column
        for span in parser.column_dimensions.values()
        if _is_hidden(span, "width")
        for column in range(int(span["min"]), int(span.get("max", span["min"])) + 1)
    }
    lines = sorted(texts.keys() if include_hidden else texts.keys() - hidden_lines)
    used_columns = {column for row in texts.values() for column in row} | {column for _, column in unevaluated_cells}
    columns = sorted(used_columns if include_hidden else used_columns - hidden_columns)
    _fill_merged_cells(texts, parser.merged_cells.mergeCell if parser.merged_cells else (), lines, columns)

    rows = [GridRow(line, [texts[line].get(column) for column in columns]) for line in lines]
    rows = [row for row in rows if any(row.cells)]
    column_indices = {column: index for index, column in enumerate(columns)}
    formulas = {
        column_indices[column]: line for line, column in reversed(unevaluated_cells) if column in column_indices
    }
    return Sheet(worksheet.title, rows, sum(row.line in hidden_lines for row in rows), formulas)


def _format_cell(value: str | float | date | time | timedelta, code: str, epoch: datetime) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return format_value(unescape(value), code)  # Control characters are stored as _x000D_.
    number = value if isinstance(value, int | float) else to_excel(value, epoch)
    if code.lower() in DEFAULT_DATETIME_FORMATS and number % 1 == 0:
        code = "yyyy-mm-dd"
    return format_value(number, code, epoch)


def _is_hidden(attributes: dict[str, str], size_name: str) -> bool:
    return attributes.get("hidden") in ("1", "true") or float(attributes.get(size_name, 1)) == 0


def _fill_merged_cells(texts: SparseCells, ranges: Iterable[CellRange], lines: list[int], columns: list[int]) -> None:
    """Copy the text of each merged range to the `lines` and `columns` within it, which are sorted."""

    def select_between(numbers: list[int], first: int, last: int) -> list[int]:
        return numbers[bisect.bisect_left(numbers, first) : bisect.bisect_right(numbers, last)]

    for cell_range in ranges:
        text = texts.get(cell_range.min_row, {}).get(cell_range.min_col, "")
        for line in select_between(lines, cell_range.min_row, cell_range.max_row):
            for column in select_between(columns, cell_range.min_col, cell_range.max_col):
                texts[line][column] = text
                text = MergedText(text)
