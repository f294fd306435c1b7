"""Loading directories, files, lists, data frames and datasets as passages."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.retrieval.parsers.blocks import Block, Unit, create_passages
from kbvqa_hf.retrieval.parsers.rows import parse_row, parse_table
from kbvqa_hf.retrieval.reference_images import ImageResolver, find_image_columns
from kbvqa_hf.schema import Passage
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.imports import import_optional
from kbvqa_hf.utils.table_headers import number_duplicates
from kbvqa_hf.utils.tables import TABLE_SUFFIXES, read_text, read_visible_tables

if TYPE_CHECKING:
    import datasets
    import pandas

MAX_FILE_BYTES = 2**30
MAX_PASSAGES = 2_000_000
SUFFIXES = (".txt", ".md", ".markdown", ".html", ".htm", ".docx", ".pdf", *TABLE_SUFFIXES)

type DocumentSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any] | None]


def load_documents(
    source: DocumentSource, *, on_skip: Callable[[str], None] = warnings.warn, allow_external_images: bool = True
) -> list[Passage]:
    """Return the passages that `knowledge=source` indexes.

    Args:
        source: A directory, a file, a `Dataset`, a `DataFrame`, or a list of strings, rows (dicts) and `Path`s.
        on_skip: Called with a message for each skipped file of a directory, page, title row or reference image.
        allow_external_images: Whether a reference image may be a URL, or a path outside its document's directory.
            Pass False for documents that other people upload.

    Returns:
        The passages in document order, each with its `text`, `source`, `location`, `fields`, `headings` and `images`.
        An image that is given by path or URL is neither decoded nor downloaded.

    Raises:
        FileNotFoundError: If a path does not exist.
        ValueError: If a file that `source` names cannot be read, or there is no text at all, or too much.
        ImportError: If a file's format requires the `documents` extra, which is not installed.

    >>> [passage] = load_documents([{"name": "blue vase", "shelf": "4C", "price": None}])
    >>> passage.text, passage.fields
    ('name: blue vase; shelf: 4C', {'name': 'blue vase', 'shelf': '4C', 'price': ''})
    """
    loader = _DocumentLoader(on_skip, allow_external_images)
    if isinstance(source, str | os.PathLike):
        name, stream = str(source), loader.read_path(Path(source).expanduser())
    elif isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise ValueError(
            "`knowledge=` must be a directory, a file, a list of strings or rows, a DataFrame, or one split of a "
            f"Dataset, not {type(source).__name__}."
        )
    else:
        name, stream = "`knowledge=`", loader.read_items(*_convert_to_items(source))
    passages = []
    for passage in stream:
        passages.append(passage)
        if len(passages) > MAX_PASSAGES:
            raise ValueError(f"The documents exceed the limit of {MAX_PASSAGES:,} passages at {passage.source}.")
    if not passages:
        raise ValueError(f"{name} has no readable text.")
    return passages


def _convert_to_items(source: Any) -> tuple[list[Any], Collection[str]]:
    """Return the items of an in-memory source, and the columns that it declares to be images."""
    if hasattr(source, "itertuples"):
        return _convert_data_frame(source), ()
    if getattr(source, "features", None):
        return _convert_dataset(source)
    return list(source), ()


def _convert_data_frame(frame: pandas.DataFrame) -> list[dict[str, Any]]:
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":  # The index holds data, not row numbers.
        frame = frame.reset_index(allow_duplicates=True)
    columns = number_duplicates(map(str, frame.columns))
    cells = frame.astype(object).where(frame.notna(), None)
    return [dict(zip(columns, row, strict=True)) for row in cells.itertuples(index=False, name=None)]


def _convert_dataset(dataset: datasets.Dataset | datasets.IterableDataset) -> tuple[list[Any], Collection[str]]:
    from datasets import Audio, ClassLabel, Image, Pdf, Video

    features = {name: getattr(feature, "feature", feature) for name, feature in dataset.features.items()}
    columns = [name for name, feature in features.items() if not isinstance(feature, Audio | Video | Pdf)]
    # The Arrow format yields an image's stored bytes or path, without decoding it.
    batches = dataset.with_format("arrow").iter(batch_size=1000)
    rows = [row for batch in batches for row in batch.select(columns).to_pylist()]
    for name, feature in features.items():
        if isinstance(feature, ClassLabel):
            label_names = dict(enumerate(feature.names))
            for row in rows:
                row[name] = list(map(label_names.get, row[name] if isinstance(row[name], list) else [row[name]]))
    return rows, [name for name, feature in features.items() if isinstance(feature, Image)]


class _DocumentLoader:
    def __init__(self, on_skip: Callable[[str], None], allow_external_images: bool) -> None:
        self.on_skip = on_skip
        self.resolver = ImageResolver(on_skip, allow_external_images)

    def read_items(self, items: list[Any], declared_image_columns: Collection[str]) -> Iterator[Passage]:
        items = [{str(key): item[key] for key in item} if isinstance(item, Mapping) else item for item in items]
        image_columns = find_image_columns(item for item in items if isinstance(item, dict))
        image_columns.update(declared_image_columns)
        directory = Path.cwd()
        for index, item in enumerate(items):
            name = f"knowledge[{index}]"
            if isinstance(item, dict) and list(item) == ["text"]:
                item = item["text"]
            if isinstance(item, os.PathLike):
                yield from self.read_path(Path(item).expanduser())
            elif isinstance(item, dict):
                block = parse_row(index, item, image_columns)
                block.images = self.resolver.resolve_images(block.images, directory, name)
                yield from create_passages([block], name, "item")
            elif isinstance(item, str):
                if item.lower().endswith(SUFFIXES) and len(item.split()) == 1:
                    raise ValueError(f"{name} looks like a file name. To read the file, pass Path({item!r}).")
                for passage in create_passages([Block(1, item)], name, "line"):
                    yield replace(passage, location="") if passage.location == "line 1" else passage
            elif item is not None:
                raise ValueError(f"{name} must be a string, a dict or a Path, not {type(item).__name__}.")

    def read_path(self, path: Path) -> Iterator[Passage]:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long text that was meant as a document)
            raise FileNotFoundError(f"No such file or directory: {str(path)[:200]}. To pass text, put it in a list.")
        if not path.is_dir():
            yield from self._read_file(path, path.name)
            return
        other_names = []
        for name in self._list_files(path):
            if not name.lower().endswith(SUFFIXES):
                other_names.append(name)
                continue
            try:
                yield from self._read_file(path / name, name)
            except (ValueError, OSError) as error:
                self.on_skip(f"Skipped a document: {error}")
        directory = Path(os.path.abspath(path))  # noqa: PTH100
        if other_names := [name for name in other_names if directory / name not in self.resolver.referenced_paths]:
            self.on_skip(
                f"Skipped files in {path} that are neither documents ({', '.join(SUFFIXES)}) nor their reference "
                f"images: {', '.join(other_names)}"
            )

    def _list_files(self, directory: Path) -> list[str]:
        """Return the sorted relative paths in `directory`, without hidden files and Office's lock files."""
        paths: list[Path] = []
        # `Path.walk` lists a link to a directory as a file, so it is reported and not followed.
        for parent, directory_names, file_names in directory.walk(on_error=lambda error: self.on_skip(str(error))):
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]
            paths += (parent / name for name in file_names if not name.startswith((".", "~$")))
        return sorted(path.relative_to(directory).as_posix() for path in paths)

    def _read_file(self, path: Path, name: str) -> list[Passage]:
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"{path} is not a document that can be read. Save it as one of: {', '.join(SUFFIXES)}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Split it.")
        passages: list[Passage] = []
        for blocks, unit, table_name in self._parse_file(path):
            resolved: dict[int, Any] = {}  # The blocks of one list item share a list, which is reported once.
            for images, block in [(block.images, block) for block in blocks if block.images]:
                if id(images) not in resolved:
                    location = f"{path}, {unit} {block.position}"
                    resolved[id(images)] = self.resolver.resolve_images(images, path.parent, location)
                block.images = resolved[id(images)]
            passages += create_passages(blocks, name, unit, table_name)
        if not passages:
            raise ValueError(f"{path} has no readable text.")
        return passages

    def _parse_file(self, path: Path) -> list[tuple[list[Block], Unit, str]]:
        """Return the blocks of each part of a file, the unit of their positions, and the part's name if it has one."""
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            tables = read_visible_tables(path, self.on_skip)
            kind = "sheet" if suffix == ".xlsx" else "key"
            return [(parse_table(table), "row", f"{kind} {table.name}" if len(tables) > 1 else "") for table in tables]
        text = "" if suffix in (".pdf", ".docx") else read_text(path)
        if suffix == ".txt":
            return [([Block(1, text)], "line", "")]
        module_name = {".md": "markdown", ".htm": "html"}.get(suffix, suffix[1:])
        module = import_optional(f"kbvqa_hf.retrieval.parsers.{module_name}", "documents")
        with prefix_errors(path):
            match module_name:
                case "pdf":
                    return [(module.parse_pdf(path, self.on_skip), "page", "")]
                case "docx":
                    return [(module.parse_docx(path, MAX_FILE_BYTES), "paragraph", "")]
                case "html":
                    return [(module.parse_html(text), "line", "")]
                case _:
                    return [(module.parse_markdown(text), "line", "")]
