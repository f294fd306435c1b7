import pytest
from peft import LoraConfig, get_peft_model

from kbvqa_hf import KBVQAProcessor
from tests import tiny_models
from tests.data import fakes
from tests.fake_hub import fake_hub  # noqa: F401
from tests.release.helpers import CARD, build_dataset, update_json


@pytest.fixture(autouse=True)
def isolate_release(request, monkeypatch, tmp_path):
    """No test reaches the real Hub, or writes to the checkout."""
    request.getfixturevalue("fake_hub")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    """An adapter that changes its reader's answers, with the default components and a training run's other files."""
    directory = tmp_path / "reader"
    model, tokenizer = tiny_models.create_reader()
    model.config.save_pretrained(directory)
    get_peft_model(model, LoraConfig(init_lora_weights=False)).save_pretrained(directory, save_embedding_layers=False)
    update_json(directory / "adapter_config.json", base_model_name_or_path="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    KBVQAProcessor(tokenizer).save_pretrained(directory)
    for name, text in {"README.md": CARD, "curve.svg": "<svg/>", "training_args.bin": "", "rows.json": "[]"}.items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


@pytest.fixture
def dataset(tmp_path):
    return build_dataset(fakes.save_questions(tmp_path, 3, answers="kite"), tmp_path / "things")
