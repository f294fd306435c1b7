"""The visible content of HTML as blocks. Markdown and Word documents are converted to HTML first."""

import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

import lxml.html
from lxml.html import HtmlElement

from kbvqa_hf.retrieval.chunking import MAX_PASSAGE_CHARACTERS, normalize_text
from kbvqa_hf.retrieval.parsers.blocks import Block
from kbvqa_hf.retrieval.parsers.rows import parse_grid, parse_text_row
from kbvqa_hf.retrieval.reference_images import is_image_name
from kbvqa_hf.utils.image_sources import is_inline_image, is_url
from kbvqa_hf.utils.table_headers import GridRow, Header, MergedText

POSITION_ATTRIBUTE = "data-kbvqa-position"
HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCK_TAGS = {
    *HEADING_TAGS, "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div",
    "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "ol",
    "p", "pre", "section", "summary", "table", "tbody", "td", "tfoot", "th", "thead", "tr", "ul",
}  # fmt: skip
EXCLUDED_TAGS = {
    "head", "title", "script", "style", "template", "noscript", "svg", "iframe", "select", "nav", "del", "s", "strike",
}  # fmt: skip
MAX_COLUMN_SPAN = 100

_EXCLUDED_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*(?:hidden|collapse)|line-through", re.IGNORECASE)


def parse_html(text: str, number_blocks: bool = False) -> list[Block]:
    """Return the blocks of `text`. Their positions are line numbers or, with `number_blocks`, count the blocks."""
    parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # libxml2 drops what follows these closing tags, which browsers display.
    text = re.sub(r"</(?:body|html)\s*>", "", text, flags=re.IGNORECASE)
    root = lxml.etree.fromstring(text.encode(errors="replace"), parser)
    if root is None:
        return []
    if errors := parser.error_log.filter_from_fatals():
        raise ValueError(f"the HTML cannot be parsed: {errors[0].message}")
    if number_blocks:
        elements = root.xpath("//tr | //li | //h1 | //h2 | //h3 | //h4 | //h5 | //h6 | //p[not(ancestor::tr)]")
        for number, element in enumerate(elements, 1):
            element.set(POSITION_ATTRIBUTE, str(number))
    _remove_excluded_elements(root)
    _move_card_images(root)
    try:
        return _parse_container(root, prefix="")
    except RecursionError:
        raise ValueError("the HTML is nested too deeply.") from None


def _remove_excluded_elements(root: HtmlElement) -> None:
    """Remove what is hidden, struck out or not content. Of style sheets, only rules for one class or id apply."""
    selectors: set[str] = set()
    for style in root.iter("style"):
        depth = 0
        for rule in re.sub(r"/\*.*?(?:\*/|$)", "", style.text or "", flags=re.DOTALL).split("}"):
            selector, _, declarations = rule.partition("{")
            if depth == 0 and "{" not in declarations and _EXCLUDED_STYLE.search(declarations):  # Not in @media.
                selectors.update(map(str.strip, selector.split(",")))
            depth = max(0, depth + rule.count("{") - 1)
    for element in list(root.iterdescendants()):
        names = [f".{name}" for name in element.get("class", "").split()] + [f"#{element.get('id')}"]
        is_excluded = element.tag in EXCLUDED_TAGS or "hidden" in element.attrib
        has_rule = not selectors.isdisjoint([*names, *(f"{element.tag}{name}" for name in names)])
        if is_excluded or has_rule or _EXCLUDED_STYLE.search(element.get("style", "")):
            element.drop_tree()


def _move_card_images(root: HtmlElement) -> None:
    """In an element with one heading, such as a product card, move the images above the heading into it."""
    headings = list(root.iter(*HEADING_TAGS))
    heading_counts = Counter(ancestor for heading in headings for ancestor in heading.iterancestors())
    for heading in headings:
        element = heading
        while (parent := element.getparent()).tag not in ("body", "html") and heading_counts[parent] == 1:
            for image in [image for sibling in element.itersiblings(preceding=True) for image in sibling.iter("img")]:
                heading.append(lxml.html.Element("img", dict(image.attrib)))
                image.drop_tree()
            element = parent


def _get_position(element: HtmlElement) -> int:
    for candidate in (element, *element.iterancestors()):
        if (position := candidate.get(POSITION_ATTRIBUTE, "")).isdecimal():
            return int(position)
    return element.sourceline or 1


def _collapse_spaces(text: str | None) -> str:
    return re.sub(r"\s+", " ", text or "")


def _get_text(element: HtmlElement) -> str:
    """Return the text within `element`, with a line break only where a browser forces one."""
    if element.tag == "pre":
        return element.text_content()
    if element.tag == "br":
        return "\n"
    if element.tag == "input" and element.get("type") == "checkbox":
        return "[x] " if "checked" in element.attrib else "[ ] "
    parts = [_collapse_spaces(element.text)]
    for child in element:
        padding = " " if child.tag in BLOCK_TAGS else ""
        parts += padding, _get_text(child), padding, _collapse_spaces(child.tail)
    text = "".join(parts)
    return f"^{text}" if element.tag == "sup" and text.isdigit() else text  # 10^3 is not 103.


def _get_images(element: HtmlElement) -> list[str]:
    """Return the paths and URLs of the images in `element`, except vector graphics, which cannot be decoded."""
    sources = []
    for image in element.iter("img"):
        source = (image.get("data-src") or image.get("src", "")).strip()  # Lazy loaders put a placeholder in `src`.
        source = f"https:{source}" if source.startswith("//") else source
        path = re.split(r"[?#]", source)[0]
        if source and not path.lower().endswith(".svg") and not re.match(r"data:image/(?:svg|x-[ew]mf)", source):
            is_path = not (is_url(source) or is_inline_image(source))
            sources.append(unquote(path).removeprefix("file://") if is_path else source)
    return sources


def _contains_blocks(element: HtmlElement) -> bool:
    return next(element.iter(*BLOCK_TAGS), None) is not None


def _parse_container(element: HtmlElement, prefix: str) -> list[Block]:
    blocks: list[Block] = []
    parts, images, position = [_collapse_spaces(element.text)], list[str](), _get_position(element)
    term = ""

    def flush_paragraph() -> None:
        text = "".join(parts).strip()
        if images and is_image_name(text) and len(text.split()) <= 2:  # "Photo:" only labels the image.
            text = ""
        if text or images:
            blocks.append(Block(position, text, prefix=prefix, images=list(images)))
        parts.clear()
        images.clear()

    for child in element:
        if not _contains_blocks(child):
            parts.append(_get_text(child))
            images += _get_images(child)
        else:
            flush_paragraph()
            position = _get_position(child)
            child_prefix = prefix
            if child.tag == "dd" and term:
                child_prefix = _extend_prefix(prefix, term)
            elif child.tag in ("ul", "ol", "blockquote") and blocks and not blocks[-1].heading_level:
                previous = blocks[-1]
                if previous.text and not previous.is_item and (previous.text.endswith(":") or element.tag == "li"):
                    child_prefix = _extend_prefix(prefix, previous.text)
            if child.tag == "dt":
                term = _get_text(child)
            else:
                blocks += _parse_block(child, child_prefix)
        parts.append(_collapse_spaces(child.tail))
    flush_paragraph()
    return blocks


def _extend_prefix(prefix: str, text: str) -> str:
    return f"{prefix}{normalize_text(text).rstrip(':')}: "[-MAX_PASSAGE_CHARACTERS:]


def _parse_block(element: HtmlElement, prefix: str) -> list[Block]:
    position = _get_position(element)
    if element.tag in HEADING_TAGS:
        text = normalize_text(_get_text(element))
        return [Block(position, text, int(element.tag[1]) if text else 0, images=_get_images(element))]
    if element.tag == "pre":
        return [Block(position, _get_text(element), prefix=prefix)]
    if element.tag == "table" and (blocks := _parse_table(element)):
        return blocks
    blocks = _parse_container(element, prefix)
    own_blocks = [block for block in blocks if not block.is_item]
    if element.tag != "li" or any(block.heading_level for block in blocks) or not any(b.text for b in own_blocks):
        return blocks
    images = [image for block in own_blocks for image in block.images]
    for block in blocks:
        block.images = block.images if block.is_item and block.images else images
        block.is_item = True
    return [block for block in blocks if block.text or block.fields]


def _parse_table(table: HtmlElement) -> list[Block]:
    """Return a table's caption and rows, or nothing if the table only lays out the page."""
    row_elements = table.xpath("./tr | ./thead/tr | ./tbody/tr | ./tfoot/tr")
    has_headings = any(cell.find("p") is not None for cell in table.xpath(".//td[h1 or h2 or h3]"))
    if table.get("role") == "presentation" or table.find(".//table") is not None or has_headings:
        return []
    grid = list(_expand_spans(row_elements))
    width = max((max(row, default=0) + 1 for row in grid), default=0)
    if width < 2:
        return []
    texts = {cell: normalize_text(_get_text(cell)) for cell in table.iter("td", "th")}
    images = {cell: _get_images(cell) for cell in texts}
    columns = []
    for column in range(width):  # A column that holds mostly images is not a field.
        cells = [row[column] for row in grid[1:] if column in row]
        text_count = sum(bool(texts[cell]) for cell in cells)
        if sum(bool(images[cell]) and not texts[cell] for cell in cells) < max(text_count, 1):
            columns.append(column)

    rows, seen_cells = [], set[HtmlElement | None]([None])
    for index, row in enumerate(grid, 1):
        row_texts = []
        for cell in map(row.get, columns):
            text = texts.get(cell) or None
            row_texts.append(MergedText(text) if text and cell in seen_cells else text)
            seen_cells.add(cell)
        if any(row_texts):
            rows.append(GridRow(index, row_texts))

    def is_header_row(index: int) -> bool:
        cells = {cell for cell in grid[index].values() if texts[cell]}
        return len(cells) > 1 and all(cell.tag == "th" for cell in cells)

    header_count = sum(map(is_header_row, range(min(2, len(grid)))))
    if width == 2 and not header_count and all(row.get(0) is not None and row[0].tag == "th" for row in grid[1:]):
        blocks = [parse_text_row(line, cells) for line, cells in rows]
    elif rows and is_header_row(0) and header_count == 1:
        blocks = parse_grid(rows, Header(0, 1, {index: name for index, name in enumerate(rows[0].cells) if name}, {}))
    else:
        blocks = parse_grid(rows)

    unassigned_images = {index: row for index, row in enumerate(grid, 1) if any(map(images.get, row.values()))}
    for block in blocks:
        row = unassigned_images.pop(block.position, {}) if block.fields else {}
        block.images = [*block.images, *(image for cell in dict.fromkeys(row.values()) for image in images[cell])]
        block.position = _get_position(row_elements[block.position - 1])
    other_images = [
        image for row in unassigned_images.values() for cell in set(row.values()) for image in images[cell]
    ]
    captions = [Block(_get_position(caption), _get_text(caption).strip()) for caption in table.iterchildren("caption")]
    return [*captions, Block(_get_position(table), images=other_images), *blocks] if blocks else []


def _expand_spans(row_elements: list[HtmlElement]) -> Iterator[dict[int, HtmlElement]]:
    """Yield each row as a map from column index to the cell that covers it."""

    def get_span(cell: HtmlElement, name: str) -> int:
        span = cell.get(name, "").strip()[:6]
        return max(int(span), 1) if span.isdecimal() else 1

    open_cells: dict[int, tuple[HtmlElement, int]] = {}  # With the index of the first row after each.
    for row_index, row_element in enumerate(row_elements):
        open_cells = {column: (cell, end) for column, (cell, end) in open_cells.items() if end > row_index}
        column = 0
        for cell in row_element.iterchildren("td", "th"):
            for _ in range(min(get_span(cell, "colspan"), MAX_COLUMN_SPAN)):
                while column in open_cells:
                    column += 1
                open_cells[column] = cell, row_index + get_span(cell, "rowspan")
        yield {column: open_cells[column][0] for column in sorted(open_cells)}
