"""The blocks that every parser produces, and their conversion to passages."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from kbvqa_hf.retrieval.chunking import MAX_PASSAGE_CHARACTERS, normalize_text, split_row, split_text
from kbvqa_hf.schema import ImageSource, Passage

type Unit = Literal["line", "page", "paragraph", "row", "item"]


@dataclass(slots=True)
class Block:
    """A heading, a paragraph, a table row, or images without text."""

    position: int
    """The number of its line, page, paragraph or row."""
    text: str = ""
    heading_level: int = 0
    """1 or more for a heading."""
    fields: dict[str, str] = field(default_factory=dict)
    """A table row's cells, in place of `text`."""
    prefix: str = ""
    """The text that introduces a list item."""
    is_item: bool = False
    """Whether it is a table row or part of a list item, whose images illustrate nothing else."""
    images: Sequence[Any] = ()


@dataclass
class _Section:
    heading: Block
    ancestors: list[_Section]
    blocks: list[Block] = field(default_factory=list)
    images: Sequence[ImageSource] = ()
    has_subsections: bool = False
    has_illustrated_subsections: bool = False


def create_passages(blocks: Sequence[Block], source: str, unit: Unit, table_name: str = "") -> Iterator[Passage]:
    """Yield the passages of a document's `blocks`, whose images are resolved. `unit` names their positions."""
    locate_row = _create_row_locator(blocks, unit)
    for section in _build_sections(blocks):
        sections = [*section.ancestors, section]
        headings = tuple(title for item in sections if (title := normalize_text(item.heading.text)))
        # An image above illustrated subsections, such as a logo, does not show the subsections that have none.
        section_images = section.images or next(
            (item.images for item in section.ancestors[::-1] if item.images and not item.has_illustrated_subsections),
            (),
        )
        content = [block for block in section.blocks if block.text or block.fields]
        titles = headings
        if not content and not section.has_subsections:  # The heading is all that the section says.
            content, titles = [section.heading], headings[:-1]
        heading_prefix = f"{' / '.join(titles)[-MAX_PASSAGE_CHARACTERS:]}: " if titles else ""
        has_illustrated_items = any(block.is_item and block.images for block in content)
        for block in content:
            images = tuple(block.images or (() if block.is_item and has_illustrated_items else section_images))
            prefix = heading_prefix + block.prefix
            if block.fields:
                location = f"{table_name}, {locate_row(block)}" if table_name else locate_row(block)
                chunks = [(location, text) for text in split_row(block.fields)]
            else:
                chunks = [
                    (_format_location(unit, block.position + (line - 1 if unit == "line" else 0), table_name), text)
                    for line, text in split_text(block.text)
                ]
            for location, text in chunks:
                yield Passage(prefix + text, source, location, fields=block.fields, headings=headings, images=images)


def _format_location(unit: Unit, position: int, table_name: str = "") -> str:
    location = "" if unit == "item" else f"{unit} {position}"
    return f"{table_name}, {location}" if table_name else location


def _create_row_locator(blocks: Sequence[Block], unit: Unit) -> Callable[[Block], str]:
    """Return a function that gives each row, in order, a unique location. Rows on one page or line are numbered."""
    block_counts = Counter(block.position for block in blocks)
    row_counts = Counter[int]()

    def locate_row(block: Block) -> str:
        location = _format_location(unit, block.position)
        if block_counts[block.position] == 1:
            return location
        row_counts[block.position] += 1
        return f"{location}, row {row_counts[block.position]}"

    return locate_row


def _build_sections(blocks: Sequence[Block]) -> list[_Section]:
    sections = [_Section(Block(0), [])]
    for block in blocks:
        if not block.heading_level:
            sections[-1].blocks.append(block)
            continue
        candidates = [*sections[-1].ancestors, sections[-1]]
        ancestors = [item for item in candidates if 0 < item.heading.heading_level < block.heading_level]
        sections.append(_Section(block, ancestors))
    for section in sections:
        section.images = [*section.heading.images, *_assign_images(section.blocks)]
        section.heading.images = ()
        for ancestor in section.ancestors:
            ancestor.has_subsections = True
            ancestor.has_illustrated_subsections |= bool(section.images)
    return sections


def _assign_images(blocks: list[Block]) -> list[ImageSource]:
    """Leave each image on the blocks that it illustrates, and return those that illustrate the whole section."""
    paragraphs = [block for block in blocks if block.images and block.text and not block.is_item]
    section_images = []
    if len(paragraphs) == 1:  # With several, each has its own subject.
        section_images, paragraphs[0].images = list(paragraphs[0].images), ()

    runs = [list(run) for _, run in groupby(blocks, lambda block: bool(block.text or block.fields))]
    image_indices = [index for index, run in enumerate(runs) if not (run[0].text or run[0].fields)]
    # In a gallery, images alternate with equally long descriptions, which follow them unless an image comes last.
    offset = -1 if image_indices and image_indices[-1] == len(runs) - 1 else 1
    descriptions = [runs[index + offset] if index + offset >= 0 else [] for index in image_indices]
    is_gallery = len(image_indices) > 1 and len(set(map(len, descriptions))) == 1
    for index, description in zip(image_indices, descriptions, strict=True):
        images = [image for block in runs[index] for image in block.images]
        if is_gallery:
            for block in description:
                block.images = [*block.images, *images]
        else:
            section_images += images
    return section_images
