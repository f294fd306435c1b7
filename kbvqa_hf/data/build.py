"""Running the vision models once, and storing the contexts as a dataset that `load_dataset` opens."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kbvqa_hf import __version__
from kbvqa_hf.data.batch_runner import BATCH_SIZE, BatchRunner, ModelInputs, RowResult, RunSummary
from kbvqa_hf.data.batch_store import BatchStore, open_batch_store
from kbvqa_hf.data.card import (
    CARD_NAME,
    CONFIG_DIRECTORIES,
    read_dataset_card,
    render_dataset_card,
    update_dataset_card,
)
from kbvqa_hf.data.manifest import FORMAT_VERSION, MANIFEST, Manifest, is_built_dataset, open_split, read_manifest
from kbvqa_hf.data.questions import (
    CONTEXT_COLUMNS,
    Question,
    Questions,
    extract_model_inputs,
    prefix_reserved_columns,
    read_question_image,
)
from kbvqa_hf.data.row_keys import RowKey, find_row_losses
from kbvqa_hf.data.shards import ShardWriter, infer_schema, merge_schemas
from kbvqa_hf.data.sources import SourceLike, open_splits
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.distributed import get_rank_and_world_size
from kbvqa_hf.utils.files import compute_file_digest, guard_overwrite, stage_files
from kbvqa_hf.utils.images import ImageLoadError, compute_image_hash

if TYPE_CHECKING:
    from kbvqa_hf.processing.processor import KBVQAProcessor

UNFINISHED_DIRECTORY = ".unfinished"
SHARD_NAME = re.compile(r"\w+-[0-9a-f]{12}-\d{5}\.parquet")
LEADING_COLUMNS = ("question_id", "image_id", "image", "photo_name", "question")


@dataclass(frozen=True)
class StagedSplit:
    files: dict[str, list[Path]]
    """The Parquet files of each config."""
    row_keys: list[RowKey]


def build(
    processor: KBVQAProcessor,
    questions: Questions | SourceLike,
    output_directory: str | Path,
    *,
    with_images: bool = True,
    about: str | None = None,
    overwrite: bool = False,
    batch_size: int = BATCH_SIZE,
    progress: bool = True,
) -> RunSummary:
    """Extract the context of each question, and write the rows as a dataset. An interrupted build resumes.

    Args:
        processor: The vision models and their settings.
        questions: The result of `open_questions`, which becomes its split (by default `train`). Or anything that
            `open_questions` accepts, such as a path, a Hub id or a `Dataset`, of which every split is built.
        output_directory: A new or empty directory, or a built dataset, whose other splits are kept.
        with_images: Whether to embed the images. If False, only the `text` config is written.
        about: Markdown for the top of the card.
        overwrite: Whether to proceed when stored rows, columns, images or splits would be lost.
        batch_size: The number of rows that are processed and saved together.
        progress: Whether to show a progress bar.

    Returns:
        The row counts, and a message for each row that failed and was left out.

    Raises:
        OverwriteError: If existing data would be lost and `overwrite` is False. Nothing is changed.
        ValueError: If the questions are malformed, or every row fails.
    """
    splits = [questions] if isinstance(questions, Questions) else open_splits(questions)
    summaries = build_splits(
        processor,
        splits,
        output_directory,
        with_images=with_images,
        about=about,
        overwrite=overwrite,
        batch_size=batch_size,
        progress=progress,
    )
    return RunSummary(
        sum(summary.rows for summary in summaries.values()),
        sum(summary.reused for summary in summaries.values()),
        [
            error if len(summaries) == 1 else f"{split}, {error}"
            for split, summary in summaries.items()
            for error in summary.errors
        ],
    )


def build_splits(
    processor: KBVQAProcessor,
    splits: Sequence[Questions],
    output_directory: str | Path,
    *,
    with_images: bool = True,
    about: str | None = None,
    overwrite: bool = False,
    batch_size: int = BATCH_SIZE,
    progress: bool = True,
    reuse_from: Path | None = None,
) -> dict[str, RunSummary]:
    """Like `build`, but stage all of `splits`, commit them together, and return a summary for each.

    `reuse_from` is another built dataset, whose batches are reused where the settings and inputs are the same.
    """
    directory = Path(output_directory).expanduser()
    provenance = json.loads(json.dumps(processor.provenance()))
    process_batch = partial(_extract_contexts, processor)
    runners = {
        questions.split or "train": BatchRunner(
            questions.with_images(), process_batch, provenance, batch_size, progress=progress
        )
        for questions in splits
    }
    if get_rank_and_world_size()[0] > 0:
        return {split: runner.run_worker() for split, runner in runners.items()}
    schemas = {split: infer_schema(map(_create_row, runner.questions)) for split, runner in runners.items()}
    manifest = {
        "format": FORMAT_VERSION,
        "benchmark": splits[0].benchmark,
        "processor": provenance,
        "photos": with_images,
    }
    _guard_unrelated_files(directory, overwrite)
    with open_batch_store(directory / UNFINISHED_DIRECTORY, directory) as store:
        previous = ExistingDataset(directory, read_manifest(directory) if is_built_dataset(directory) else None)
        losses = previous.find_structural_losses(manifest, schemas)
        for split, runner in runners.items():
            if split in previous.splits:
                losses += previous.find_row_losses(split, runner.questions.row_keys)
        guard_overwrite(directory, losses, overwrite)
        records = previous.get_retained_splits(manifest, schemas)
        retained_schemas = [pq.read_schema(open_split(directory, split, with_images).files[0]) for split in records]
        merge_schemas([*schemas.values(), *retained_schemas])
        if previous.manifest:
            read_dataset_card(directory)  # A malformed card fails now, and not after the run.

        staged_splits = {}
        for split, runner in runners.items():
            for stored_directory in filter(None, [directory, reuse_from]):
                _seed_store_from_split(store, runner, stored_directory, split)
            staged_splits[split] = _stage_split(runner, store, split, schemas[split], with_images)
            if split in previous.splits:  # Only the run shows which rows fail.
                guard_overwrite(directory, previous.find_row_losses(split, staged_splits[split].row_keys), overwrite)

        for split, staged_split in staged_splits.items():
            questions = runners[split].questions
            is_in_place = split in previous.splits and questions.path and questions.path.samefile(directory)
            records[split] = {
                "rows": len(staged_split.row_keys),
                "source": previous.splits[split]["source"] if is_in_place else questions.name,
                "built_with": f"kbvqa-hf {__version__}",
                **_publish_shards(staged_split, directory, split),
            }
        manifest["about"] = about or (previous.manifest["about"] if previous.has_source_of(manifest) else None)
        manifest["splits"] = dict(sorted(records.items(), key=lambda item: (item[0] == "test", item[0])))
        _commit_manifest(directory, previous.manifest, manifest)
        if not any(runner.summary.errors for runner in runners.values()):  # Otherwise a rerun reuses the batches.
            store.clear()
    return {split: runner.summary for split, runner in runners.items()}


class ExistingDataset:
    """The current content of the output directory, and what a build would remove from it."""

    def __init__(self, directory: Path, manifest: Manifest | None) -> None:
        self.directory = directory
        self.manifest: Manifest = manifest or {}
        self.splits: dict[str, Any] = self.manifest.get("splits", {})

    def has_source_of(self, manifest: Manifest) -> bool:
        return bool(self.manifest) and self.manifest["benchmark"] == manifest["benchmark"]

    def get_retained_splits(self, manifest: Manifest, new_splits: Iterable[str]) -> dict[str, Any]:
        """Return the records of the splits that are not rebuilt and are compatible with `manifest`."""
        if not self.splits or self._describe_incompatibility(manifest):
            return {}
        return {split: record for split, record in self.splits.items() if split not in new_splits}

    def find_structural_losses(self, manifest: Manifest, schemas: Mapping[str, pa.Schema]) -> list[str]:
        """Return the splits, images and columns that building the splits of `schemas` would remove."""
        losses = []
        for split, record in self.splits.items():
            if split not in schemas:
                if incompatibility := self._describe_incompatibility(manifest):
                    losses.append(f"the {split} split ({record['rows']:,} rows), built with {incompatibility}")
                continue
            if not manifest["photos"] and any(map(self._has_file, record["files"].get("default", ()))):
                losses.append(f"the {record['rows']:,} embedded images of the {split} split")
            if self._has_file(file_name := record["files"]["text"][0]):
                stored_columns = pq.read_schema(self.directory / file_name).names
                if lost_columns := [name for name in stored_columns if name not in schemas[split].names]:
                    losses.append(f"the columns {', '.join(lost_columns)} of the {split} split")
        if self.manifest and not self.has_source_of(manifest) and self._has_file(CARD_NAME):
            losses.append(f"{CARD_NAME}, which credits another source")
        return losses

    def find_row_losses(self, split: str, row_keys: Sequence[RowKey]) -> list[str]:
        try:
            rows = open_split(self.directory, split).rows(["question", "choices", "photo_hash", "photo_name"])
            stored_keys = [
                RowKey.from_inputs(**extract_model_inputs(row), image_hash=row["photo_hash"]) for row in rows
            ]
        except OSError, ValueError:
            return [f"the {split} split, which is incomplete and cannot be compared with the new rows"]
        return find_row_losses(stored_keys, row_keys, f"rows of the {split} split")

    def _has_file(self, file_name: str) -> bool:
        return (self.directory / file_name).is_file()

    def _describe_incompatibility(self, manifest: Manifest) -> str | None:
        """Return the first setting that differs. All splits of a dataset share one source and one processor."""

        def flatten(manifest: Manifest) -> dict[str, Any]:
            provenance = manifest["processor"]
            common = {"source": manifest["benchmark"], "images": manifest["photos"]}
            return common | provenance.get("settings", {}) | provenance

        stored, requested = flatten(self.manifest), flatten(manifest)
        for name in stored | requested:
            if stored.get(name) != requested.get(name):
                return f"{name} = {stored.get(name)!r}, not {requested.get(name)!r}"
        return None


def _guard_unrelated_files(directory: Path, overwrite: bool) -> None:
    if directory.is_file():
        raise FileExistsError(f"{directory} is a file, and a dataset needs a directory.")
    if is_built_dataset(directory):
        return
    names = {path.name for path in directory.glob("[!.]*")}
    if (directory / UNFINISHED_DIRECTORY).is_dir():  # An interrupted first build may have published shards.
        names -= set(CONFIG_DIRECTORIES.values())
    if CARD_NAME in names:
        guard_overwrite(directory, [f"{CARD_NAME}, which is not a built dataset's card"], overwrite)
    elif names and not overwrite:
        raise FileExistsError(
            f"{directory} holds {min(names)}, and is not a built dataset. Choose an empty directory, or pass "
            "`overwrite=True` to build beside its files."
        )


def _extract_contexts(processor: KBVQAProcessor, batch: list[ModelInputs]) -> list[dict[str, Any]]:
    processor.clear_cache()  # A batch's results must not depend on the batches before it.
    images, questions, choices = ([row[name] for row in batch] for name in ("image", "question", "choices"))
    return [context.to_row() for context in processor.describe(images, questions, choices)]


def _create_row(question: Question) -> dict[str, Any]:
    """Return the columns of a row, with an empty context. A source's own `caption` becomes `input_caption`."""
    values = prefix_reserved_columns(question.values, CONTEXT_COLUMNS) | {"image": None}
    leading_values = {name: values[name] for name in LEADING_COLUMNS if name in values}
    return leading_values | values | dict.fromkeys(CONTEXT_COLUMNS)


def _seed_store_from_split(store: BatchStore, runner: BatchRunner, directory: Path, split: str) -> None:
    """Copy a stored split's contexts into `store`, so that only the batches that changed are recomputed."""
    with suppress(FileNotFoundError, ValueError):
        rows = open_split(directory, split)
        for batch in batched(rows if rows.settings == runner.settings else (), runner.batch_size, strict=False):
            key = runner.compute_batch_key([extract_model_inputs(row) | {"image": row["photo_hash"]} for row in batch])
            store.write_batch(key, [Context.from_row(row).to_row() for row in batch])


def _stage_split(
    runner: BatchRunner, store: BatchStore, split: str, schema: pa.Schema, with_images: bool
) -> StagedSplit:
    schemas = {"default": schema} if with_images else {}
    schemas["text"] = schema.remove(schema.get_field_index("image"))
    row_keys = []
    with ExitStack() as stack:
        writers = {
            config: stack.enter_context(closing(ShardWriter(store.staging_directory / split / config, config_schema)))
            for config, config_schema in schemas.items()
        }
        for result in stack.enter_context(closing(runner.iter_results(store))):
            if result.error:
                continue
            row = _create_row(result.question) | result.output
            try:
                row["image"] = {"bytes": _get_image_bytes(result), "path": None} if with_images else None
            except ImageLoadError as error:
                runner.record_error(result.question, str(error))
                continue
            for writer in writers.values():
                writer.write(row)
            row_keys.append(result.question.get_key(result.image_hash))
        for writer in writers.values():
            writer.finish()
    if not row_keys:
        raise ValueError(f"Every row failed, so nothing was written. First, {runner.summary.errors[0]}")
    return StagedSplit({config: writer.files for config, writer in writers.items()}, row_keys)


def _get_image_bytes(result: RowResult) -> bytes:
    data = result.image_bytes or read_question_image(result.question)
    if compute_image_hash(data) != result.image_hash:
        raise ImageLoadError("The image changed during the run, or differs between the machines")
    return data


def _publish_shards(staged_split: StagedSplit, directory: Path, split: str) -> dict[str, Any]:
    """Move the shards into `directory`. They are named by content, so the current manifest's files stay valid."""
    digest = compute_file_digest(staged_split.files["text"])
    file_names: dict[str, list[str]] = {}
    for config, paths in staged_split.files.items():
        (directory / CONFIG_DIRECTORIES[config]).mkdir(exist_ok=True)
        file_names[config] = [f"{CONFIG_DIRECTORIES[config]}/{split}-{digest}-{path.name}" for path in paths]
        for path, file_name in zip(paths, file_names[config], strict=True):
            path.replace(directory / file_name)
    return {"digest": digest, "files": file_names}


def _commit_manifest(directory: Path, previous_manifest: Manifest, manifest: Manifest) -> None:
    """Switch the card and the manifest to the new shards, and only then delete the old ones."""
    if previous_manifest:
        card = update_dataset_card(directory, previous_manifest, manifest)
    else:
        card = render_dataset_card(directory, manifest)
    with stage_files(directory, commit_last=MANIFEST) as staging_directory:
        (staging_directory / CARD_NAME).write_bytes(card.encode())
        (staging_directory / MANIFEST).write_bytes((json.dumps(manifest, indent=2) + "\n").encode())
    current_names = {
        name for record in manifest["splits"].values() for names in record["files"].values() for name in names
    }
    for subdirectory in CONFIG_DIRECTORIES.values():
        for path in (directory / subdirectory).glob("*.parquet"):
            if SHARD_NAME.fullmatch(path.name) and f"{subdirectory}/{path.name}" not in current_names:
                path.unlink()
