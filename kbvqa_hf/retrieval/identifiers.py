"""Finding passages by the barcodes, stock numbers and serial numbers in them."""

import re
from collections.abc import Iterable, Sequence

from kbvqa_hf.retrieval.search import InvertedIndex
from kbvqa_hf.retrieval.terms import extract_identifiers, get_identifier_pattern
from kbvqa_hf.schema import Passage

MIN_CODE_CHARACTERS = 4
MIN_NUMBER_DIGITS = 5
"""A shorter number is more often a year, a price or a size."""

_QUANTITY_OR_DATE = re.compile(r"\d+[a-z]{1,4}|\d+x\d+[a-z]*|.*\d[./]\d.*|(?:19|20)\d\d[01]\d[0-3]\d")


class IdentifierIndex:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._index = InvertedIndex(extract_identifiers(passage.text) for passage in passages)

    def find_passages(self, identifiers: Iterable[str]) -> list[int]:
        """Return the indices of the passages that have the rarest of `identifiers`."""
        postings = (self._index.postings.get(identifier, []) for identifier in identifiers)
        return min(filter(None, postings), key=len, default=[])

    def has_same_series(self, passage_indices: Iterable[int], identifiers: Iterable[str]) -> bool:
        """Return whether these passages have an identifier of the same form as one of `identifiers`."""
        patterns = set(map(get_identifier_pattern, identifiers))
        texts = (self._passages[index].text for index in passage_indices)
        return bool(patterns) and any(
            get_identifier_pattern(identifier) in patterns
            for text in texts
            for identifier in extract_identifiers(text)
        )


def extract_codes(text: str) -> list[str]:
    """Return the identifiers of `text` that are unlikely to be quantities, prices or dates.

    >>> extract_codes("Milk 1000ml, 12.90 kr, 2027-03-09, SKU MK-204, aisle 14")
    ['mk204']
    """
    return [
        identifier
        for identifier in extract_identifiers(text)
        if len(identifier) >= (MIN_NUMBER_DIGITS if identifier.isdigit() else MIN_CODE_CHARACTERS)
        and not _QUANTITY_OR_DATE.fullmatch(identifier)
    ]
