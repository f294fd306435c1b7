import base64
import json
import shutil

import pytest

from kbvqa_hf import pipeline
from kbvqa_hf.cli.main import main
from kbvqa_hf.data.manifest import open_split
from kbvqa_hf.data.prediction_files import read_record
from kbvqa_hf.utils.tables import read_table
from kbvqa_hf.vision.extractor import ContextExtractor
from tests.data.fakes import (
    IMAGE_DIRECTORY,
    Pipeline,
    Processor,
    get_image_name,
    save_benchmarks,
    save_image,
    save_questions,
)

ANSWER_DICTS = [{"answer": "kite", "answer_confidence": "yes"}] * 10


def run_command(*arguments):
    return main([*map(str, arguments)])


def read_answers(path):
    return [(row.cells["answer"], row.cells["score"], row.cells["multiple_choice"]) for row in read_table(path)]


@pytest.fixture
def fake_models(monkeypatch):
    monkeypatch.setattr("kbvqa_hf.cli.build.load_processor", lambda args, device: Processor())
    monkeypatch.setattr("kbvqa_hf.cli.predict.load_pipeline", lambda args, device: Pipeline())


def test_predict_on_built_dataset_equals_live_without_vision_models(
    tmp_path, tiny_flags, tiny_components, tiny_reader, monkeypatch
):
    table = save_questions(tmp_path, 3, choices=["red|green", "", "cat||dog"])
    flags = [*tiny_flags, "--model", tiny_reader]
    assert run_command("build", table, "--out", tmp_path / "built", *tiny_flags) == 0
    assert run_command("predict", table, "--out", tmp_path / "live.jsonl", *flags) == 0
    for name in ("get_captioner", "get_detector"):
        monkeypatch.setattr(ContextExtractor, name, lambda _: pytest.fail("A vision model was loaded."))
    assert run_command("predict", tmp_path / "built", "--out", tmp_path / "stored.jsonl", "--evidence", *flags) == 0
    live_answers = read_answers(tmp_path / "live.jsonl")
    assert read_answers(tmp_path / "stored.jsonl") == live_answers
    assert live_answers[0][2] in ("red", "green")
    assert live_answers[1][2] is None
    vqa = pipeline("kb-vqa", model=tiny_reader, **tiny_components)
    results = vqa(list(open_split(tmp_path / "built")), choices=False)
    assert [best["answer"] for best, *_ in results] == [answer for answer, *_ in live_answers]


@pytest.mark.parametrize("has_same_captioner", [True, False])
def test_predict_uses_calibration_only_for_candidates_of_its_captioner(
    tmp_path, vqa, tiny_flags, tiny_captioner, has_same_captioner
):
    vqa.replace(calibration={"vision": (1.0,) * 5}).save_pretrained(tmp_path / "checkpoint")
    captioner = tiny_captioner if has_same_captioner else shutil.copytree(tiny_captioner, tmp_path / "other")
    table, built, path = save_questions(tmp_path, 1), tmp_path / "built", tmp_path / "out.csv"
    assert run_command("build", table, "--out", built, *tiny_flags, "--captioner", captioner) == 0
    assert run_command("predict", built, "--out", path, "--model", tmp_path / "checkpoint", "--dtype", "float32") == 0
    assert bool(read_record(path)["pipeline"]["settings"]["calibration"]) == has_same_captioner


def test_benchmark_passes_through_build_predict_and_score(tmp_path, tiny_flags, tiny_reader, capsys):
    source, built = save_benchmarks(tmp_path / "source", 2), tmp_path / "built"
    for caption_tokens in (3, 4):  # The second build replaces all three splits.
        flags = [*tiny_flags, "--set", f"caption_max_tokens={caption_tokens}"]
        assert run_command("build", "aokvqa", "--source", source, "--out", built, *flags) == 0
    assert run_command("build", "aokvqa", "--source", source, "--out", built, "--split", "val", *tiny_flags) == 1
    assert "caption_max_tokens = 4, not 6" in capsys.readouterr().err
    assert run_command("predict", built, "--out", tmp_path / "out.json", "--model", tiny_reader, *flags) == 0
    assert json.loads((tmp_path / "out.json").read_bytes())["q41"].keys() == {"multiple_choice", "direct_answer"}
    assert run_command("score", tmp_path / "out.json", "--references", built) == 0


def test_corrupt_image_is_named_and_sets_exit_status(tmp_path, tiny_flags, tiny_reader, capsys, caplog):
    save_questions(tmp_path, 2)
    (tmp_path / get_image_name(1)).write_bytes(b"<html>")
    arguments = [tmp_path / IMAGE_DIRECTORY, "--question", "Why?", *tiny_flags]
    assert run_command("build", *arguments, "--out", tmp_path / "built") == 3
    assert run_command("predict", *arguments, "--out", tmp_path / "out.csv", "--model", tiny_reader) == 3
    assert capsys.readouterr().out.count("2 rows (1 failed)") == 2
    assert caplog.text.count("1.png: Cannot read") == 2


@pytest.mark.parametrize("command", ["build", "predict"])
def test_missing_benchmark_image_fails_before_model_lookup(tmp_path, command, capsys):
    source, path = save_benchmarks(tmp_path / "source"), tmp_path / "out.jsonl"
    next((source / "coco/val2014").iterdir()).unlink()
    assert run_command(command, "okvqa", "--source", source, "--out", path, "--processor", tmp_path / "absent") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "--skip-missing" in line
    assert not path.exists()


def test_predict_rejects_overwrite_before_loading_pipeline(tmp_path, fake_models, monkeypatch, capsys):
    arguments = ["predict", save_questions(tmp_path, 3), "--out", tmp_path / "out.csv"]
    assert run_command(*arguments) == 0
    with monkeypatch.context() as patch:
        patch.setattr("kbvqa_hf.cli.predict.load_pipeline", lambda args, device: pytest.fail("A model was loaded."))
        assert run_command(*arguments, "--limit", 2) == 1
    assert capsys.readouterr().err.endswith("pass --overwrite.\n")
    assert run_command(*arguments, "--limit", 2, "--overwrite") == 0


def create_official_layout(name, image_data):
    """Return a layout's files, of which the first is the input, and the file name and id of its one question."""
    question = "What is a kite"
    encoded_image = base64.b64encode(image_data).decode()
    vqa_header = {"data_subtype": "val2014"}
    return {
        "VQAv2": (
            {
                "v2_OpenEnded_mscoco_val2014_questions.json": vqa_header
                | {"questions": [{"image_id": 42, "question": question, "question_id": 42000}]},
                "v2_mscoco_val2014_annotations.json": vqa_header
                | {"annotations": [{"question_id": 42000, "answer_type": "other", "answers": ANSWER_DICTS}]},
            },
            "val2014/COCO_val2014_000000000042.jpg",
            "42000",
        ),
        "TextVQA": (
            {
                "TextVQA_0.5.1_val.json": {
                    "dataset_name": "textvqa",
                    "data": [
                        {"question": question, "image_id": "003a", "question_id": 7, "set_name": "val"}
                        | {"answers": ["kite"] * 10, "flickr_original_url": "https://example.invalid/a.jpg"}
                    ],
                }
            },
            "train_images/003a.jpg",
            "7",
        ),
        "VizWiz": (
            {
                "val.json": [
                    {"image": "VizWiz_1.jpg", "question": question, "answers": ANSWER_DICTS, "answer_type": "x"}
                ]
            },
            "val/VizWiz_1.jpg",
            "1",
        ),
        "InfoSeek": (
            {
                "infoseek_val.jsonl": {"data_id": "infoseek_1", "image_id": "oven_01", "question": question}
                | {"answer": ["kite"], "answer_eval": ["kite"], "data_split": "val_unseen_question"},
                "infoseek_val_qtype.jsonl": {"data_id": "infoseek_1", "question_type": "String"},
            },
            "01/oven_01.JPEG",
            "infoseek_1",
        ),
        "LLaVA": (
            {"llava.jsonl": {"question_id": 5, "image": "a.jpg", "text": question, "answer": "kite"}},
            "a.jpg",
            "5",
        ),
        "VLMEvalKit": (
            {"kit.tsv": f"index\timage\tquestion\tanswer\n9\t{encoded_image}\t{question}\tkite"},
            "unused.jpg",
            "9",
        ),
    }[name]


@pytest.mark.parametrize("layout", ["VQAv2", "TextVQA", "VizWiz", "InfoSeek", "LLaVA", "VLMEvalKit"])
def test_official_layout_passes_through_build_predict_and_score(tmp_path, fake_models, capsys, layout):
    image_data = save_image(tmp_path / "original.jpg", 1).read_bytes()
    files, image_name, question_id = create_official_layout(layout, image_data)
    save_image(tmp_path / "images" / image_name, 1)
    for name, content in files.items():
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    table, built = tmp_path / next(iter(files)), tmp_path / "built"
    assert run_command("build", table, "--image-directory", tmp_path / "images", "--out", built) == 0
    (row,) = open_split(built, with_images=True)
    assert (row["question_id"], row["answers"][0], row["image"]["bytes"]) == (question_id, "kite", image_data)
    for source, path in ((table, tmp_path / "live.csv"), (built, tmp_path / "stored.jsonl")):
        assert run_command("predict", source, "--image-directory", tmp_path / "images", "--out", path) == 0
        assert base64.b64encode(image_data) not in path.read_bytes()
        capsys.readouterr()
        assert run_command("score", path, "--references", source, "--protocol", "standard", "--json") == 0
        assert json.loads(capsys.readouterr().out)["exact_match"]["mean"] == 1
