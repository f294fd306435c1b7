import json
import shutil

import numpy as np
import pytest
from scipy.special import expit

from kbvqa_hf import pipeline
from kbvqa_hf.cli.main import main
from kbvqa_hf.evaluation.plots import compute_calibration_error
from kbvqa_hf.experiments.calibrate import FOLD_COUNT, Sample, cross_fit
from kbvqa_hf.modeling.calibration import COEFFICIENTS
from tests.data.fakes import read_files, save_jsonl

PRIOR = {"weighed": (0.0,) * 5, "choices": (1.0,) * 5}


def create_rows(count, answer="horse"):
    return [
        {
            "question": f"What is {index}?",
            "photo_hash": str(index),
            "candidates": [{"answer": "dog", "logprob": -0.01}, {"answer": "cat", "logprob": (-0.1, -9.0)[index % 2]}],
            "answers": [answer],
        }
        for index in range(count)
    ]


@pytest.fixture
def output(tmp_path):
    (tmp_path / "fit").mkdir()
    return tmp_path / "fit"


@pytest.fixture
def run_calibrate(tmp_path, output, tiny_reader, tiny_flags):
    def run(rows, *flags, model=tiny_reader):
        table = save_jsonl(tmp_path / "rows.jsonl", rows)
        return main(["calibrate", str(table), "--out", str(output), "--model", model, "--quiet", *tiny_flags, *flags])

    return run


@pytest.fixture
def absent_model(tmp_path):
    """A model that fails to load, to show that an error comes first."""
    return str(tmp_path / "absent")


def test_cross_fit_recovers_coefficients_and_keeps_unseen_routes():
    random, true_coefficients = np.random.default_rng(0), (-1.0, 0.8, 0.5, 0.0, 0.0)
    features = random.normal(size=(3000, 4))
    targets = (random.random(3000) < expit(true_coefficients[0] + features @ true_coefficients[1:])).astype(float)
    samples = [Sample("weighed", row, targets[index], index % FOLD_COUNT) for index, row in enumerate(features)]
    result = cross_fit(samples, PRIOR)
    assert result.coefficients["weighed"] == pytest.approx(true_coefficients, abs=0.15)
    assert result.coefficients["choices"] == PRIOR["choices"]
    assert compute_calibration_error(result.cross_fitted_scores, targets) < 0.04
    assert compute_calibration_error(result.initial_scores, targets) > 0.04


def test_cross_fit_excludes_own_fold():
    def compute_scores(first_target):
        samples = [Sample("weighed", (1, 0, 0, 0), 1 if fold else first_target, fold) for fold in range(FOLD_COUNT)]
        return cross_fit(samples, PRIOR).cross_fitted_scores

    assert compute_scores(0)[0] == compute_scores(1)[0]
    assert compute_scores(0)[1] < compute_scores(1)[1]


def test_cross_fit_takes_routes_and_feature_count_from_samples():
    samples = [Sample("new", (index % 2,) * 7, index % 2, index % FOLD_COUNT) for index in range(100)]
    result = cross_fit(samples, PRIOR)
    assert len(result.coefficients["new"]) == 8
    assert result.cross_fitted_scores[0] < 0.2
    assert result.cross_fitted_scores[1] > 0.8


def test_calibrate_lowers_scores_of_wrong_answers(run_calibrate, output, vqa, tiny_reader, capsys):
    rows = create_rows(30)
    assert run_calibrate(rows) == 0
    assert "30 direct answers" in capsys.readouterr().out
    file_names = sorted(path.name for path in output.iterdir())
    assert file_names == [".calibrate.kbvqa.json", "calibration.svg", "coverage.svg", "processor_config.json"]
    calibrated = pipeline("kb-vqa", model=tiny_reader, processor=output, dtype="float32")
    assert calibrated(rows[1])[0]["score"] < 0.2 < vqa(rows[1])[0]["score"]


def test_calibrate_replaces_fit_only_for_same_settings_and_superset(run_calibrate, output, absent_model, capsys):
    assert run_calibrate(create_rows(20)) == 0
    assert run_calibrate(create_rows(22)) == 0
    files = read_files(output)
    assert run_calibrate(create_rows(22), "--set", "reader_weight=0.1", model=absent_model) == 1
    assert "the setting reader_weight = 0.85" in capsys.readouterr().err
    assert run_calibrate(create_rows(20), model=absent_model) == 1
    assert "2 of the 22 questions" in capsys.readouterr().err
    assert read_files(output) == files
    assert run_calibrate(create_rows(20), "--overwrite") == 0


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("coverage.svg", "mine", "coverage.svg, which this command did not write"),
        ("processor_config.json", {}, "processor_config.json, which this command did not write"),
        (
            "processor_config.json",
            {"processor_class": "KBVQAProcessor", "calibration": {"vision": [1]}},
            "the calibration in processor_config.json",
        ),
    ],
)
def test_calibrate_keeps_unrelated_file(run_calibrate, output, absent_model, capsys, file_name, content, message):
    (output / file_name).write_text(json.dumps(content), encoding="utf-8")
    files = read_files(output)
    assert run_calibrate(create_rows(20), model=absent_model) == 1
    assert message in capsys.readouterr().err
    assert read_files(output) == files


def test_calibrate_keeps_fit_of_another_reader(run_calibrate, tmp_path, tiny_reader, capsys):
    assert run_calibrate(create_rows(20)) == 0
    assert run_calibrate(create_rows(20), model=shutil.copytree(tiny_reader, str(tmp_path / "other"))) == 1
    assert "another reader's calibration" in capsys.readouterr().err


def test_calibrate_adds_fit_to_uncalibrated_checkpoint(run_calibrate, output, vqa):
    vqa.processor.save_pretrained(output)
    assert run_calibrate(create_rows(20)) == 0
    assert json.loads((output / "processor_config.json").read_bytes())["calibration"]


def test_calibrate_rejects_too_few_labeled_rows(run_calibrate, absent_model, capsys):
    assert run_calibrate(create_rows(5), model=absent_model) == 1
    assert "at least 20 questions with `answers` (200 recommended), but there are 5" in capsys.readouterr().err


def test_calibrate_at_high_effort_keeps_the_fit_of_the_other_efforts(run_calibrate, output):
    assert run_calibrate(create_rows(20), "--effort", "high") == 0
    calibration = json.loads((output / "processor_config.json").read_bytes())["calibration"]
    assert calibration["weighed"] == list(COEFFICIENTS["weighed"])
    assert calibration["weighed_high"][0] < calibration["weighed"][0]  # Every answer was wrong.
