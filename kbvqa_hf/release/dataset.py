"""A built dataset as a repository, rewritten without extra columns, local paths or image metadata."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import DatasetCard

from kbvqa_hf.data.card import CONFIG_DIRECTORIES, read_dataset_card, update_dataset_card
from kbvqa_hf.data.manifest import MANIFEST, BuiltSplit, Manifest, open_split, read_manifest
from kbvqa_hf.data.shards import FEATURES, ShardWriter
from kbvqa_hf.release.attribution import LOCAL_MODEL_PREFIX, MODEL_SETTINGS, render_attribution
from kbvqa_hf.release.image_metadata import strip_image_metadata
from kbvqa_hf.release.local_paths import get_file_name, shorten_paths
from kbvqa_hf.release.repository import CARD_NAME, CARD_SEPARATOR, HUB_ID_PLACEHOLDER, Repository
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.files import compute_file_digest
from kbvqa_hf.utils.hub import is_local_model
from kbvqa_hf.utils.images import compute_image_hash
from kbvqa_hf.utils.templates import render_template

ID_COLUMNS = ("question_id", "image_id")
STANDARD_COLUMNS = frozenset({*FEATURES, *ID_COLUMNS, "stemmed_answers", "rationales", "difficult_direct_answer"})

type Row = dict[str, Any]


def build_dataset_repository(
    directory: Path,
    repo_id: str,
    staging_directory: Path,
    *,
    include_images: bool = False,
    extra_columns: Collection[str] = (),
) -> Repository:
    """Plan the release of a built dataset.

    Args:
        directory: A dataset that `kbvqa build` wrote.
        repo_id: The repository's id on the Hub.
        staging_directory: An empty directory for the rewritten shards. It must outlive the result.
        include_images: Whether to release the `default` config, which embeds the images.
        extra_columns: The columns to release besides `STANDARD_COLUMNS`, where the dataset has them.

    Returns:
        The repository.

    Raises:
        FileNotFoundError: If `directory` is not a built dataset, or lacks a shard.
        ValueError: If a shard is damaged, or `include_images` is True and the dataset has no images.
    """
    source_manifest = read_manifest(directory)
    if include_images and not source_manifest["photos"]:
        raise ValueError(f"{directory} was built without its images. Rebuild it, or omit `include_images=True`.")
    columns = read_column_names(directory)
    skipped_columns = [name for name in columns if name not in STANDARD_COLUMNS and name not in extra_columns]
    splits = {name: open_split(directory, name, include_images) for name in source_manifest["splits"]}
    model_names = _name_local_models(source_manifest["processor"], directory)
    manifest = {
        "format": source_manifest["format"],
        "benchmark": source_manifest["benchmark"],
        "processor": _anonymize_provenance(source_manifest["processor"], model_names),
        "photos": include_images,
        "about": source_manifest["about"] and shorten_paths(source_manifest["about"]),
        "splits": {
            name: {
                "rows": record["rows"],
                "source": shorten_paths(record["source"]),
                "built_with": record["built_with"],
                **_rewrite_split(splits[name], staging_directory, skipped_columns, include_images),
            }
            for name, record in source_manifest["splits"].items()
        },
    }
    files: dict[str, Path | bytes] = {
        path.relative_to(staging_directory).as_posix(): path for path in sorted(staging_directory.glob("*/*.parquet"))
    }
    files[MANIFEST] = (json.dumps(manifest, indent=2) + "\n").encode()

    notes = []
    if source_manifest["photos"] and not include_images:
        notes.append("Its images are left out. --with-photos adds them.")
    if skipped_columns:
        notes.append(f"Columns left out: {', '.join(skipped_columns)}. --column NAME adds one.")
    inputs = [f"the {len(split):,} {name} rows with digest {split.digest}" for name, split in splits.items()]
    inputs += [f"the column {name}" for name in columns if name in extra_columns and name not in STANDARD_COLUMNS]
    if include_images:
        inputs.append("the images")
    if source_card := read_dataset_card(directory):
        source_card.save(staging_directory / CARD_NAME)
    card = DatasetCard(update_dataset_card(staging_directory, source_manifest, manifest))
    _complete_card(card, manifest, repo_id, model_names)
    return Repository("dataset", repo_id, card, files, notes, inputs)


def read_column_names(directory: Path) -> list[str]:
    """Return the columns of a built dataset's `text` config, over all splits."""
    splits = [open_split(directory, name) for name in read_manifest(directory)["splits"]]
    return list(dict.fromkeys(name for split in splits for name in _read_schema(split).names))


def _read_schema(split: BuiltSplit) -> pa.Schema:
    """Return the schema of `split`, after verifying that its shards are complete."""
    row_count = 0
    for path in split.files:
        try:
            row_count += pq.read_metadata(path).num_rows
        except pa.ArrowException as error:
            raise ValueError(f"{path} is damaged. Build the dataset again.") from error
    if row_count != len(split):
        raise ValueError(
            f"{split.files[0].parent} has {row_count} {split.name} rows, not {len(split)}. Build it again."
        )
    return pq.read_schema(split.files[0])


def _rewrite_split(
    split: BuiltSplit, staging_directory: Path, skipped_columns: Collection[str], include_images: bool
) -> dict[str, Any]:
    """Write the released shards of `split`, and return the `digest` and `files` of its manifest record."""
    fields = [field for field in _read_schema(split) if field.name not in skipped_columns]
    schemas = {"default": pa.schema(fields)} if include_images else {}
    schemas["text"] = pa.schema([field for field in fields if field.name != "image"])
    rows: Iterable[Row] = split.rows([field.name for field in fields])
    if not split.benchmark:  # A benchmark's `photo_name` is a path within COCO.
        rows = _remove_image_paths(rows)

    with ExitStack() as stack:
        writers = {
            config: stack.enter_context(closing(ShardWriter(staging_directory / f"{split.name}-{config}", schema)))
            for config, schema in schemas.items()
        }
        for row in rows:
            if include_images:
                with prefix_errors(f"The image of question {row['question_id']}", OSError):
                    data = strip_image_metadata(row["image"]["bytes"])
                row |= {"image": {"bytes": data, "path": None}, "photo_hash": compute_image_hash(data)}
            for writer in writers.values():
                writer.write(row)
        for writer in writers.values():
            writer.finish()

    digest = compute_file_digest(writers["text"].files)
    files: dict[str, list[str]] = {}
    for config, writer in writers.items():
        (staging_directory / CONFIG_DIRECTORIES[config]).mkdir(exist_ok=True)
        files[config] = [f"{CONFIG_DIRECTORIES[config]}/{split.name}-{digest}-{path.name}" for path in writer.files]
        for path, name in zip(writer.files, files[config], strict=True):
            path.replace(staging_directory / name)
    return {"digest": digest, "files": files}


def _remove_image_paths(rows: Iterable[Row]) -> Iterator[Row]:
    """Reduce `photo_name`, and any id that is the image's path, to the file name. Distinct ids stay distinct."""
    released_ids: dict[tuple[str, str], str] = {}
    used_ids: set[tuple[str, str]] = set()
    for row_index, row in enumerate(rows):
        if row.get("photo_name"):
            file_name = row["photo_name"] = get_file_name(row["photo_name"])
            for column in ID_COLUMNS:
                if not isinstance(original_id := row.get(column), str):
                    continue
                if (column, original_id) not in released_ids:
                    short_id = get_file_name(original_id.partition("?")[0])
                    released_id = short_id if short_id.startswith(file_name) else original_id
                    while (column, released_id) in used_ids:
                        released_id += f"~{row_index}"
                    released_ids[column, original_id] = released_id
                    used_ids.add((column, released_id))
                row[column] = released_ids[column, original_id]
        yield row


def _name_local_models(provenance: Mapping[str, Any], directory: Path) -> dict[str, str]:
    """Return `local:NAME` for each model path in the processor's provenance."""
    settings = provenance.get("settings", {})
    model_ids = {*filter(None, map(settings.get, MODEL_SETTINGS)), *provenance.get("revisions", {})}
    return {
        model_id: LOCAL_MODEL_PREFIX + get_file_name(model_id.removeprefix(LOCAL_MODEL_PREFIX))
        for model_id in model_ids
        if is_local_model(model_id, directory)
    }


def _anonymize_provenance(provenance: Mapping[str, Any], model_names: Mapping[str, str]) -> dict[str, Any]:
    def anonymize(value: Any) -> Any:
        if isinstance(value, dict):  # A setting can have the name of a relative path, so its keys stay.
            is_settings = value is provenance.get("settings")
            return {key if is_settings else anonymize(key): anonymize(item) for key, item in value.items()}
        return model_names.get(value) or shorten_paths(value) if isinstance(value, str) else value

    return {key: anonymize(value) for key, value in provenance.items()}


def _complete_card(card: DatasetCard, manifest: Manifest, repo_id: str, model_names: Mapping[str, str]) -> None:
    """Add the repository's id and the models' licenses, and remove what the owner's edits kept of local files."""
    card.data["configs"] = [config for config in card.data["configs"] if config["config_name"] in CONFIG_DIRECTORIES]
    text = re.sub(r"<!--[^>]*`kbvqa build`[^>]*-->", "", card.text.partition(CARD_SEPARATOR)[0]).strip()
    for path in sorted(model_names, key=len, reverse=True):
        if "/" in path:
            text = text.replace(path, model_names[path])
    settings = manifest["processor"].get("settings", {})
    card.text = render_template(
        "release_dataset.md",
        text=HUB_ID_PLACEHOLDER.sub(f'"{repo_id}"', text),
        separator=CARD_SEPARATOR,
        includes_images=manifest["photos"],
        attribution=render_attribution({name: settings[name] for name in MODEL_SETTINGS if settings.get(name)}),
    )
