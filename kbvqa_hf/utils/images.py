"""Decoding images as an image viewer displays them, in bounded memory."""

import hashlib
import io
import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps

from kbvqa_hf.utils.heap import trim_heap
from kbvqa_hf.utils.image_sources import describe_image_source, read_image_bytes

MAX_IMAGE_SIDE = 2048
MAX_PIXELS = 175_000_000
"""Just under the size that Pillow refuses to open."""
LARGE_IMAGE_PIXELS = 25_000_000
"""Only one image over this size, or with a file of more bytes than this, is decoded at a time."""
MAX_CONCURRENT_DECODES = 4
LONG_IMAGE_ASPECT_RATIO = 2.5
"""An image more elongated than this, such as a scrolling screenshot, is also kept at a higher resolution for OCR."""
MAX_DETAIL_SHORT_SIDE = 1024
MAX_DETAIL_PIXELS = 20_000_000

# Not every format that Pillow opens: it would run Ghostscript on an EPS file.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO", "PSD", "TGA")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_JPEG_END_MARKER = b"\xff\xd9"

_WARNINGS_LOCK = threading.Lock()
_LAZY_IMAGE_LOCK = threading.Lock()  # Threads that are given one lazily opened image share its file position.
_LARGE_IMAGE_LOCK = threading.RLock()
_DECODE_SEMAPHORE = threading.BoundedSemaphore(MAX_CONCURRENT_DECODES)

pillow_heif.register_heif_opener()

type Size = tuple[int, int]


class ImageLoadError(ValueError):
    """An image is missing, damaged or too large, or the source is not an image."""


@dataclass(frozen=True)
class DecodedImage:
    hash: str
    """A digest of the file's bytes or, for an image that was given as pixels, of those."""
    image: Image.Image = field(compare=False, repr=False)
    """EXIF-transposed RGB, at most `MAX_IMAGE_SIDE` pixels a side."""
    size: Size
    """The width and height of the EXIF-transposed image at its full size."""
    detail: Image.Image | None = field(default=None, compare=False, repr=False)
    """A larger copy of a long image, whose text would be illegible in `image`."""


def compute_image_hash(data: bytes) -> str:
    """Return the digest that identifies an image file in caches and built datasets."""
    return hashlib.sha256(data).hexdigest()[:32]


def load_image(source: Any) -> DecodedImage:
    """Decode an image. Calls from any number of threads hold at most one large image at its full size.

    Args:
        source: A path, URL, data URI, base64 string, bytes, binary file, array, tensor, PIL image, or
            `{"bytes", "path"}` dict. A `DecodedImage` is returned unchanged.

    Returns:
        The image in RGB with its EXIF orientation applied, on a background that keeps transparent content visible.

    Raises:
        ImageLoadError: If the source cannot be read, is not a complete image, or is over a size limit.
    """
    if isinstance(source, DecodedImage):
        return source
    try:
        if isinstance(source, Image.Image):
            return _load_pil_image(source)
        if hasattr(source, "__array__") and not isinstance(source, str | bytes):
            return _load_pil_image(_convert_array(source))
        with _LARGE_IMAGE_LOCK if _is_large_file(source) else nullcontext():
            return _decode_file(read_image_bytes(source))
    except Exception as error:  # Pillow's decoders raise nearly every exception type on a damaged file.
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        if isinstance(error, Image.UnidentifiedImageError):
            reason = "it is not an image file, or is damaged"
        raise ImageLoadError(f"Cannot read the image {describe_image_source(source)}: {reason}") from error


def _is_large_file(source: Any) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(source, str | os.PathLike) and Path(source).expanduser().stat().st_size > LARGE_IMAGE_PIXELS
    return False


def _validate_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it is {width} x {height} pixels, and must have 1 to {MAX_PIXELS:,}")


@contextmanager
def _limit_memory(size: Size) -> Iterator[None]:
    is_large = math.prod(size) > LARGE_IMAGE_PIXELS
    with _LARGE_IMAGE_LOCK if is_large else _DECODE_SEMAPHORE:
        yield
        if is_large:
            trim_heap()  # Otherwise each thread keeps the memory of the image that it decoded.


def _decode_file(data: bytes) -> DecodedImage:
    image_hash = compute_image_hash(data)
    try:
        return _decode_pixels(data, image_hash)
    except OSError, SyntaxError, ValueError:
        if data.startswith(_PNG_SIGNATURE):  # Pillow rejects a file for an oversized or damaged metadata chunk.
            return _decode_pixels(_strip_png_metadata(data), image_hash)
        if data.startswith(b"\xff\xd8") and (image := _decode_unterminated_jpeg(data, image_hash)):
            return image
        raise


def _decode_pixels(data: bytes, image_hash: str) -> DecodedImage:
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    full_size = image.size
    _validate_size(*full_size)
    is_jpeg = image.format in ("JPEG", "MPO")
    if is_jpeg:  # A JPEG can be decoded at a fraction of its size.
        scale = max(MAX_IMAGE_SIDE / max(full_size), _get_detail_scale(full_size))
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    with _limit_memory(image.size), closing(image):
        image.load()  # This transposes a TIFF, which changes its size.
        return _normalize_image(image, full_size if is_jpeg else image.size, image_hash)


def _strip_png_metadata(data: bytes) -> bytes:
    chunks, offset = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while offset < len(data):
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])  # Length, type and checksum take 12 bytes.
        chunk_type = data[offset + 4 : offset + 8]
        if not chunk_type.isalpha():
            break
        if chunk_type in _PNG_PIXEL_CHUNKS:
            chunks.append(data[offset:end])
        offset = end
    return b"".join(chunks)


def _decode_unterminated_jpeg(data: bytes, image_hash: str) -> DecodedImage | None:
    """Decode a JPEG that lacks only its end marker. Return None if any pixel depends on the bytes that are missing."""
    # A progressive JPEG needs the marker. In any other, the marker would make libjpeg fill missing rows with gray.
    marker = _JPEG_END_MARKER if b"\xff\xc2\x00" in data else b""
    with suppress(OSError):
        first, second = (_decode_pixels(data + padding * 64 + marker, image_hash) for padding in (b"\x00", b"\xaa"))
        if first.image.tobytes() == second.image.tobytes():
            return first
    return None


def _load_pil_image(image: Image.Image) -> DecodedImage:
    _validate_size(*image.size)
    with _LAZY_IMAGE_LOCK:
        data = _read_unloaded_file(image)
        if data is None:
            image.load()
    if data is not None:
        return _decode_file(data)
    with _limit_memory(image.size):
        return _normalize_image(image, image.size)


def _read_unloaded_file(image: Image.Image) -> bytes | None:
    """Return the file of an image that was opened but not loaded, so that it costs and hashes the same as its path."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return None
    if image.fp is None:
        raise ValueError("its file was closed before it was loaded; pass the path instead")
    if image.tell() != 0 or image.decoderconfig or image.format not in ("MPO", *_FORMATS):
        return None
    return read_image_bytes(image.fp)


def _convert_array(array: Any) -> Image.Image:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array  # NumPy has no bfloat16.
    pixels = np.asarray(array)
    if pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype.kind not in "buif" or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise ValueError(f"expected numbers as height x width (x channels), not {pixels.dtype} of {pixels.shape}")
    _validate_size(pixels.shape[1], pixels.shape[0])
    return Image.fromarray(_scale_to_uint8(pixels))


def _scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale from 0..1 or from 8, 12 or 16 bits, whichever first holds the values. Any other range is stretched."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    overshoot = 0.25 if pixels.dtype.kind == "f" else 0  # Resampling leaves floats slightly outside their range.
    white = next((level for level in (1, 255, 4095, 65535) if high <= level * (1 + overshoot)), None)
    black, span = (0.0, white) if white and low >= -high * overshoot else (low, high - low or 1)
    values -= black
    values *= 255 / span
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def _get_detail_scale(size: Size) -> float:
    """Return the scale of `DecodedImage.detail`, or 0 if the image needs none."""
    scale = min(1, MAX_DETAIL_SHORT_SIDE / min(size), math.sqrt(MAX_DETAIL_PIXELS / math.prod(size)))
    return scale if max(size) > LONG_IMAGE_ASPECT_RATIO * min(size) and max(size) * scale > MAX_IMAGE_SIDE else 0


def _normalize_image(image: Image.Image, full_size: Size, image_hash: str | None = None) -> DecodedImage:
    """Reduce, flatten and transpose a loaded image, which is not modified. The default hash is that of the pixels."""
    orientation = 1
    with suppress(SyntaxError, ValueError, OSError):  # Viewers ignore malformed EXIF.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        image = Image.fromarray(_scale_to_uint8(np.asarray(image)))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)

    def render_copy(max_side: int) -> Image.Image:
        scale = min(1, max_side / max(image.size))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        copy = image.resize(size, reducing_gap=2)
        if copy.mode == "RGBA":
            copy = Image.alpha_composite(Image.new("RGBA", size, _select_background(copy)), copy).convert("RGB")
        # Without the file's other metadata, which may be malformed, and which would orient the image a second time.
        copy.info = {}
        copy.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(copy, in_place=True)
        return copy

    reduced = render_copy(MAX_IMAGE_SIDE)
    detail_scale = _get_detail_scale(full_size)
    detail = render_copy(round(max(full_size) * detail_scale)) if detail_scale else None
    size = (full_size[1], full_size[0]) if orientation in (5, 6, 7, 8) else full_size
    return DecodedImage(
        image_hash or compute_image_hash(repr(size).encode() + reduced.tobytes()), reduced, size, detail
    )


def _select_background(image: Image.Image) -> str:
    """Return white, unless the RGBA `image` has white shapes that border on transparency."""
    alpha, luminance = np.asarray(image.getchannel("A")), np.asarray(image.convert("L"))
    padded = np.pad(alpha < 255, 1)
    is_outline = padded[1:-1, 1:-1] | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]

    def measure_fraction(mask: np.ndarray, region: np.ndarray | bool) -> float:
        return float(alpha.sum(where=mask & region) / max(alpha.sum(where=region), 1))

    # The area tells white content from the light fringe around a cutout.
    if measure_fraction(luminance > 225, is_outline) < 0.25 or measure_fraction(luminance > 225, True) < 0.1:
        return "white"
    return "gray" if measure_fraction(luminance < 60, is_outline) > 0.1 else "black"
