"""Reading an image file's bytes from a path, URL, data URI, base64 string or file object."""

import io
import os
import re
import time
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import httpx2

MAX_FILE_BYTES = 500_000_000
DOWNLOAD_TIMEOUT_SECONDS = 60.0

# The signatures of JPEG, PNG, GIF, WebP, BMP, TIFF, and HEIF or AVIF, in base64.
_BASE64_IMAGE = re.compile(
    r"\s*(?:/9j/|iVBORw0K|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A|AAAA.GZ0eX)[A-Za-z0-9+/\s]{32,}+[=\s]*"
)


def is_url(text: str) -> bool:
    """Return whether `text` starts with `http://` or `https://`."""
    return text[:8].lower().startswith(("http://", "https://"))


def is_inline_image(text: str) -> bool:
    """Return whether `text` holds an image file itself, as a data URI or in base64, and is therefore not a path."""
    if text[:5].lower() == "data:":
        return True
    return _BASE64_IMAGE.fullmatch(text) is not None and not os.path.exists(text)  # noqa: PTH110


def describe_image_source(source: Any) -> str:
    """Return the name of an image for a message, without a URL's password and query."""
    if isinstance(source, Mapping):
        source = source.get("path") or source.get("bytes") or source
    if not isinstance(source, str | os.PathLike):
        file_name = getattr(source, "filename", None) or getattr(source, "name", None)
        return f"'{file_name}'" if isinstance(file_name, str) else f"given as {type(source).__name__}"
    name = str(source)
    if is_inline_image(name):
        return "given as a data URI" if name[:5].lower() == "data:" else "given as base64"
    if is_url(name):
        scheme, _, rest = name.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        name = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    return f"'{name[:500]}'"


def read_image_bytes(source: Any) -> bytes:
    """Return the bytes of an image file, without decoding them.

    Args:
        source: A path, URL, data URI, base64 string, bytes, binary file, or `{"bytes", "path"}` dict.

    Returns:
        The file's content.

    Raises:
        OSError: If a path cannot be read.
        httpx2.HTTPError: If a connection fails.
        ValueError: If `source` has another type, the server returns an error, or the file is over `MAX_FILE_BYTES`.
    """
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and is_url(source):
        data = _download_file(source)
    elif isinstance(source, str) and is_inline_image(source):
        data = _decode_inline_image(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        _validate_byte_count(path.stat().st_size)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    elif isinstance(source, io.TextIOBase):
        raise ValueError('the file is open as text; open it with "rb"')
    elif hasattr(source, "read"):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        data = source.read(MAX_FILE_BYTES + 1)
    else:
        raise ValueError("pass a path, URL, data URI, base64 string, bytes, binary file, array or PIL image")
    _validate_byte_count(len(data))
    return data


def _decode_inline_image(text: str) -> bytes:
    if text[:5].lower() != "data:":
        return b64decode(text)
    header, _, payload = text.partition(",")
    data = unquote_to_bytes(payload)
    return b64decode(data) if header.lower().endswith(";base64") else data


def _download_file(url: str) -> bytes:
    deadline = time.monotonic() + DOWNLOAD_TIMEOUT_SECONDS
    headers = {"User-Agent": "kbvqa-hf"}  # Wikimedia, for example, rejects an HTTP library's default.
    read_timeout = DOWNLOAD_TIMEOUT_SECONDS / 3
    with httpx2.stream("GET", url, headers=headers, follow_redirects=True, timeout=read_timeout) as response:
        if not response.is_success:
            raise ValueError(f"the server answered {response.status_code} {response.reason_phrase}")
        _validate_byte_count(int(response.headers.get("Content-Length", 0)))
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            _validate_byte_count(len(data))
            if time.monotonic() > deadline:
                raise ValueError(f"the download took over {DOWNLOAD_TIMEOUT_SECONDS:g} seconds")
    return bytes(data)


def _validate_byte_count(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
