"""Generated plots and tables, with a hidden record of their inputs so that a rerun can tell what it would lose."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbvqa_hf.data.row_keys import RowKey, find_row_losses
from kbvqa_hf.utils.files import compute_file_digest, stage_files


@dataclass(frozen=True)
class OutputFiles:
    """The files that one result consists of. Other files in `directory` are left alone."""

    directory: Path
    name: str
    """Distinguishes the record from those of other results in `directory`."""

    def __post_init__(self) -> None:
        if self.directory.is_file():
            raise FileExistsError(f"{self.directory} is a file, and the output needs a directory.")

    @property
    def record_path(self) -> Path:
        return self.directory / f".{self.name}.kbvqa.json"

    def find_losses(
        self, file_names: Collection[str], row_keys: Sequence[RowKey], replaceable_names: Collection[str] = ()
    ) -> list[str]:
        """Return what writing `file_names`, computed from the rows `row_keys`, would lose.

        The caller checks the content of `replaceable_names` itself, so those may have another author.
        """
        digests, stored_keys = self._read_record()
        unedited_names = self.list_unedited_files()
        losses = [
            f"the edits to {name}" if name in digests else f"{name}, which this command did not write"
            for name in file_names
            if (self.directory / name).exists() and name not in (*unedited_names, *replaceable_names)
        ]
        losses += [f"{name}, which the new result lacks" for name in unedited_names if name not in file_names]
        if unedited_names:
            losses += find_row_losses(stored_keys, row_keys, f"questions behind {', '.join(unedited_names)}")
        return losses

    def list_unedited_files(self) -> list[str]:
        """Return the names of the files that are still as `write` left them."""
        digests, _ = self._read_record()
        return [
            name
            for name, digest in digests.items()
            if (self.directory / name).is_file() and compute_file_digest([self.directory / name]) == digest
        ]

    def write(self, contents: Mapping[str, bytes], row_keys: Sequence[RowKey]) -> None:
        """Write `contents` by file name, and delete the previous result's other files unless they were edited."""
        stale_names = set(self.list_unedited_files()) - contents.keys()
        with stage_files(self.directory, commit_last=self.record_path.name) as staging_directory:
            for name, data in contents.items():
                (staging_directory / name).write_bytes(data)
            record = {
                "files": {name: compute_file_digest([staging_directory / name]) for name in contents},
                "row_keys": [key.serialize() for key in row_keys],
            }
            (staging_directory / self.record_path.name).write_text(json.dumps(record), encoding="utf-8")
        for name in stale_names:
            (self.directory / name).unlink()

    def _read_record(self) -> tuple[dict[str, str], list[RowKey]]:
        try:
            record = json.loads(self.record_path.read_bytes())
            digests = {Path(name).name: digest for name, digest in record["files"].items()}
            return digests, list(map(RowKey.parse, record["row_keys"]))
        except FileNotFoundError, ValueError, KeyError, TypeError:
            return {}, []
