"""The results of a call, its options, `replace`, and subclassing."""

import json

import pytest
import transformers

import kbvqa_hf
from kbvqa_hf import KBVQAPipeline
from tests import tiny_models
from tests.checkpoints import ROW

WHAT, WHY = "What is this?", "Why is the dog red?"
CHOICES = ["red", "green", "the cat"]


class CustomPipeline(KBVQAPipeline):
    """Each step takes a parameter of its own."""

    def _sanitize_parameters(self, prefix="", reverse=False, key="text", **kwargs):
        preprocess, forward, postprocess = super()._sanitize_parameters(**kwargs)
        return preprocess | {"prefix": prefix}, forward | {"reverse": reverse}, postprocess | {"key": key}

    def preprocess(self, row, prefix, **kwargs):
        return super().preprocess(row | {"question": prefix + row["question"]}, **kwargs)

    def _forward(self, requests, reverse, **kwargs):
        return super()._forward(requests[::-1] if reverse else requests, **kwargs)

    def postprocess(self, output, key, **kwargs):
        return {key: super().postprocess(output, **kwargs)[0]["answer"]}


def test_answers_come_best_first_with_scores(vqa, image_paths):
    answers = vqa(image_paths[0], WHAT, top_k=3, effort="high")
    scores = [answer["score"] for answer in answers]
    assert [set(answer) for answer in answers] == [{"answer", "score"}] * 3
    assert [1, *scores, 0] == sorted([1, *scores, 0], reverse=True)
    assert len({answer["answer"] for answer in answers}) == 3
    assert vqa(image_paths[0], WHAT, effort="high") == answers[:1]
    assert vqa.replace(effort="high")(image_paths[0], WHAT) == answers[:1]


@pytest.mark.parametrize("changes", [{"effort": "low"}, {"effort": "high"}, {"answering": "generate"}])
def test_only_the_choices_can_be_answers(vqa, image_paths, changes):
    answers = vqa.replace(**changes)(image_paths[0], WHAT, choices=[*CHOICES, "", "red"], top_k=9)
    assert sorted(answer["answer"] for answer in answers) == sorted(CHOICES)


def test_answer_below_min_score_is_an_abstention(vqa, image_paths):
    (best,) = vqa(image_paths[0], WHAT)
    assert vqa(image_paths[0], WHAT, min_score=1) == [
        {"answer": None, "score": pytest.approx(best["score"], rel=1e-3)}
    ]
    assert vqa(image_paths[0], WHAT, min_score=best["score"] / 2)[0]["answer"] == best["answer"]


@pytest.mark.parametrize("effort", ["low", "high"])
def test_evidence_is_json_and_changes_no_answer(vqa, tiny_detector, image_paths, effort):
    vqa = vqa.replace(detector=tiny_detector, detector_threshold=0, detector_size=None, effort=effort, top_k=2)
    expected, answers = vqa(image_paths[0], WHAT), vqa(image_paths[0], WHAT, return_evidence=True)
    evidence = json.loads(json.dumps(answers[0]["evidence"]))
    assert [answer["answer"] for answer in answers] == [answer["answer"] for answer in expected]
    assert [answer["score"] for answer in answers] == pytest.approx([item["score"] for item in expected], rel=1e-3)
    assert evidence.keys() >= {"caption", "objects", "text", "candidates", "passages", "prompt"}
    assert evidence["caption"]
    assert evidence["objects"]
    assert evidence["candidates"][0]["answer"] == expected[0]["answer"]
    if effort == "low":
        assert evidence["prompt"] is None
    else:
        assert WHAT in evidence["prompt"]
        assert evidence["objects"][0]["label"] in evidence["prompt"].split("\n\n")[-1]


@pytest.mark.parametrize(
    ("logprobs", "effort", "expected"),
    [((-1, -1.1), "medium", "dog"), ((-1, -1.1), "low", "cat"), ((-0.0001, -12), "medium", "cat")],
)
def test_reader_overrules_only_an_uncertain_captioner(logprobs, effort, expected):
    model, tokenizer = tiny_models.create_scripted_reader(" dog", "\n")
    vqa = kbvqa_hf.pipeline("kb-vqa", model=model, tokenizer=tokenizer, effort=effort)
    candidates = [{"answer": "cat", "logprob": logprobs[0]}, {"answer": "dog", "logprob": logprobs[1]}]
    assert vqa({"question": WHAT, "photo_hash": "0", "candidates": candidates})[0]["answer"] == expected


@pytest.mark.parametrize("choices", [None, ["red", " ", "the cat"]])
def test_precomputed_row_gets_the_live_answer_without_its_image(vqa, noise_images, choices):
    (context,) = vqa.processor.describe(noise_images[:1], [WHAT], [choices])
    options = {"effort": "high", "top_k": 4, "return_evidence": True}
    answers = vqa(context.to_row() | {"choices": choices}, choices=bool(choices), **options)
    expected = vqa(noise_images[0], WHAT, choices=choices, **options)
    assert [answer["answer"] for answer in answers] == [answer["answer"] for answer in expected]
    assert answers[0]["score"] == pytest.approx(expected[0]["score"], rel=1e-3)
    assert all(candidate["vision_logprob"] < 0 for candidate in answers[0]["evidence"]["candidates"])


def test_precomputed_candidates_are_not_used_for_another_question(vqa, noise_images):
    row = vqa.processor.describe(noise_images[:1], [WHAT])[0].to_row() | {"image": noise_images[0]}
    assert vqa(row, WHY)[0]["answer"] == vqa(noise_images[0], WHY)[0]["answer"]
    assert vqa(row, WHY)[0]["answer"] != vqa(row)[0]["answer"]


@pytest.mark.parametrize(
    ("changes", "hidden_text"),
    [({"ocr": False}, "EXIT"), ({"guided_captions": 0}, "A leash"), ({"detector": None}, "frisbee")],
)
def test_disabled_component_hides_its_stored_text(vqa, changes, hidden_text):
    objects = [{"label": "frisbee", "score": 1.0, "box": [0, 0, 1, 1]}]
    row = ROW | {"photo_text": ["EXIT"], "guided_captions": ["A leash."], "objects": objects}
    vqa = vqa.replace(ocr=True, guided_captions=1, detector="never/loaded", effort="high", return_evidence=True)
    assert hidden_text in vqa(row)[0]["evidence"]["prompt"]
    assert hidden_text not in vqa.replace(**changes)(row)[0]["evidence"]["prompt"]


def test_replace_shares_the_models_and_leaves_the_original_unchanged(vqa):
    other = vqa.replace(answering="generate", top_k=2)
    assert other.reader is vqa.reader
    assert other.processor.extractor is vqa.processor.extractor
    assert vqa.replace(candidates=2).processor.extractor.get_captioner() is vqa.processor.extractor.get_captioner()
    assert vqa.processor.settings.answering == "weigh"
    assert vqa.options.top_k == 1


def test_replace_rejects_a_change_that_reloads_the_reader(vqa):
    with pytest.raises(ValueError, match="`dtype` needs a new pipeline"):
        vqa.replace(dtype="bfloat16")


@pytest.mark.parametrize("package", [kbvqa_hf, transformers], ids=lambda package: package.__name__)
def test_subclass_overrides_each_step(package, vqa, tiny_reader, tiny_components, noise_images):
    custom = package.pipeline(
        "kb-vqa", model=tiny_reader, pipeline_class=CustomPipeline, prefix="Why ", **tiny_components
    )
    expected = [answers[0]["answer"] for answers in vqa(noise_images[:2], "Why red?")]
    assert expected[0] != expected[1]
    assert custom(noise_images[0], "red?") == {"text": expected[0]}
    assert custom(noise_images[:2], "red?", reverse=True, key="x") == [{"x": expected[1]}, {"x": expected[0]}]
    assert custom.replace(key="y")(noise_images[0], "red?") == {"y": expected[0]}
