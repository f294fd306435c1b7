import base64
import io
import subprocess
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from kbvqa_hf.utils import image_sources, images
from kbvqa_hf.utils.images import ImageLoadError, compute_image_hash, load_image


def create_quadrants(size=(64, 48)):
    colors = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [128, 128, 128]]], dtype=np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def assert_pixels_close(decoded, expected, tolerance=0):
    assert decoded.image.mode == "RGB"
    assert decoded.image.size == expected.size
    assert np.abs(np.asarray(decoded.image, float) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.fixture(scope="module")
def server_url():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response({"/moved": 302, "/image": 200, "/slow": 200}.get(self.path, 404))
            self.send_header("Location", "/image")
            self.end_headers()
            if self.path == "/slow":
                time.sleep(1)
            elif self.path == "/image":
                self.wfile.write(encode_image(create_quadrants()))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_load_image_accepts_every_form_of_a_file(tmp_path, server_url):
    data = encode_image(create_quadrants())
    path = tmp_path / "wrong extension é.jpg"
    path.write_bytes(data)
    exhausted_file = io.BytesIO(data)
    exhausted_file.read()
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    columns = [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    with Image.open(path) as lazy:
        for source in [
            path,
            str(path),
            data,
            bytearray(data),
            exhausted_file,
            uri,
            base64.b64encode(data).decode(),
            base64.encodebytes(data).decode(),
            lazy,
            f"{server_url}/moved",
            *columns,
        ]:
            decoded = load_image(source)
            assert (decoded.hash, decoded.size) == (compute_image_hash(data), (64, 48))
            assert_pixels_close(decoded, create_quadrants())
        assert lazy.getpixel((0, 0)) == (200, 30, 30)
    assert load_image(decoded) is decoded


def test_load_image_accepts_arrays_of_any_layout_and_range():
    pixels = np.array(create_quadrants())
    channels_first = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [pixels, pixels / 255, pixels.astype(float), pixels.astype(int), pixels.astype(np.uint16) * 257]
    for source in [*forms, channels_first, (channels_first / 255).requires_grad_()]:
        assert load_image(source) == load_image(create_quadrants())


def test_load_image_hashes_content_and_not_the_path(tmp_path):
    path = tmp_path / "image.png"
    create_quadrants().save(path)
    before = load_image(path)
    ImageOps.mirror(create_quadrants()).save(path)
    assert load_image(path).hash != before.hash
    assert load_image(Image.new("RGB", (2, 8))).hash != load_image(Image.new("RGB", (8, 2))).hash


def test_load_image_copies_an_edited_pil_image():
    image = Image.open(io.BytesIO(encode_image(create_quadrants())))
    image.putpixel((0, 0), (1, 2, 3))
    decoded = load_image(image)
    image.putpixel((0, 0), (9, 9, 9))
    assert decoded.image.getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_load_image_applies_exif_orientation_once(format, orientation):
    reference = Image.open(io.BytesIO(encode_image(create_quadrants(), exif=create_exif(orientation))))
    transposed = ImageOps.exif_transpose(reference)
    options = {} if format == "TIFF" else {"quality": 95}
    data = encode_image(create_quadrants(), format, exif=create_exif(orientation), **options)
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    for source in [data, loaded, ImageOps.exif_transpose(loaded), load_image(data).image]:
        decoded = load_image(source)
        assert decoded.size == transposed.size
        assert_pixels_close(decoded, transposed, tolerance=6)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("RGB", "AVIF")])
def test_load_image_converts_color_modes(mode, format):
    image = create_quadrants().convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_pixels_close(load_image(encode_image(image, format)), create_quadrants(), tolerance=6)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("RGB", {"transparency": (0, 0, 0)})]
)
def test_load_image_flattens_transparency_onto_white(mode, options):
    assert_pixels_close(
        load_image(encode_image(Image.new(mode, (8, 8)), **options)), Image.new("RGB", (8, 8), "white")
    )


@pytest.mark.parametrize(
    ("dtype", "black", "white", "format"),
    [("<u2", 0, 65535, "PNG"), (">u2", 0, 65535, "TIFF"), ("<u2", 0, 4095, "PNG"), ("f4", 0, 1, "TIFF"),
     ("f4", 0, 255, "TIFF"), ("f4", -3, 3, "TIFF")],
)  # fmt: skip
def test_load_image_scales_high_bit_depth_grayscale(dtype, black, white, format):
    ramp = np.tile(np.arange(256), (4, 1))
    data = encode_image(Image.fromarray((black + ramp / 255 * (white - black)).astype(dtype)), format)
    assert_pixels_close(load_image(data), Image.fromarray(ramp.astype(np.uint8)), tolerance=0.5)


def test_load_image_reduces_a_large_image_and_reports_its_full_size():
    decoded = load_image(encode_image(create_quadrants((4400, 600)), "JPEG", exif=create_exif(6)))
    assert (decoded.size, decoded.image.size) == ((600, 4400), (279, 2048))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_load_image_decodes_a_100_megapixel_jpeg_in_500_mb_without_torch(tmp_path):
    Image.new("RGB", (11600, 8700), "teal").save(tmp_path / "large.jpg")
    script = (
        "import sys; from kbvqa_hf.utils.images import load_image; load_image(sys.argv[1]);"
        "assert 'torch' not in sys.modules; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    kilobytes = subprocess.check_output(
        [sys.executable, "-W", "error::Warning:PIL.Image", "-c", script, tmp_path / "large.jpg"]
    )
    assert int(kilobytes) < 500_000


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "GIF"])
def test_load_image_names_a_truncated_file(tmp_path, format):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), format)
    (tmp_path / "truncated.img").write_bytes(data[: len(data) // 2])
    with pytest.raises(ImageLoadError, match=r"truncated\.img"):
        load_image(tmp_path / "truncated.img")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.jpg", "'absent.jpg': No such file"),
        (__file__, "test_images.py': it is not an image"),
        (b"", "given as bytes: it is not an image"),
        (None, "given as NoneType: pass a path"),
        ({"url": "x"}, "given as dict: pass a path"),
        ("data:image/png;base64,abc", "data URI"),
        ("/9j/" + "A" * 400, "given as base64: "),
        ("images/" + "a" * 400, "images/aaa"),
        (io.StringIO("text"), '"rb"'),
        (np.zeros((2, 8, 8, 3)), "height x width"),
        (np.zeros((0, 8)), "8 x 0 pixels"),
    ],
)
def test_load_image_names_an_invalid_source(source, message):
    with pytest.raises(ImageLoadError, match=message):
        load_image(source)


def test_load_image_rejects_a_closed_lazy_image(tmp_path):
    create_quadrants().save(tmp_path / "closed.png")
    with Image.open(tmp_path / "closed.png") as image:
        pass
    with pytest.raises(ImageLoadError, match=r"closed\.png.*pass the path"):
        load_image(image)


def test_load_image_omits_url_credentials_from_errors(server_url):
    with pytest.raises(ImageLoadError, match=r"/absent': the server answered 404") as error_info:
        load_image(server_url.replace("//", "//me:secret@") + "/absent?key=secret")
    assert "secret" not in str(error_info.value)


def test_load_image_enforces_size_and_time_limits(monkeypatch, server_url):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(ImageLoadError, match="64 x 48 pixels"):
        load_image(encode_image(create_quadrants(), "JPEG"))
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 50)
    for source in [f"{server_url}/image", __file__, io.BytesIO(encode_image(create_quadrants()))]:
        with pytest.raises(ImageLoadError, match="limit of 50 bytes"):
            load_image(source)
    monkeypatch.setattr(image_sources, "DOWNLOAD_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(ImageLoadError, match="timed out"):
        load_image(f"{server_url}/slow")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_load_image_holds_one_large_image_at_a_time_across_threads(tmp_path):
    Image.new("RGB", (7100, 7100), "teal").save(tmp_path / "large.png", compress_level=1)  # 202 MB when decoded
    script = (
        "import sys; from concurrent.futures import ThreadPoolExecutor; from kbvqa_hf.utils.images import load_image;"
        "list(ThreadPoolExecutor(4).map(load_image, [sys.argv[1]] * 4));"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.png"])) < 550_000


@pytest.mark.parametrize("colors", [["white"], ["black"], ["white", "black"], ["white", "red"]])
def test_load_image_keeps_text_on_transparency_visible(colors):
    image = Image.new("RGBA", (200, 100), (0, 0, 0, 0))
    for index, color in enumerate(colors):
        ImageDraw.Draw(image).text((10, 50 * index), "HARBOR", fill=color, font_size=40)
    luminance = np.asarray(load_image(image).image.convert("L"), int)
    contrast = np.abs(luminance - luminance[-1, -1])
    assert contrast[np.asarray(image.getchannel("A")) == 255].min() > 70


def test_load_image_keeps_a_cutout_with_a_light_fringe_on_white():
    image = Image.new("RGBA", (200, 200), (0, 0, 0, 0))
    ImageDraw.Draw(image).ellipse((10, 10, 190, 190), fill="red", outline="white")
    assert load_image(image).image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("chunk_type", "content"),
    [
        (b"eXIf", create_exif(6)[10:]),
        (b"iCCP", b"profile\0\0" + zlib.compress(bytes(2_000_000))),
        (b"zTXt", b"comment\0\0" + zlib.compress(b"a" * 2_000_000)),
    ],
    ids=["exif_without_header", "large_profile", "large_text"],
)
def test_load_image_ignores_unreadable_png_metadata(chunk_type, content):
    chunk = len(content).to_bytes(4) + chunk_type + content + zlib.crc32(chunk_type + content).to_bytes(4)
    data = encode_image(create_quadrants())
    data = data[:33] + chunk + data[33:]  # After the signature and the IHDR chunk.
    assert_pixels_close(load_image(data), create_quadrants())
    assert load_image(data).hash == compute_image_hash(data)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_load_image_accepts_a_jpeg_without_an_end_marker_but_not_without_pixels(options):
    noise = np.random.default_rng(0).integers(0, 255, (48, 64, 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), "JPEG", **options)
    assert_pixels_close(load_image(data[:-2]), load_image(data).image)
    restart_offset = data.find(b"\xff\xd1") if "restart_marker_rows" in options else len(data) // 2
    for length in (len(data) - 12, restart_offset):
        with pytest.raises(ImageLoadError, match="truncated"):
            load_image(data[:length])


@pytest.mark.parametrize(("size", "expected"), [((9000, 1), (2048, 1)), ((1, 9000), (1, 2048))])
def test_load_image_never_reduces_a_side_to_zero(size, expected):
    assert load_image(Image.new("RGB", size)).image.size == expected


@pytest.mark.parametrize(("size", "expected"), [((6000, 400), (400, 6000)), ((3000, 2000), None), ((2000, 100), None)])
def test_load_image_keeps_detail_only_for_a_long_image(size, expected):
    detail = load_image(encode_image(create_quadrants(size), "JPEG", exif=create_exif(6))).detail
    assert (detail and detail.size) == expected
