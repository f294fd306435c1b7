"""Reduced copies of images, for the browser."""

import io

from PIL import Image


def encode_jpeg(image: Image.Image, max_side: int) -> bytes:
    file = io.BytesIO()
    shrink_image(image, max_side).save(file, "JPEG", quality=85)
    return file.getvalue()


def shrink_image(image: Image.Image, max_side: int) -> Image.Image:
    copy = image.copy()
    copy.thumbnail((max_side, max_side))
    return copy
