from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import evaluate
import pytest
from huggingface_hub import RepoCard

from kbvqa_hf import metric_path
from kbvqa_hf.metrics import METRICS
from tests.mock_server import MockServer

CHECKOUT = Path(__file__).parents[2] / "evaluate_metrics"
PREDICTIONS = ["Cat.", "fox", "yak"]
REFERENCES = [["cat"] * 9 + ["fox"]] * 3


def load_metric(name):
    return evaluate.load(metric_path(name))


@pytest.mark.parametrize("name", METRICS)
def test_metric_loads_from_the_checkout_and_from_the_package(name):
    assert evaluate.load(str(CHECKOUT / name)).name == load_metric(name).name == name
    assert "vqa" in RepoCard.load(CHECKOUT / name / "README.md").data["tags"]


@pytest.mark.parametrize("name", [name for name in METRICS if name != "vqa_judge"])
def test_card_example_prints_its_result(name, monkeypatch):
    monkeypatch.chdir(CHECKOUT.parent)
    example = (CHECKOUT / name / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    namespace = {}
    exec(example, namespace)
    assert f"# {namespace['result']}" in example


def test_judges_card_example_holds(monkeypatch, tmp_path):
    monkeypatch.chdir(CHECKOUT.parent)
    monkeypatch.setattr("kbvqa_hf.metrics.judge.DEFAULT_CACHE", tmp_path / "verdicts.sqlite")
    example = (CHECKOUT / "vqa_judge" / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    namespace = {}
    with MockServer("1") as server:
        exec(example.replace("http://localhost:11434/v1", server.url), namespace)
    assert f"# {namespace['result']}" in example


def test_metric_path_lists_the_metrics_for_an_unknown_name():
    with pytest.raises(ValueError, match="vqa_exact_match"):
        metric_path("accuracy")


def test_add_batch_equals_one_call_and_is_cleared_by_compute():
    metric = load_metric("vqa_score")
    expected = {"vqa_score": pytest.approx(4 / 9), "per_question": [1, 1 / 3, 0], "protocol": "standard"}
    for _ in range(2):
        metric.add(prediction=PREDICTIONS[0], reference=REFERENCES[0])
        metric.add_batch(predictions=PREDICTIONS[1:], references=REFERENCES[1:])
        assert metric.compute(per_question=True) == expected
    assert metric.compute(predictions=PREDICTIONS, references=REFERENCES, per_question=True) == expected
    with pytest.raises(ValueError, match="needs predictions and references"):
        metric.compute()
    with pytest.raises(ValueError, match="no question"):
        metric.compute(predictions=[], references=[])


def test_invalid_input_raises_and_keeps_earlier_batches():
    metric = load_metric("vqa_score")
    metric.add_batch(predictions=["cat"], references=[["cat"]])
    with pytest.raises(ValueError, match=r"predictions\[1\] is 7"):
        metric.add_batch(predictions=["cat", 7], references=[["dog"], ["7"]])
    with pytest.raises(ValueError, match=r"references\[1\] is 'dog'"):
        metric.add_batch(predictions=["cat", "d"], references=[["dog"], "dog"])
    with pytest.raises(ValueError, match="no option 'protocl'"):
        metric.compute(protocl="official")
    with pytest.raises(ValueError, match="no protocol 'oficial'"):
        metric.compute(protocol="oficial")
    assert metric.compute()["vqa_score"] == 1


def test_only_aokvqa_protocol_excludes_difficult_questions():
    def compute_scores(protocol):
        columns = {"predictions": ["cat", "yak"], "references": REFERENCES[:2], "difficult": [False, True]}
        return load_metric("vqa_exact_match").compute(**columns, protocol=protocol, per_question=True)["per_question"]

    assert (compute_scores("aokvqa"), compute_scores("standard")) == ([1, None], [1, 0])


def test_metrics_combine_and_each_takes_its_own_options():
    combined = evaluate.combine(
        [metric_path(name) for name in METRICS if name not in ("vqa_multiple_choice", "infoseek")]
    )
    combined.add(PREDICTIONS[0], REFERENCES[0], questions="Which?")
    combined.add_batch(PREDICTIONS[1:], REFERENCES[1:], questions=["Which?"] * 2)
    with MockServer(lambda body: "No idea." if "yak" in body["messages"][0]["content"] else "2") as server:
        result = combined.compute(protocol="lmms-eval", model="judge", url=server.url, cache=False)
    assert result == {
        "vqa_score": pytest.approx(1.3 / 3),
        "vqa_score_protocol": "lmms-eval",
        "vqa_exact_match": pytest.approx(2 / 3),
        "vqa_exact_match_protocol": "lmms-eval",
        "vqa_answer_rank": 1,
        "vqa_judge": pytest.approx(2 / 3),
        "vqa_judge_exact_match": 1,
        "unreadable": 1,
    }


def test_compute_gathers_the_rows_of_all_processes(tmp_path):
    first, second = (
        evaluate.load(metric_path("vqa_score"), num_process=2, process_id=rank, cache_dir=str(tmp_path))
        for rank in range(2)
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(second.compute, predictions=["dog"], references=[["cat"]])
        assert first.compute(predictions=["cat"], references=[["cat"]])["vqa_score"] == 0.5


def compute_directly(metric, predictions, references, **options):
    return metric.compute(predictions=predictions, references=references, per_question=True, **options)


def compute_from_batches(metric, predictions, references, **options):
    for prediction, reference in zip(predictions, references, strict=True):
        metric.add(prediction=prediction, reference=reference)
    return metric.compute(per_question=True, **options)


@pytest.mark.parametrize("compute", [compute_directly, compute_from_batches])
@pytest.mark.parametrize("name", ["vqa_score", "vqa_exact_match", "vqa_answer_rank", "vqa_multiple_choice"])
def test_metric_accepts_abstentions_and_pipeline_output(name, compute):
    ranking = [{"answer": "a", "score": 0.7}, {"answer": "dog", "score": 0.2}]
    predictions = [None, ranking, ranking[0], ranking[::-1], [{"answer": None, "citation": None}]]
    references = ["a" if name == "vqa_multiple_choice" else ["a"] * 3] * 5
    assert compute(load_metric(name), predictions, references, protocol="squad")["per_question"] == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("compute", [compute_directly, compute_from_batches])
@pytest.mark.parametrize(("protocol", "expected"), [("standard", [1, 0, 1, 1]), ("official", [0, 1, 1, 1])])
def test_metric_reads_the_protocols_field_of_answer_dicts(protocol, expected, compute):
    okvqa_answers = [{"answer": "race", "raw_answer": "racing", "answer_id": 1}] * 10
    references = [okvqa_answers, okvqa_answers, [{"answer": "cat"}] * 10, {"answer": ["cat"] * 10}]
    result = compute(load_metric("vqa_score"), ["racing", "race", "cat", "cat"], references, protocol=protocol)
    assert result["per_question"] == expected


@pytest.mark.parametrize("compute", [compute_directly, compute_from_batches])
def test_infoseek_reports_splits_and_question_types(compute):
    references = [
        {"answer_eval": [{"range": [-1, 1]}], "data_split": "val_unseen_entity", "question_type": "Numerical"},
        {"answer_eval": ["1782"], "data_split": "val_unseen_entity", "question_type": "Time"},
        {"answer_eval": ["Oslo"], "data_split": "val_unseen_question", "question_type": "String"},
    ]
    assert compute(load_metric("infoseek"), [None, "1782.", [{"answer": "oslo"}]], references) == {
        "infoseek": 0.6667,
        "unseen_entity": 0.5,
        "unseen_entity_numerical": 0,
        "unseen_entity_time": 1,
        "unseen_question": 1,
        "unseen_question_string": 1,
        "per_question": [0, 1, 1],
    }


def test_infoseek_names_the_invalid_reference():
    with pytest.raises(ValueError, match=r"references\[0\]: expected a row of InfoSeek's annotations"):
        load_metric("infoseek").compute(predictions=["Oslo"], references=[["Oslo"]])


def test_judge_accepts_abstentions_and_pipeline_output():
    predictions, references = [None, [{"answer": "kitten"}]], [[{"answer": "cat"}]] * 2
    with MockServer("1") as server:
        options = {"questions": ["Which?"] * 2, "model": "judge", "url": server.url, "cache": False}
        assert compute_directly(load_metric("vqa_judge"), predictions, references, **options)["per_question"] == [0, 1]
