"""Drawing detected objects on an image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from kbvqa_hf.utils.images import load_image

BOX_COLORS = ("#c2255c", "#1864ab", "#2b7a3e", "#c2410c", "#6741d9", "#0b7285", "#862e9c", "#5c6f0d", "#495057")
MIN_FONT_SIZE = 11

type Rectangle = tuple[float, float, float, float]


def draw_boxes(image: Any, result: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Image.Image:
    """Draw the objects that the pipeline detected, with their labels and scores.

    Objects of one class share a color. Labels never overlap: they are placed in descending order of score, and one
    that has no free position beside its box is omitted.

    Args:
        image: The image of the question, in any form that the pipeline accepts. It is not modified.
        result: The output of a call with `return_evidence=True`: the list of answers, one answer, or its evidence.

    Returns:
        A new RGB image, at most 2,048 pixels a side.

    Raises:
        ValueError: If `result` has no evidence or is for several questions, or `image` cannot be read.

    >>> evidence = {"objects": [{"label": "cat", "score": 0.98, "box": [20, 30, 150, 110]}]}
    >>> draw_boxes(Image.new("RGB", (160, 120)), evidence).size
    (160, 120)
    """
    objects = sorted(_get_objects(result), key=lambda item: -item["score"])
    decoded = load_image(image)
    canvas = decoded.image.copy()
    draw = ImageDraw.Draw(canvas)
    font_size = max(MIN_FONT_SIZE, round(max(canvas.size) / 48))
    font, margin = ImageFont.load_default(font_size), max(2, font_size // 6)
    labels = list(dict.fromkeys(item["label"] for item in objects))
    colors = [BOX_COLORS[labels.index(item["label"]) % len(BOX_COLORS)] for item in objects]
    scale_x, scale_y = canvas.width / decoded.size[0], canvas.height / decoded.size[1]
    boxes = [
        (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        for x1, y1, x2, y2 in (item["box"] for item in objects)
    ]
    for box, color in zip(reversed(boxes), reversed(colors), strict=True):
        draw.rectangle(box, outline=color, width=margin)

    placed: list[Rectangle] = []
    for item, box, color in zip(objects, boxes, colors, strict=True):
        text = f"{item['label']} {item['score']:.0%}"
        label_size = (font.getlength(text) + 2 * margin, font_size + 2 * margin)
        candidates = _iter_label_positions(box, label_size, canvas.size)
        if label := next((area for area in candidates if not any(_overlaps(area, other) for other in placed)), None):
            placed.append(label)
            draw.rectangle(label, fill=color)
            draw.text((label[0] + margin, (label[1] + label[3]) / 2), text, fill="white", font=font, anchor="lm")
    return canvas


def _get_objects(result: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    answers = [result] if isinstance(result, Mapping) else result
    if not isinstance(answers, Sequence) or not all(isinstance(answer, Mapping) for answer in answers):
        raise ValueError("`result=` must be the pipeline's output for one question. Of a batch, pass one item.")
    for answer in answers:
        evidence = answer.get("evidence") or answer
        if "objects" in evidence:
            return evidence["objects"] or ()
    raise ValueError("`result=` has no evidence. Call the pipeline with `return_evidence=True`.")


def _iter_label_positions(
    box: Rectangle, label_size: tuple[float, float], image_size: tuple[int, int]
) -> Iterator[Rectangle]:
    """Yield the positions at the corners of `box`, outside and then inside, shifted to lie within the image."""
    (x1, y1, x2, y2), (width, height) = box, label_size
    for top in (y1 - height, y1, y2 - height, y2):
        for left in (x1, x2 - width):
            x, y = max(0, min(left, image_size[0] - width)), max(0, min(top, image_size[1] - height))
            yield x, y, x + width, y + height


def _overlaps(first: Rectangle, second: Rectangle) -> bool:
    return first[0] <= second[2] and second[0] <= first[2] and first[1] <= second[3] and second[1] <= first[3]
