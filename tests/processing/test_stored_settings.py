"""How a checkpoint's settings combine with overrides, and when its calibration is dropped."""

import argparse
import json
import shutil

import pytest
import transformers

from kbvqa_hf import HostedReader, KBVQAProcessor
from kbvqa_hf.cli.main import main
from kbvqa_hf.cli.options import add_pipeline_options
from kbvqa_hf.cli.options import load_pipeline as load_pipeline_from_flags
from kbvqa_hf.modeling.loading import SHIPPED_CHECKPOINT
from tests import tiny_models, tiny_vlms
from tests.checkpoints import CALIBRATION, load_pipeline, save_adapter
from tests.data.fakes import save_csv


@pytest.fixture(scope="module")
def checkpoint(tiny_reader, tiny_captioner, tmp_path_factory):
    """An adapter whose `processor_config.json` has a calibration and does not name the reader that it is for."""
    directory = tmp_path_factory.mktemp("checkpoint")
    settings = {"captioner": tiny_captioner, "detector": None, "ocr": False, "candidates": 2, "caption_max_tokens": 2}
    save_adapter(directory, tiny_reader, calibration=CALIBRATION, instruction="Be brief.", **settings)
    return str(directory)


@pytest.fixture(scope="module")
def other_captioner(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("llava"), *tiny_vlms.create_llava())


def is_calibrated(vqa):
    return vqa.get_calibration()["weighed"] == CALIBRATION["weighed"]


@pytest.mark.parametrize("route", ["object", "saved", "replace"])
def test_processor_takes_the_checkpoints_settings_as_its_base(checkpoint, tmp_path, route):
    processor = KBVQAProcessor(candidates=7)
    processor.save_pretrained(tmp_path)
    if route == "replace":
        vqa = load_pipeline(checkpoint, beams=5).replace(processor=processor)
    else:
        vqa = load_pipeline(checkpoint, processor=processor if route == "object" else tmp_path)
    assert vqa.processor.settings == load_pipeline(checkpoint, candidates=7).processor.settings
    assert vqa.processor.settings.instruction == "Be brief."
    assert vqa.processor.prompt_builder.markers
    assert is_calibrated(vqa)
    assert processor.settings == KBVQAProcessor(candidates=7).settings


def test_keyword_overrides_the_processor_which_overrides_the_checkpoint(checkpoint):
    processor = KBVQAProcessor(candidates=7, builtin_examples=True)
    settings = load_pipeline(checkpoint, processor=processor, candidates=8).processor.settings
    assert (settings.candidates, settings.builtin_examples, settings.markers) == (8, True, True)


def test_another_captioner_drops_the_calibration_on_every_route(checkpoint, other_captioner):
    pipelines = {
        "keyword": load_pipeline(checkpoint, captioner=other_captioner),
        "loaded model": load_pipeline(checkpoint, captioner=tiny_vlms.create_llava()),
        "none": load_pipeline(checkpoint, captioner=None),
        "bits": load_pipeline(checkpoint, captioner_bits=4),
        "replace": load_pipeline(checkpoint).replace(captioner=other_captioner),
        "processor": load_pipeline(checkpoint, processor=KBVQAProcessor(captioner=other_captioner)),
        "directory": load_pipeline(checkpoint, processor=checkpoint, captioner=other_captioner),
        "from_pretrained": load_pipeline(
            checkpoint, processor=KBVQAProcessor.from_pretrained(checkpoint, captioner=other_captioner)
        ),
    }
    assert [route for route, vqa in pipelines.items() if is_calibrated(vqa)] == []


def test_another_reader_drops_the_calibration_on_every_route(checkpoint, tiny_reader, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    save_adapter(tmp_path / "adapter", tiny_reader, seed=1)
    load_pipeline(checkpoint).processor.save_pretrained(tmp_path / "processor")
    pipelines = {
        "directory": load_pipeline(tiny_reader, processor=checkpoint),
        "another adapter": load_pipeline(tmp_path / "adapter", processor=checkpoint),
        "saved processor": load_pipeline(tiny_reader, processor=tmp_path / "processor"),
        "object": load_pipeline(tiny_reader, processor=load_pipeline(checkpoint).processor),
        "auto class": load_pipeline(tiny_reader, processor=transformers.AutoProcessor.from_pretrained(checkpoint)),
        "replace": load_pipeline(tiny_reader).replace(processor=checkpoint),
        "hosted": load_pipeline(HostedReader("http://127.0.0.1:9/v1", "never-called"), processor=checkpoint),
        "bits": load_pipeline(checkpoint, reader_bits=8),
    }
    assert [route for route, vqa in pipelines.items() if is_calibrated(vqa)] == []
    assert "fitted for another reader" in caplog.text
    assert load_pipeline(tiny_reader, processor=SHIPPED_CHECKPOINT).processor.settings.calibration == {}


def test_same_models_keep_the_calibration_without_a_warning(checkpoint, tiny_reader, tmp_path, caplog, monkeypatch):
    vqa = load_pipeline(checkpoint)
    vqa.save_pretrained(tmp_path / "saved")
    vqa.processor.save_pretrained(tmp_path / "processor")
    full_model = load_pipeline(tiny_reader, calibration=CALIBRATION)
    full_model.save_pretrained(tmp_path / "full")
    monkeypatch.chdir(tiny_reader)
    pipelines = {
        "other settings": vqa.replace(candidates=5, ocr=True, captioner=vqa.processor.settings.captioner),
        "saved": load_pipeline(tmp_path / "saved"),
        "own directory": load_pipeline(tmp_path / "saved", processor=tmp_path / "saved"),
        "copy": load_pipeline(shutil.copytree(checkpoint, tmp_path / "copy"), processor=tmp_path / "processor"),
        "saved full model": load_pipeline(tmp_path / "full", processor=tmp_path / "full"),
        "relative path": load_pipeline(".", processor=full_model.processor),
        "explicit": vqa.replace(captioner=None, calibration=CALIBRATION),
    }
    assert [route for route, vqa in pipelines.items() if not is_calibrated(vqa)] == []
    assert "calibration" not in caplog.text


def test_flags_drop_the_calibration_for_another_model(checkpoint, tiny_reader, other_captioner):
    def is_calibrated_with(*flags):
        add_pipeline_options(parser := argparse.ArgumentParser())
        return is_calibrated(load_pipeline_from_flags(parser.parse_args(flags)))

    assert is_calibrated_with("--model", checkpoint, "--processor", checkpoint)
    assert not is_calibrated_with("--model", tiny_reader, "--processor", checkpoint)
    assert not is_calibrated_with("--model", checkpoint, "--processor", checkpoint, "--captioner", other_captioner)


def test_ablate_drops_the_calibration_for_another_model(
    checkpoint, tiny_reader, other_captioner, noise_images, tmp_path
):
    noise_images[0].save(tmp_path / "a.png")
    table_path = save_csv(tmp_path / "questions.csv", [{"image": "a.png", "question": "Why?", "answers": "cat"}])
    variants = {
        "same": {"model": checkpoint},
        "captioner": {"model": checkpoint, "captioner": other_captioner},
        "reader": {"model": tiny_reader, "processor": checkpoint},
    }
    config = {
        "questions": str(table_path),
        "settings": {"effort": "high"},
        "tables": {"models": {"variants": variants}},
    }
    (tmp_path / "ablation.yaml").write_text(json.dumps(config), encoding="utf-8")
    assert main(["ablate", str(tmp_path / "ablation.yaml"), "--out", str(tmp_path / "out"), "--dtype", "float32"]) == 0
    for row in json.loads((tmp_path / "out/models.json").read_bytes())["rows"]:
        score = json.loads((tmp_path / "out" / row["files"][0]["predictions"]).read_bytes())["score"]
        assert (score > 0.999) == (row["name"] == "same")  # `CALIBRATION` gives every answer 0.9999.
