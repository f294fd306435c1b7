"""Reading a built dataset's directory without importing `datasets`, which takes seconds."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbvqa_hf.data.benchmarks import normalize_split_name
from kbvqa_hf.utils.tables import stream_parquet

MANIFEST = "kbvqa.json"
FORMAT_VERSION = 1
"""Incremented only when a reader of the previous version would misread the directory."""

type Manifest = dict[str, Any]


@dataclass(frozen=True)
class BuiltSplit:
    """One split of a built dataset. It can be iterated repeatedly, for dicts in which `image` is undecoded."""

    name: str
    files: tuple[Path, ...]
    num_rows: int
    settings: dict[str, Any]
    """The provenance of the processor that built it."""
    benchmark: str | None
    """"okvqa" or "aokvqa", or None for other questions."""
    digest: str
    """A digest of the rows."""

    def __len__(self) -> int:
        return self.num_rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.rows()

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield the rows, with only those of `columns` that exist. Omitting the embeddings is much faster."""
        for path in self.files:
            yield from stream_parquet(path, columns)


def is_built_dataset(directory: str | os.PathLike[str]) -> bool:
    return (Path(directory) / MANIFEST).is_file()


def read_manifest(directory: str | os.PathLike[str]) -> Manifest:
    """Return a built dataset's `kbvqa.json`: `benchmark`, `processor`, and `splits` with the files of each.

    Raises:
        FileNotFoundError: If `directory` has no manifest.
        ValueError: If the manifest is corrupt, or has a later format version.
    """
    path = Path(directory) / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a built dataset: it has no {MANIFEST}. `kbvqa build` makes one.")
    try:
        manifest = json.loads(path.read_bytes())
        is_later_version = manifest["format"] > FORMAT_VERSION
    except ValueError, KeyError, TypeError:
        raise ValueError(f"{path} is corrupt, or was not written by `kbvqa build`.") from None
    if is_later_version:
        raise ValueError(f"{directory} was built by a later version of kbvqa-hf. Upgrade to read it.")
    return manifest


def open_split(directory: str | os.PathLike[str], split: str | None = None, with_images: bool = False) -> BuiltSplit:
    """Open one split of the built dataset in `directory`.

    Args:
        directory: The output of `build`.
        split: By default the only split, or else `validation`.
        with_images: Whether the rows include the `image` column.

    Raises:
        FileNotFoundError: If the manifest or a Parquet file is missing.
        ValueError: If there is no such split, or it has no images and they are requested.
    """
    manifest = read_manifest(directory)
    splits = manifest["splits"]
    name = normalize_split_name(split or (next(iter(splits)) if len(splits) == 1 else "validation"))
    if name not in splits:
        raise ValueError(f"{directory} has no split {name!r}. Pass `split=` with one of: {', '.join(splits)}.")
    record = splits[name]
    if with_images and "default" not in record["files"]:
        raise ValueError(
            f"{directory} was built without its images. Pass `image_directory=`, or rebuild it with them."
        )
    paths = tuple(Path(directory) / file_name for file_name in record["files"]["default" if with_images else "text"])
    if missing_paths := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{missing_paths[0]} is missing. Copy the whole dataset, or rebuild it.")
    return BuiltSplit(name, paths, record["rows"], manifest["processor"], manifest["benchmark"], record["digest"])
