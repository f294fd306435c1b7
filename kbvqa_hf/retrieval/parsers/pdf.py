"""PDF files as blocks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pdfplumber
from pdfminer.pdfdocument import PDFPasswordIncorrect

from kbvqa_hf.retrieval.chunking import SENTENCE_TERMINATORS
from kbvqa_hf.retrieval.parsers.blocks import Block
from kbvqa_hf.retrieval.parsers.pdf_layout import MAX_CELL_LINES, PageTable, Span, extract_layout, join_lines
from kbvqa_hf.retrieval.parsers.rows import parse_grid
from kbvqa_hf.utils.table_headers import GridRow

MARGIN_FRACTION = 0.09
"""The part of a page's height, at the top and the bottom, that holds running headers and footers."""
MAX_HEADING_CHARACTERS = 80


@dataclass(frozen=True)
class _PageLayout:
    number: int
    height: float
    elements: list[Span | PageTable]

    def get_body(self) -> list[Span | PageTable]:
        """Return the elements without the running header and footer."""
        top, bottom = MARGIN_FRACTION * self.height, (1 - MARGIN_FRACTION) * self.height
        return [item for item in self.elements if isinstance(item, PageTable) or top < item.bottom < bottom]


def parse_pdf(path: Path, on_skip: Callable[[str], None]) -> list[Block]:
    """Return the headings, paragraphs and table rows of a PDF, at their page numbers."""
    pages = _read_pages(path)
    blank_pages = [str(page.number) for page in pages if not page.elements]
    if len(blank_pages) == len(pages):
        raise ValueError("it has no readable text. If it is a scan, run OCR on it.")
    if blank_pages:
        on_skip(f"{path} has no readable text on page {', '.join(blank_pages)}.")

    styles = Counter[tuple[int, bool]]()
    for span in (item for page in pages for item in page.elements if isinstance(item, Span)):
        styles[round(span.font_size), span.is_bold] += len(span.text)
    body_style = max(styles, key=styles.__getitem__, default=(0, False))
    # A larger font is a higher level, and bold text of the body's size is the lowest.
    heading_styles = sorted((style for style in styles if style > (body_style[0], False)), reverse=True)
    heading_styles = [style for style in heading_styles if style != body_style]

    continued_rows = _join_continued_tables(pages)
    blocks: list[Block] = []
    for page in pages:
        for is_text, elements in groupby(page.elements, lambda element: isinstance(element, Span)):
            if is_text:
                spans = [element for element in elements if isinstance(element, Span)]
                blocks += _parse_text(spans, page.number, heading_styles)
                continue
            for table in elements:
                rows = [(number, cells) for number, cells in continued_rows[id(table)] if any(cells)]
                for block in parse_grid([GridRow(index, cells) for index, (_, cells) in enumerate(rows, 1)]):
                    block.position = rows[block.position - 1][0]
                    blocks.append(block)
    return blocks


def _read_pages(path: Path) -> list[_PageLayout]:
    pages = []
    try:
        with pdfplumber.open(path) as pdf:
            for page in pdf.pages:
                pages.append(_PageLayout(page.page_number, page.height, extract_layout(page)))
                page.close()  # This frees the page's cached objects.
    except PermissionError:
        raise
    except Exception as error:  # pdfminer raises key, type and other errors on a damaged file.
        if isinstance(error.__context__, PDFPasswordIncorrect):
            raise ValueError("it needs a password. Save a copy without one.") from None
        raise ValueError(f"it cannot be read as a PDF: {error}") from error
    return pages


def _join_continued_tables(pages: Sequence[_PageLayout]) -> dict[int, list[tuple[int, list[str | None]]]]:
    """Map the id of each table to its rows with their page numbers. A continued table's go to its first part."""
    rows_by_id = {}
    last_table, last_rows = None, list[tuple[int, list[str | None]]]()
    for page in pages:
        if last_table:
            _finish_split_row(last_table, page)
        for index, element in enumerate(page.get_body()):
            if not isinstance(element, PageTable):
                last_table = None
                continue
            rows_by_id[id(element)] = rows = [(page.number, cells) for cells in element.rows]
            if index == 0 and last_table and _has_same_columns(last_table, element):
                last_rows += rows
                rows_by_id[id(element)] = []
            else:
                last_rows = rows
            last_table = element
    return rows_by_id


def _finish_split_row(table: PageTable, page: _PageLayout) -> None:
    """Move the lines at the top of `page` that continue a cell of the last row of `table` into that cell."""
    cells = table.rows[-1]
    for span in page.get_body()[:MAX_CELL_LINES]:
        if not isinstance(span, Span):
            return
        column = next((index for index, (left, _) in enumerate(table.columns) if abs(left - span.left) < 1), 0)
        if column == 0 or not cells[column]:  # Ordinary text also starts at the first column.
            return
        cells[column] = join_lines([cells[column] or "", span.text])
        page.elements.remove(span)


def _has_same_columns(first: PageTable, second: PageTable) -> bool:
    """Return whether the columns are aligned at their left edges, their right edges or their centers."""
    return len(first.columns) == len(second.columns) and all(
        min(abs(left - other_left), abs(right - other_right), abs(left + right - other_left - other_right)) < 3
        for (left, right), (other_left, other_right) in zip(first.columns, second.columns, strict=True)
    )


def _parse_text(spans: Sequence[Span], page_number: int, heading_styles: list[tuple[int, bool]]) -> Iterator[Block]:
    """Yield a heading for each short line in one of `heading_styles`, and one block for the text between headings."""
    lines: list[Span] = []
    for span in spans:
        if lines and abs(span.bottom - lines[-1].bottom) < span.font_size / 2:
            last = lines[-1]
            is_bold = last.is_bold and span.is_bold
            lines[-1] = Span(
                f"{last.text} {span.text}", last.left, span.right, last.top, last.bottom, span.font_size, is_bold
            )
        else:
            lines.append(span)

    def get_heading_level(line: Span) -> int:
        style = round(line.font_size), line.is_bold
        is_title = len(line.text) <= MAX_HEADING_CHARACTERS and not line.text.endswith(SENTENCE_TERMINATORS)
        return heading_styles.index(style) + 1 if is_title and style in heading_styles else 0

    for level, group in groupby(lines, get_heading_level):
        run = list(group)
        if level and len(run) <= 2:
            yield Block(page_number, join_lines(line.text for line in run), level)
            continue
        gaps = [line.top - previous.bottom for previous, line in zip(run, run[1:], strict=False)]  # noqa: RUF007
        line_gap = min((gap for gap in gaps if gap > -run[0].font_size / 2), default=0)
        texts = [run[0].text]
        for gap, line in zip(gaps, run[1:], strict=True):
            texts += ["", line.text] if gap > line_gap + line.font_size / 2 else [line.text]
        yield Block(page_number, join_lines(texts, "\n"))
