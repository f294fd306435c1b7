"""Finished batches on disk, each under a digest of its settings and inputs."""

import gzip
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kbvqa_hf.utils.files import write_atomic

BATCH_SUFFIX = ".json.gz"


@dataclass(frozen=True)
class BatchStore:
    directory: Path

    @property
    def staging_directory(self) -> Path:
        """The directory in which a run writes its output until it is complete."""
        return self.directory / "staging"

    def list_keys(self) -> list[str]:
        return [path.name.removesuffix(BATCH_SUFFIX) for path in self.directory.glob(f"*{BATCH_SUFFIX}")]

    def read_batch(self, key: str) -> list[Any]:
        return json.loads(gzip.decompress((self.directory / f"{key}{BATCH_SUFFIX}").read_bytes()))

    def write_batch(self, key: str, results: list[Any]) -> None:
        data = gzip.compress(json.dumps(results).encode(), compresslevel=1)
        write_atomic(self.directory / f"{key}{BATCH_SUFFIX}", data)

    def clear(self) -> None:
        for key in self.list_keys():
            (self.directory / f"{key}{BATCH_SUFFIX}").unlink()


@contextmanager
def open_batch_store(directory: Path, output_path: Path) -> Iterator[BatchStore]:
    """Yield the store in `directory`, locked against other runs. The lock is released if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing {output_path}. Wait for it, or choose another path.") from None
    store = BatchStore(directory)
    try:
        shutil.rmtree(store.staging_directory, ignore_errors=True)
        store.staging_directory.mkdir()
        yield store
    finally:
        shutil.rmtree(store.staging_directory, ignore_errors=True)
        with suppress(OSError):  # Windows cannot delete an open file.
            for path in [*directory.glob(".*.tmp"), directory / "lock"]:
                path.unlink()
        lock.release()
        with suppress(OSError):  # The directory stays while it holds batches.
            directory.rmdir()
