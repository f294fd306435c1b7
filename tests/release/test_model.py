import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from tests.release.helpers import CARD, SECRET, encode_image_with_metadata, run_release, update_json

RELEASE_DIRECTORY = Path("outputs/release/models/me/reader")


def write_card(directory, text):
    (directory / "README.md").write_text(text, encoding="utf-8")


def test_model_release_completes_the_card_without_a_request(fake_hub, checkpoint, capsys):
    fake_hub.requests.clear()
    assert run_release("--model", checkpoint, "--dry-run") == 0
    card = ModelCard.load(RELEASE_DIRECTORY / "README.md")
    [result] = card.data.eval_results
    assert (result.metric_type, result.metric_value, result.dataset_split) == ("vqa_score", 12.5, "validation")
    assert card.data.base_model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert card.data.license == "apache-2.0"
    for component in ("SmolLM2-1.7B-Instruct", "SmolVLM-500M-Instruct", "detr-resnet-50"):
        assert f"{component}) | apache-2.0 |" in card.text
    for expected_text in ("The Cauldron", "not zero-shot", "## Limits and biases", 'model="me/reader"'):
        assert expected_text in card.text
    assert "See the manual, [the paper](https://example.org/paper) and ![the curve](curve.svg)." in card.text
    assert (RELEASE_DIRECTORY / "curve.svg").exists()
    assert not (RELEASE_DIRECTORY / "rows.json").exists()
    assert "Left out: rows.json, training_args.bin." in capsys.readouterr().out
    assert fake_hub.requests == []

    assert run_release("--model", RELEASE_DIRECTORY, "--dry-run") == 0
    assert ModelCard.load(RELEASE_DIRECTORY / "README.md").text == card.text


def test_model_release_fetches_other_licenses_and_invents_no_results(fake_hub, checkpoint, tmp_path, capsys):
    (checkpoint / "README.md").unlink()
    (tmp_path / "base").mkdir()
    write_card(tmp_path / "base", "---\nlicense: llama2\n---\n")
    fake_hub.add_model("them/base", tmp_path / "base")
    update_json(checkpoint / "adapter_config.json", base_model_name_or_path="them/base")
    update_json(checkpoint / "processor_config.json", captioner="them/gone", detector="yolov5su.pt")
    assert run_release("--model", f"mine={checkpoint}", "--dry-run") == 0
    card = ModelCard.load("outputs/release/models/me/mine/README.md")
    assert not card.data.eval_results
    assert not card.data.license
    for expected_text in ("them/base) | llama2 |", "them/gone) | See its page |", "agpl-3.0"):
        assert expected_text in card.text
    assert "Cauldron" not in card.text
    assert "No results are stated" in capsys.readouterr().out


def test_model_release_accepts_adapter_with_tokenizer_and_no_config(fake_hub, checkpoint, tiny_reader):
    (checkpoint / "config.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(tiny_reader)
    tokenizer.save_pretrained(checkpoint)
    update_json(checkpoint / "processor_config.json", reader_bits=4)
    assert run_release("--model", checkpoint) == 0
    files = fake_hub.repos["model", "me/reader"].files
    assert json.loads(files["processor_config.json"])["reader_bits"] == 4
    assert {"adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"} <= files.keys()
    assert "config.json" not in files


def test_model_release_has_no_local_paths_or_image_metadata(fake_hub, checkpoint):
    path = "/home/ada/models/base"
    update_json(checkpoint / "config.json", _name_or_path=path, text_config={"_name_or_path": path, "vocab_size": 7})
    update_json(checkpoint / "processor_config.json", reader=path)
    (checkpoint / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_file": f"{path}/tokenizer.json"}), "utf-8"
    )
    write_card(checkpoint, f"{CARD}\nTuned from `{path}`. ![An example](example.jpg)")
    (checkpoint / "example.jpg").write_bytes(encode_image_with_metadata("JPEG"))
    fake_hub.invalid_card_text = "/home/ada"
    assert run_release("--model", checkpoint) == 0
    files = fake_hub.repos["model", "me/reader"].files
    assert [name for name, data in files.items() if b"/home/ada" in data] == []
    assert SECRET.encode() not in files["example.jpg"]
    assert json.loads(files["config.json"])["text_config"] == {"vocab_size": 7}
    assert json.loads(files["processor_config.json"])["reader"] == "me/reader"


@pytest.mark.parametrize(
    ("damage_checkpoint", "message"),
    [
        (lambda path: write_card(path, CARD.replace("12.5", "TBD")), "Give the measured number"),
        (lambda path: write_card(path, CARD.replace("metrics:", "scores:")), "is not valid"),
        (lambda path: write_card(path, "---\nlicense: [\n---\n"), "README.md is not valid"),
        (lambda path: (path / "adapter_model.safetensors").unlink(), "no weights"),
        (lambda path: (path / "processor_config.json").unlink(), "is not a checkpoint"),
        (lambda path: (path / "config.json").write_bytes(b"{"), "config.json is damaged"),
        (lambda path: update_json(path / "config.json", custom_pipelines={}), "custom_pipelines"),
        (lambda path: update_json(path / "processor_config.json", captioner=str(path)), "others cannot load"),
        (lambda path: update_json(path / "processor_config.json", detector="runs/best.pt"), "others cannot load"),
    ],
)
def test_invalid_checkpoint_stops_the_whole_release(fake_hub, checkpoint, dataset, damage_checkpoint, message, capsys):
    damage_checkpoint(checkpoint)
    assert run_release("--model", checkpoint, "--dataset", dataset) == 1
    assert message in capsys.readouterr().err
    assert fake_hub.repos == {}
