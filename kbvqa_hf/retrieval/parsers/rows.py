"""Table rows, from any file type or from memory, as blocks."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any

from kbvqa_hf.retrieval.chunking import normalize_text
from kbvqa_hf.retrieval.parsers.blocks import Block
from kbvqa_hf.retrieval.reference_images import find_image_columns, split_image_cell
from kbvqa_hf.utils.table_headers import GridRow, Header, MergedText, is_number_or_date
from kbvqa_hf.utils.tables import Table, TableRow, build_table, is_empty

MIN_EMBEDDING_LENGTH = 17


def parse_row(position: int, cells: Mapping[str, Any], image_columns: Collection[str]) -> Block:
    """Return the block of a row, with the cells of `image_columns` as its unresolved images."""
    fields = {
        normalize_text(column): format_cell(cell) for column, cell in cells.items() if column not in image_columns
    }
    images = [image for column, cell in cells.items() if column in image_columns for image in split_image_cell(cell)]
    return Block(position, fields=fields, is_item=True, images=images)


def parse_table(table: Table) -> list[Block]:
    """Return a block for each row. The rows of a table that has no header become text."""
    rows = list(table)
    if table.header_line and _is_data_row(table.columns, rows):
        blocks = [parse_text_row(table.header_line, table.columns)]
        return blocks + [parse_text_row(row.line, list(row.cells.values())) for row in rows]
    image_columns = find_image_columns(row.cells for row in rows)
    return [parse_row(row.line, row.cells, image_columns) for row in rows]


def _is_data_row(cells: Sequence[str], rows_below: Sequence[TableRow]) -> bool:
    """Return whether the supposed header is a single cell, a label with its value, or a row like those below it."""
    if len(cells) == 1:
        return not rows_below
    if len(cells) == 2:
        return is_number_or_date(cells[1]) or (cells[0].endswith(":") and not cells[1].endswith(":"))
    numbers = list(filter(is_number_or_date, cells))  # Several numbers or dates may be the names of a series.
    return len(numbers) == 1 and all(is_number_or_date(row.cells[numbers[0]] or "0") for row in rows_below)


def parse_grid(rows: Sequence[GridRow], header: Header | None = None) -> list[Block]:
    """Return the blocks of a table within a document. Its titles, or a header without rows, become text."""
    table = build_table(Path(), rows, header=header)
    blocks = parse_table(table)
    return [parse_text_row(line, cells) for line, cells in rows if line < table.header_line or not blocks] + blocks


def parse_text_row(position: int, cells: Sequence[str | None]) -> Block:
    """Return a row that has no header as text: `label: value`, or its cells in sequence."""
    texts = [normalize_text(cell) for cell in cells if cell and type(cell) is not MergedText]
    return Block(position, f"{texts[0].rstrip(':')}: {texts[1]}" if len(texts) == 2 else "; ".join(texts))


def format_cell(cell: Any) -> str:
    """Return a cell as text. Bytes and embeddings are empty.

    >>> format_cell({"color": ["blue", "white"], "height": 0.1 + 0.2})
    'color blue, white, height 0.3'
    """
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if is_empty(cell) or isinstance(cell, bytes):
        return ""
    if isinstance(cell, Mapping):
        return ", ".join(f"{name} {text}" for name, value in cell.items() if (text := format_cell(value)))
    if isinstance(cell, list | tuple):
        is_embedding = len(cell) >= MIN_EMBEDDING_LENGTH and isinstance(cell[0], float)
        return "" if is_embedding else ", ".join(filter(None, map(format_cell, cell)))
    if isinstance(cell, datetime) and cell.time() == time():  # Data frames store a date as its midnight.
        return str(cell.date())
    return f"{cell:.15g}" if isinstance(cell, float) else normalize_text(str(cell))
