"""Identifying the entity of a question. tests/modeling/test_grounding.py tests what is answered from it."""

import io

import pytest
import zxingcpp
from PIL import Image

from kbvqa_hf import DocumentRetriever
from kbvqa_hf.retrieval import identification
from kbvqa_hf.retrieval.retriever import MIN_ENTITY_PROBABILITY
from tests.retrieval.fakes import create_image, create_pipeline, create_stored_row

pytestmark = pytest.mark.usefixtures("load_counts")
RED, GREEN, BLUE = map(create_image, ("red", "green", "blue"))
QUESTION = "Which shelf is this on?"
VASES = [{"stock number": f"VS-{number}", "item": "vase", "shelf": f"S{number}"} for number in range(2000, 2200)]
PEARS = [
    {"name": "Anjou", "image": RED, "barcode": "4006381333931", "sku": "PR-101", "size": "500ml", "shelf": "4C"},
    {"name": "Kaiser", "image": GREEN, "barcode": "36000291452", "sku": "PR-102", "size": "750ml", "shelf": "9A"},
]


def identify(knowledge, image=None, question=QUESTION, **row):
    """Return the name of the entity that was matched, or None."""
    vqa = create_pipeline(knowledge, ocr=True, require_citation=True, captioner="unused")
    [best] = vqa(create_stored_row(question, image=image, **row), return_evidence=True)
    entities = best["evidence"]["entities"]
    return entities[0]["name"] if entities and entities[0]["score"] >= MIN_ENTITY_PROBABILITY else None


def encode_png(image):
    image.save(output := io.BytesIO(), "PNG")
    return output.getvalue()


def draw_barcode(text, barcode_format):
    """Return a red image, which therefore looks like Anjou, with a barcode on it."""
    barcode = zxingcpp.create_barcode(text, getattr(zxingcpp.BarcodeFormat, barcode_format)).to_image(scale=3)
    image = Image.new("RGB", (500, 400), "red")
    image.paste(Image.fromarray(barcode), (20, 20))
    return image


def test_search_matches_any_of_several_reference_images(tmp_path):
    BLUE.save(tmp_path / "blue.png")
    rows = [{"name": "Anjou", "image": [encode_png(RED), tmp_path / "blue.png"], "shelf": "4C"}, PEARS[1]]
    assert [identify(rows, image) for image in (RED, BLUE, GREEN)] == ["Anjou", "Anjou", "Kaiser"]


def test_search_matches_an_image_in_markdown(tmp_path):
    RED.save(tmp_path / "a.png")
    GREEN.save(tmp_path / "b.png")
    text = "# Rex\n![](a.png)\n\nHis shelf is 4C.\n\n# Bella\n![](b.png)\n\nHer shelf is 9A.\n"
    (tmp_path / "pets.md").write_text(text, encoding="utf-8")
    assert identify(tmp_path, GREEN) == "Bella"


@pytest.mark.parametrize(("image", "expected"), [(RED, "Whiskers"), (GREEN, "squirrel"), (BLUE, None)])
def test_search_matches_an_entity_without_images_by_its_name_or_other_cells(image, expected):
    rows = [{"name": "Whiskers", "species": "cat", "shelf": "1"}, {"name": "squirrel", "species": "", "shelf": "2"}]
    assert identify(rows, image) == expected


def test_search_without_an_image_text_encoder_uses_the_caption(load_counts):
    vqa = create_pipeline([{"name": "cat", "shelf": "1"}, PEARS[0]], image_text_encoder=None, captioner="unused")
    assert vqa(create_stored_row(QUESTION, "A cat.", image=RED))[0]["answer"] == "1"
    assert "ImageTextEncoder" not in load_counts


@pytest.mark.parametrize(
    ("text", "barcode_format", "expected"),
    [
        ("036000291452", "UPCA", "Kaiser"),
        ("PR-102", "Code128", "Kaiser"),
        ("https://example.com/items/?sku=PR-102", "QRCode", "Kaiser"),
        ("5901234123457", "EAN13", None),
        ("https://example.com/about", "QRCode", "Anjou"),
    ],
)
def test_legible_barcode_overrides_the_appearance(text, barcode_format, expected):
    assert identify(PEARS, draw_barcode(text, barcode_format)) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [("SKU: pr102", "Kaiser"), ("0 36000 29145 2", "Kaiser"), ("PR-999", None), ("750ml", "Anjou"), ("9A", "Anjou")],
)
def test_printed_code_overrides_the_appearance_and_a_quantity_does_not(line, expected):
    assert identify(PEARS, RED, text=[line]) == expected


@pytest.mark.parametrize(
    ("search_text", "expected"), [("VS-2117", "S2117"), ("tag vs2117", "S2117"), ("VS-9999", None)]
)
def test_stock_number_selects_one_of_200_namesakes(search_text, expected):
    [best] = create_pipeline(VASES)(create_stored_row(QUESTION, search_text=search_text))
    assert best["answer"] == expected


@pytest.mark.parametrize("search_text", ["kaiser", "The Kaisers", "a ripe Kaiser pear", "9A"])
def test_search_text_overrides_the_appearance(search_text):
    assert identify(PEARS, RED, search_text=search_text) == "Kaiser"


@pytest.mark.parametrize("search_text", [None, float("nan"), "aisle photo"])
def test_search_text_that_names_nothing_leaves_the_image_to_decide(search_text):
    assert identify(PEARS, RED, search_text=search_text) == "Anjou"


def test_image_decides_between_the_entities_that_search_text_fits():
    rows = [row | {"kind": "pear"} for row in PEARS]
    assert identify(rows, GREEN, search_text="pear") == "Kaiser"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Which shelf is Kaiser on?", "Kaiser"),
        ("Which shelf is PR-102 on?", "Kaiser"),
        ("Which shelf is the Kaiser soup on?", "Anjou"),
    ],
)
def test_question_may_name_its_own_entity(question, expected):
    assert identify(PEARS, RED, question) == expected


def test_shortlist_finds_the_entity_among_many(monkeypatch):
    monkeypatch.setattr(identification, "SHORTLIST_SIZE", 2)
    rows = [{"name": f"No. {index}", "image": GREEN, "shelf": "1"} for index in range(50)]
    assert identify([*rows[:30], {"name": "Anjou", "image": RED, "shelf": "4C"}, *rows[30:]], RED) == "Anjou"


def test_index_embeds_only_images_with_new_content(tmp_path):
    def count_embedded_images(*names):
        vqa = create_pipeline([{"name": "Anjou", "image": tmp_path / name} for name in names])
        return vqa.vqa_model.document_answerer.search.models.image_text_encoder.image_count

    for name, image in {"a.png": RED, "renamed.png": RED, "b.png": GREEN}.items():
        image.save(tmp_path / name)
    count_embedded_images("a.png")
    assert count_embedded_images("renamed.png", "b.png") == 2  # The two views of b.png.


def test_index_reports_each_unreadable_image_and_keeps_the_others(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "truncated.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "truncated.png").read_bytes()[:500])
    (tmp_path / "page.jpg").write_text("<html>", encoding="utf-8")
    rows = [{"name": name[:4], "image": tmp_path / name, "shelf": "1"} for name in ("page.jpg", "truncated.png")]
    messages = []
    assert identify(DocumentRetriever([*rows, PEARS[0]], on_skip=messages.append), RED) == "Anjou"
    assert [message.partition("': ")[0].rpartition("/")[2] for message in messages] == ["page.jpg", "truncated.png"]
