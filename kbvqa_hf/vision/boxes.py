"""The conversion of a detector's output to `DetectedObject`s."""

from collections.abc import Iterable, Sequence

from kbvqa_hf.schema import DetectedObject
from kbvqa_hf.utils.images import DecodedImage


def create_detections(
    image: DecodedImage, labels: Iterable[str], scores: Iterable[float], boxes: Iterable[Sequence[float]]
) -> tuple[DetectedObject, ...]:
    """Return the objects in descending order of score. `boxes` are fractions of the width and height of `image`."""

    def scale_box(box: Sequence[float]) -> tuple[float, ...]:
        return tuple(round(min(max(edge, 0.0), 1.0) * side, 2) for edge, side in zip(box, image.size * 2, strict=True))

    objects = map(DetectedObject, labels, scores, map(scale_box, boxes), strict=True)
    return tuple(sorted(objects, key=lambda item: -item.score))
