"""The kinds of data source that `sources.resolve_source` returns, and how each reads rows and locates images."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from kbvqa_hf.data import coco
from kbvqa_hf.data.benchmarks import has_split, normalize_split_name, read_benchmark
from kbvqa_hf.data.downloads import download_annotations
from kbvqa_hf.data.image_files import get_image_name, parse_image_path, search_image_files
from kbvqa_hf.data.manifest import BuiltSplit, open_split, read_manifest
from kbvqa_hf.data.question_tables import QuestionRow
from kbvqa_hf.data.questions import CONTEXT_COLUMNS, Question
from kbvqa_hf.schema import has_precomputed_context

logger = logging.getLogger(__name__)

type QuestionReader = Callable[[], Iterator[Question]]


@dataclass(frozen=True)
class Selection:
    """The arguments of `open_questions` that select rows and locate their images."""

    image_directory: Path | None = None
    limit: int | None = None
    skip_missing: bool = False
    with_images: bool = False


@dataclass(frozen=True, kw_only=True)
class DataSource(ABC):
    """What `resolve_source` returns. `read_rows` needs no images; `open_questions` locates them."""

    name: str
    path: Path | None = None
    """The local file or directory, if there is one."""
    splits: tuple[str, ...] = ()
    """Empty for a source that is not divided into splits."""
    default_split: str | None = None
    """The split that the source's name implies, as that of an official file does, or a `Dataset`'s own."""
    benchmark: str | None = None
    """"okvqa" or "aokvqa", also for a dataset that was built from one."""
    processor_provenance: dict[str, Any] | None = None

    def select_split(self, split: str | None = None) -> str | None:
        """Return the normalized `split`: by default the only one, or else `validation`. None if there are no splits.

        Raises:
            ValueError: If the source has no such split.
        """
        if not self.splits:
            if split:
                raise ValueError(f"{self.name} has no splits. Remove `split=`.")
            return None
        name = split or self.default_split or (self.splits[0] if len(self.splits) == 1 else "validation")
        if name not in self.splits:
            name = normalize_split_name(name)
        if name not in self.splits:
            raise ValueError(
                f"{self.name} has no split {name!r}. Pass `split=` with one of: {', '.join(self.splits)}."
            )
        return name

    def select_splits(self, split: str | None = None) -> list[str | None]:
        """Return `split` or, by default, every split."""
        if split or self.default_split or not self.splits:
            return [self.select_split(split)]
        return list(self.splits)

    @abstractmethod
    def read_rows(
        self, split: str | None = None, required: Sequence[str] = ("question",), columns: Sequence[str] | None = None
    ) -> Iterator[Question]:
        """Yield the rows of a split without locating, downloading or reading any image file.

        Args:
            split: As for `select_split`.
            required: The standard columns that a table must have.
            columns: The only columns that the caller uses. A built dataset then skips the others, which is faster.
        """

    @abstractmethod
    def create_reader(self, split: str | None, selection: Selection) -> QuestionReader:
        """Return a function that yields the rows of `split` with their images located."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkSource(DataSource):
    """OK-VQA or A-OKVQA, from the official files in `path` or else downloaded."""

    def select_split(self, split: str | None = None) -> str | None:
        return super().select_split(split or self.default_split or "validation")

    def select_splits(self, split: str | None = None) -> list[str | None]:
        splits = super().select_splits(split)
        return [name for name in splits if not self.path or has_split(self.name, self.path, str(name))] or splits

    def read_rows(
        self, split: str | None = None, required: Sequence[str] = (), columns: Sequence[str] | None = None
    ) -> Iterator[Question]:
        split = str(self.select_split(split))
        for row in read_benchmark(self.name, self.path or download_annotations(self.name, split), split):
            image_name = row.pop("image")
            yield Question(f"question {row['question_id']}", row | {"photo_name": image_name}, image_name)

    def create_reader(self, split: str | None, selection: Selection) -> QuestionReader:
        rows = list(self.read_rows(split))
        directory = selection.image_directory or self.path
        limit = selection.limit or len(rows)
        selected_rows: list[Question] = []
        start = 0
        while len(selected_rows) < limit and start < len(rows):
            # Downloads are made only for rows that can be selected.
            chunk = rows if directory and selection.skip_missing else rows[start : start + limit - len(selected_rows)]
            start += len(chunk)
            names = [row.values["photo_name"] for row in chunk]
            images = coco.find_images(directory, names) if directory else coco.download_images(names)
            if None in images and not selection.skip_missing:
                raise FileNotFoundError(
                    f"{images.count(None):,} of the {len(chunk):,} {split} questions have no image in "
                    f"{directory or coco.BASE_URL}, such as {names[images.index(None)]}. Add the images, or pass "
                    "`image_directory=` or `skip_missing=True`."
                )
            selected_rows += [replace(row, image=image) for row, image in zip(chunk, images, strict=True) if image]
        if skipped_count := start - len(selected_rows):
            logger.warning(f"{self.name} {split}: skipping {skipped_count:,} of {start:,} questions without an image.")
        return selected_rows.__iter__


@dataclass(frozen=True, kw_only=True)
class BuiltSource(DataSource):
    """The output of `build`, in a directory or on the Hub."""

    directory: Path
    """For a dataset on the Hub, its snapshot in the cache."""
    repo_id: str | None = None

    def open_split(self, split: str | None = None, with_images: bool = False) -> BuiltSplit:
        """Return a split's Parquet files. From the Hub, only those are downloaded."""
        split = self.select_split(split)
        if self.repo_id:
            from huggingface_hub import hf_hub_download

            files_by_config = read_manifest(self.directory)["splits"][split]["files"]
            for file_name in files_by_config.get("default" if with_images else "text", ()):
                hf_hub_download(self.repo_id, file_name, repo_type="dataset", revision=self.directory.name)
        return open_split(self.directory, split, with_images)

    def read_rows(
        self, split: str | None = None, required: Sequence[str] = (), columns: Sequence[str] | None = None
    ) -> Iterator[Question]:
        names = None if columns is None else list(dict.fromkeys(["question_id", "photo_name", *columns]))
        return map(_convert_built_row, self.open_split(split).rows(names))

    def create_reader(self, split: str | None, selection: Selection) -> QuestionReader:
        directory = selection.image_directory if selection.with_images else None
        rows = self.open_split(split, with_images=selection.with_images and not directory)
        if not directory:
            return lambda: map(_convert_built_row, rows)
        return _locate_images(lambda: map(_use_name_as_image, map(_convert_built_row, rows)), directory, search=True)


@dataclass(frozen=True, kw_only=True)
class TableSource(DataSource):
    """A table file, or the splits of a `datasets` object, directory or repository."""

    readers: Mapping[str | None, Callable[[Sequence[str]], Iterator[QuestionRow]]] = field(repr=False)
    """For each split, a function that takes the required columns and yields the rows."""
    base_directory: Path = Path()
    """The directory that image paths are relative to."""

    def read_rows(
        self, split: str | None = None, required: Sequence[str] = ("question",), columns: Sequence[str] | None = None
    ) -> Iterator[Question]:
        return map(_convert_table_row, self.readers[self.select_split(split)](required))

    def create_reader(self, split: str | None, selection: Selection) -> QuestionReader:
        read: QuestionReader = partial(self.read_rows, split)
        if self.path and self.path.is_file() and self.path.suffix.lower() != ".parquet":
            read = list(read()).__iter__  # These formats are parsed as a whole, which is then done only once.
        first_row = next(read(), None)
        if first_row is None or (first_row.context is not None and not selection.with_images):
            return lambda: (replace(row, image=None) for row in read())
        directory = selection.image_directory
        if (
            directory
            and first_row.image is None
            and (first_row.values["photo_name"] or "image_id" in first_row.values)
        ):
            return _locate_images(lambda: map(_use_name_as_image, read()), directory, search=True)
        if first_row.image is None:
            next(self.read_rows(split, required=("image", "question")))  # Raises if there is no image column.
        return _locate_images(read, directory or self.base_directory, search=bool(directory))


@dataclass(frozen=True, kw_only=True)
class ImageDirectorySource(DataSource):
    """Each of `questions` about each image of a directory."""

    directory: Path
    image_names: Sequence[str] = field(repr=False)
    questions: Sequence[str]

    def read_rows(
        self, split: str | None = None, required: Sequence[str] = (), columns: Sequence[str] | None = None
    ) -> Iterator[Question]:
        for name, (position, question) in product(self.image_names, enumerate(self.questions, 1)):
            question_id = name if len(self.questions) == 1 else f"{name}#{position}"
            values = {"question_id": question_id, "question": question, "photo_name": name}
            yield Question(name, values, self.directory / name, cells={"image": name, "question": question})

    def create_reader(self, split: str | None, selection: Selection) -> QuestionReader:
        if selection.image_directory:
            raise ValueError(f"{self.directory} is already a directory of images. Remove `image_directory=`.")
        return self.read_rows


def _pop_context(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values.pop(name) for name in CONTEXT_COLUMNS if name in values}


def _convert_built_row(row: dict[str, Any]) -> Question:
    image, context = row.pop("image", None), _pop_context(row)
    return Question(f"question {row['question_id']}", row, image, context)


def _convert_table_row(row: QuestionRow) -> Question:
    values = dict(row.values)
    image = values.pop("image", None)
    values = {"photo_name": get_image_name(image)} | values
    if has_precomputed_context(values) and isinstance(values.get("candidates"), list):  # Rows of a built dataset.
        return Question(f"row {row.line}", values, image, _pop_context(values), error=row.error)
    return Question(f"row {row.line}", values, image, cells=row.cells, error=row.error)


def _use_name_as_image(row: Question) -> Question:
    name = row.values.get("photo_name") or row.values.get("image_id")
    return replace(row, image=row.image or (None if name is None else str(name)))


def _locate_images(read: QuestionReader, directory: Path, search: bool) -> QuestionReader:
    """Return a reader whose image paths are relative to `directory` or, with `search`, found anywhere below it."""
    matches = {}
    if search:
        matches = search_image_files(directory, filter(None, (parse_image_path(row.image) for row in read())))

    def locate_image(row: Question) -> Question:
        if not (name := parse_image_path(row.image)):
            return row
        path, *other_paths = matches.get(name) or [directory / name]
        error = f"The image name {row.image!r} matches both {path} and {other_paths[0]}" if other_paths else ""
        values = row.values | {"photo_name": row.values.get("photo_name") or get_image_name(str(row.image))}
        return replace(row, values=values, image=path, error=row.error or error)

    return lambda: map(locate_image, read())
