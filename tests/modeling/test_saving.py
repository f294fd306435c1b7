"""`KBVQAPipeline.save_pretrained`, and the classes that load its output."""

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from kbvqa_hf import KBVQAProcessor
from kbvqa_hf.processing.markers import MARKERS
from kbvqa_hf.schema import Context
from tests import tiny_models
from tests.checkpoints import ROW, compute_logprobs, load_pipeline, read_files, save_adapter, save_base_model


@pytest.fixture(scope="module")
def adapters(tiny_reader, tmp_path_factory):
    """Two pipelines with different adapters, loaded from their directories."""
    directories = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, directory in enumerate(directories):
        save_adapter(directory, tiny_reader, seed=seed)
    return list(map(load_pipeline, directories))


def test_saved_pipeline_gives_the_same_answers(vqa, noise_images, tmp_path):
    vqa, options = vqa.replace(reader_weight=2.0, candidates=3), {"top_k": 5, "effort": "high"}
    vqa.save_pretrained(tmp_path)
    loaded = load_pipeline(tmp_path)
    expected = vqa(noise_images[0], "Why?", **options)
    assert loaded.processor.settings == vqa.processor.settings
    assert loaded(noise_images[0], "Why?", **options) == [
        answer | {"score": pytest.approx(answer["score"], rel=1e-3)} for answer in expected
    ]
    assert "custom_pipelines" not in (tmp_path / "config.json").read_text(encoding="utf-8")
    assert "kb-vqa" in ModelCard.load(tmp_path / "README.md").data.tags


def test_pipeline_saves_over_the_files_that_its_weights_are_mapped_from(vqa, tmp_path):
    vqa.save_pretrained(tmp_path)
    loaded = load_pipeline(tmp_path)
    loaded.save_pretrained(tmp_path)
    assert compute_logprobs(loaded) == pytest.approx(compute_logprobs(vqa), abs=1e-4)
    assert compute_logprobs(load_pipeline(tmp_path)) == pytest.approx(compute_logprobs(vqa), abs=1e-4)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "create_tokenizer", [tiny_models.create_tokenizer, tiny_models.create_byte_fallback_tokenizer]
)
def test_auto_classes_load_a_saved_adapter_with_markers(tmp_path, create_tokenizer, is_tied):
    base_id = save_base_model(tmp_path / "base", tokenizer=create_tokenizer(), tie_word_embeddings=is_tied)
    original = save_adapter(tmp_path / "adapter", base_id)
    load_pipeline(tmp_path / "adapter").save_pretrained(directory := tmp_path / "saved")
    processor = transformers.AutoProcessor.from_pretrained(directory)
    prompt = processor.encode(Context.from_row(ROW))
    assert type(processor) is KBVQAProcessor
    assert prompt == original.processor.encode(Context.from_row(ROW))
    assert processor.tokenizer.convert_tokens_to_ids(MARKERS[0]) in prompt.input_ids
    input_ids = torch.tensor([prompt.input_ids])
    logits = transformers.AutoModelForCausalLM.from_pretrained(directory)(input_ids).logits
    torch.testing.assert_close(logits, original.model(input_ids.to(original.device)).logits.cpu(), atol=1e-3, rtol=0)
    assert compute_logprobs(load_pipeline(directory)) == pytest.approx(compute_logprobs(original), abs=1e-3)
    assert (directory / "adapter_model.safetensors").stat().st_size < 20_000


def test_saving_the_same_checkpoint_again_keeps_an_edited_card(adapters, tmp_path):
    adapters[0].save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("My notes.", encoding="utf-8")
    expected = read_files(tmp_path)
    adapters[0].save_pretrained(tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("existing", "new", "message"),
    [
        ("adapter", "other adapter", "another model's weights"),
        ("adapter", "full model", "another model's weights"),
        ("full model", "adapter", "another model's weights"),
        ("adapter", "other settings", "its settings for candidates"),
    ],
)
def test_save_pretrained_replaces_another_checkpoint_only_with_overwrite(
    vqa, adapters, tmp_path, existing, new, message
):
    pipelines = {"adapter": adapters[0], "other adapter": adapters[1], "full model": vqa}
    pipelines["other settings"] = adapters[0].replace(candidates=3)
    pipelines[existing].save_pretrained(directory := tmp_path / "existing")
    (directory / "README.md").write_text("The old model's card.", encoding="utf-8")
    old_files = read_files(directory)
    with pytest.raises(FileExistsError, match=f"{message}.*`overwrite=True`"):
        pipelines[new].save_pretrained(directory)
    assert read_files(directory) == old_files
    pipelines[new].save_pretrained(directory, overwrite=True)
    pipelines[new].save_pretrained(tmp_path / "empty")
    assert read_files(directory) == read_files(tmp_path / "empty")


def test_save_pretrained_keeps_the_readme_of_a_directory_without_a_model(adapters, tmp_path):
    (tmp_path / "README.md").write_text("My project.", encoding="utf-8")
    with pytest.raises(FileExistsError, match=r"its README\.md"):
        adapters[0].save_pretrained(tmp_path)
    assert read_files(tmp_path) == {"README.md": b"My project."}


def test_failed_save_changes_no_file(adapters, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    adapters[0].save_pretrained(tmp_path)
    expected = read_files(tmp_path)
    monkeypatch.setattr(KBVQAProcessor, "write_files", fail)
    with pytest.raises(OSError, match="No space"):
        adapters[1].save_pretrained(tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected
