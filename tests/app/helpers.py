import io
import threading
from base64 import b64decode
from contextlib import contextmanager

from PIL import Image, ImageColor

from kbvqa_hf.app.uploads import Upload
from tests.retrieval.fakes import COLORS, FakeReader, create_image

MARKUP = '<img src=x onerror="window.ran=1"> {{value}} ${window.ran=1} `a` \\n **b** &amp; @children'
SHELF_QUESTION = "Which shelf is this on?"
CATALOG = [
    {"name": "Anjou", "image": create_image("red"), "shelf": "4C", "supplier": "Holmberg"},
    {"name": "Kaiser", "image": create_image("green"), "shelf": "9A", "supplier": None},
]
TIMEOUT_SECONDS = 60


class ControllableReader(FakeReader):
    """Waits while `is_released` is clear, and raises `error` if there is one. Of choices, it picks the last."""

    def __init__(self):
        super().__init__({"not stated": 0.9})
        self.is_released, self.error = threading.Event(), None
        self.is_released.set()

    def generate(self, prompts, beams, max_tokens):
        assert self.is_released.wait(TIMEOUT_SECONDS)
        if self.error:
            raise self.error
        replies = super().generate(prompts, beams, max_tokens)
        return [
            [(prompt.choices[-1], -0.1)] if prompt.choices else reply
            for prompt, reply in zip(prompts, replies, strict=True)
        ]

    @contextmanager
    def block_answers(self):
        self.is_released.clear()
        try:
            yield
        finally:
            self.is_released.set()


def save_image(directory, color, name=None):
    path = directory / (name or f"{color}.png")
    Image.new("RGB", (320, 240), color).save(path)
    return path


def save_text(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def create_uploads(*paths):
    return [Upload(path.name, path) for path in paths]


def decode_data_uri(uri):
    return Image.open(io.BytesIO(b64decode(uri.partition(",")[2])))


def get_color_name(image):
    pixel = image.getpixel((0, 0))
    return min(COLORS, key=lambda name: sum(abs(a - b) for a, b in zip(pixel, ImageColor.getrgb(name), strict=True)))
