import csv
import json
from pathlib import Path

import pytest

from kbvqa_hf.data.build import build
from kbvqa_hf.data.prediction_files import read_record
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.utils.files import OverwriteError, compute_file_digest
from kbvqa_hf.utils.tables import read_table
from tests.data.fakes import (
    Pipeline,
    Processor,
    get_image_name,
    read_files,
    save_benchmarks,
    save_image,
    save_questions,
)


def run_predict(table, path, vqa=None, source=None, limit=None, **options):
    return predict(
        vqa or Pipeline(), open_questions(table, source=source, limit=limit), path, progress=False, **options
    )


def read_rows(path):
    return [row.cells for row in read_table(path)]


def assert_rejected_before_work(table, path, message, **options):
    files, vqa = read_files(path.parent), Pipeline()
    with pytest.raises(OverwriteError, match=message):
        run_predict(table, path, vqa, **options)
    assert vqa.calls == []
    assert read_files(path.parent) == files


def test_predict_writes_answers_beside_input_columns(tmp_path):
    path = tmp_path / "new/out.jsonl"
    run_predict(save_questions(tmp_path, 1, Answer="kite", score="A+", shelf="007"), path)
    (row,) = read_rows(path)
    assert 0 < row.pop("score") < 1
    assert row == {
        "question_id": "1",
        "image": get_image_name(0),
        "question": "What is thing0",
        "input_Answer": "kite",
        "input_score": "A+",
        "shelf": "007",
        "answer": "thing0",
        "prompt_tokens": 12,
        "error": None,
    }
    assert read_record(path)["pipeline"] == Pipeline().provenance()


def test_predict_escapes_csv_formulas_reversibly(tmp_path):
    answers = ["-5", "=1+1", "@a", "'-5", "café"]
    run_predict(save_questions(tmp_path, 5, question=[f"Say {answer}" for answer in answers]), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == ["'-5", "'=1+1", "'@a", "''-5", "café"]
    assert [row["answer"] for row in read_rows(tmp_path / "out.csv")] == answers


def test_predict_keeps_failed_rows_in_order(tmp_path):
    table = save_questions(tmp_path, 4, question=["Why a", "", "Why c", "Why d"])
    (tmp_path / get_image_name(2)).unlink()
    summary = run_predict(table, tmp_path / "out.csv")
    rows = read_rows(tmp_path / "out.csv")
    assert [row["answer"] for row in rows] == ["a", None, None, "d"]
    assert "empty" in rows[1]["error"]
    assert "2.png" in rows[2]["error"]
    assert [error[:5] for error in summary.errors] == ["row 3", "row 4"]


def test_batch_results_do_not_depend_on_earlier_batches(tmp_path):
    results = []
    for first_question in ("Why a", "Why so very long a"):
        table = save_questions(tmp_path, 2, image=get_image_name(0), question=[first_question, "Why b"])
        directory = tmp_path / first_question
        run_predict(table, directory / "out.jsonl", batch_size=1)
        build(Processor(), table, directory / "built", batch_size=1, progress=False)
        context = list(open_questions(directory / "built"))[1].context
        results.append((read_rows(directory / "out.jsonl")[1]["score"], context))
    assert results[0] == results[1]


def test_predict_stems_okvqa_submission(tmp_path):
    run_predict("okvqa", tmp_path / "out.json", source=save_benchmarks(tmp_path, 1))
    assert json.loads((tmp_path / "out.json").read_bytes()) == [{"question_id": 205, "answer": "race"}]


def test_predict_hides_choices_from_direct_answer(tmp_path):
    run_predict("aokvqa", tmp_path / "out.json", vqa := Pipeline(), source=save_benchmarks(tmp_path, 1))
    submission = json.loads((tmp_path / "out.json").read_bytes())
    assert submission == {"q40": {"multiple_choice": "zoo", "direct_answer": "indoors"}}
    assert [(choices, sorted(batch[0])) for batch, choices in vqa.calls] == [
        (False, ["image", "image_id", "question"]),
        (True, ["choices", "image", "image_id", "question"]),
    ]


def test_predict_on_built_dataset_equals_live_without_images(tmp_path):
    table = save_questions(tmp_path, 3, choices=["a|bc", "", "def|g"])
    build(Processor(), table, tmp_path / "built", with_images=False, progress=False)
    run_predict(tmp_path / "built", tmp_path / "stored.jsonl", vqa := Pipeline())
    run_predict(table, tmp_path / "live.jsonl")
    for name in ("stored.jsonl", "live.jsonl"):
        answers = [(row["answer"], row["multiple_choice"]) for row in read_rows(tmp_path / name)]
        assert answers == [("thing0", "a"), ("thing1", None), ("thing2", "g")]
    assert vqa.processor.batches == []
    assert "latent_vector" not in read_rows(tmp_path / "stored.jsonl")[0]
    assert read_record(tmp_path / "stored.jsonl")["described_by"] == Processor().provenance()


@pytest.mark.parametrize(("column", "search_column"), [("Part No", "part_no"), ("Search text", None)])
def test_predict_passes_search_column_and_no_other(tmp_path, column, search_column):
    table = save_questions(tmp_path, 1, **{column: "X-17", "answers": "kite", "caption": "mine"})
    run_predict(table, tmp_path / "out.jsonl", vqa := Pipeline(), search_column=search_column, evidence=True)
    (inputs,) = vqa.calls[0][0]
    assert sorted(inputs) == ["image", "question", "search_text"]
    assert inputs["search_text"] == "X-17"
    assert read_rows(tmp_path / "out.jsonl")[0]["evidence"]["caption"].startswith("small")
    with pytest.raises(ValueError, match=column):
        run_predict(table, tmp_path / "out.jsonl", search_column="serial")


def test_predict_passes_images_and_embeddings_that_few_shot_selection_needs(tmp_path):
    build(Processor(), save_questions(tmp_path, 1, mcan="v"), tmp_path / "built", progress=False)
    run_predict(tmp_path / "built", tmp_path / "out.jsonl", vqa := Pipeline(shot_vectors="mcan", requires_images=True))
    (inputs,) = vqa.calls[0][0]
    assert inputs["mcan"] == "v"
    assert inputs["image"].hash == inputs["photo_hash"]


@pytest.mark.parametrize("with_images", [False, True])
def test_predict_with_documents_uses_stored_images_only_if_there_are_any(tmp_path, with_images):
    build(Processor(), save_questions(tmp_path, 1), tmp_path / "built", with_images=with_images, progress=False)
    run_predict(tmp_path / "built", tmp_path / "out.jsonl", vqa := Pipeline(knowledge="catalog.csv"))
    (inputs,) = vqa.calls[0][0]
    assert ("image" in inputs) == with_images


def test_predict_writes_citations_and_explanations_even_if_first_row_fails(tmp_path):
    table = save_questions(tmp_path, 2, question=["", "Why b"], choices="x|yz", citation="mine")
    run_predict(table, tmp_path / "out.csv", Pipeline(knowledge="catalog.csv", explain=True))
    failed_row, row = read_rows(tmp_path / "out.csv")
    assert failed_row["citation"] is None
    assert json.loads(row["citation"]) == {"text": "b", "source": "catalog.csv"}
    assert json.loads(row["multiple_choice_citation"])["text"] == "x"
    assert row["explanation"] == "It is b."
    assert row["input_citation"] == "mine"


@pytest.mark.parametrize(
    ("name", "options"), [("out.xlsx", {}), ("out.json", {}), ("out.json", {"format": "okvqa", "evidence": True})]
)
def test_predict_rejects_unsupported_output_before_work(tmp_path, name, options):
    with pytest.raises(ValueError, match=r"\.jsonl or \.csv"):
        run_predict(save_questions(tmp_path, 1), tmp_path / name, vqa := Pipeline(), **options)
    assert vqa.calls == []


def test_predict_rejects_unrelated_or_edited_file(tmp_path):
    table, path = save_questions(tmp_path, 1), tmp_path / "out.csv"
    assert_rejected_before_work(table, table, "not written by")
    run_predict(table, path)
    path.write_bytes(path.read_bytes() + b"my notes")
    assert_rejected_before_work(table, path, "edited")
    run_predict(table, path, overwrite=True)
    assert b"my notes" not in path.read_bytes()


def test_predict_replaces_output_for_superset_or_other_model(tmp_path):
    path = tmp_path / "out.csv"
    run_predict(save_questions(tmp_path, 1), path)
    run_predict(save_questions(tmp_path, 2), path, Pipeline(Processor("large")))
    assert len(read_rows(path)) == 2


@pytest.mark.parametrize("format", ["csv", "jsonl", "okvqa", "aokvqa"])
def test_predict_rejects_smaller_limit(tmp_path, format):
    table, path = save_questions(tmp_path, 5), tmp_path / "out"
    run_predict(table, path, format=format)
    assert_rejected_before_work(table, path, "3 of the 5 answers", format=format, limit=2)
    run_predict(table, path, format=format, limit=2, overwrite=True)
    assert read_record(path)["rows"] == 2


def test_predict_rejects_rerun_with_missing_or_other_images(tmp_path):
    table, path = save_questions(tmp_path, 3), tmp_path / "out.csv"
    run_predict(table, path)
    (tmp_path / get_image_name(0)).unlink()
    save_image(tmp_path / get_image_name(1), 99)
    assert_rejected_before_work(table, path, "2 of the 3 answers")


def test_predict_rejects_dropping_multiple_choice_answers(tmp_path):
    run_predict(save_questions(tmp_path, 2, choices="a|b"), tmp_path / "out.csv")
    assert_rejected_before_work(save_questions(tmp_path, 2), tmp_path / "out.csv", "2 of the 2 answers")


def test_predict_rejects_rows_that_fail_during_the_run_and_keeps_batches(tmp_path):
    def reject_one_question(finished_count, questions):
        if "What is thing1" in questions:
            raise ValueError("too long")

    table, path = save_questions(tmp_path, 3), tmp_path / "out.csv"
    run_predict(table, path)
    files = read_files(tmp_path)
    vqa = Pipeline(Processor(before_batch=reject_one_question))
    with pytest.raises(OverwriteError, match="1 of the 3 answers"):
        run_predict(table, path, vqa, batch_size=1)
    assert read_files(tmp_path) == files
    assert run_predict(table, path, vqa, batch_size=1, overwrite=True).reused == 2


@pytest.mark.parametrize("failing_name", ["out.csv", "out.csv.run.json"])
def test_predict_leaves_complete_file_and_matching_record_after_crash(tmp_path, monkeypatch, failing_name):
    def replace_or_crash(source, target):
        if target.name == failing_name:
            raise KeyboardInterrupt
        return replace(source, target)

    path, replace = tmp_path / "out.csv", Path.replace
    run_predict(save_questions(tmp_path, 1), path)
    table = save_questions(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_crash)
        with pytest.raises(KeyboardInterrupt):
            run_predict(table, path)
    assert read_record(path)["digest"] == compute_file_digest([path])
    assert run_predict(table, path).reused == 2
    assert not list(tmp_path.glob(".*"))
