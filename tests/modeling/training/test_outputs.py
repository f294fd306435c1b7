import json

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from kbvqa_hf import KBVQAProcessor, pipeline
from kbvqa_hf.utils.files import OverwriteError
from tests import tiny_models

pytest_plugins = ["tests.fake_hub"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize(("tied", "bits"), [(True, None), (False, None), (False, 4)])
def test_pipeline_reloads_the_trained_logits(create_trainer, tmp_path, tied, bits):
    if bits:
        pytest.importorskip("bitsandbytes")
    directory = tiny_models.save(tmp_path / "base", *tiny_models.create_reader(tie_word_embeddings=tied))
    trainer = create_trainer(directory, markers=True, bits=bits)
    input_ids = torch.tensor([trainer.train_dataset[0].prompt_ids])
    untrained_logits = trainer.model(input_ids=input_ids).logits
    trainer.train()
    trainer.save_model(tmp_path / "out")
    vqa = pipeline("kb-vqa", model=str(tmp_path / "out"), dtype="float32", device="cpu")
    trained_logits = trainer.model(input_ids=input_ids).logits
    assert vqa.processor.settings.reader_bits == bits
    torch.testing.assert_close(vqa.model.train()(input_ids=input_ids).logits, trained_logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(untrained_logits, trained_logits, atol=0.01)


@pytest.mark.parametrize(("tied", "markers"), [(True, True), (False, True), (False, False)])
def test_auto_classes_reload_the_trained_logits(create_trainer, tmp_path, tied, markers):
    directory = tiny_models.save(tmp_path / "base", *tiny_models.create_reader(tie_word_embeddings=tied))
    trainer = create_trainer(directory, markers=markers)
    input_ids = torch.tensor([trainer.train_dataset[0].prompt_ids])
    trainer.train()
    trainer.save_model(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model(input_ids).logits, trainer.model(input_ids).logits, atol=1e-4, rtol=1e-4)
    assert isinstance(transformers.AutoProcessor.from_pretrained(tmp_path / "out"), KBVQAProcessor)


def test_checkpoint_records_the_quantization_of_a_loaded_model(create_trainer, tiny_reader):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_reader, quantization_config=config, device_map="cpu"
    )
    assert create_trainer(model).processing_class.settings.reader_bits == 4


def test_save_model_keeps_another_checkpoint(create_trainer, tmp_path):
    create_trainer(markers=True).save_model(tmp_path / "out")
    expected = read_files(tmp_path / "out")
    with pytest.raises(OverwriteError, match=r"adapter_model\.safetensors.*`overwrite=True`"):
        create_trainer(rank=2).save_model(tmp_path / "out")
    assert read_files(tmp_path / "out") == expected


def test_save_model_with_overwrite_leaves_no_file_of_the_old_checkpoint(create_trainer, tmp_path):
    create_trainer(markers=True).save_model(tmp_path / "out")
    (tmp_path / "out/notes.txt").write_bytes(b"notes")
    trainer = create_trainer(rank=2)
    trainer.save_model(tmp_path / "out", overwrite=True)
    trainer.save_model(tmp_path / "fresh")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh") | {"notes.txt": b"notes"}


def test_save_model_replaces_its_own_checkpoint_unless_edited(create_trainer, tmp_path):
    trainer = create_trainer()
    trainer.save_model(tmp_path / "out")
    trainer.train()
    trainer.save_model(tmp_path / "out")
    assert json.loads((tmp_path / "out/training.json").read_bytes())["steps"] == 2
    (tmp_path / "out/README.md").write_bytes(b"edited")
    with pytest.raises(OverwriteError):
        trainer.save_model(tmp_path / "out")


def test_train_keeps_intermediate_checkpoints_of_a_different_run(create_trainer):
    arguments = {"save_strategy": "epoch"}
    create_trainer(arguments=arguments).train()
    assert create_trainer(arguments=arguments).train().global_step == 2
    with pytest.raises(OverwriteError, match="differs in rank"):
        create_trainer(arguments=arguments, rank=2).train()
    assert create_trainer(arguments=arguments, rank=2, options={"overwrite": True}).train().global_step == 2


def test_card_and_record_have_no_local_path(create_trainer, tmp_path, monkeypatch):
    (tmp_path / "secret/vlm").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    settings = {
        "captioner": "secret/vlm",
        "detector": "../secret/best.pt",
        "guide": r"C:\secret\blip",
        "instruction": "/a/b",
    }
    create_trainer(**settings).save_model(tmp_path / "out")
    for name in ("README.md", "training.json"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "secret" not in text
        assert tmp_path.parent.name not in text
        assert '"instruction": "/a/b"' in text


def test_push_to_hub_uploads_only_the_checkpoint_with_its_card(create_trainer, fake_hub, tiny_reader, tmp_path):
    base = fake_hub.add_model("them/base", tiny_reader)
    arguments = {"push_to_hub": True, "hub_model_id": "me/reader", "save_strategy": "steps"}
    trainer = create_trainer("them/base", arguments=arguments, save_steps=1)
    (tmp_path / "run/private.csv").write_bytes(b"private")
    trainer.train()
    trainer.push_to_hub(license="mit", tags="demo", blocking=False).result()
    trainer.save_model(tmp_path / "out", _internal_call=True)
    repository = fake_hub.repos["model", "me/reader"]
    card = ModelCard(repository.files["README.md"].decode())
    uploaded_names = {name for files in repository.commits.values() for name in files} - {".gitattributes"}
    assert uploaded_names == {*read_files(tmp_path / "out"), "README.md", "training.json"}
    assert len(repository.commits) == 4
    assert "2 steps processed" in card.text
    assert (card.data.base_model, card.data.license, card.data.tags) == (
        "them/base",
        "mit",
        ["kb-vqa", "lora", "demo"],
    )
    assert json.loads(repository.files["training.json"])["base_revision"] == base.commit


def test_push_to_hub_rejects_a_local_base_model(create_trainer, fake_hub):
    with pytest.raises(ValueError, match="reader is the local path"):
        create_trainer(arguments={"hub_model_id": "me/reader"}).push_to_hub()
    assert fake_hub.repos == {}


def test_pushed_checkpoint_loads_by_id_on_the_base_commit_that_it_was_trained_on(
    create_trainer, fake_hub, tiny_reader, tmp_path
):
    fake_hub.add_model("them/base", tiny_reader)
    trainer = create_trainer("them/base", arguments={"hub_model_id": "me/reader"}, markers=True)
    trainer.train()
    trainer.push_to_hub()
    input_ids = torch.tensor([trainer.train_dataset[0].prompt_ids])
    expected = trainer.model(input_ids).logits
    auto_model = transformers.AutoModelForCausalLM.from_pretrained("me/reader")
    torch.testing.assert_close(auto_model(input_ids).logits, expected, atol=1e-4, rtol=1e-4)
    fake_hub.add_model("them/base", tiny_models.save(tmp_path / "updated", *tiny_models.create_reader(seed=1)))
    vqa = pipeline("kb-vqa", model="me/reader", dtype="float32", device="cpu")
    torch.testing.assert_close(vqa.model(input_ids).logits, expected, atol=1e-4, rtol=1e-4)
