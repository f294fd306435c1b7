"""Writing repositories to local directories."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from kbvqa_hf.release.repository import CARD_NAME, Repository
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.files import compute_file_digest, guard_overwrite, stage_files, write_atomic


def write_repositories(
    repositories: Sequence[Repository], output_directory: Path, overwrite: bool = False
) -> list[Path]:
    """Write each repository to its own directory. All are staged before the first is replaced.

    Args:
        repositories: What to write.
        output_directory: The parent of `models`, `datasets` and `spaces`.
        overwrite: Whether to replace a directory that was edited, or was written from other inputs.

    Returns:
        The directories.

    Raises:
        OverwriteError: If data would be lost and `overwrite` is False.
    """
    directories = [output_directory / repository.path for repository in repositories]
    for repository, directory in zip(repositories, directories, strict=True):
        guard_overwrite(directory, _find_losses(repository, directory), overwrite)
    with ExitStack() as stack:
        for repository, directory in zip(repositories, directories, strict=True):
            staging_directory = stack.enter_context(stage_files(directory, commit_last=CARD_NAME))
            for name, file in repository.get_files().items():
                path = staging_directory / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(file, bytes):
                    path.write_bytes(file)
                else:
                    file.copy(path)
    for repository, directory in zip(repositories, directories, strict=True):
        for name in _list_files(directory) - {*repository.files, CARD_NAME}:
            (directory / name).unlink()
        digests = {name: compute_file_digest([directory / name]) for name in sorted(_list_files(directory))}
        write_atomic(_get_record_path(directory), json.dumps({"inputs": repository.inputs, "files": digests}).encode())
    return directories


def _find_losses(repository: Repository, directory: Path) -> list[str]:
    names = _list_files(directory)
    if not names:
        return []
    record_path = _get_record_path(directory)
    with prefix_errors(f"{record_path} is damaged. Delete it"):
        record = json.loads(record_path.read_bytes()) if record_path.is_file() else {"inputs": [], "files": {}}
    losses = [phrase for phrase in record["inputs"] if phrase not in repository.inputs]
    edited_names = sorted(
        name for name in names if record["files"].get(name) != compute_file_digest([directory / name])
    )
    if edited_names:
        losses.append(f"{len(edited_names)} added or edited file(s), such as {edited_names[0]}")
    return losses


def _get_record_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.json")


def _list_files(directory: Path) -> set[str]:
    """Return the relative paths of the files, without the bytecode that running a Space leaves."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.parent.name != "__pycache__"]
    return {path.relative_to(directory).as_posix() for path in paths}
