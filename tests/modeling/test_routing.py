"""Routing and reranking, with stored candidates and a reader whose log-probabilities the test sets."""

import pytest

from kbvqa_hf import pipeline
from tests.retrieval.fakes import create_image, use_fake_models


class ScriptedReader:
    supports_scoring = returns_logprobs = True
    accepts_images = False

    def __init__(self, logprobs):
        self.logprobs, self.prompts = logprobs, []

    def score_candidates(self, prompt_builder, prompts, answers, listed):
        self.prompts += prompts
        return [[self.logprobs.get(answer, -15.0) for answer in options] for options in answers]

    def score_and_generate(self, prompt_builder, prompts, answers, thresholds):
        scores = self.score_candidates(prompt_builder, prompts, answers, False)
        return [
            (values, [item for item in self.logprobs.items() if item[1] >= compute_threshold(values)])
            for values, compute_threshold in zip(scores, thresholds, strict=True)
        ]

    def generate(self, prompts, beams, max_tokens):
        return [list(self.logprobs.items()) for _ in prompts]

    def generate_text(self, prompts, max_tokens):
        raise NotImplementedError

    def provenance(self):
        return {}


def answer_row(question, candidates, reader_logprobs, text=(), image=None, **options):
    stored = [{"answer": answer, "logprob": logprob} for answer, logprob in candidates.items()]
    row = {"question": question, "photo_hash": "0", "caption": "A card.", "photo_text": text, "candidates": stored}
    row |= {"image": image} if image else {}
    return pipeline("kb-vqa", model=ScriptedReader(reader_logprobs), **options)(row, return_evidence=True)[0]


def test_non_answer_gives_way_to_the_text_that_ocr_read():
    candidates = {"unanswerable": -0.1, "gmail": -4.0}
    best = answer_row("How do I reach her?", candidates, {"Ada@Lab.example": -0.2}, ["Ada@Lab.example"])
    assert best["answer"] == "Ada@Lab.example"
    assert best["score"] > 0.7


@pytest.mark.parametrize("effort", ["low", "medium", "high"])
@pytest.mark.parametrize("others", [{}, {"paper": -3.0}])
def test_non_answer_is_never_returned(effort, others):
    assert (
        answer_row("What is it?", {"unanswerable": -0.1, **others}, {"paper": -1.0}, effort=effort)["answer"]
        == "paper"
    )


def test_non_answer_is_returned_if_the_question_contains_it():
    question = "What is it? If you cannot tell, reply 'Unanswerable'."
    assert answer_row(question, {"unanswerable": -0.1}, {"paper": -1.0})["answer"] == "unanswerable"


@pytest.mark.parametrize(
    ("question", "candidate", "line", "expected"),
    [
        ("Which unit is this?", "fm-48213-kq", "S/N FM-48213-KQ", "FM-48213-KQ"),
        ("What does the sign say?", "no parking", "NO PARKING here", "NO PARKING"),
    ],
)
def test_transcribed_answer_has_its_letter_case_and_a_high_score(question, candidate, line, expected):
    best = answer_row(question, {candidate: -2.5}, {expected: -0.2}, [line])
    assert best["answer"] == expected
    assert best["score"] > 0.7


def test_confident_misreading_is_corrected_by_ocr():
    best = answer_row("Which unit is this?", {"FM-48218": -0.01}, {"FM-48213": -0.1}, ["FM-48213"])
    assert best["answer"] == "FM-48213"


def test_text_that_is_hidden_from_the_reader_is_not_used():
    best = answer_row("What does it say?", {"stop": -0.01}, {"STOP": -0.1}, ["STOP"], ocr=False)
    assert best["answer"] == "stop"
    assert best["evidence"]["route"] == "vision"


@pytest.mark.parametrize(("instruction", "expected"), [("", "a fox"), ("\nAnswer with the option's letter.", "C")])
def test_lettered_question_is_answered_from_its_options(instruction, expected):
    best = answer_row(f"Which is it?\nA. a dog\nB. a cat\nC. a fox{instruction}", {"c": -0.01}, {"a fox": -0.1})
    assert best["answer"] == expected
    assert best["evidence"]["route"] == "choices"


@pytest.mark.parametrize(
    ("color", "options", "expected"),
    [
        ("red", {"effort": "high"}, "cat"),
        ("blue", {"effort": "high"}, "sparrow"),
        (None, {"effort": "high"}, "squirrel"),
        ("red", {"effort": "high", "image_text_encoder": None}, "squirrel"),
        ("red", {"effort": "medium"}, "squirrel"),
    ],
)
def test_high_effort_prefers_the_answer_that_matches_the_image(monkeypatch, tmp_path, color, options, expected):
    load_counts = use_fake_models(monkeypatch, tmp_path)
    logprobs, image = {"squirrel": -1.0, "cat": -1.2, "sparrow": -1.4}, color and create_image(color)
    best = answer_row("What is it?", logprobs, logprobs, image=image, image_text_weight=0.25, **options)
    assert best["answer"] == expected
    assert bool(load_counts) == ("image_text_score" in best["evidence"]["candidates"][0]) == (expected != "squirrel")


def test_high_effort_uses_its_calibration_key_if_stored():
    def get_score(effort, **calibration):
        logprobs = {"cat": -1.0, "dog": -1.2}
        return answer_row("What is it?", logprobs, logprobs, effort=effort, calibration=calibration)["score"]

    even, certain = (0, 0, 0, 0, 0), (20, 0, 0, 0, 0)
    assert get_score("high", weighed=even) == get_score("medium", weighed=even, weighed_high=certain) == 0.5
    assert get_score("high", weighed=even, weighed_high=certain) == pytest.approx(1)


@pytest.mark.parametrize(("choice_reader_weight", "expected"), [(None, "dog"), (0.2, "cat")])
def test_choice_reader_weight_overrides_reader_weight(choice_reader_weight, expected):
    stored = [{"answer": "cat", "logprob": -0.3}, {"answer": "dog", "logprob": -1.3}]
    row = {"question": "What is it?", "photo_hash": "0", "choices": ["cat", "dog"], "weighed_choices": stored}
    reader = ScriptedReader({"cat": -2.1, "dog": -0.1})
    vqa = pipeline("kb-vqa", model=reader, choice_reader_weight=choice_reader_weight)
    assert vqa(row, choices=True)[0]["answer"] == expected
