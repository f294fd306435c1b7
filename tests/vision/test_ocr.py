from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageDraw

from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision import ocr
from kbvqa_hf.vision.ocr import TextRecognizer


def draw_text(texts, size=(320, 160), font_size=28, rotation=0):
    image = Image.new("RGB", size, "white")
    for position, text in texts.items():
        ImageDraw.Draw(image).text(position, text, fill="black", font_size=font_size)
    return load_image(image.rotate(rotation))


@pytest.fixture(scope="module")
def recognizer():
    return TextRecognizer()


@pytest.mark.parametrize("rotation", [0, 180])
def test_read_returns_lines_in_reading_order(recognizer, rotation):
    image = draw_text({(10, 100): "Platform 42", (210, 20): "EAST", (10, 22): "Harbour"}, rotation=rotation)
    assert recognizer.read(image) == ("Harbour", "EAST", "Platform 42")


def test_read_finds_small_print_in_a_large_image(recognizer):
    assert recognizer.read(draw_text({(1500, 100): "Batch 7731"}, size=(2000, 200), font_size=12)) == ("Batch 7731",)


@pytest.mark.parametrize("size", [(160, 6000), (6000, 64)])
def test_read_returns_each_line_of_a_long_image_once(recognizer, size, monkeypatch):
    monkeypatch.setattr(ocr, "MAX_TILE_LENGTH", 2048)
    offsets = [
        10,
        1530,
        1785,
        2040,
        3320,
        5850,
    ]  # Three are in the first overlap, and two of those cross a tile's edge.
    texts = {(10, offset) if size[0] < size[1] else (offset, 20): f"Order {offset}" for offset in offsets}
    assert recognizer.read(draw_text(texts, size, font_size=16)) == tuple(texts.values())


@pytest.mark.parametrize("size", [(200, 100), (1, 1), (2048, 1), (2, 2048), (9000, 1)])
def test_read_returns_and_logs_nothing_without_text(recognizer, size, caplog, monkeypatch):
    from rapidocr.utils.log import logger

    monkeypatch.setattr(logger, "propagate", True)
    assert recognizer.read(draw_text({}, size)) == ()
    assert not caplog.text


def test_read_is_thread_safe(recognizer):
    words = ["Bakery", "Museum", "Station", "Library"]
    images = [draw_text({(10, 10): word}, size=(160 + 32 * index, 64)) for index, word in enumerate(words)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(recognizer.read, images)) == [(word,) for word in words]


@pytest.mark.parametrize("settings", [{}, {"size": 256}])
def test_recognizer_downloads_nothing(settings, monkeypatch):
    monkeypatch.setattr("requests.get", lambda url, **options: pytest.fail(f"requested {url}"))
    assert TextRecognizer(**settings).read(draw_text({(10, 10): "Bakery"})) == ("Bakery",)
