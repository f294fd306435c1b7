"""Barcodes and QR codes, read with zxing-cpp."""

from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.utils.imports import import_optional


def read_barcodes(image: DecodedImage) -> tuple[str, ...]:
    """Return the text of each legible code in `image`."""
    barcodes = import_optional("zxingcpp", "documents").read_barcodes((image.detail or image.image).convert("L"))
    return tuple(dict.fromkeys(barcode.text for barcode in barcodes))
