import json
from base64 import b64encode
from pathlib import Path

import pytest

from kbvqa_hf.data.build import build
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.evaluation.scoring import compare_predictions, score_predictions
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.metrics.judge import Judge
from tests.data.fakes import Pipeline, Processor, save_benchmarks, save_questions
from tests.evaluation.helpers import get_means, get_scores, write_file, write_vqa_results
from tests.mock_server import MockServer

OKVQA = "official/mscoco_val2014_annotations.json"
AOKVQA = "official/aokvqa_v1p0_val.json"

pytestmark = pytest.mark.usefixtures("references")


@pytest.fixture
def benchmarks(references):
    save_benchmarks(Path("official"), count=2)


def test_category_with_two_spellings_is_listed_once():
    references = write_file("r.csv", "question_id,answer,category\n7,cat,Pets\n8,dog,PETS.\n")
    assert list(score_predictions(write_vqa_results((7, "cat"), (8, "dog")), references).categories) == ["Pets"]


def test_one_table_may_hold_predictions_and_references_in_different_columns(references):
    table = write_file("both.csv", "answer,prediction\ncat,cat\noak,elm\n")
    assert get_means(score_predictions(table, table))["vqa_score"] == 0.5
    with pytest.raises(ValueError, match="against itself"):
        score_predictions(references, references)


@pytest.mark.parametrize(
    ("reference_count", "protocol", "expected"),
    [(1, None, ("strict", [0])), (10, None, ("standard", [1])), (1, "standard", ("standard", [1]))],
)
def test_default_protocol_keeps_signs_outside_the_benchmarks(reference_count, protocol, expected):
    references = write_file("r.jsonl", [{"question_id": 1, "answers": ["5"] * reference_count}])
    result = score_predictions(write_vqa_results((1, "-5")), references, protocol)
    assert (result.protocol, get_scores(result)) == expected


@pytest.mark.parametrize(
    ("protocol", "stem", "field", "expected"),
    [
        ("standard", False, "raw_answer", [1, 0]),
        ("official", False, "answer", [0, 1]),
        ("official", True, "answer", [1, 1]),
        ("standard", True, "answer", [1, 1]),
    ],
)
def test_protocol_selects_its_reference_field(benchmarks, protocol, stem, field, expected):
    result = score_predictions(write_vqa_results((205, "racing"), (215, "race")), OKVQA, protocol, stem=stem)
    assert (result.reference_field, get_scores(result)) == (field, expected)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("official", {}, "holds both"),
        (AOKVQA, {"split": "test"}, "no answers to score against"),
        ("references.csv", {"stem": True}, "stemmed references"),
        ("references.csv", {"split": "train"}, "has no splits"),
        ("references.csv", {"protocol": "infoseek"}, "needs InfoSeek's answer_eval"),
    ],
)
def test_references_that_do_not_fit_the_options_are_rejected(benchmarks, source, options, message):
    with pytest.raises(ValueError, match=message):
        score_predictions(write_vqa_results((7, "a"), (8, "b"), (9, "c")), source, **options)


def test_aokvqa_protocol_excludes_difficult_direct_answers_and_compares_choices_as_text(benchmarks):
    first, second = json.loads(Path(AOKVQA).read_bytes())
    write_file(AOKVQA, [first | {"choices": ["zoo", "zoo"]}, second | {"difficult_direct_answer": True}])
    entries = {
        "q40": {"direct_answer": "zoo", "multiple_choice": "zoo"},
        "q41": {"direct_answer": "x", "multiple_choice": "B"},
    }
    result = score_predictions(write_file("p.json", entries), AOKVQA, "aokvqa")
    assert get_means(result) == {"vqa_score": 1, "exact_match": 1, "multiple_choice": 0.5}
    assert result.notes == [
        "Excluded from the VQA score as difficult: 1 question.",
        "Wrong in p.json, as the prediction is not one of the choices: 1 question.",
    ]
    assert get_means(score_predictions("p.json", AOKVQA))["vqa_score"] == 0.5
    assert score_predictions(write_vqa_results(("q40", "zoo")), AOKVQA, "aokvqa").question_count == 1
    choices_only = write_file("p.json", {question_id: {"multiple_choice": "zoo"} for question_id in entries})
    assert get_means(score_predictions(choices_only, AOKVQA)) == {"multiple_choice": 1}


@pytest.mark.parametrize("output_path", ["out.csv", "out.jsonl", "out.json"])
@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        ("okvqa", {"vqa_score": 1, "exact_match": 1}),
        ("aokvqa", {"vqa_score": 0, "exact_match": 0, "multiple_choice": 1}),
    ],
)
def test_predict_output_is_scored_against_a_built_dataset(benchmarks, benchmark, expected, output_path):
    build(Processor(), open_questions(benchmark, source="official", split="val"), Path("built"), progress=False)
    predict(Pipeline(), open_questions("built"), output_path, progress=False)
    assert get_means(score_predictions(output_path, "built")) == expected


@pytest.mark.parametrize("output_path", ["out.csv", "out.jsonl"])
def test_failed_row_is_wrong_and_is_not_an_abstention(tmp_path, output_path):
    table = save_questions(tmp_path, 3, answer=["thing0", "thing1", "=1"], prediction="=1")
    next(tmp_path.glob("*/1.png")).unlink()
    predict(Pipeline(), open_questions(table), output_path, progress=False)
    result = score_predictions(output_path, table)
    assert get_scores(result) == [1, 0, 0]
    assert "coverage" not in result.metrics
    assert result.notes == [f"Empty answers in {output_path}: 1 (1 failed)."]


@pytest.mark.parametrize("output_path", ["out.csv", "out.jsonl"])
def test_predict_output_on_a_vlmevalkit_table_is_scored_against_it(noise_images, output_path):
    noise_images[0].save("image.png")
    image = b64encode(Path("image.png").read_bytes()).decode()
    rows = f"11\t{image}\tWhich zoo\tzoo\tharbor\tA\n12\t11\tWhich bay\tharbor\tbay\tA"
    table = write_file("mini.tsv", f"index\timage\tquestion\tA\tB\tanswer\n{rows}")
    predict(Pipeline(), open_questions(table), output_path, progress=False)
    assert score_predictions(output_path, table).scores["multiple_choice"] == {"11": 1, "12": 0}
    assert image not in Path(output_path).read_text(encoding="utf-8")


def test_run_with_abstentions_reports_precision_and_coverage():
    citation = {"text": "Shelf: B2"}
    rows = [
        ("B2", {"answer": "B2", "citation": citation}),
        ("B2", {"answer": "B2"}),
        ("B2", {"answer": "C3"}),
        ("B2", {"answer": None}),
        ("", {"answer": "B2", "citation": citation}),
        ("", {"answer": "B2", "citation": citation}),
        ("", {"answer": None}),
        ("", {"answer": None, "error": "Cannot read the image"}),
    ]
    references = write_file("r.jsonl", [{"question": "Which shelf?", "answer": answer} for answer, _ in rows])
    predictions = write_file("p.jsonl", [prediction | {"score": 0.5} for _, prediction in rows])
    result = score_predictions(predictions, references)
    assert get_means(result) == {
        "vqa_score": 2 / 4,
        "exact_match": 2 / 4,
        "precision": 2 / 5,
        "coverage": 5 / 8,
        "cited_precision": 1 / 3,
        "cited_coverage": 3 / 8,
        "abstention_accuracy": 1 / 4,
    }
    assert "the correct answer is none: 4 questions" in result.notes[0]


def test_run_that_always_abstains_has_no_precision(references):
    silent = write_vqa_results((7, None), (8, None), (9, None), name="silent.json")
    complete = write_vqa_results((7, "cat"), (8, "oak"), (9, "bar"))
    results = compare_predictions([silent, complete], references, against=complete)
    assert [get_means(result).get("precision") for result in results] == [None, 2 / 3]
    assert results[0].metrics["coverage"].difference.mean == -1


@pytest.fixture
def infoseek():
    rows = [
        ("a", "question", ["Oslo"], "String"),
        ("b", "entity", [{"wikidata": 20, "range": [18, 22]}], "Numerical"),
        ("c", "entity", ["1782", "1781"], "Time"),
    ]
    write_file("infoseek_val_qtype.jsonl", [{"data_id": row[0], "question_type": row[3]} for row in rows])
    common_fields = {"image_id": "image_0", "question": "Which?", "answer": ["x"]}
    annotations = [
        common_fields | {"data_id": data_id, "data_split": f"val_unseen_{split}", "answer_eval": answer_eval}
        for data_id, split, answer_eval, _ in rows
    ]
    return write_file("infoseek_val.jsonl", annotations)


def test_infoseek_references_are_scored_by_their_own_protocol(infoseek):
    predictions = write_vqa_results(("c", "1790"), ("b", "21 m"), ("a", "oslo."))
    baseline = write_vqa_results(("a", "Oslo"), ("b", "20"), ("c", "1781"), name="baseline.json")
    result = score_predictions(predictions, infoseek, against=baseline)
    assert get_means(result) == {"infoseek": 0.6667}
    assert result.metrics["infoseek"].difference.mean == pytest.approx(-0.3333)
    assert {name: summary.score.mean for name, summary in result.categories.items()} == {
        "unseen_entity": 0.5,
        "unseen_entity, numerical": 1,
        "unseen_entity, time": 0,
        "unseen_question": 1,
        "unseen_question, string": 1,
    }


def test_infoseek_question_without_a_prediction_is_an_error(infoseek):
    with pytest.raises(ValueError, match=r"lacks 1 question \('c'\)"):
        score_predictions(write_vqa_results(("a", "Oslo"), ("b", "20")), infoseek, "infoseek")


def test_built_infoseek_dataset_keeps_its_references(infoseek, noise_images):
    Path("images").mkdir()
    noise_images[0].save("images/image_0.png")
    build(Processor(), open_questions(infoseek, image_directory="images"), Path("built"), progress=False)
    predictions = write_vqa_results(("c", "1790"), ("b", "21 m"), ("a", "oslo."))
    assert get_means(score_predictions(predictions, "built")) == {"infoseek": 0.6667}


def test_judge_is_compared_where_both_ratings_are_parsable(references):
    def rate(body):
        prompt = body["messages"][0]["content"]
        if '"odd"' in prompt:
            return "Pardon?"
        return "3" if '"bad"' in prompt else "1"

    predictions = write_vqa_results((7, "kitty"), (8, "elm"), (9, "park"))
    baseline = write_vqa_results((7, "bad"), (8, "odd"), (9, "park"), name="baseline.json")
    with MockServer(rate) as server:
        result = score_predictions(
            predictions, references, against=baseline, judge=Judge("j", server.url, cache=False)
        )
    assert (result.metrics["judge"].question_count, result.metrics["judge"].difference.mean) == (2, 0.5)
    assert "Excluded for an unparsable rating: 1." in result.notes[-1]
