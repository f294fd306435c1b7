from itertools import combinations

import pytest
from PIL import Image, ImageColor, ImageDraw

from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision.drawing import BOX_COLORS, draw_boxes

EVIDENCE = {"objects": [{"label": "cat", "score": 0.9, "box": [40, 50, 160, 150]}]}
ANSWER = {"answer": "cat", "evidence": EVIDENCE}
WHITE = (255, 255, 255)


@pytest.mark.parametrize("result", [EVIDENCE, ANSWER, [ANSWER, {"answer": "dog"}]])
def test_draw_boxes_outlines_the_object_on_a_copy(result):
    image = load_image(Image.new("RGB", (200, 200), WHITE))
    drawn = draw_boxes(image, result)
    assert drawn.getpixel((40, 100)) == ImageColor.getrgb(BOX_COLORS[0])
    assert drawn.getpixel((100, 100)) == WHITE
    assert image.image.getpixel((40, 100)) == WHITE


def test_draw_boxes_scales_boxes_with_a_reduced_image():
    evidence = {"objects": [{"label": "cat", "score": 0.9, "box": [2000, 500, 4000, 1500]}]}
    drawn = draw_boxes(Image.new("RGB", (4096, 2048), WHITE), evidence)
    assert drawn.size == (2048, 1024)
    assert drawn.getpixel((1001, 500)) == ImageColor.getrgb(BOX_COLORS[0])


def test_draw_boxes_keeps_labels_apart_and_inside_the_image(monkeypatch):
    labels, draw_text = {}, ImageDraw.ImageDraw.text

    def record_text(draw, position, text, **options):
        labels[text] = draw.textbbox(position, text, font=options["font"], anchor=options["anchor"])
        draw_text(draw, position, text, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    objects = [{"label": "sheep", "score": (70 + n) / 100, "box": [100 + n, n, 300, 150 + n]} for n in range(20)]
    draw_boxes(Image.new("RGB", (300, 200)), {"objects": objects})
    assert {"sheep 89%", "sheep 88%", "sheep 87%", "sheep 86%"} <= labels.keys()
    assert all(x1 >= 0 and y1 >= 0 and x2 <= 300 and y2 <= 200 for x1, y1, x2, y2 in labels.values())
    for first, second in combinations(labels.values(), 2):
        assert first[2] < second[0] or second[2] < first[0] or first[3] < second[1] or second[3] < first[1]


def test_draw_boxes_returns_the_plain_image_without_objects():
    image = Image.new("RGB", (8, 8), "teal")
    assert draw_boxes(image, {"evidence": {"objects": []}}).tobytes() == image.tobytes()


@pytest.mark.parametrize(
    ("result", "message"), [([{"answer": "cat"}], "return_evidence=True"), ([[ANSWER]], "one question"), (None, "one")]
)
def test_draw_boxes_rejects_a_result_without_evidence_for_one_question(result, message):
    with pytest.raises(ValueError, match=message):
        draw_boxes(Image.new("RGB", (8, 8)), result)
