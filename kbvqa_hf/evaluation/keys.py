"""The columns by which predictions can be paired with references."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kbvqa_hf.data.question_tables import parse_text_cell
from kbvqa_hf.normalization import normalize_unicode
from kbvqa_hf.utils.tables import normalize_column_name

MAX_KEY_LENGTH = 8000
"""Longer cells, such as encoded images, are not kept as keys."""


@dataclass
class KeyColumns:
    """The scalar cells of a file, by column. Any column may turn out to be a key that two files share."""

    cells: dict[str, dict[int, object]] = field(default_factory=dict)
    """For each column, its non-empty cells by row index."""
    row_count: int = 0

    def append_row(self, row: Mapping[str, object]) -> None:
        for column, cell in row.items():
            if isinstance(cell, int | float) or (isinstance(cell, str) and 0 < len(cell) <= MAX_KEY_LENGTH):
                self.cells.setdefault(column, {})[self.row_count] = cell
        self.row_count += 1

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, ignoring case and spacing."""
        matches = (column for column in self.cells if normalize_column_name(column) == normalize_column_name(name))
        return next(matches, None)

    def get_keys(self, name: str) -> list[str]:
        """Return each row's normalized value of the column `name`, or "" where it has none.

        `image name` is the file name of `image`, without its directory and suffix.
        """
        column = self.find_column("image" if name == "image name" else name)
        cells = self.cells.get(column or "", {})
        normalize = _NORMALIZERS.get(name, normalize_id)
        return [normalize(cells[index]) if index in cells else "" for index in range(self.row_count)]


def normalize_id(cell: object) -> str:
    """Return an id as text. 7, "7" and a data frame's "7.0" are the same id, and "007" is a different one."""
    text = parse_text_cell(cell)
    return re.sub(r"^(\d+)\.0+$", r"\1", text) if "." in text else text


def _normalize_question(cell: object) -> str:
    return " ".join(normalize_unicode(str(cell)).casefold().split())


def _normalize_image_path(cell: object) -> str:
    return normalize_unicode(str(cell)).strip().replace("\\", "/").removeprefix("./")


def _extract_image_name(cell: object) -> str:
    file_name = _normalize_image_path(cell).partition("?")[0].rpartition("/")[2]
    return re.sub(r"\.[a-z]{3,4}$", "", file_name.casefold())


_NORMALIZERS = {
    "question": _normalize_question,
    "prompt": _normalize_question,
    "image": _normalize_image_path,
    "image name": _extract_image_name,
}
