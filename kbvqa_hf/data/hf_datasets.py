"""The splits of a `datasets` object, directory or Hub repository, as tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.tables import Table, TableRow, is_empty, read_table, stream_parquet

if TYPE_CHECKING:
    from datasets import Dataset, DatasetBuilder, DownloadManager, Features, IterableDataset, SplitGenerator

type SplitTables = Mapping[str | None, Callable[[], Table]]
"""A loader for each split. The key is None for data that is not divided into splits."""

METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The tables of an imagefolder."""
ARROW_BATCH_ROWS = 16


def open_dataset_object(dataset: Dataset | IterableDataset | Mapping[str, Dataset], name: str) -> SplitTables:
    """Return the splits of a `Dataset`, an `IterableDataset`, or a dict of them."""
    if isinstance(dataset, Mapping):
        return {str(split): partial(_convert_dataset, name, rows) for split, rows in dataset.items()}
    return {None: partial(_convert_dataset, name, dataset)}


def open_dataset_directory(directory: Path, config: str | None) -> SplitTables:
    """Return the splits of a `save_to_disk` directory, an imagefolder or a Parquet directory; empty for any other.

    Files are read in place. The `datasets` cache would copy them, and serve stale rows after they are rewritten.
    """
    directory = directory.resolve()
    metadata_paths = [directory / name for name in METADATA_FILE_NAMES if (directory / name).is_file()]
    if metadata_paths and config is None:
        return {None: partial(_read_imagefolder, directory, metadata_paths)}

    from datasets import load_dataset_builder, load_from_disk

    if (directory / "state.json").is_file() or (directory / "dataset_dict.json").is_file():
        if config is not None:
            raise ValueError(f"{directory} was written by `save_to_disk`, which has no configs. Remove `config=`.")
        return open_dataset_object(load_from_disk(str(directory)), str(directory))
    try:
        builder = load_dataset_builder(str(directory), config)
    except FileNotFoundError:  # It has no data files.
        return {}
    tables: dict[str | None, Callable[[], Table]] = {}
    for split, files in builder.config.data_files.items():
        paths = list(map(Path, files))
        metadata_paths = [path for path in paths if path.name in METADATA_FILE_NAMES]
        if metadata_paths:
            load_table = partial(_read_imagefolder, directory, metadata_paths)
        elif paths and all(path.suffix == ".parquet" for path in paths):
            load_table = partial(_read_parquet_files, directory, paths, builder.info.features)
        else:
            continue
        # `datasets` calls the files "train" when their paths name no split.
        is_unnamed = list(builder.config.data_files) == ["train"] and not any(
            "train" in str(path).removeprefix(str(directory)) for path in paths
        )
        tables[None if is_unnamed else str(split)] = load_table
    return tables


def open_hub_dataset(repo_id: str, config: str | None) -> SplitTables:
    """Return the splits of a dataset on the Hub. Each is downloaded when it is first read."""
    import datasets

    # `load_dataset(split=)` downloads every split, so each is prepared alone, in a cache directory of its own.
    cache_directory = Path(datasets.config.HF_DATASETS_CACHE, "kbvqa", compute_digest([repo_id, config]))

    @cache
    def load_split(split: str) -> Table:
        builder = datasets.load_dataset_builder(repo_id, config, cache_dir=str(cache_directory / split))
        if builder.config.data_files:  # Offline, the builder only reads the cache.
            builder.config.data_files = datasets.data_files.DataFilesDict({split: builder.config.data_files[split]})
            _sort_metadata_files(builder)
            builder.download_and_prepare(verification_mode="no_checks")
        return _convert_dataset(repo_id, builder.as_dataset(split))

    try:
        data_files = datasets.load_dataset_builder(repo_id, config).config.data_files
    except ConnectionError:
        if not cache_directory.is_dir():
            raise
        return {path.name: partial(load_split, path.name) for path in sorted(cache_directory.iterdir())}
    if not data_files:  # Offline, and cached by `load_dataset`.
        return open_dataset_object(datasets.load_dataset(repo_id, config), repo_id)
    return {str(split): partial(load_split, str(split)) for split in data_files}


def _sort_metadata_files(builder: DatasetBuilder) -> None:
    """An imagefolder's builder keeps its metadata files in a set, so the order of its rows would vary between runs."""
    create_generators = builder._split_generators

    def create_sorted_generators(download_manager: DownloadManager) -> list[SplitGenerator]:
        generators = create_generators(download_manager)
        for arguments in (generator.gen_kwargs for generator in generators):
            if "metadata_files" in arguments:
                arguments["metadata_files"] = sorted(arguments["metadata_files"], key=str)
        return generators

    builder._split_generators = create_sorted_generators


def _convert_dataset(name: str, dataset: Dataset | IterableDataset) -> Table:
    if getattr(dataset, "format", {}).get("type") == "custom":
        raise ValueError(f"{name} has a transform, which hides its columns. Apply the transform with `map`.")
    from datasets import Features

    batches = partial(dataset.with_format("arrow").iter, ARROW_BATCH_ROWS)  # Arrow leaves the images undecoded.

    def read_records() -> Iterator[dict[str, Any]]:
        for batch in batches():
            for index in range(len(batch)):
                yield from batch.slice(index, 1).to_pylist()

    inferred_features = (Features.from_arrow_schema(batch.schema) for batch in batches())
    features = dataset.features or next(inferred_features, Features())
    return _create_table(Path(name), features, read_records)


def _read_parquet_files(directory: Path, paths: Sequence[Path], features: Features | None) -> Table:
    import pyarrow.parquet as pq
    from datasets import Features

    def read_records() -> Iterator[dict[str, Any]]:
        for path in paths:
            yield from stream_parquet(path)

    if features is None:
        features = {}
        for path in paths:
            features = features | Features.from_arrow_schema(pq.read_schema(path))
    return _create_table(directory, features, read_records)


def _create_table(path: Path, features: Features, read_records: Callable[[], Iterable[dict[str, Any]]]) -> Table:
    """Return a table in which class labels are their names, and a sole `Image` column is called `image`."""
    from datasets import ClassLabel, Image, List

    def decode_cell(name: str, feature: object, cell: Any) -> Any:
        if is_empty(cell):
            return None
        if isinstance(feature, ClassLabel) and name != "correct_choice_idx":
            return feature.int2str(cell) if cell >= 0 else None
        if isinstance(feature, List) and isinstance(feature.feature, ClassLabel):
            return [decode_cell(name, feature.feature, item) for item in cell]
        if isinstance(feature, Image) and not cell["bytes"] and (cell["path"] or "").startswith(("zip://", "hf://")):
            import fsspec

            with fsspec.open(cell["path"]) as file:
                return {"bytes": file.read(), "path": cell["path"].partition("::")[0]}
        return cell

    def read_rows() -> Iterator[TableRow]:
        for line, record in enumerate(read_records(), 1):
            cells = {column: decode_cell(name, features[name], record.get(name)) for name, column in columns.items()}
            yield TableRow(line, cells)

    columns = {name: name for name in features}
    image_columns = [name for name, feature in features.items() if isinstance(feature, Image)]
    if len(image_columns) == 1 and "image" not in columns:
        columns[image_columns[0]] = "image"
    return Table(path, tuple(columns.values()), read_rows, keep_bad_rows=True)


def _read_imagefolder(directory: Path, metadata_paths: Sequence[Path]) -> Table:
    """Concatenate the metadata tables. `datasets` would parse a CSV cell such as `007` or `None` as another type."""
    tables = [read_table(path, ["file_name", "question"], keep_bad_rows=True) for path in metadata_paths]
    columns = tuple(dict.fromkeys(column for table in tables for column in table.columns))
    file_column = next((column for column in ("file_name", "image_file_name") if column in columns), None)
    output_columns = {column: "image" if column == file_column else column for column in columns}
    if file_column:
        output_columns.pop("image", None)

    def read_rows() -> Iterator[TableRow]:
        lines = count(1)
        for table in tables:
            prefix = table.path.parent.relative_to(directory)
            for row in table:
                cells = {name: row.cells.get(column) for column, name in output_columns.items()}
                if file_column and isinstance(cells["image"], str):
                    cells["image"] = (prefix / cells["image"]).as_posix()
                yield TableRow(row.line if len(tables) == 1 else next(lines), cells, row.error)

    path = metadata_paths[0] if len(tables) == 1 else directory
    return Table(path, tuple(output_columns.values()), read_rows, keep_bad_rows=True)
