"""Atomic writes, digests, and the rule for replacing existing output."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class OverwriteError(FileExistsError):
    """Writing the output would lose existing data, and `overwrite` is False."""


def guard_overwrite(path: Path, losses: Sequence[str], overwrite: bool) -> None:
    """Apply the rule that every writer shares.

    Existing output is replaced only by a complete result for the same inputs, or a superset of it.

    Args:
        path: The file or directory that is about to be replaced.
        losses: What `path` holds and the new result lacks, as noun phrases such as "39 of its 40 answers".
        overwrite: Whether the caller accepts the losses.

    Raises:
        OverwriteError: If there are `losses` and `overwrite` is False.
    """
    if losses and not overwrite:
        raise OverwriteError(
            f"Writing {path} would lose {'; '.join(losses)}. Choose another path, or pass `overwrite=True`."
        )


def compute_digest(value: object) -> str:
    """Return a digest of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def compute_file_digest(paths: Iterable[Path], length: int = 12) -> str:
    """Return `length` hexadecimal digits of a digest of the files' contents, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:length]


def fsync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_atomic(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file, fsync it, and rename it to `path`."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        temporary_path.write_bytes(data)
        fsync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_files(directory: Path, commit_last: str = "") -> Iterator[Path]:
    """Yield an empty staging directory, and move its files into `directory` if the block succeeds.

    Each file is replaced atomically, and only after all of them are on disk. Other files in `directory` stay.

    Args:
        directory: The destination. It is created if necessary.
        commit_last: The name of the file that marks the output as complete.
    """
    directory.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=".staging-", dir=directory))
    try:
        yield staging_directory
        staged_files = [path for path in staging_directory.rglob("*") if path.is_file()]
        for path in staged_files:
            fsync_file(path)
        for path in sorted(staged_files, key=lambda path: path.name == commit_last):
            destination = directory / path.relative_to(staging_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
