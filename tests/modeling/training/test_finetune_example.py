import ast
import re

import pytest

from examples import finetune
from tests import tiny_models

pytest_plugins = ["tests.fake_hub"]


def test_example_gives_the_same_answers_from_the_hub(fake_hub, tmp_path, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes")
    model, tokenizer = tiny_models.create_reader(hidden_size=64, head_dim=32)
    fake_hub.add_model("them/base", tiny_models.save(tmp_path / "base", model, tokenizer))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["finetune.py", "me/reader", "--model", "them/base"])
    finetune.main()
    output = capsys.readouterr().out
    in_memory, from_hub = map(ast.literal_eval, re.findall(r"(?:In memory|From the Hub): (.*)", output))
    assert len(in_memory) == 4
    assert from_hub == in_memory
    assert "eval_lenient_score" in output
    repository = fake_hub.repos["model", "me/reader"]
    assert repository.private
    assert b"over 4-bit weights" in repository.files["README.md"]
    assert b"trainable_tokens" in repository.files["adapter_model.safetensors"]
