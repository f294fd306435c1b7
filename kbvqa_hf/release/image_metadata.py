"""Removal of EXIF, XMP, IPTC, comments and thumbnails from image files, without changing a pixel."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageOps

from kbvqa_hf.utils.images import load_image

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_SCAN, _JPEG_COMMENT, _JPEG_APPLICATION_MARKERS = 0xDA, 0xFE, range(0xE0, 0xF0)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"tRNS"}
_PNG_COLOR_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"sBIT", b"cICP"}
_PNG_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}

type PngChunk = tuple[bytes, bytes]


def strip_image_metadata(data: bytes) -> bytes:
    """Return an image file that keeps only its pixels, color profile and orientation.

    JPEG and PNG data is copied without being decoded again. Any other format is converted losslessly.
    """
    if data.startswith(_JPEG_START):
        return _strip_jpeg(data)
    if data.startswith(_PNG_SIGNATURE):
        return _strip_png(data)
    return _convert_losslessly(data)


def _build_orientation_exif(data: bytes) -> bytes:
    """Return an EXIF block with only the orientation of the image file `data`, or nothing if it is upright."""
    try:
        orientation = Image.open(io.BytesIO(data), formats=("JPEG", "PNG")).getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error:  # Viewers ignore a malformed EXIF block.
        return b""
    if not isinstance(orientation, int) or orientation not in range(2, 9):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _strip_jpeg(data: bytes) -> bytes:
    header, segments = [_JPEG_START], []
    for marker, payload, scan_data in _iter_jpeg_segments(data):
        is_metadata = marker in _JPEG_APPLICATION_MARKERS or marker == _JPEG_COMMENT
        if (marker, payload[:5]) == (0xE0, b"JFIF\0"):
            header.append(_encode_jpeg_segment(marker, payload[:12] + b"\0\0"))  # A thumbnail of 0 x 0 pixels.
        elif not is_metadata or (marker, payload[:5]) in ((0xE2, b"ICC_P"), (0xEE, b"Adobe")):
            segments += [_encode_jpeg_segment(marker, payload), scan_data]
    if exif := _build_orientation_exif(data):
        header.append(_encode_jpeg_segment(0xE1, exif))
    return b"".join([*header, *segments, _JPEG_END])


def _iter_jpeg_segments(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each marker, payload and scan data up to the first end marker, after which phones append videos."""
    match = _JPEG_MARKER.search(data)
    while match and match[0] != _JPEG_END:
        marker, start = match[0][1], match.end()
        end = start + int.from_bytes(data[start : start + 2])
        match = _JPEG_MARKER.search(data, end)
        scan_data = data[end : match.start() if match else None] if marker == _JPEG_SCAN else b""
        yield marker, data[start + 2 : end], scan_data


def _encode_jpeg_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _strip_png(data: bytes) -> bytes:
    chunks = list(_iter_png_chunks(data))
    # Pillow rejects a file with a large compressed chunk, so it reads only those that can hold an orientation.
    orientation_chunks = [
        (kind, payload)
        for kind, payload in chunks
        if kind in _PNG_PIXEL_CHUNKS or kind == b"eXIf" or payload.startswith(_PNG_ORIENTATION_KEYWORDS)
    ]
    retained_chunks = [chunk for chunk in chunks if chunk[0] in _PNG_PIXEL_CHUNKS | _PNG_COLOR_CHUNKS]
    if exif := _build_orientation_exif(_encode_png(orientation_chunks)):
        retained_chunks.insert(1, (b"eXIf", exif.removeprefix(b"Exif\0\0")))
    return _encode_png(retained_chunks)


def _iter_png_chunks(data: bytes) -> Iterator[PngChunk]:
    position = len(_PNG_SIGNATURE)
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IEND":
            return
        yield kind, data[position + 8 : position + 8 + length]
        position += length + 12


def _encode_png(chunks: list[PngChunk]) -> bytes:
    return _PNG_SIGNATURE + b"".join(
        struct.pack(">I4s", len(payload), kind) + payload + struct.pack(">I", zlib.crc32(kind + payload))
        for kind, payload in [*chunks, (b"IEND", b"")]
    )


def _convert_losslessly(data: bytes) -> bytes:
    load_image(data)  # Rejects unsupported formats and sizes.
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    image.info = {name: image.info[name] for name in ("icc_profile", "transparency") if name in image.info}
    output = io.BytesIO()
    image.save(output, "PNG" if image.mode in _PNG_MODES else "TIFF")
    return output.getvalue()
