"""The one resolver of data sources: benchmarks, tables, `datasets` objects and directories, and Hub ids."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.data import hf_datasets
from kbvqa_hf.data.benchmarks import BENCHMARKS, has_split, identify_file, normalize_split_name
from kbvqa_hf.data.image_files import list_image_files
from kbvqa_hf.data.manifest import MANIFEST, is_built_dataset, read_manifest
from kbvqa_hf.data.question_tables import QuestionRow, parse_question_rows, read_questions
from kbvqa_hf.data.questions import Question, Questions
from kbvqa_hf.data.source_types import (
    BenchmarkSource,
    BuiltSource,
    DataSource,
    ImageDirectorySource,
    Selection,
    TableSource,
)
from kbvqa_hf.utils.tables import TABLE_SUFFIXES

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset

logger = logging.getLogger(__name__)

type SourceLike = str | os.PathLike[str] | Dataset | DatasetDict | IterableDataset

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class NoQuestionsError(ValueError):
    """The selection has no rows."""


def resolve_source(
    name: SourceLike, *, source: str | Path | None = None, config: str | None = None, questions: Sequence[str] = ()
) -> DataSource:
    """Identify a data source and list its splits. A local path takes precedence over a Hub id.

    Args:
        name: "okvqa" or "aokvqa", their official files, a table, a built dataset, a `save_to_disk` directory, a
            Parquet directory, an imagefolder, a directory of images, a Hub dataset id, or a `datasets` object.
        source: For "okvqa" and "aokvqa", the directory of the official files. By default they are downloaded.
        config: The config of a Hub dataset, or of a directory whose card defines configs.
        questions: For a directory of images, the questions to ask about each.

    Returns:
        The source. It is a `BuiltSource` for a built dataset, whether local or on the Hub.

    Raises:
        FileNotFoundError: If `name` is neither a local path nor a dataset on the Hub.
        ValueError: If the kind of `name` is not supported, or another argument does not apply to it.
    """
    is_benchmark = isinstance(name, str) and name in BENCHMARKS
    if source is not None and not is_benchmark:
        raise ValueError(
            "`source=` is only for okvqa and aokvqa. To locate a table's images, pass `image_directory=`."
        )
    accepts_config = False
    resolved: DataSource
    if not isinstance(name, str | os.PathLike):
        resolved = _resolve_dataset_object(name)
    elif is_benchmark:
        if is_built_dataset(name):
            logger.warning(f"Reading the benchmark {name}. For the directory of that name, pass ./{name}.")
        resolved = _create_benchmark_source(str(name), None if source is None else Path(source).expanduser())
    elif (path := Path(name).expanduser()).is_dir():
        resolved = _resolve_directory(path, config, [questions] if isinstance(questions, str) else questions)
        accepts_config = isinstance(resolved, BuiltSource | TableSource)
    elif path.exists():
        resolved = _resolve_file(path)
    elif isinstance(name, str) and HUB_ID.fullmatch(name) and path.suffix.lower() not in TABLE_SUFFIXES:
        resolved, accepts_config = _resolve_hub_id(name, config), True
    else:
        raise FileNotFoundError(
            f"{name} does not exist. Pass a table, a directory, a Hub dataset id, or one of: {', '.join(BENCHMARKS)}."
        )
    if questions and not isinstance(resolved, ImageDirectorySource):
        raise ValueError(f"`questions=` is for a directory of images, and {resolved.name} has its own questions.")
    if config is not None and not accepts_config:
        raise ValueError(f"{resolved.name} has no configs. Remove `config=`.")
    return resolved


def resolve_built_dataset(name: str | os.PathLike[str]) -> BuiltSource:
    """Return the built dataset in the directory or Hub repository `name`, or raise a FileNotFoundError."""
    path = Path(name).expanduser()
    is_hub_id = isinstance(name, str) and HUB_ID.fullmatch(name) and not path.exists()
    if is_hub_id and (directory := _download_manifest(str(name))):
        return _create_built_source(directory, repo_id=str(name))
    return _create_built_source(path)


def open_questions(
    name: SourceLike,
    *,
    source: str | Path | None = None,
    config: str | None = None,
    split: str | None = None,
    image_directory: str | Path | None = None,
    questions: Sequence[str] = (),
    limit: int | None = None,
    skip_missing: bool = False,
    with_images: bool = False,
) -> Questions:
    """Open one split of a data source for `build`, `predict` or `calibrate`, and validate it.

    Args:
        name: "okvqa" or "aokvqa", a table, a built dataset, a `save_to_disk` directory, a Parquet directory, an
            imagefolder, a directory of images, a Hub dataset id, or a `datasets` object.
        source: For "okvqa" and "aokvqa", the directory of the official files. By default they are downloaded.
        config: The config of a Hub dataset, or of a directory whose card defines configs.
        split: By default the only split, or else `validation`. For a source without splits, the name that `build`
            gives it.
        image_directory: The directory of the images that the rows name. It is searched to any depth, and a name may
            omit its extension. By default, paths are relative to the table.
        questions: For a directory of images, the questions to ask about each.
        limit: The maximum number of rows, not counting skipped ones.
        skip_missing: Whether to skip the rows whose image file does not exist.
        with_images: Whether rows with a precomputed context also get their image. `build` and `predict` request
            the images when they need them.

    Returns:
        The rows, which can be iterated repeatedly.

    Raises:
        FileNotFoundError: If the source, a benchmark's image or all of a table's images are missing.
        ValueError: If the source is malformed or empty, or an argument does not apply to it.
    """
    selection = _create_selection(image_directory, limit, skip_missing, with_images)
    return _open_split(resolve_source(name, source=source, config=config, questions=questions), split, selection)


def open_splits(
    name: SourceLike,
    split: str | None = None,
    *,
    image_directory: str | Path | None = None,
    limit: int | None = None,
    skip_missing: bool = False,
    **source_options: Any,
) -> list[Questions]:
    """Open `split` or, by default, every split that has images. The arguments are those of `open_questions`."""
    selection = _create_selection(image_directory, limit, skip_missing, with_images=True)
    data_source = resolve_source(name, **source_options)
    opened_splits, errors = [], []
    for split_name in [split] if split else data_source.select_splits():
        try:
            opened_splits.append(_open_split(data_source, split_name, selection))
        except NoQuestionsError as error:
            errors.append(error)
    if not opened_splits:
        raise errors[0]
    for empty_split_error in errors:
        logger.warning(f"{empty_split_error} The split is skipped.")
    return opened_splits


def _create_selection(
    image_directory: str | Path | None, limit: int | None, skip_missing: bool, with_images: bool
) -> Selection:
    if limit is not None and limit < 1:
        raise ValueError(f"`limit=` must be at least 1, not {limit}.")
    directory = None if image_directory is None else Path(image_directory).expanduser()
    if directory and not directory.is_dir():
        raise FileNotFoundError(f"`image_directory=` must be a directory, and {directory} is not one.")
    return Selection(directory, limit, skip_missing, with_images)


def _open_split(source: DataSource, split: str | None, selection: Selection) -> Questions:
    """Apply `selection`, and read the rows once so that a malformed source fails before any model loads."""
    if source.splits:
        split = source.select_split(split)
    elif split := split or source.default_split:
        split = normalize_split_name(split)
    read_all = source.create_reader(split if source.splits else None, selection)

    def read() -> Iterator[Question]:
        rows = (row for row in read_all() if not (selection.skip_missing and row.is_image_missing))
        return islice(rows, selection.limit)

    count, digest = 0, hashlib.sha256()
    first_problem, has_any_image, omits_images = "", False, False
    for row in read():
        count += 1
        digest.update(ascii((row.values["question_id"], row.values.get("question"))).encode())
        omits_images |= not row.uses_image and not selection.with_images
        has_any_image = has_any_image or not row.is_image_missing
        if not has_any_image:
            first_problem = first_problem or f"{row.location}: {row.error or row.image}"
    if not count:
        raise NoQuestionsError(f"{source.name} has no {split or 'usable'} question with an image.")
    if not has_any_image:
        hint = "" if selection.image_directory else " If they are not beside the table, pass `image_directory=`."
        raise FileNotFoundError(f"None of the images that {source.name} names exists ({first_problem}).{hint}")
    reopen = partial(_open_split, source, split, replace(selection, with_images=True))
    return Questions(
        source.name,
        read,
        split,
        source.benchmark,
        source.processor_provenance,
        source.path,
        count,
        digest.hexdigest(),
        reopen if omits_images else None,
    )


def _resolve_dataset_object(dataset: Any) -> TableSource:
    if not hasattr(dataset, "with_format"):
        raise ValueError(
            f"Questions come from a path, a Hub id or a `datasets.Dataset`, not a {type(dataset).__name__}. "
            "Convert rows with `Dataset.from_list` or `Dataset.from_pandas`."
        )
    name = getattr(dataset, "dataset_name", None) or type(dataset).__name__
    source = _create_table_source(name, hf_datasets.open_dataset_object(dataset, name))
    own_split = re.match(r"(?!all\b)\w+", str(getattr(dataset, "split", None) or ""), re.ASCII)  # Such as "test[:10]".
    return replace(source, default_split=own_split[0]) if own_split else source


def _resolve_file(path: Path) -> DataSource:
    official_file = identify_file(path)
    if official_file and has_split(official_file[0], path.parent, official_file[1]):
        return _create_benchmark_source(official_file[0], path.parent, default_split=official_file[1])
    reader = partial(read_questions, path)
    return TableSource(name=path.name, path=path, readers={None: reader}, base_directory=path.absolute().parent)


def _resolve_directory(directory: Path, config: str | None, questions: Sequence[str]) -> DataSource:
    name = directory.resolve().name
    if is_built_dataset(directory):
        return _create_built_source(directory, config)
    if questions:
        image_names = list_image_files(directory)
        return ImageDirectorySource(
            name=name, path=directory, directory=directory, image_names=image_names, questions=questions
        )
    benchmarks = [
        benchmark_name
        for benchmark_name, benchmark in BENCHMARKS.items()
        if any(has_split(benchmark_name, directory, split) for split in benchmark.files)
    ]
    if len(benchmarks) > 1:
        raise ValueError(f"{directory} holds both OK-VQA and A-OKVQA. Pass the annotation file of one of them.")
    if benchmarks:
        return _create_benchmark_source(benchmarks[0], directory)
    if tables := hf_datasets.open_dataset_directory(directory, config):
        return _create_table_source(name, tables, directory)
    raise ValueError(
        f"{directory} is not a built dataset, a `save_to_disk` or Parquet directory, or an imagefolder with a "
        "metadata file. Pass a table in it or, to ask about its images, `questions=`."
    )


def _resolve_hub_id(repo_id: str, config: str | None) -> DataSource:
    if directory := _download_manifest(repo_id):
        return _create_built_source(directory, config, repo_id)
    try:
        return _create_table_source(repo_id, hf_datasets.open_hub_dataset(repo_id, config))
    except ConnectionError as error:
        raise FileNotFoundError(f"{repo_id} does not exist locally, and the Hub is unreachable: {error}") from error


def _download_manifest(repo_id: str) -> Path | None:
    """Return the snapshot directory of a built dataset on the Hub, or None if the repository has no manifest."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

    try:
        return Path(hf_hub_download(repo_id, MANIFEST, repo_type="dataset")).parent
    except EntryNotFoundError:
        return None
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{repo_id} does not exist locally or as a dataset on the Hub. For a private one, run `hf auth login`."
        ) from None


def _create_benchmark_source(name: str, directory: Path | None, default_split: str | None = None) -> BenchmarkSource:
    splits = tuple(BENCHMARKS[name].files)
    return BenchmarkSource(name=name, path=directory, splits=splits, default_split=default_split, benchmark=name)


def _create_built_source(directory: Path, config: str | None = None, repo_id: str | None = None) -> BuiltSource:
    manifest = read_manifest(directory)
    if config not in (None, "default", "text"):
        raise ValueError(f"{repo_id or directory} is a built dataset, and has no config {config!r}. Remove `config=`.")
    return BuiltSource(
        name=repo_id or directory.resolve().name,
        path=None if repo_id else directory,
        splits=tuple(manifest["splits"]),
        benchmark=manifest["benchmark"],
        processor_provenance=manifest["processor"],
        directory=directory,
        repo_id=repo_id,
    )


def _create_table_source(name: str, tables: hf_datasets.SplitTables, directory: Path | None = None) -> TableSource:
    def read_rows(split: str | None, required: Sequence[str]) -> Iterator[QuestionRow]:
        return parse_question_rows(tables[split](), required)

    readers = {}
    for split in tables:
        standard_name = split and normalize_split_name(re.sub(r"\W", "_", split))
        is_taken = standard_name in tables or standard_name in readers
        readers[split if is_taken else standard_name] = partial(read_rows, split)
    base_directory = (directory or Path()).absolute()
    splits = tuple(filter(None, readers))
    return TableSource(name=name, path=directory, splits=splits, readers=readers, base_directory=base_directory)
