"""What is answered once the entity is known, with a reader whose answers each test sets."""

import numpy as np
import pytest

from tests.retrieval.fakes import create_image, create_pipeline, create_stored_row, use_fake_models

ROW = {"name": "Whiskers", "vet": "Dr Okafor", "in_stock": "TRUE", "toxic": "Y", "price": "12.50", "shelf": "4C"}
HISTORY = "The mill was built in 1911 by a family of millers from the north, and it weighs 128 tons."


@pytest.fixture(autouse=True)
def fake_models(monkeypatch, tmp_path):
    use_fake_models(monkeypatch, tmp_path)


def ask(knowledge, question, answers=None, search_text="Whiskers", **options):
    vqa = create_pipeline(knowledge, answers, require_citation=True)
    return vqa(create_stored_row(question, search_text=search_text), **options)[0]


def test_certain_field_is_answered_without_the_reader():
    best = ask([ROW], "What is the price?", {"99": 0.99}, return_evidence=True)
    assert (best["answer"], best["evidence"]["prompt"]) == ("12.50", None)


@pytest.mark.parametrize(("answers", "expected"), [({"Okafor": 0.9}, "Dr Okafor"), ({"not stated": 0.9}, None)])
def test_uncertain_field_is_verified_by_the_reader(answers, expected, monkeypatch):
    monkeypatch.setattr(
        "tests.retrieval.fakes.FakeReranker.score_texts", lambda _, __, texts: -4 * np.ones(len(texts))
    )
    best = ask([ROW], "Which vet surgeon treats this sick pet?", answers, return_evidence=True)
    assert best["evidence"]["prompt"]
    assert best["answer"] == expected


@pytest.mark.parametrize(("question", "reply"), [("Who owns this cat?", "Dr Okafor"), ("Is this gluten free?", "yes")])
def test_another_field_is_never_cited(question, reply):
    assert ask([ROW], question, {reply: 0.99})["answer"] is None


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("Is this in stock?", "no", "yes"),
        ("Is this out of stock?", "no", "no"),
        ("Is this out of stock?", "yes", "in stock: yes"),
        ("Is this non-toxic?", "yes", "toxic: yes"),
        ("Is the price over 10?", "yes", "yes"),
    ],
)
def test_yes_or_no_never_has_the_wrong_polarity_of_a_boolean_cell(question, reply, expected):
    assert ask([ROW], question, {reply: 0.95})["answer"] == expected


@pytest.mark.parametrize(("shelves", "expected"), [(["4C", "4C"], "4C"), (["4C", "9A"], None), (["4C", ""], None)])
def test_namesakes_are_answered_only_if_they_agree(shelves, expected):
    rows = [{"name": "Whiskers", "shelf": shelf} for shelf in shelves]
    assert ask(rows, "Which shelf is this on?")["answer"] == expected


def test_field_comes_from_any_table_that_has_the_entity():
    best = ask([ROW, {"item": "Whiskers", "supplier": "Holmberg"}], "Who is the supplier?")
    assert (best["answer"], best["citation"]["source"]) == ("Holmberg", "knowledge[1]")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"128 Tons": 0.9}, "128 tons"),
        ({"12": 0.9}, None),
        ({"4C": 0.9}, None),
        ({"weighs": 0.9}, None),
        ({"not stated": 0.95, "128": 0.01}, None),
    ],
    ids=["respelled", "part of a number", "another cell", "word of the question", "not stated"],
)
def test_long_cell_supports_only_what_it_says(answers, expected):
    row = {"name": "Whiskers", "shelf": "4C", "history": HISTORY}
    assert ask([row], "What is it that it weighs?", answers)["answer"] == expected


def test_question_may_offer_its_own_answer():
    notes = ["The cat is cleaned on Friday."]
    assert ask(notes, "Is it cleaned on Monday or Friday?", {"friday": 0.9}, "cat")["answer"] == "Friday"


@pytest.mark.parametrize(("question", "expected"), [("Is it cleaned?", "yes"), ("Is it cleaned and fed?", None)])
def test_yes_from_prose_needs_all_that_was_asked(question, expected):
    assert ask(["The cat is cleaned."], question, {"yes": 0.95}, "cat")["answer"] == expected


def test_passage_about_no_entity_applies_to_any_item():
    vqa = create_pipeline(["The cat is fed at 9.", "Returns are free for 30 days."], {"30 days": 0.9})
    [best] = vqa(create_image("blue"), "Until when are returns of this free?")
    assert best["citation"]["text"] == "Returns are free for 30 days."


def test_only_passage_is_not_cited_for_another_item():
    vqa = create_pipeline(["The cat is cleaned by Dr Okafor."], {"Dr Okafor": 0.99})
    assert vqa(create_image("blue"), "Who cleans this?")[0]["answer"] is None


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (["9A", "4c"], {}, "4c"),
        (["Shelf 9A", "Shelf 4C"], {}, "Shelf 4C"),
        (["low", "high"], {"low": 0.9}, "low"),
        (["9A", "1B"], {"not stated": 0.9}, None),
        (["9A", "12.50"], {"12.50": 0.9}, None),
    ],
)
def test_choice_is_cited_only_if_the_field_supports_it(choices, answers, expected):
    assert ask([ROW], "Which shelf is this on?", answers, choices=choices)["answer"] == expected
