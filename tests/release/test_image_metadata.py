import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from kbvqa_hf.release.image_metadata import strip_image_metadata
from kbvqa_hf.utils.images import load_image
from tests.release.helpers import SECRET, encode_image_with_metadata

XMP = f'<x:xmpmeta><rdf:Description tiff:Orientation="8" dc:creator="{SECRET}"/></x:xmpmeta>'


def assert_only_metadata_is_removed(original):
    stripped = strip_image_metadata(original)
    assert SECRET.encode() in original
    assert SECRET.encode() not in stripped
    assert ExifTags.IFD.GPSInfo not in Image.open(io.BytesIO(stripped)).getexif()
    assert load_image(stripped).size == load_image(original).size
    assert load_image(stripped).image.tobytes() == load_image(original).image.tobytes()
    assert strip_image_metadata(stripped) == stripped


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        ("JPEG", "RGB", {"comment": SECRET, "xmp": XMP.encode()}),
        ("JPEG", "RGB", {"progressive": True, "restart_marker_blocks": 1}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGBA", {"xmp": XMP.encode()}),
        ("HEIF", "RGB", {}),
        ("AVIF", "RGB", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "F", {}),
    ],
)
def test_strip_image_metadata_keeps_pixels_and_orientation(image_format, mode, options, orientation):
    assert_only_metadata_is_removed(encode_image_with_metadata(image_format, orientation, mode, **options))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_strip_image_metadata_removes_appended_data(image_format):
    assert_only_metadata_is_removed(encode_image_with_metadata(image_format) + f"ftypmp42 {SECRET}".encode())


def test_strip_image_metadata_keeps_orientation_from_png_text_chunk():
    text_chunks, output = PngImagePlugin.PngInfo(), io.BytesIO()
    text_chunks.add_itxt("XML:com.adobe.xmp", XMP)
    Image.fromarray(np.arange(60, dtype=np.uint16).reshape(6, 10) * 1000).save(output, "PNG", pnginfo=text_chunks)
    assert_only_metadata_is_removed(output.getvalue())
    assert load_image(strip_image_metadata(output.getvalue())).size == (6, 10)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_strip_image_metadata_keeps_color_profile(image_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    stripped = strip_image_metadata(encode_image_with_metadata(image_format, icc_profile=profile))
    assert Image.open(io.BytesIO(stripped)).info["icc_profile"] == profile


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_strip_image_metadata_returns_clean_file_unchanged(image_format, noise_images):
    output = io.BytesIO()
    noise_images[0].save(output, image_format)
    assert strip_image_metadata(output.getvalue()) == output.getvalue()
