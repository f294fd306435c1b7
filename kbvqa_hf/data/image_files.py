"""Finding image files on disk: all of those in a directory, or the ones that a table names."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from kbvqa_hf.utils.image_sources import is_inline_image, is_url

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".ico", ".jfif", ".jp2", ".jpeg", ".jpg", ".png", ".ppm", ".psd",
    ".tga", ".tif", ".tiff", ".webp",
})  # fmt: skip
"""A file with one of these suffixes is listed even if it is damaged, so that it is reported."""
SIGNATURE_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "PSD")
"""The formats that are recognized by content, under any suffix."""
SYSTEM_FILE_NAMES = frozenset({"thumbs.db", "desktop.ini"})


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield every file below `directory` that is not hidden. Symlinks are followed, without cycles."""
    visited = set(directory.resolve().parents)
    pending = deque([directory])
    while pending:
        current = pending.popleft()
        if (target := current.resolve()) in visited:
            logger.warning(f"Skipping {current}, which leads back to {target}.")
            continue
        visited.add(target)
        with os.scandir(current) as entries:
            visible_entries = sorted(
                (entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name
            )
        for entry in visible_entries:
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft(Path(entry))
            elif entry.is_symlink() and Path(entry).is_dir():
                pending.append(Path(entry))  # Last, so that a directory is listed under its real name.
            else:
                yield Path(entry)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image's suffix or header. No pixel is decoded."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=SIGNATURE_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


def list_image_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the images below `directory`, and log the files that are not images."""
    image_names: list[str] = []
    skipped_names: list[str] = []
    for path in walk_files(directory):
        if path.name.lower() not in SYSTEM_FILE_NAMES:
            (image_names if is_image_file(path) else skipped_names).append(path.relative_to(directory).as_posix())
    if skipped_names:
        logger.warning(
            f"{directory}: skipping {len(skipped_names):,} files that are not in a supported image format, "
            f"such as {', '.join(sorted(skipped_names)[:5])}."
        )
    return sorted(image_names)


def search_image_files(directory: Path, names: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the images below `directory` that match each of `names`. Memory depends on `names` alone.

    A file matches a name that its path ends with, with or without its suffix. A file directly in `directory` also
    matches by base name alone, if no other name has that base name.
    """
    directory = directory.absolute()
    matches: dict[Path, list[Path]] = {name: [] for name in names}
    names_by_base_name = defaultdict(list)
    for name in matches:
        names_by_base_name[name.name].append(name)
    for name in matches:
        is_unique = len(names_by_base_name[name.name]) == 1
        candidates = [directory / name, directory / name.name] if is_unique else [directory / name]
        matches[name] += [path for path in candidates if path.is_file()][:1]
    unresolved_names = {name for name, paths in matches.items() if not paths}
    for path in walk_files(directory) if unresolved_names else ():
        for base_name in {path.name, path.stem}:
            parts = (*path.parent.parts, base_name)
            for name in unresolved_names.intersection(names_by_base_name.get(base_name, ())):
                if parts[-len(name.parts) :] == name.parts and is_image_file(path):
                    matches[name].append(path)
    return matches


def parse_image_path(cell: object) -> Path | None:
    """Return the path in an image cell, or None for a URL, a data URI or an embedded image."""
    if not isinstance(cell, str) or is_url(cell) or is_inline_image(cell):
        return None
    return Path(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111 - Path.expanduser raises on "~a.jpg".


def get_image_name(cell: str | Mapping[str, Any] | None) -> str | None:
    """Return a name for an image cell that is safe to share: it has no home directory or URL signature.

    >>> get_image_name("https://example.com/a/cat.jpg?signature=secret")
    'cat.jpg'
    """
    if isinstance(cell, Mapping):
        return get_image_name(PureWindowsPath(cell["path"]).name.partition("?")[0]) if cell.get("path") else None
    if path := parse_image_path(cell):
        return path.name if path.is_absolute() or PureWindowsPath(path).drive else path.as_posix()
    return urlsplit(cell).path.rpartition("/")[2] if cell and is_url(cell) else None
