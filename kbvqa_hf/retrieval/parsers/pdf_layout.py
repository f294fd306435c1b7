"""Recovering lines and tables from the positions of the words on a PDF page."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from pdfplumber.page import Page
from pdfplumber.table import Table

from kbvqa_hf.utils.table_headers import MergedText

if TYPE_CHECKING:
    from spellchecker import SpellChecker

COLUMN_GAP = 0.9
"""The horizontal distance between two cells, as a multiple of the font size."""
MAX_CELL_LINES = 5

_LIST_MARKER = re.compile(r"[^\w\s]|[\ue000-\uf8ff]|\(cid:\d+\)|\(?(?:\d{1,2}(?:\.\d+)*|[a-z])[.)]")

type Interval = tuple[float, float]


@dataclass
class Span:
    """Consecutive words on one line, without a gap as wide as that between columns."""

    text: str
    left: float
    right: float
    top: float
    bottom: float
    font_size: float
    is_bold: bool


@dataclass
class PageTable:
    rows: list[list[str | None]]
    columns: list[Interval]
    top: float
    bottom: float


def extract_layout(page: Page) -> list[Span | PageTable]:
    """Return the tables of `page` and the text outside them, in the order of the page's content stream."""
    words = page.extract_words(use_text_flow=True, return_chars=True, x_tolerance_ratio=0.15)
    tables = [table for table in page.find_tables() if _is_ruled_table(table)]
    elements: list[Span | PageTable] = []
    pending_words: list[dict[str, Any]] = []
    seen_tables: list[Table] = []
    for word in words:
        x, y = (word["x0"] + word["x1"]) / 2, (word["top"] + word["bottom"]) / 2
        table = next((t for t in tables if t.bbox[0] <= x <= t.bbox[2] and t.bbox[1] <= y <= t.bbox[3]), None)
        if table is None:
            pending_words.append(word)
        elif table not in seen_tables:
            elements += *_find_aligned_tables(_join_words(pending_words)), _read_ruled_table(table)
            pending_words = []
            seen_tables.append(table)
    return elements + list(_find_aligned_tables(_join_words(pending_words)))


def join_lines(lines: Iterable[str], separator: str = " ") -> str:
    """Join lines, restoring the words that are hyphenated across them.

    >>> join_lines(["a new um-", "brella, gluten-", "free"])
    'a new umbrella, gluten-free'
    """
    parts: list[str] = []
    for line in lines:
        head = re.search(r"(\w*)([-\u2010\xad])$", parts[-1][-50:]) if parts else None
        tail = re.match(r"\w+", line)
        if not (head and head[1] and tail):
            parts.append(line)
            continue
        dictionary = _load_dictionary()
        is_compound = head[1] in dictionary and tail[0] in dictionary and head[1] + tail[0] not in dictionary
        keeps_hyphen = head[2] != "\xad" and (is_compound or not (head[1].isalpha() and tail[0][0].islower()))
        parts[-1] = (parts[-1] if keeps_hyphen else parts[-1][:-1]) + line
    return separator.join(parts)


@cache
def _load_dictionary() -> SpellChecker:
    from spellchecker import SpellChecker

    return SpellChecker()


def _is_ruled_table(table: Table) -> bool:
    return len(table.rows) > 1 and len(table.columns) > 1


def _read_ruled_table(table: Table) -> PageTable:
    lefts, tops = sorted({cell[0] for cell in table.cells}), sorted({cell[1] for cell in table.cells})
    rows: list[list[str | None]] = [[None] * len(lefts) for _ in tops]
    for row, texts in zip(table.rows, table.extract(x_tolerance_ratio=0.15), strict=True):
        for box, raw_text in zip(row.cells, texts, strict=True):
            if box is None or not raw_text:
                continue
            text = join_lines(raw_text.splitlines())
            for row_index in (index for index, top in enumerate(tops) if box[1] <= top < box[3]):
                for column_index in (index for index, left in enumerate(lefts) if box[0] <= left < box[2]):
                    rows[row_index][column_index], text = text, MergedText(text)
    return PageTable(rows, list(zip(lefts, [*lefts[1:], table.bbox[2]], strict=True)), table.bbox[1], table.bbox[3])


def _join_words(words: Iterable[dict[str, Any]]) -> list[Span]:
    spans: list[Span] = []
    for word in words:
        character = word["chars"][0]
        is_bold = "bold" in character["fontname"].lower()
        span = Span(word["text"], word["x0"], word["x1"], word["top"], word["bottom"], character["size"], is_bold)
        if not spans or not _is_on_same_line(last := spans[-1], span) or span.left < last.left:
            spans.append(span)
        elif _LIST_MARKER.fullmatch(last.text) and (len(spans) == 1 or not _is_on_same_line(spans[-2], last)):
            is_bullet = last.text[-1] not in ".)" or last.text.startswith("(cid")
            marker = "•" if is_bullet and span.left - last.right > 0.4 * span.font_size else last.text
            span.text, span.left = f"{marker} {span.text}", last.left
            spans[-1] = span
        elif span.left - last.right > COLUMN_GAP * span.font_size:
            spans.append(span)
        else:
            last.text, last.right, last.is_bold = f"{last.text} {span.text}", span.right, last.is_bold and is_bold
    return spans


def _is_on_same_line(first: Span, second: Span) -> bool:
    return first.top < (second.top + second.bottom) / 2 < first.bottom


def _group_rows(spans: Iterable[Span]) -> list[list[Span]]:
    """Group spans that are side by side. A wrapped cell is drawn completely before the cell to its right."""
    rows: list[list[Span]] = []
    for span in spans:
        for index in range(max(0, len(rows) - MAX_CELL_LINES), len(rows)):
            candidates = [other for row in rows[index:] for other in row]
            is_level = rows[index][0].top - span.font_size < span.top < max(other.bottom for other in rows[index]) - 1
            if is_level and all(other.right < span.left for other in candidates):
                rows[index:] = [[*candidates, span]]
                break
        else:
            rows.append([span])
    return rows


def _find_columns(spans: Iterable[Span]) -> list[Interval]:
    """Return the horizontal intervals that the spans cover."""
    columns: list[Interval] = []
    for span in sorted(spans, key=lambda span: span.left):
        if columns and span.left <= columns[-1][1]:
            columns[-1] = columns[-1][0], max(columns[-1][1], span.right)
        else:
            columns.append((span.left, span.right))
    return columns


def _find_aligned_tables(spans: Sequence[Span]) -> Iterator[Span | PageTable]:
    """Yield a table for each run of rows whose cells are aligned in columns, and the other spans unchanged."""
    run: list[list[Span]] = []

    def flush_run() -> Iterator[Span | PageTable]:
        table = _build_aligned_table(run) if len(run) > 1 else None
        yield from [table] if table else (span for row in run for span in row)
        run.clear()

    for row in _group_rows(spans):
        first = row[0]
        gap = first.top - max(span.bottom for span in run[-1]) if run else 0
        if run and not -MAX_CELL_LINES < gap / max(first.font_size, 1) < 4:
            yield from flush_run()
        if len(_find_columns(row)) > 1:
            run.append(row)
        elif run and gap < 0.6 * first.font_size and first.left > _find_columns(run[0])[0][1]:
            run[-1] += row  # The last cell of the row wraps.
        else:
            yield from flush_run()
            yield from row
    yield from flush_run()


def _build_aligned_table(rows: list[list[Span]]) -> PageTable | None:
    row_columns = [_find_columns(row) for row in rows]
    columns = max(row_columns, key=len)
    # The wide spaces of justified text do not line up, so they leave no empty band through all of its lines.
    if len(_find_columns(span for row in rows for span in row)) < len(columns) or len(rows) + len(columns) < 5:
        return None

    def find_column_index(span: Span) -> int:
        overlaps = [min(right, span.right) - max(left, span.left) for left, right in columns]
        return overlaps.index(max(overlaps))

    texts: list[list[str | None]] = []
    for row in rows:
        cells: list[list[str]] = [[] for _ in columns]
        for span in row:
            cells[find_column_index(span)].append(span.text)
        texts.append([join_lines(lines) or None for lines in cells])
    return PageTable(texts, columns, rows[0][0].top, max(span.bottom for span in rows[-1]))
