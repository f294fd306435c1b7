"""`pipeline("kb-vqa")` with the real models and the shipped adapter."""

from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageFont

from kbvqa_hf import pipeline
from kbvqa_hf.app.samples import CATALOG_PATH, CATALOG_SAMPLES
from kbvqa_hf.data.manifest import open_split

pytestmark = pytest.mark.real_models
SAMPLE_DATASET = Path(__file__).parents[2] / "dataset_scripts" / "sample"
KITTEN_QUESTION = "What is a baby of this animal called?"


@pytest.fixture(scope="module")
def vqa():
    """On a CPU, so that it runs the int8 graphs that the documented figures come from."""
    return pipeline("kb-vqa", device="cpu")


@pytest.fixture(scope="module")
def cat_image():
    return str(files(pytest.importorskip("skimage")) / "data" / "chelsea.png")


def draw_label(*lines):
    image = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(image).text((40, 80), "\n".join(lines), "black", ImageFont.load_default(36), spacing=24)
    return image


def test_answer_comes_with_evidence_and_a_prompt_with_markers(vqa, cat_image):
    [best] = vqa(cat_image, KITTEN_QUESTION, return_evidence=True, effort="high")
    assert best["answer"] == "kitten"
    assert best["score"] > 0.5
    assert "cat" in best["evidence"]["caption"]
    assert best["evidence"]["objects"][0]["label"] == "cat"
    assert best["evidence"]["prompt"].startswith("[CAP] ")


def test_int8_graphs_rank_answers_as_torch_does(vqa, cat_image):
    def get_rankings(system):
        questions = [KITTEN_QUESTION, "Which large wild animal is related to this one?"]
        results = system.replace(detector=None, image_text_weight=0)(
            cat_image, questions, effort="high", return_evidence=True
        )
        return [best["evidence"]["candidates"] for [best] in results]

    assert vqa.provenance()["reader"]["precision"] == vqa.provenance()["precision"] == "int8"
    reference = pipeline("kb-vqa", device="cpu", dtype="float32")
    for actual, expected in zip(get_rankings(vqa), get_rankings(reference), strict=True):
        assert actual[0]["answer"] == expected[0]["answer"]
        actual_by_answer = {candidate["answer"]: candidate for candidate in actual}
        for candidate in expected[:2]:
            for key in ("vision_logprob", "reader_logprob"):
                assert actual_by_answer[candidate["answer"]][key] == pytest.approx(candidate[key], abs=0.6)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How many lives is this animal said to have?", "nine"),
        ("Which ancient civilization worshipped this animal?", "egypt"),
    ],
)
def test_reader_corrects_the_vision_model(vqa, cat_image, question, expected):
    assert not vqa(cat_image, question, effort="low")[0]["answer"].startswith(expected)
    assert vqa(cat_image, question)[0]["answer"].startswith(expected)


def test_most_of_the_sample_dataset_is_answered_correctly(vqa):
    rows = list(open_split(SAMPLE_DATASET))
    assert sum(best["answer"] in row["answers"] for row, [best] in zip(rows, vqa(rows), strict=True)) >= 8


@pytest.mark.parametrize(
    ("question", "choices", "expected"),
    [
        (
            "What does this animal eat?",
            ["hay", "small rodents and other meat", "bamboo"],
            "small rodents and other meat",
        ),
        ("How many dogs?", ["None", "Two", "One", "Three"], "None"),
        ("Which animal is this? (A) dog (B) rabbit (C) cat (D) horse", None, "cat"),
    ],
)
def test_multiple_choice_selects_the_correct_choice(vqa, cat_image, question, choices, expected):
    assert vqa(cat_image, question, choices=choices)[0]["answer"] == expected


@pytest.mark.parametrize(
    ("question", "heading", "expected"),
    [
        ("What is the email address?", "Contact us", "help@fernmill.example"),
        ("What is the serial number?", "Serial no.", "FM-48213-KQ"),
    ],
)
def test_text_in_the_image_is_copied_exactly(vqa, question, heading, expected):
    [best] = vqa(draw_label(heading, expected), question)
    assert best["answer"] == expected
    assert best["score"] > 0.5


def test_prose_gives_the_fact_of_this_item_and_never_that_of_another(vqa, cat_image):
    others = ["The parrot is looked after by Mr Lindqvist.", "The rabbit is looked after by Ms Haddad."]
    inputs = cat_image, "Who looks after this animal?"
    [best] = vqa.replace(knowledge=["The cat is looked after by Dr Okafor.", *others])(*inputs)
    assert best["answer"] == "Dr Okafor"
    assert "Okafor" in best["citation"]["text"]
    [abstention] = vqa.replace(knowledge=others)(*inputs)
    assert abstention["answer"] is abstention["citation"] is None


def test_example_catalog_gives_citations_and_then_two_abstentions(vqa):
    shop = vqa.replace(knowledge=CATALOG_PATH)
    answers = [shop(image_path, question)[0] for image_path, question in CATALOG_SAMPLES.items()]
    assert all(best["answer"] in best["citation"]["fields"].values() for best in answers[:-2])
    assert [best["answer"] for best in answers[-2:]] == [None, None]
