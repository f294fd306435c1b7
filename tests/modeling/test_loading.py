"""What `model=` accepts, from local directories."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model

import kbvqa_hf
from kbvqa_hf.modeling import loading
from kbvqa_hf.processing.markers import MARKERS
from kbvqa_hf.utils.devices import DeviceConfig
from tests import tiny_models
from tests.checkpoints import CALIBRATION, ROW, compute_logprobs, load_pipeline, save_adapter, save_base_model

WIDE_SIZES = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.05}
"""The kernels of bitsandbytes need layers of at least 64."""


@pytest.fixture(params=["kbvqa_hf", "transformers"])
def factory(request):
    return kbvqa_hf.pipeline if request.param == "kbvqa_hf" else transformers.pipeline


@pytest.mark.parametrize("is_tied", [True, False])
def test_adapter_with_markers_gives_the_logprobs_of_the_model_in_memory(tmp_path, factory, is_tied):
    base_id = save_base_model(tmp_path / "base", tie_word_embeddings=is_tied)
    expected = compute_logprobs(save_adapter(tmp_path / "adapter", base_id))
    vqa = load_pipeline(str(tmp_path / "adapter"), factory)
    assert compute_logprobs(vqa) == pytest.approx(expected, abs=1e-3)
    assert compute_logprobs(load_pipeline(base_id, builtin_examples=False)) != pytest.approx(expected, abs=0.1)
    assert MARKERS[0] in vqa(ROW, effort="high", return_evidence=True)[0]["evidence"]["prompt"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_format_1_checkpoint_gives_the_same_logprobs(tmp_path, factory, is_tied):
    """It has the base model's `config.json`, markers past the end of the embeddings, and no `reader_bits`."""
    base_id, directory = save_base_model(tmp_path / "base", tie_word_embeddings=is_tied), tmp_path / "adapter"
    original = save_adapter(directory, base_id, appends_markers=True, calibration=CALIBRATION)
    shutil.copy(tmp_path / "base/config.json", directory)
    settings = asdict(original.processor.settings) | {"processor_class": "KBVQAProcessor"}
    del settings["reader_bits"]
    (directory / "processor_config.json").write_text(json.dumps(settings), encoding="utf-8")
    vqa = load_pipeline(str(directory), factory)
    assert len(vqa.tokenizer) == len(tiny_models.create_tokenizer()) + len(MARKERS)
    assert compute_logprobs(vqa) == pytest.approx(compute_logprobs(original), abs=1e-3)
    assert vqa.get_calibration()["weighed"] == CALIBRATION["weighed"]


def test_prompt_tuning_adapter_is_rejected(tiny_reader, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_reader)
    get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="prompt-tuning adapter"):
        load_pipeline(tmp_path)


def test_pickled_adapter_is_rejected(tiny_reader, tmp_path):
    save_adapter(tmp_path, tiny_reader)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="Save it as safetensors"):
        load_pipeline(tmp_path)


@pytest.mark.parametrize(
    ("bits", "layer_name", "tolerance"),
    [({"load_in_4bit": True}, "Linear4bit", 1), ({"load_in_8bit": True}, "Linear8bitLt", 0.2)],
)
def test_quantization_config_quantizes_the_reader(tmp_path, bits, layer_name, tolerance):
    pytest.importorskip("bitsandbytes")
    model_id = save_base_model(tmp_path, **WIDE_SIZES)
    model_kwargs = {"quantization_config": transformers.BitsAndBytesConfig(**bits, bnb_4bit_quant_type="nf4")}
    vqa = load_pipeline(model_id, dtype=None, model_kwargs=model_kwargs, builtin_examples=False)
    expected = compute_logprobs(load_pipeline(model_id, builtin_examples=False))
    assert type(vqa.model.model.layers[0].mlp.up_proj).__name__ == layer_name
    assert compute_logprobs(vqa) == pytest.approx(expected, abs=tolerance)
    assert json.loads(json.dumps(vqa.reader.provenance()))["quantization"].items() >= bits.items()


def test_qlora_checkpoint_reloads_quantized(tmp_path, factory):
    pytest.importorskip("bitsandbytes")
    save_adapter(tmp_path / "adapter", save_base_model(tmp_path / "base", **WIDE_SIZES), reader_bits=4)
    vqa = factory("kb-vqa", model=str(tmp_path / "adapter"))
    assert vqa.provenance()["reader"]["quantization"]["bnb_4bit_quant_type"] == "nf4"
    assert vqa.replace(detector=None).processor.settings.reader_bits == 4
    unquantized = load_pipeline(str(tmp_path / "adapter"), factory, reader_bits=None)
    assert unquantized.provenance()["reader"]["quantization"] is None


def test_adapter_is_not_merged_into_a_quantized_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    base_id = save_base_model(tmp_path / "base", tie_word_embeddings=True, **WIDE_SIZES)
    expected = compute_logprobs(save_adapter(tmp_path / "adapter", base_id))
    vqa = load_pipeline(tmp_path / "adapter", reader_bits=8)
    assert not any(getattr(layer, "merged", False) for layer in vqa.model.modules())
    assert compute_logprobs(vqa) == pytest.approx(expected, abs=0.2)
    assert compute_logprobs(load_pipeline(base_id, builtin_examples=False)) != pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize(
    "kwargs", [{"dtype": "bfloat16"}, {"model_kwargs": {"dtype": torch.bfloat16}}, {"torch_dtype": torch.bfloat16}]
)
def test_dtype_reaches_every_model(tiny_reader, factory, kwargs):
    vqa = factory("kb-vqa", model=tiny_reader, device=-1, **kwargs)
    expected = DeviceConfig(torch.device("cpu"), torch.bfloat16, compiled=False)
    assert vqa.model.dtype == torch.bfloat16
    assert vqa.processor.extractor.device_config == expected
    other = vqa.replace(processor=Path(__file__).parents[2] / "processing/few_shot")
    assert other.processor.extractor.device_config == expected


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
@pytest.mark.parametrize(
    "kwargs",
    [
        {"device": 0},
        {"device_map": "auto"},
        {"device_map": "cpu"},
        {"device_map": {"": "cpu"}},
        {"model_kwargs": {"device_map": "auto"}},
    ],
)
def test_device_and_device_map_keep_the_int8_path_on_a_cpu(tiny_reader, factory, kwargs):
    vqa = factory("kb-vqa", model=tiny_reader, **kwargs)
    assert vqa.device == torch.device("cpu")
    assert vqa.reader.provenance()["precision"] == "int8"
    assert vqa.processor.extractor.device_config.precision == "int8"


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "`device_map` cannot be"),
        ({"device_map": "fastest"}, "`device_map` cannot be 'fastest'"),
        ({"device": "gpu"}, "`device=` cannot be 'gpu'. This machine has cpu"),
        ({"dtype": "fp16"}, "`dtype=` is .* not 'fp16'"),
        ({"revisions": "main"}, "`revisions=` maps model ids"),
    ],
)
def test_invalid_loading_argument_is_named(tiny_reader, factory, kwargs, message):
    with pytest.raises(ValueError, match=message):
        factory("kb-vqa", model=tiny_reader, **kwargs)


@pytest.mark.parametrize("model_type", ["vilt", "blip", "bert", "t5"])
def test_model_that_is_no_reader_is_rejected(tmp_path, factory, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"is a {model_type} model.*causal language model.*captioner="):
        load_pipeline(str(tmp_path), factory)


def test_loaded_model_gives_the_logprobs_of_its_id(tiny_reader, factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_reader)
    assert compute_logprobs(load_pipeline(model, factory)) == compute_logprobs(load_pipeline(tiny_reader))


def test_loaded_model_never_gets_the_tokenizer_of_another_model(tiny_reader):
    processor = kbvqa_hf.KBVQAProcessor(tiny_models.create_byte_fallback_tokenizer())
    processor.add_markers()
    vqa = load_pipeline(transformers.AutoModelForCausalLM.from_pretrained(tiny_reader), processor=processor)
    assert vqa.tokenizer.get_vocab() == tiny_models.create_tokenizer().get_vocab()


def test_unusable_model_object_is_rejected(tiny_blip):
    with pytest.raises(ValueError, match="tokenizer="):
        load_pipeline(tiny_models.create_reader()[0])
    with pytest.raises(ValueError, match="is a blip model"):
        load_pipeline(transformers.BlipForConditionalGeneration.from_pretrained(tiny_blip[0]))
    with pytest.raises(ValueError, match="`model=` is an id"):
        load_pipeline(["gpt2"])


def test_error_of_from_pretrained_reaches_the_user(tiny_reader, tmp_path, factory):
    shutil.copytree(tiny_reader, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        load_pipeline(str(tmp_path), factory)


def test_mistyped_setting_fails_before_any_weights_load(tiny_reader, factory, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", None)
    with pytest.raises(ValueError, match="Did you mean `captioner`"):
        load_pipeline(tiny_reader, factory, captoiner=None)


def test_models_fetch_hub_kernels_only_on_request(tiny_reader, tiny_components, tiny_detector, tiny_blip, monkeypatch):
    kernelized_models = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda model, **_: kernelized_models.append(model))
    vqa = load_pipeline(tiny_reader, **tiny_components | {"detector": tiny_detector})
    vqa.processor.extractor.get_captioner()
    vqa.processor.extractor.get_detector()
    vqa.replace(captioner=tiny_blip[0], guide=tiny_blip[1], guided_captions=1).processor.extractor.get_guide()
    assert kernelized_models == []
    vqa = load_pipeline(tiny_reader, model_kwargs={"use_kernels": True}, **tiny_components)
    assert kernelized_models == [vqa.model]
