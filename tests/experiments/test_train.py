import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import TrainerCallback

from kbvqa_hf import pipeline
from kbvqa_hf.cli.main import main
from kbvqa_hf.data.manifest import open_split
from kbvqa_hf.experiments.train import prepare, train
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.files import OverwriteError
from tests.modeling.training.synthetic_data import save_built_benchmarks

ROOT = Path(__file__).parents[2]
requires_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 CPU")


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return save_built_benchmarks(tmp_path_factory.mktemp("training"))


class InterruptCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt


def build_command(*arguments, **settings):
    return [
        "train",
        "--cpu",
        "--quiet",
        *(f"--set={name}={value}" for name, value in settings.items()),
        *map(str, arguments),
    ]


def run_command(*arguments, **settings):
    return main(build_command(*arguments, **settings))


def load_adapter_weights(directory):
    return load_file(directory / "adapter_model.safetensors")


def read_record(directory):
    return json.loads((directory / "training.json").read_bytes())


def test_laptop_recipe_writes_a_checkpoint_that_the_pipeline_opens(built, tiny_reader, tmp_path, capsys):
    directory, data = tmp_path / "out", ["--data", built.okvqa, built.aokvqa, "--source", built.source]
    (tmp_path / "captions.json").write_text(json.dumps({"185": "A track."}), encoding="utf-8")
    arguments = [
        ROOT / "modeling/laptop.toml",
        *data,
        "--captions",
        tmp_path / "captions.json",
        "--model",
        tiny_reader,
    ]
    assert (
        run_command(*arguments, "--out", directory, document_rows=4, unrelated_rows=1, held_out=0.1, markers=False)
        == 0
    )
    assert sorted(path.name for path in directory.iterdir()) == [
        "README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "learning_curves.svg",
        "processor_config.json", "token_lengths.svg", "tokenizer.json", "tokenizer_config.json", "training.json",
    ]  # fmt: skip
    record, card = read_record(directory), ModelCard.load(directory / "README.md")
    assert record["tokens"] == sum(totals["tokens"] for totals in record["rows"].values())
    assert list(record["rows"]) == [
        "photo", "caption", "text", "choice", "document", "unrelated", "entity", "ocr", "rationale"
    ]  # fmt: skip
    initial_loss, final_loss = record["held_out_loss"].values()
    assert f"from {initial_loss:.3f} to {final_loss:.3f}" in card.text
    assert f"{final_loss:.3f}" in capsys.readouterr().out
    for name in ("README.md", "training.json"):
        assert tmp_path.parent.name not in (directory / name).read_text(encoding="utf-8")
    vqa = pipeline("kb-vqa", model=str(directory), dtype="float32")
    (best,) = vqa(next(iter(open_split(built.okvqa))), effort="high", return_evidence=True)
    assert best["evidence"]["prompt"].startswith("Photo: ")


def test_record_keeps_the_keys_of_format_1(built, tiny_reader, tmp_path):
    record = train(prepare(Recipe(tiny_reader), [built.okvqa], cpu=True), tmp_path, progress=False)
    assert record.keys() >= {
        "written_by", "recipe", "base_revision", "data", "rows", "held_out", "dropped", "trainable", "hardware",
        "precision", "tokens", "seconds", "loss", "held_out_loss",
    }  # fmt: skip
    assert record["data"] == [{"name": "OK-VQA", "rows": 8, "digest": open_split(built.okvqa, "train").digest}]


def test_train_replaces_a_checkpoint_only_with_overwrite_and_on_success(built, tiny_reader, tmp_path, capsys):
    arguments = ["--data", built.okvqa, "--model", tiny_reader, "--out", tmp_path]
    assert run_command(*arguments) == 0
    record = read_record(tmp_path)
    assert run_command(*arguments, rank=2) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert run_command(*arguments, "--overwrite", learning_rate=1e30, batch_size=2, save_steps=1) == 1
    assert read_record(tmp_path) == record
    assert run_command(*arguments, "--overwrite", rank=2) == 0
    assert read_record(tmp_path)["recipe"]["rank"] == 2


@pytest.mark.parametrize("size", ["7b", "13b"])
def test_dissertation_recipes_run_on_a_tiny_llama(built, tiny_reader, tmp_path, size):
    pytest.importorskip("bitsandbytes")
    recipe = ROOT / f"modeling/dissertation_{size}.toml"
    assert run_command(recipe, "--data", built.okvqa, "--model", tiny_reader, "--out", tmp_path, warmup=0) == 0
    assert all(weight.any() for weight in load_adapter_weights(tmp_path).values())
    assert any("trainable_tokens" in name for name in load_adapter_weights(tmp_path))
    vqa = pipeline("kb-vqa", model=str(tmp_path), dtype="float32")
    (best,) = vqa(next(iter(open_split(built.okvqa))), return_evidence=True)
    assert "[QES] Is 20 racing [/QES]" in best["evidence"]["prompt"]


@pytest.mark.parametrize(
    "overrides", [{"dtype": "float32"}, pytest.param({"dtype": "int8", "marker_steps": 3}, marks=requires_x86)]
)
def test_interrupted_run_resumes_to_the_same_weights(built, tiny_reader, tmp_path, caplog, overrides):
    recipe = Recipe(tiny_reader, batch_size=2, save_steps=2, dropout=0.1, held_out=0.25, epochs=1.5)
    recipe = recipe.with_overrides(markers=True, **overrides)
    prepared = prepare(recipe, [built.okvqa], cpu=True)
    expected_record = train(prepared, tmp_path / "complete", progress=False)
    directory = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        train(prepared, directory, progress=False, callbacks=[InterruptCallback()])
    state_directory = directory / ".unfinished/state"
    truncated = shutil.copytree(state_directory / "checkpoint-2", state_directory / "checkpoint-4")
    (truncated / "trainer_state.json").write_bytes(b"{")  # As a kill during saving leaves it.
    with pytest.raises(OverwriteError, match="differs in rank"):
        train(prepare(recipe.with_overrides(rank=2), [built.okvqa], cpu=True), directory)
    record = train(prepared, directory, progress=False)
    assert "from step 2" in caplog.text
    assert not state_directory.parent.exists()
    torch.testing.assert_close(
        load_adapter_weights(directory), load_adapter_weights(tmp_path / "complete"), atol=0, rtol=0
    )
    assert record | {"seconds": 0} == expected_record | {"seconds": 0}


def test_two_processes_train_the_same_adapter_as_one(built, tiny_reader, tmp_path):
    arguments = ["--data", built.okvqa, built.aokvqa, "--source", built.source, "--model", tiny_reader, "--out"]
    settings = {"dtype": "float32", "batch_size": 4, "held_out": 0.25, "tokens_per_pass": 90, "save_steps": 2}
    settings |= {"markers": True, "marker_steps": 2, "listwise_weight": 0.5}
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    command = [sys.executable, *launcher, "-m", "kbvqa_hf", *build_command(*arguments, tmp_path / "two", **settings)]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=600)
    assert run_command(*arguments, tmp_path / "one", **settings) == 0
    expected, actual = read_record(tmp_path / "one"), read_record(tmp_path / "two")
    assert "2 processes" in actual["hardware"]
    assert actual["tokens"] == expected["tokens"]
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    assert actual["held_out_loss"] == pytest.approx(expected["held_out_loss"], abs=1e-3)
    torch.testing.assert_close(
        load_adapter_weights(tmp_path / "two"), load_adapter_weights(tmp_path / "one"), atol=5e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text_rows": 5}, "Pass --source"),
        ({"caption_rows": 5}, "Pass --captions"),
        ({"modules": '["query"]'}, "linear layers are: q_proj"),
        ({"max_tokens": 3}, "too long: 8"),
        ({"optimizer": "adam"}, "adamw_torch"),
        ({"learning_rate": 1e30, "batch_size": 2}, "Lower `learning_rate`"),
    ],
)
def test_invalid_request_gives_one_line_and_no_checkpoint(built, tiny_reader, tmp_path, capsys, settings, message):
    assert run_command("--data", built.okvqa, "--model", tiny_reader, "--out", tmp_path, **settings) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("[!.]*"))


def test_dry_run_counts_rows_without_weights(built, tiny_reader, tmp_path, capsys):
    model = shutil.copytree(tiny_reader, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert run_command("--data", built.okvqa, "--model", model, "--dry-run") == 0
    assert "photo: 8 rows" in capsys.readouterr().out
