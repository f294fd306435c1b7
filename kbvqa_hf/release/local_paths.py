"""Detection and removal of local paths, which name their owner and resolve on no other machine."""

import re
from pathlib import Path, PureWindowsPath

_SEPARATOR = r"[/\\]+"
_PATH = re.compile(
    rf"(?<![\w.:/\\<)\]-])(?P<root>(?:~|\.\.|[A-Za-z]:|file:)?{_SEPARATOR})"
    # A directory name can contain single spaces, and the file name cannot.
    rf"(?P<directories>(?:[\w.@+-]+(?: [\w@+-]+){{0,3}}{_SEPARATOR})*)(?P<name>[\w.@+-]+)"
)
_USER_DIRECTORIES = {"home", "Users", "root", "mnt", "media", "Volumes", "scratch", "tmp", "content", "workspace"}


def get_file_name(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return PureWindowsPath(path).name


def shorten_paths(text: str) -> str:
    """Replace each local path in `text` with its last component.

    >>> shorten_paths("Read /home/ada/cats.csv, and sent it to https://example.org/a/b or /v1/completions.")
    'Read cats.csv, and sent it to https://example.org/a/b or /v1/completions.'
    """

    def shorten(match: re.Match[str]) -> str:
        top_directory = re.split(_SEPARATOR, match["directories"])[0]
        has_local_root = bool(match["root"].strip("/\\"))
        is_local = top_directory and (top_directory in _USER_DIRECTORIES or Path("/", top_directory).is_dir())
        return match["name"] if has_local_root or is_local else match[0]

    return _PATH.sub(shorten, text)
