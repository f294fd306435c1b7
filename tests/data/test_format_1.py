"""Output of kbvqa-hf 0.1.0 opens and can be extended. `format_1/` and the sample are exactly as it wrote them."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

from kbvqa_hf import KBVQAProcessor
from kbvqa_hf.data.build import build
from kbvqa_hf.data.manifest import open_split, read_manifest
from kbvqa_hf.data.prediction_files import read_record
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.data.statistics import compute_statistics
from kbvqa_hf.evaluation.scoring import score_predictions
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.files import OverwriteError, compute_file_digest
from kbvqa_hf.utils.hub import PINNED_REVISIONS
from tests.data.fakes import Pipeline, Processor, read_files, save_image, save_questions

SAMPLE = Path(__file__).parents[2] / "dataset_scripts" / "sample"
PREDICTIONS = Path(__file__).parent / "format_1"


class SampleProcessor(Processor):
    def provenance(self):
        return read_manifest(SAMPLE)["processor"]


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "sample"))


@pytest.fixture
def predictions(tmp_path):
    return Path(shutil.copytree(PREDICTIONS, tmp_path / "predictions"))


def test_sample_is_unchanged():
    assert compute_file_digest(open_split(SAMPLE).files) == "461c7f52ebaf"


def test_sample_opens_with_every_context_column():
    questions = open_questions(SAMPLE)
    assert len(questions) == 12
    for question in questions:
        row = question.context | {"question": question.values["question"]}
        assert Context.from_row(row).to_row() == row
    assert compute_statistics(SAMPLE).figures["photos"] == 6


def test_default_processor_has_sample_settings_and_revisions():
    stored = read_manifest(SAMPLE)["processor"]
    provenance = KBVQAProcessor(captioner=None, detector=None).provenance()  # Without models, it needs no download.
    defaults = KBVQAProcessor().settings
    assert provenance.keys() == stored.keys()
    assert (
        provenance["settings"] | {"captioner": defaults.captioner, "detector": defaults.detector} == stored["settings"]
    )
    assert stored["revisions"].items() <= PINNED_REVISIONS.items()


def test_build_adds_split_to_sample_and_keeps_edited_card(tmp_path, sample, monkeypatch):
    with (sample / "README.md").open("a", encoding="utf-8") as card:
        card.write("\nMy note.\n")
    build(SampleProcessor(), save_questions(tmp_path, 2), sample, with_images=False, progress=False)
    manifest, stored_manifest = read_manifest(sample), read_manifest(SAMPLE)
    assert manifest["splits"].pop("train")["rows"] == 2
    assert manifest == stored_manifest
    card_text = (sample / "README.md").read_text(encoding="utf-8")
    for text in ("My note.", "Lav Varshney", "| train | 2 |\n| validation | 12 |", '"source": "questions.csv"'):
        assert text in card_text
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert datasets.load_dataset(str(sample), cache_dir=tmp_path / "cache").num_rows == {"train": 2, "validation": 12}


def test_build_rejects_replacing_sample_rows(tmp_path, sample):
    questions = open_questions(save_questions(tmp_path, 2, answers="a", category="b"), split="validation")
    with pytest.raises(OverwriteError, match="12 of the 12 rows"):
        build(SampleProcessor(), questions, sample, with_images=False, progress=False)
    assert read_files(sample) == read_files(SAMPLE)


def test_prediction_file_and_record_open():
    assert read_record(PREDICTIONS / "sample.jsonl")["described_by"] == read_manifest(SAMPLE)["processor"]
    assert len(score_predictions(PREDICTIONS / "sample.jsonl", SAMPLE).scores["vqa_score"]) == 12


@pytest.mark.parametrize(("name", "format"), [("sample.jsonl", None), ("submission.json", "okvqa")])
def test_predict_reproduces_sample_predictions(predictions, name, format):
    with pytest.raises(OverwriteError, match="10 of the 12 answers"):
        predict(Pipeline(), open_questions(SAMPLE, limit=2), predictions / name, format=format, progress=False)
    predict(Pipeline(), SAMPLE, predictions / name, format=format, progress=False)
    assert (predictions / name).read_bytes() == (PREDICTIONS / name).read_bytes()
    stored_record = json.loads((PREDICTIONS / f"{name}.run.json").read_bytes())
    del stored_record["pipeline"], stored_record["written_by"]
    assert stored_record.items() <= read_record(predictions / name).items()


def test_predict_reproduces_table_predictions(tmp_path, predictions):
    names = [f"photos/{index}.png" for index in range(3)]
    for index, name in enumerate(names):
        save_image(tmp_path / name, index)
    table = save_questions(tmp_path, 3, image=names, choices="a|bc")
    predict(Pipeline(), table, predictions / "table.csv", progress=False)
    assert (predictions / "table.csv").read_bytes() == (PREDICTIONS / "table.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "format"), [("sample.jsonl", None), ("table.csv", None), ("submission.json", "okvqa")]
)
def test_predict_rejects_unrelated_questions(tmp_path, predictions, name, format):
    table = save_questions(tmp_path, 20, question="Why")
    with pytest.raises(OverwriteError, match="answers"):
        predict(Pipeline(), table, predictions / name, format=format, progress=False)
    assert read_files(predictions) == read_files(PREDICTIONS)
