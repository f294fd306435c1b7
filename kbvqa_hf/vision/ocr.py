"""Text recognition with RapidOCR on ONNX Runtime, using the weights in RapidOCR's wheel."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from kbvqa_hf.utils.images import MAX_IMAGE_SIDE, DecodedImage

STRIDE = 32
MAX_TILE_LENGTH = 4 * MAX_IMAGE_SIDE
CONFIDENT_SCORE = 0.95
MIN_UPSIDE_DOWN_CHARACTERS = 4
MIN_WORD_ASPECT_RATIO = 1.5
ORIENTATION_PROBE_COUNT = 3


class TextLine(NamedTuple):
    text: str
    score: float
    crop: np.ndarray


class TextRecognizer:
    """Reads the lines of text in an image.

    Args:
        threshold: The minimum confidence of a line.
        size: The length to which a shorter side is enlarged. 736 finds slightly more text in small images, in over
            twice the time.
    """

    def __init__(self, *, threshold: float = 0.75, size: int | None = None) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this when it is imported.
        import onnxruntime
        import rapidocr

        onnxruntime.disable_telemetry_events()
        settings = {
            "Global.log_level": "error",
            # `read` does the resizing. RapidOCR would enlarge every small image, and a thin strip without bound.
            "Global.use_vertical_padding": False,
            "Det.limit_type": "max",
            "Det.limit_side_len": MAX_TILE_LENGTH,
            # Most lines in a photograph are a word or two, which the default batches pad to 320 pixels.
            "Rec.rec_batch_num": 1,
            "Rec.rec_img_shape": [3, 48, 96],
            "EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads(),
        }
        self.threshold = threshold
        self.size = size
        self._engine = rapidocr.RapidOCR(params=settings)
        self._lock = threading.Lock()

    def read(self, image: DecodedImage) -> tuple[str, ...]:
        """Return the lines of `image`, top to bottom and left to right, also if it is upside down."""
        pixels = image.detail or image.image
        if self.size and (scale := min(self.size / min(pixels.size), MAX_IMAGE_SIDE / max(pixels.size))) > 1:
            pixels = pixels.resize((round(pixels.width * scale), round(pixels.height * scale)))
        with self._lock:
            lines = self._recognize_crops(list(self._detect_lines(pixels)))
            if self._may_be_upside_down(lines):
                rotated_lines = self._recognize_crops(list(self._detect_lines(pixels.rotate(180))))
                lines = rotated_lines if _is_more_legible(rotated_lines, lines) else lines
        texts = (line.text for line in lines if line.score >= self.threshold)
        # Railings and windows are read as single characters. A single digit is more often a real number.
        return tuple(text for text in texts if text.isdigit() or sum(map(str.isalnum, text)) > 1)

    def _detect_lines(self, pixels: Image.Image) -> Iterator[np.ndarray]:
        """Yield a crop of each line. A long image is searched in overlapping tiles, to bound the memory."""
        from rapidocr.main import RapidOCRError

        axis = 0 if pixels.width > pixels.height else 1
        length = pixels.size[axis]
        tile_length = min(MAX_IMAGE_SIDE**2 // min(pixels.size), MAX_TILE_LENGTH)
        overlap = tile_length // 4
        starts = range(0, max(length - overlap, 1), tile_length - overlap)
        for start in starts:
            end = min(start + tile_length, length)
            tile = pixels.crop((start, 0, end, pixels.height) if axis == 0 else (0, start, pixels.width, end))
            # Padded to the network's stride, because resizing to it would blur small print.
            width, height = (math.ceil(side / STRIDE) * STRIDE for side in tile.size)
            bgr_pixels = self._engine.load_img(tile.crop((0, 0, width, height)))
            try:
                crops, detection = self._engine.detect_and_crop(bgr_pixels, {})
            except RapidOCRError:  # The tile has no text.
                continue
            # A line in an overlap belongs to the tile that has its center further from the edge.
            low = overlap / 2 if start > 0 else -math.inf
            high = tile_length - overlap / 2 if start < starts[-1] else math.inf
            centers = np.asarray(detection.boxes)[:, :, axis].mean(axis=1)
            yield from (crop for crop, center in zip(crops, centers, strict=True) if low <= center < high)

    def _recognize_crops(self, crops: list[np.ndarray]) -> list[TextLine]:
        if not crops:
            return []
        output = self._engine.recognize_txt(crops)
        return list(map(TextLine, map(str.strip, output.txts or ()), output.scores, crops, strict=True))

    def _may_be_upside_down(self, lines: Sequence[TextLine]) -> bool:
        """Return whether the widest lines are more legible when rotated. RapidOCR's classifier misses many of them."""
        horizontal_lines = [line for line in lines if line.crop.shape[1] > MIN_WORD_ASPECT_RATIO * line.crop.shape[0]]
        probes = sorted(horizontal_lines, key=lambda line: -line.crop.shape[1])[:ORIENTATION_PROBE_COUNT]
        uncertain_crops = [np.rot90(line.crop, 2).copy() for line in probes if line.score < CONFIDENT_SCORE]
        if 2 * len(uncertain_crops) < len(probes):
            return False
        return _is_more_legible(self._recognize_crops(uncertain_crops), probes)


def _is_more_legible(lines: Sequence[TextLine], baseline: Sequence[TextLine]) -> bool:
    count = _count_confident_characters(lines)
    return count >= max(MIN_UPSIDE_DOWN_CHARACTERS, 1.5 * _count_confident_characters(baseline))


def _count_confident_characters(lines: Sequence[TextLine]) -> int:
    return sum(sum(map(str.isalnum, line.text)) for line in lines if line.score >= CONFIDENT_SCORE)
