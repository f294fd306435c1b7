"""Splitting prose and table rows into passages that are each understandable alone."""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

MAX_PASSAGE_CHARACTERS = 400
"""Short, so that a passage is about one item and several fit in a prompt. Headings are added to this."""
MIN_WRAPPED_LINE_CHARACTERS = 50
MAX_RECORD_ATTRIBUTES = 12
SENTENCE_TERMINATORS = (".", "!", "?", "。")

_BULLET = re.compile(r"\s*(?:[-*•]|\d+[.)])\s")
_ANAPHORA = re.compile(r"\s*(?:It|Its|They|Their|He|His|She|Her|This|These)\b")
_SENTENCE_END = re.compile(r"(?<=[a-z\d)]{3}[.!?])\s+|(?<=。)|\n")  # Three characters, so not after "Dr." or "St."
_LABEL = re.compile(r"(\S{1,30}?(?: \S{1,30}?){0,3}?)(?:: |\t| [-\u2013\u2014=|] )")
_NAME_LABELS = {"name", "title", "item", "product"}


class Chunk(NamedTuple):
    line: int
    """The line on which the text starts, counted from 1."""
    text: str


def normalize_text(text: str) -> str:
    """Return `text` in NFC, on one line, without soft hyphens and unpaired surrogates."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.encode(errors="replace").decode()).replace("\xad", "")
    return " ".join(text.split())


def split_text(text: str) -> Iterator[Chunk]:
    """Split at empty lines, before bullets, where a sentence ends with its line, and between the lines of a list.

    >>> [chunk.text for chunk in split_text("Kites hang in\\nthe hall.\\n\\ncat: Dr Okafor\\ndog: Ms Chen")]
    ['Kites hang in the hall.', 'cat: Dr Okafor', 'dog: Ms Chen']
    """
    paragraphs = list(_split_paragraphs(text))
    label_counts = Counter(_get_label(line.text) for paragraph in paragraphs for line in paragraph)
    for paragraph in paragraphs:
        for lines in _split_entries(paragraph, label_counts):
            line_number = lines[0].line
            for packed in _pack_parts(_split_sentences(line.text for line in lines), " "):
                yield Chunk(line_number, normalize_text(packed))
                line_number += packed.count("\n")


def split_row(fields: Mapping[str, str]) -> Iterator[str]:
    """Yield the cells after their headers. Each chunk of a long row starts with the first two short cells."""
    cells = {header: text for header, text in fields.items() if text}
    parts = [f"{header}: {text}" for header, text in cells.items()]
    if sum(map(len, parts)) <= MAX_PASSAGE_CHARACTERS:
        yield from _pack_parts(["; ".join(parts)], "")
        return
    key_headers = [header for header, text in cells.items() if len(text) < MAX_PASSAGE_CHARACTERS / 4][:2]
    key_parts = [f"{header}: {cells.pop(header)}" for header in key_headers]
    other_parts = (
        f"{header}: {normalize_text(packed)}"
        for header, text in cells.items()
        for packed in _pack_parts(_split_sentences([text]), " ")
    )
    for packed in list(_pack_parts(other_parts, "; ")) or [""]:
        yield "; ".join(filter(None, [*key_parts, packed]))


def _split_paragraphs(text: str) -> Iterator[list[Chunk]]:
    lines: list[Chunk] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        if lines and (not line.strip() or _BULLET.match(line)):
            yield lines
            lines = []
        if line.strip():
            lines.append(Chunk(number, line.strip()))


def _get_label(line: str) -> str:
    """Return the label of a line such as `shelf: 4C`, or an empty string."""
    match = _LABEL.match(line)
    return match[1].casefold() if match else ""


def _split_entries(lines: list[Chunk], label_counts: Counter[str]) -> Iterator[Sequence[Chunk]]:
    """Split a paragraph into the runs of lines that belong together."""
    labels = [_get_label(line.text) for line in lines]
    if len(list(filter(None, labels))) > 1 and all(labels[1:]):
        has_attributes = labels[0] in _NAME_LABELS or all(label and label_counts[label] > 1 for label in labels[:2])
        if has_attributes and len(set(labels)) <= MAX_RECORD_ATTRIBUTES:
            # The labels are the attributes of records, each of which starts with the first label.
            starts = [index for index, label in enumerate(labels) if label == labels[0]]
            for start, end in zip(starts, [*starts[1:], None], strict=True):
                yield [Chunk(lines[start].line, "; ".join(line.text for line in lines[start:end]))]
        elif labels[0]:
            yield from ([line] for line in lines)
        else:
            title = lines[0].text.rstrip(":")[-MAX_PASSAGE_CHARACTERS // 4 :]
            yield from ([Chunk(line.line, f"{title}: {line.text}")] for line in lines[1:])
        return
    start = 0
    for end, line in enumerate(lines, 1):
        if line.text.endswith(SENTENCE_TERMINATORS) and (end == len(lines) or not _ANAPHORA.match(lines[end].text)):
            yield lines[start:end]
            start = end
    remainder = lines[start:]
    if _is_unpunctuated_list([line.text for line in remainder]):
        yield from ([line] for line in remainder)
    elif remainder:
        yield remainder


def _is_unpunctuated_list(lines: Sequence[str]) -> bool:
    """Return whether `lines`, which end no sentence, are separate entries and not one wrapped paragraph."""
    if len(lines) < 3 or any(_SENTENCE_END.search(line) or line.endswith(SENTENCE_TERMINATORS) for line in lines):
        return False
    if any(line[0].islower() for line in lines[1:]):
        return lines[0][0].islower() and min(map(len, lines[:-1])) < MIN_WRAPPED_LINE_CHARACTERS
    return True


def _split_sentences(lines: Iterable[str]) -> Iterator[str]:
    """Yield sentences of at most `MAX_PASSAGE_CHARACTERS`. The last of each line ends with a line break."""
    slice_length = 100 * MAX_PASSAGE_CHARACTERS  # textwrap takes quadratic time on one very long word.
    for line in lines:
        parts: list[str] = []
        for sentence in filter(None, _SENTENCE_END.split(line)):
            if len(sentence) <= MAX_PASSAGE_CHARACTERS:
                parts.append(sentence)
                continue
            for start in range(0, len(sentence), slice_length):
                parts += textwrap.wrap(sentence[start : start + slice_length], MAX_PASSAGE_CHARACTERS)
        yield from parts[:-1]
        yield from (f"{part}\n" for part in parts[-1:])


def _pack_parts(parts: Iterable[str], separator: str) -> Iterator[str]:
    """Join consecutive `parts` up to `MAX_PASSAGE_CHARACTERS`."""
    packed = ""
    for part in parts:
        if packed and len(packed) + len(part) > MAX_PASSAGE_CHARACTERS:
            yield packed
            packed = ""
        packed += separator + part if packed else part
    if packed:
        yield packed
