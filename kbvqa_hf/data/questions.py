"""Questions in the one form that `build` and `predict` consume, whatever their source."""

import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.image_sources import describe_image_source, is_url, read_image_bytes
from kbvqa_hf.utils.images import ImageLoadError, compute_image_hash
from kbvqa_hf.utils.tables import normalize_column_name
from kbvqa_hf.utils.validation import validate_choices, validate_question

CONTEXT_COLUMNS = tuple(name for name in Context("").to_row() if name != "question")


@dataclass(frozen=True)
class Question:
    location: str
    """How messages refer to the row: "row 14", "question 2971475"."""
    values: dict[str, Any]
    """`question_id`, `question`, `photo_name` and the source's other columns, under the standard names."""
    image: Path | zipfile.Path | str | Mapping[str, Any] | None = None
    """A file, a URL, a data URI or `{"bytes", "path"}`. `DataSource.read_rows` leaves a file name unresolved."""
    context: dict[str, Any] | None = None
    """The precomputed columns of a built dataset."""
    cells: dict[str, Any] | None = None
    """A table's unparsed cells, under its own column names."""
    error: str = ""
    """Why the row could not be parsed."""

    @property
    def is_image_missing(self) -> bool:
        if isinstance(self.image, Path):
            return not self.image.is_file()
        return self.context is None and not self.image

    @property
    def uses_image(self) -> bool:
        return self.context is None or bool(self.image)

    def get_key(self, image_hash: str | None) -> RowKey:
        return RowKey.from_inputs(
            **extract_model_inputs(self.values), image_hash=image_hash, image_name=self.values.get("photo_name") or ""
        )._replace(question_id=str(self.values["question_id"]))


@dataclass(frozen=True)
class Questions:
    """The selected rows of one split. It can be iterated repeatedly, and rereads Parquet and Arrow data each time."""

    name: str
    read: Callable[[], Iterator[Question]] = field(repr=False)
    split: str | None = None
    benchmark: str | None = None
    processor_provenance: dict[str, Any] | None = None
    """For a built dataset, the provenance of the processor that built it."""
    path: Path | None = None
    """The local file or directory, if there is one."""
    count: int = field(default=0, repr=False)
    digest: str = field(default="", repr=False)
    """A digest of the ids and questions, in order."""
    open_with_images: Callable[[], Questions] | None = field(default=None, repr=False)
    """Set if rows with a precomputed context were opened without their images."""

    def __iter__(self) -> Iterator[Question]:
        return self.read()

    def __len__(self) -> int:
        return self.count

    def with_images(self, required: bool = True) -> Questions:
        """Return the same rows, each with its image even if it has a precomputed context.

        Raises:
            ValueError: If the source holds no images, and they are `required`.
        """
        try:
            return self.open_with_images() if self.open_with_images else self
        except ValueError:
            if required:
                raise
            return self

    @cached_property
    def row_keys(self) -> list[RowKey]:
        """The keys of the rows that are valid and have a readable image file. No image is decoded or downloaded."""
        keys = []
        hash_by_path: dict[Path, str] = {}
        for question in self:
            try:
                if not question.error:
                    keys.append(question.get_key(_hash_local_image(question, hash_by_path)))
            except ValueError:
                continue
        return keys


def _hash_local_image(question: Question, hash_by_path: dict[Path, str]) -> str | None:
    image = question.image
    if not question.uses_image:
        return get_stored_image_hash(question)
    if isinstance(image, str) and is_url(image):
        return None
    if not isinstance(image, Path):
        return compute_image_hash(read_question_image(question))
    if image not in hash_by_path:
        hash_by_path[image] = compute_image_hash(read_question_image(question))
    return hash_by_path[image]


def get_stored_image_hash(question: Question) -> str:
    return (question.context or {}).get("photo_hash") or ""


def extract_model_inputs(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated `question` and `choices` of `row`. Blank choices, which A-OKVQA has, are dropped."""
    choices = [choice for choice in row.get("choices") or () if choice.strip()]
    return {
        "question": validate_question(row["question"] or ""),
        "choices": list(validate_choices(choices)) if choices else None,
    }


def read_question_image(question: Question) -> bytes:
    """Return the undecoded image file of `question`, or raise an ImageLoadError."""
    image = question.image
    if not image:
        raise ImageLoadError("The image cell is empty")
    try:
        data = image.read_bytes() if isinstance(image, zipfile.Path) else read_image_bytes(image)
    except Exception as error:  # The file system, zlib and the HTTP client raise unrelated types.
        reason = getattr(error, "strerror", None) or error
        raise ImageLoadError(f"Cannot read the image {describe_image_source(image)}: {reason}") from error
    if not data:
        raise ImageLoadError(f"Cannot read the image {describe_image_source(image)}: the file is empty")
    return data


def prefix_reserved_columns(columns: Mapping[str, Any], reserved_names: Collection[str]) -> dict[str, Any]:
    """Return `columns` with `input_` before each name that is in `reserved_names`.

    >>> prefix_reserved_columns({"Answer": "a", "shelf": "B2"}, ["answer"])
    {'input_Answer': 'a', 'shelf': 'B2'}
    """
    normalized_names = set(map(normalize_column_name, reserved_names))
    renamed = {}
    for name, value in columns.items():
        if normalize_column_name(name) in normalized_names:
            while name in columns:
                name = f"input_{name}"
        renamed[name] = value
    return renamed
