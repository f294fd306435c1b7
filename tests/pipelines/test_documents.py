"""`knowledge=` through the pipeline: citations, abstention, and every kind of reader."""

import json

import pytest

from kbvqa_hf import HostedReader, pipeline
from kbvqa_hf.processing.prompts import DOCUMENT_INSTRUCTION
from tests import default_models, tiny_models
from tests.mock_server import MockServer, logprobs_reply
from tests.retrieval.fakes import create_image, create_pipeline, create_stored_row, use_fake_models

RED, GREEN, BLUE = map(create_image, ("red", "green", "blue"))
CATALOG = [
    {"name": "Anjou", "image": RED, "shelf": "4C", "supplier": "Holmberg"},
    {"name": "Kaiser", "image": GREEN, "shelf": "9A", "supplier": None},
]
NOTES = ["The cat is cleaned by Dr Okafor.", "The squirrel is cleaned by Mr Lindqvist."]
SHELF_QUESTION, NOTES_QUESTION = "Which shelf is this on?", "Who cleans this?"


@pytest.fixture(autouse=True)
def load_counts(request, monkeypatch, tmp_path):
    return None if "tiny_hub" in request.fixturenames else use_fake_models(monkeypatch, tmp_path / "assets")


@pytest.fixture
def tiny_hub(monkeypatch, tmp_path):
    default_models.use_tiny_models(monkeypatch, default_models.fill_cache(tmp_path / "hub"))


def test_pipeline_cites_the_row_of_the_item_in_the_image():
    [anjou], [kaiser] = create_pipeline(CATALOG)([RED, GREEN], SHELF_QUESTION)
    assert (anjou["answer"], kaiser["answer"]) == ("4C", "9A")
    assert anjou["citation"] == {
        "text": "name: Anjou; shelf: 4C; supplier: Holmberg",
        "source": "knowledge[0]",
        "place": "",
        "fields": {"name": "Anjou", "shelf": "4C", "supplier": "Holmberg"},
    }


@pytest.mark.parametrize(
    ("image", "question"),
    [(BLUE, SHELF_QUESTION), (GREEN, "Who is the supplier?")],
    ids=["unknown item", "empty cell"],
)
def test_pipeline_abstains_on_a_field_that_it_cannot_give(image, question):
    vqa = create_pipeline(CATALOG, {"Holmberg": 0.99})
    assert vqa(image, question) == [{"answer": None, "score": None, "citation": None}]


def test_pipeline_answers_a_general_question_as_without_documents():
    [with_documents], [without] = (create_pipeline(knowledge)(RED, "Why is it ripe?") for knowledge in (CATALOG, None))
    assert with_documents == without | {"citation": None}
    assert "citation" not in without


def test_require_citation_abstains_on_a_general_question_and_keeps_cited_answers():
    vqa = create_pipeline(CATALOG, require_citation=True)
    assert [best["answer"] for [best] in vqa(RED, ["Why is it ripe?", SHELF_QUESTION])] == [None, "4C"]
    assert vqa.reader.prompts == []


def test_require_citation_needs_documents():
    with pytest.raises(ValueError, match="Pass `knowledge=` too"):
        create_pipeline(None)(RED, "Why?", require_citation=True)


def test_batch_keeps_its_order_across_cited_general_and_abstained_questions():
    rows = [(RED, "Why?"), (GREEN, SHELF_QUESTION), (BLUE, SHELF_QUESTION), (RED, NOTES_QUESTION)]
    vqa = create_pipeline([*CATALOG, "Anjou is cleaned by Dr Okafor."], {"Dr Okafor": 0.95})
    results = vqa([{"image": image, "question": question} for image, question in rows])
    assert [best["answer"] for [best] in results] == ["a guess", "9A", None, "Dr Okafor"]


def test_min_score_removes_the_citation_with_the_answer():
    [best] = create_pipeline(CATALOG)(RED, SHELF_QUESTION, min_score=1)
    assert (best["answer"], best["citation"]) == (None, None)


def test_evidence_lists_the_entities_and_the_selected_passage():
    [best] = create_pipeline(CATALOG)(GREEN, SHELF_QUESTION, return_evidence=True)
    evidence = json.loads(json.dumps(best["evidence"]))
    assert [(item["name"], item["source"]) for item in evidence["entities"]] == [
        ("Kaiser", "knowledge[1]"),
        ("Anjou", "knowledge[0]"),
    ]
    assert [passage["source"] for passage in evidence["passages"]] == ["knowledge[1]"]
    assert evidence["route"] == "documents"


def test_get_reference_image_takes_a_citation_or_an_entity():
    vqa = create_pipeline(CATALOG)
    [best] = vqa(GREEN, SHELF_QUESTION, return_evidence=True)
    assert vqa.get_reference_image(best["citation"]).tobytes() == GREEN.tobytes()
    assert vqa.get_reference_image(best["evidence"]["entities"][1]).tobytes() == RED.tobytes()
    assert vqa.get_reference_image({"source": "other.csv", "place": "row 2"}) is None


def test_cited_answer_runs_neither_the_captioner_nor_the_detector(tmp_path):
    vqa = create_pipeline(CATALOG, captioner=tmp_path / "absent", detector=tmp_path / "absent")
    assert vqa(RED, SHELF_QUESTION, explain=True)[0]["answer"] == "4C"


def test_general_question_loads_no_image_encoder_for_a_catalog_without_images(load_counts):
    create_pipeline([{"name": "cat", "shelf": "4C"}])(RED, "Why?")
    assert "ImageTextEncoder" not in load_counts


def test_replace_shares_the_retrieval_models_that_stay_the_same(load_counts):
    vqa = create_pipeline(CATALOG)
    vqa(RED, SHELF_QUESTION)
    vqa.replace(knowledge=CATALOG[:1], candidates=3)(RED, SHELF_QUESTION)
    vqa.replace(image_text_encoder="other/encoder")(RED, SHELF_QUESTION)
    assert load_counts == {"TextEncoder": 1, "Reranker": 1, "ImageTextEncoder": 2}


def test_stored_row_uses_its_image_if_it_has_one_and_else_its_scene():
    vqa = create_pipeline([*CATALOG, {"name": "sparrow", "shelf": "1B"}], captioner="unused", detector="unused")
    objects = [{"label": "sparrow", "score": 0.9, "box": [0, 0, 1, 1]}]
    rows = [
        create_stored_row(SHELF_QUESTION, image=GREEN),
        create_stored_row(SHELF_QUESTION, "A sparrow.", objects=objects),
    ]
    assert vqa.uses_images
    assert [best["answer"] for [best] in vqa(rows)] == ["9A", "1B"]


def test_explanation_is_written_from_the_citation_alone():
    [best] = create_pipeline(CATALOG)(RED, SHELF_QUESTION, explain=True)
    assert f"Document: {best['citation']['text']}\nPhoto: Anjou." in best["explanation"]


def test_calibration_of_other_features_is_ignored_and_a_matching_one_is_used():
    def get_score(coefficients):
        return create_pipeline(CATALOG, calibration={"documents": coefficients})(RED, SHELF_QUESTION)[0]["score"]

    assert get_score((1.975, -0.092, 0.0, 1.065, 0.738)) == get_score((0.0, 1.0))
    assert get_score((0.0, 0.0)) == 0.5


def test_provenance_changes_with_a_reference_image(monkeypatch):
    changed = [CATALOG[0] | {"image": BLUE}, CATALOG[1]]
    first, same, other = (create_pipeline(rows).provenance()["knowledge"] for rows in (CATALOG, CATALOG, changed))
    assert first == same
    assert first != other


@pytest.mark.parametrize("effort", ["low", "high"])
def test_language_model_answers_from_prose(effort):
    model, tokenizer = tiny_models.create_scripted_reader(" dr", " okafor", "\n")
    [best] = create_pipeline(NOTES, model=model, tokenizer=tokenizer)(RED, NOTES_QUESTION, effort=effort)
    assert best["answer"] == "Dr Okafor"
    assert best["citation"]["text"] == NOTES[0]


def test_vision_language_model_is_told_that_a_fact_may_not_be_stated(tiny_captioner, monkeypatch):
    vqa = pipeline("kb-vqa", model=tiny_captioner, knowledge=NOTES, detector=None, ocr=False, dtype="float32")
    requests, create_prompt = [], vqa.reader.vlm.create_prompt
    monkeypatch.setattr(
        vqa.reader.vlm, "create_prompt", lambda *args: requests.append(args[1]) or create_prompt(*args)
    )
    [best] = vqa(RED, NOTES_QUESTION)
    assert requests == [
        f"Document: {NOTES[0]}\nPhoto: cat.\n{DOCUMENT_INSTRUCTION}\n{NOTES_QUESTION}\nAnswer briefly."
    ]
    assert best["answer"] is None  # A random model's answer is not in the passage.


@pytest.mark.parametrize("send_images", [False, True])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Dr Okafor", "Dr Okafor"),
        (logprobs_reply(("Dr", -0.01), (" Okafor", -0.01)), "Dr Okafor"),
        ("Not stated.", None),
        ("Mr Lindqvist", None),
    ],
)
def test_hosted_reader_is_cited_only_if_the_passage_supports_it(reply, expected, send_images):
    with MockServer(reply) as server:
        vqa = create_pipeline(NOTES, model=HostedReader(server.url, "any", send_images=send_images))
        [best] = vqa(RED, NOTES_QUESTION, return_evidence=True)
    assert best["answer"] == expected
    assert (best["citation"] or {}).get("text") == (NOTES[0] if expected else None)
    assert best["evidence"]["route"] == "documents"
    assert DOCUMENT_INSTRUCTION in best["evidence"]["prompt"]


def test_real_model_classes_index_and_search(tiny_hub):
    [best] = create_pipeline([*CATALOG, *NOTES])(
        create_stored_row("Why?", image=RED, search_text="a pear"), return_evidence=True
    )
    assert {"Anjou", "Kaiser"} <= {item["name"] for item in best["evidence"]["entities"]}


def test_reader_may_give_an_answer_that_an_uncertain_captioner_did_not_generate():
    model, tokenizer = tiny_models.create_scripted_reader(" Shepherd", "\n")
    candidates = [{"answer": "owner", "logprob": -2.0}, {"answer": "vet", "logprob": -2.1}]
    vqa = pipeline("kb-vqa", model=model, tokenizer=tokenizer)
    [best] = vqa(create_stored_row("Who is this?", "A dog.", candidates=candidates), return_evidence=True)
    assert (best["answer"], best["evidence"]["route"]) == ("shepherd", "weighed")


def test_not_stated_gives_way_to_the_next_answer_without_documents(monkeypatch):
    model, tokenizer = tiny_models.create_reader()
    vqa = pipeline("kb-vqa", model=model, tokenizer=tokenizer, answering="generate")
    monkeypatch.setattr(vqa.reader, "generate", lambda *_: [[("not stated", -0.5), ("vet", -2.0)]])
    assert [item["answer"] for item in vqa(create_stored_row("Who is this?"), top_k=2)] == ["vet"]
