"""Recognizing reference images in table cells, and resolving them without decoding or downloading."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from kbvqa_hf.schema import ImageSource
from kbvqa_hf.utils.image_sources import describe_image_source, is_inline_image, is_url
from kbvqa_hf.utils.images import DecodedImage, ImageLoadError, load_image
from kbvqa_hf.utils.tables import is_empty, normalize_column_name

COLUMN_SAMPLE_SIZE = 200

_IMAGE_SUFFIX = re.compile(r"\.(?:jpe?g|jfif|png|gif|webp|avif|hei[cf]|tiff?|bmp|jp2|svg)$", re.IGNORECASE)
_IMAGE_NAME = re.compile(
    r".*(?:image|img|photo|photograph|picture|thumbnail)s?(?:url|uri|path|file|filename|link|src)?s?\d*"
)
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftyp(?:hei|avi|mif)", re.S
)


def is_image_name(name: str) -> bool:
    """Return whether `name` is a header such as `Photo`, `image_url` or `Product image 2`."""
    return _IMAGE_NAME.fullmatch(normalize_column_name(name[-100:])) is not None


def find_image_columns(rows: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the columns whose cells are mostly images. Under an image's name, any path or URL counts as one."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for column, cell in row.items():
            if len(sample := samples[column]) < COLUMN_SAMPLE_SIZE and not is_empty(cell):
                sample += split_image_cell(cell)[:1]
    columns = set()
    for column, sample in samples.items():
        has_image_name = is_image_name(column)
        image_count = sum(_is_image(value, has_image_name) for value in sample)
        if 2 * image_count > len(sample) or (has_image_name and (image_count or not sample)):
            columns.add(column)
    return columns


def split_image_cell(cell: Any) -> list[Any]:
    """Return the images of a cell, which may be a list or a list written as text.

    >>> split_image_cell("a.jpg | b.jpg"), split_image_cell("['a.jpg', 'b.jpg']"), split_image_cell("vase, blue.jpg")
    (['a.jpg', 'b.jpg'], ['a.jpg', 'b.jpg'], ['vase, blue.jpg'])
    """
    if isinstance(cell, list | tuple):
        return [value for item in cell for value in split_image_cell(item)]
    if isinstance(cell, Mapping):
        return split_image_cell(cell.get("bytes") or cell.get("path") or cell.get("url") or cell.get("src"))
    if not isinstance(cell, str):
        return [] if is_empty(cell) else [cell]
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        return [double or single for double, single in re.findall(r'"([^"]+)"|\'([^\']+)\'', text)]
    parts = [part.strip() for part in re.split(r"[;,\n]", text) if part.strip()]
    if "|" in text or not (all(map(is_url, parts)) or all(map(_has_image_suffix, parts))):
        parts = [part.strip() for part in text.split("|") if part.strip()]
    return parts


def _has_image_suffix(text: str) -> bool:
    return _IMAGE_SUFFIX.search(re.split(r"[?#]", text)[0][-6:] if is_url(text) else text[-6:]) is not None


def _is_image(value: Any, has_image_name: bool) -> bool:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if is_inline_image(text):
            return text[:5].lower() != "data:" or text[:11].lower() == "data:image/"
        is_path_or_url = is_url(text) or ("/" in text and " " not in text and len(text) > 3)
        return _has_image_suffix(text) or (has_image_name and is_path_or_url)
    if isinstance(value, bytes | bytearray):
        return has_image_name or _IMAGE_SIGNATURE.match(value) is not None
    dimension_count = getattr(value, "ndim", 0)
    return (
        isinstance(value, Image.Image | DecodedImage)
        or dimension_count == 3
        or (has_image_name and dimension_count == 2)
    )


class ImageResolver:
    """Turns the image references of documents into `ImageSource`s.

    Args:
        on_skip: Called with a message for each image that is missing or not allowed.
        allow_external: Whether URLs, and paths outside a document's directory, are allowed.
    """

    def __init__(self, on_skip: Callable[[str], None], allow_external: bool) -> None:
        self.on_skip, self.allow_external = on_skip, allow_external
        self.referenced_paths: set[Path] = set()

    def resolve_images(self, values: Iterable[Any], directory: Path, location: str) -> tuple[ImageSource, ...]:
        """Return the usable `values`. Paths are relative to `directory`, and `location` starts each message."""
        images = []
        for value in values:
            try:
                images.append(self._resolve_image(value, directory))
            except ImageLoadError as error:
                self.on_skip(f"{location}: {error}")
        return tuple(images)

    def _resolve_image(self, value: Any, directory: Path) -> ImageSource:
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        if not isinstance(value, str | os.PathLike):
            return load_image(value)
        text = str(value)
        if is_inline_image(text) or (is_url(text) and self.allow_external):
            return text
        path = Path(os.path.abspath(directory / os.path.expanduser(text.replace("\\", "/"))))  # noqa: PTH100, PTH111
        if "\0" in text:
            reason = "is not a valid path"
        elif not self.allow_external and (is_url(text) or not path.resolve().is_relative_to(directory.resolve())):
            reason = "is outside the document's directory"
        elif not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            reason = "does not exist"
        else:
            self.referenced_paths.add(path)
            return path
        raise ImageLoadError(f"the reference image {describe_image_source(text)} {reason}.")
