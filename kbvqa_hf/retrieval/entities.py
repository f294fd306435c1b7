"""Grouping passages into entities, and describing the columns of tables."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from kbvqa_hf.retrieval.terms import humanize_header, tokenize
from kbvqa_hf.schema import ImageSource, Passage

NAME_HEADERS = ("name", "title", "product name", "item name", "common name", "product", "item")
ATTRIBUTE_WORDS = frozenset({
    "supplier", "vendor", "brand", "manufacturer", "maker", "owner", "artist", "author", "location", "shelf", "aisle",
    "room", "department", "status", "color", "colour", "country", "price", "date", "contact", "by",
})  # fmt: skip
"""A header with one of these is not that of the names, even in a table that has none."""
MAX_VALUE_WORDS = 10
"""A longer cell is prose, from which an answer has to be read."""
MAX_NAME_WORDS = 16
MAX_DESCRIPTION_CHARACTERS = 300
SAMPLE_SIZE = 1000

_WORD = re.compile(r"[^\W\d_]{3}")


@dataclass(frozen=True)
class Table:
    """The rows that have the same headers."""

    examples: Mapping[str, str]
    """A value of each column, by header. It is empty for an empty column."""
    name_header: str | None
    prose_headers: frozenset[str]

    def get_values(self, row: Passage) -> dict[str, str]:
        """Return the cells of `row` outside the prose columns."""
        return {header: cell for header, cell in row.fields.items() if header not in self.prose_headers}


@dataclass(slots=True)
class Entity:
    """An item that an image may show, with all that the documents say about it."""

    name: str
    passage_indices: list[int] = field(default_factory=list)
    images: list[ImageSource] = field(default_factory=list)
    description: str = ""
    """The name and the other words of its first row, which may say what it looks like: "Rex, beagle, brown"."""


def describe_tables(passages: Sequence[Passage]) -> dict[tuple[str, ...], Table]:
    """Return the tables among `passages`, by their headers."""
    rows_by_headers = defaultdict(list)
    for passage in passages:
        if passage.fields:
            rows_by_headers[tuple(passage.fields)].append(passage.fields)
    return {
        headers: _describe_table(rows[:: len(rows) // SAMPLE_SIZE + 1]) for headers, rows in rows_by_headers.items()
    }


def group_entities(
    passages: Sequence[Passage], tables: Mapping[tuple[str, ...], Table], subjects: Mapping[int, Sequence[str]]
) -> list[Entity]:
    """Return the entities in document order. Passages with one name are one entity, across tables and files.

    Args:
        passages: All passages.
        tables: The result of `describe_tables`.
        subjects: For each passage of prose, by index, the names of what it may be about.
    """
    # Reference images tell namesakes apart: two rows with other images and other values are two items.
    variants: dict[Hashable, set[Hashable]] = defaultdict(set)
    mentions = list(_iter_mentions(passages, tables, subjects))
    for _, _, key, variant in mentions:
        if variant:
            variants[key, variant[0]].add(variant)
    entities: dict[Hashable, Entity] = {}
    for index, name, key, variant in mentions:
        has_namesakes = variant and len(variants[key, variant[0]]) > 1
        entity = entities.setdefault((key, variant) if has_namesakes else key, Entity(name))
        if entity.passage_indices[-1:] != [index]:
            entity.passage_indices.append(index)
        entity.images += passages[index].images
    for entity in entities.values():
        entity.images = list(dict.fromkeys(entity.images))
        row = next((passages[index] for index in entity.passage_indices if passages[index].fields), None)
        cells = [cell for cell in row.fields.values() if _WORD.search(cell) and cell != entity.name] if row else []
        entity.description = ", ".join([entity.name, *cells])[:MAX_DESCRIPTION_CHARACTERS] if cells else ""
    return list(entities.values())


def get_name_key(name: str) -> tuple[str, ...]:
    """Return a key that ignores case, accents, punctuation, a leading article and a plural.

    >>> get_name_key("The Teddy-bears") == get_name_key("teddy bear")
    True
    """
    words = tokenize(name)
    if len(words) > 1 and words[0] == "the":
        del words[0]
    if words and len(words[-1]) > 3 and words[-1].isalpha():
        words[-1] = words[-1].removesuffix("s")
    return tuple(words) or (name,)


def _iter_mentions(
    passages: Sequence[Passage], tables: Mapping[tuple[str, ...], Table], subjects: Mapping[int, Sequence[str]]
) -> Iterator[tuple[int, str, Hashable, tuple[Hashable, ...]]]:
    """Yield a passage's index, an entity's name and key, and for an illustrated passage its table and its values."""
    for index, passage in enumerate(passages):
        if passage.fields:
            table = tables[headers := tuple(passage.fields)]
            name = passage.fields[table.name_header] if table.name_header else ""
            key = get_name_key(name) if name else (passage.source, passage.location)
            yield index, name, key, (headers, *table.get_values(passage).values()) if passage.images else ()
        elif passage.images:  # The images show one item, whatever else the text mentions.
            name = (passage.headings or subjects[index] or [""])[-1]
            yield index, name, get_name_key(name), ("prose", *passage.images)
        else:
            yield from ((index, name, get_name_key(name), ()) for name in subjects[index])


def _describe_table(rows: Sequence[Mapping[str, str]]) -> Table:
    columns = {header: [row[header] for row in rows if row[header]] for header in rows[0]}
    word_counts = {header: fmean([len(cell.split()) for cell in cells] or [0]) for header, cells in columns.items()}
    name_header = _find_name_header(
        {header: cells for header, cells in columns.items() if 0 < word_counts[header] <= MAX_NAME_WORDS}
    )
    prose_headers = {header for header, count in word_counts.items() if count > MAX_VALUE_WORDS} - {name_header}
    examples = {header: cells[0] if cells else "" for header, cells in columns.items()}
    return Table(examples, name_header, frozenset(prose_headers))


def _find_name_header(columns: Mapping[str, Sequence[str]]) -> str | None:
    """Return a header such as `name`, or else the first column of words, or else the first of codes."""
    headers = {humanize_header(header): header for header in reversed(list(columns))}
    for name in NAME_HEADERS:
        if name in headers:
            return headers[name]
    candidates = [header for label, header in reversed(headers.items()) if ATTRIBUTE_WORDS.isdisjoint(label.split())]
    counts = {
        header: len(set(columns[header])) for header in candidates if fmean(map(_is_words, columns[header])) > 0.5
    }
    # A category has far fewer distinct values than the names.
    names = (header for header, count in counts.items() if 2 * count > max(counts.values()))
    return next(names, next(iter(candidates), None))


def _is_words(cell: str) -> bool:
    """Return whether `cell` has a word without digits, as "Model 3" has and "SKU-3" has not."""
    return any(_WORD.search(word) and not any(map(str.isdigit, word)) for word in cell.split())
