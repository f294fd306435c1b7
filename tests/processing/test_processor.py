import copy
import json
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import transformers

from kbvqa_hf import KBVQAProcessor, pipeline
from kbvqa_hf.configuration import SETTING_NAMES
from kbvqa_hf.processing import processor as processor_module
from kbvqa_hf.processing.markers import MARKERS
from tests import tiny_models, tiny_vlms
from tests.checkpoints import read_files

ROOT = Path(__file__).parents[2]
QUESTIONS = ["Why?", "Which country is this person from?"]


def test_call_gives_the_pipelines_prompts_padded_on_the_left(vqa, noise_images):
    inputs = vqa.processor(images=noise_images[:2], text=QUESTIONS, return_tensors="pt")
    assert inputs["attention_mask"][:, -1].all()
    assert not inputs["attention_mask"][:, 0].all()
    for image, question, tokens, mask in zip(noise_images[:2], QUESTIONS, *inputs.values(), strict=True):
        (best,) = vqa(image, question, effort="high", return_evidence=True)
        assert vqa.tokenizer.decode(tokens[mask.bool()]) == best["evidence"]["prompt"]
    assert vqa.model.generate(**inputs.to(vqa.device), max_new_tokens=1).shape[0] == 2


@pytest.mark.parametrize(
    "kwargs",
    [
        {"padding": False},
        {"padding": "longest", "padding_side": "right"},
        {"padding": "max_length", "max_length": 900},
        {"padding": True, "pad_to_multiple_of": 64},
    ],
    ids=str,
)
def test_call_pads_as_the_tokenizer_does(vqa, noise_images, kwargs):
    rows = [
        vqa.processor(image, question)["input_ids"][0]
        for image, question in zip(noise_images, QUESTIONS, strict=False)
    ]
    expected = vqa.tokenizer.pad({"input_ids": rows}, **{"padding_side": "left"} | kwargs)
    assert vqa.processor(noise_images[:2], QUESTIONS, **kwargs).data == expected.data


def test_call_truncates_the_context_only_on_request(vqa, noise_images):
    kwargs = {"images": noise_images[:2], "text": QUESTIONS, "max_length": 64}
    inputs = vqa.processor(**kwargs, truncation=True, padding="max_length", return_tensors="np")
    assert inputs["input_ids"].shape == (2, 64)
    for tokens, question in zip(inputs["input_ids"], QUESTIONS, strict=True):
        assert vqa.tokenizer.decode(tokens).endswith(f"Question: {question}\nAnswer:")
    assert len(vqa.processor(**kwargs)["input_ids"][0]) > 64


def test_call_pairs_a_single_image_or_question_with_each_of_the_others(vqa, noise_images):
    assert len(vqa.processor(images=noise_images[0], text=QUESTIONS)["input_ids"]) == 2
    assert len(vqa.processor(images=noise_images[:3], text="Why?")["input_ids"]) == 3


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"text": QUESTIONS}, "same length"),
        ({"images": None}, "both an image and a question"),
        ({"padding": "shortest"}, "not a valid PaddingStrategy"),
        ({"padding_side": "top"}, "`padding_side=`"),
        ({"truncation": True, "max_length": 2}, "a prompt may have 2"),
    ],
)
def test_call_rejects_invalid_arguments(vqa, noise_images, kwargs, message):
    with pytest.raises(ValueError, match=message):
        vqa.processor(**{"images": noise_images[:3], "text": "Why?"} | kwargs)


def test_describe_decodes_an_image_once_for_all_its_questions(vqa, noise_images, tmp_path, monkeypatch):
    noise_images[0].save(tmp_path / "a.png")
    monkeypatch.setattr(processor_module, "load_image", spy := MagicMock(wraps=processor_module.load_image))
    vqa.processor.describe([tmp_path / "a.png", str(tmp_path / "a.png")], QUESTIONS)
    assert spy.call_count == 1


@pytest.mark.parametrize("disabled", [{"captioner"}, {"detector"}, {"captioner", "detector"}])
def test_each_vision_model_can_be_disabled(vqa, tiny_detector, noise_images, disabled):
    settings = {"detector": tiny_detector, "detector_threshold": 0, "detector_size": None, "max_answer_tokens": 2}
    (best,) = vqa.replace(**settings | dict.fromkeys(disabled))(noise_images[0], "Why?", return_evidence=True)
    outputs = {"captioner": best["evidence"]["caption"], "detector": best["evidence"]["objects"]}
    assert best["answer"]
    assert {name for name, output in outputs.items() if not output} == disabled


@pytest.mark.parametrize("loader", [KBVQAProcessor, transformers.AutoProcessor])
def test_saved_processor_reloads_with_its_settings_and_markers(tiny_components, noise_images, tmp_path, loader):
    processor = KBVQAProcessor(
        tiny_models.create_tokenizer(), object_format="lines", show=["caption"], **tiny_components
    )
    marker_ids = processor.add_markers()
    processor.save_pretrained(tmp_path)
    loaded = loader.from_pretrained(tmp_path, dtype="float32")
    assert isinstance(loaded, transformers.ProcessorMixin)
    assert loaded.settings == processor.settings
    input_ids = loaded(images=noise_images[0], text="Why?")["input_ids"]
    assert marker_ids[0] in input_ids[0]
    assert input_ids == processor(images=noise_images[0], text="Why?")["input_ids"]
    assert loader.from_pretrained(tmp_path, candidates=7).settings.candidates == 7


@pytest.mark.parametrize(
    ("create_existing", "message"),
    [
        (lambda: KBVQAProcessor(candidates=3), "its settings for candidates"),
        (tiny_models.create_word_tokenizer, "another tokenizer"),
        (lambda: tiny_vlms.create_llava()[1], "another model's processor_config.json"),
    ],
)
def test_save_pretrained_replaces_other_files_only_with_overwrite(tmp_path, create_existing, message):
    create_existing().save_pretrained(tmp_path)
    old_files, processor = read_files(tmp_path), KBVQAProcessor(tiny_models.create_tokenizer())
    with pytest.raises(FileExistsError, match=message):
        processor.save_pretrained(tmp_path)
    assert read_files(tmp_path) == old_files
    processor.save_pretrained(tmp_path, overwrite=True)
    processor.save_pretrained(tmp_path)
    assert KBVQAProcessor.from_pretrained(tmp_path).settings == processor.settings


def test_json_and_copies_omit_the_models(vqa, noise_images):
    vqa.processor.describe(noise_images[:1], ["Why?"])
    assert json.loads(vqa.processor.to_json_string()).keys() == {"processor_class", *SETTING_NAMES}
    assert vqa.processor.extractor.models._used_models
    assert not copy.deepcopy(vqa.processor).extractor.models._used_models


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"detectr": None}, "Did you mean `detector`"),
        ({"captioner": 5}, "model id or directory"),
        ({"candidates": -1}, "`candidates`"),
        ({"answering": "guess"}, "`answering`"),
        ({"ocr": "no"}, "`ocr` cannot be"),
        ({"show": "caption"}, "`show`"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        KBVQAProcessor(**settings)


@pytest.mark.parametrize(("content", "message"), [("{}", "holds no KB-VQA"), ("[]", "holds no"), ("{", "not valid")])
def test_from_pretrained_rejects_a_directory_without_our_settings(tmp_path, content, message):
    (tmp_path / "processor_config.json").write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        KBVQAProcessor.from_pretrained(tmp_path)


def test_dissertation_processor_runs_on_models_of_its_classes(tiny_reader, tiny_detector, noise_images, tmp_path):
    directory, captioner = ROOT / "processing/dissertation", tiny_vlms.FACTORIES["instructblip"]()
    settings = {"captioner": tiny_models.save(tmp_path, *captioner), "captioner_bits": None}
    settings |= {"detector": tiny_detector, "detector_threshold": 0, "caption_min_tokens": 4, "caption_max_tokens": 4}
    vqa = pipeline("kb-vqa", model=tiny_reader, processor=directory, dtype="float32", **settings)
    evidence = vqa(noise_images[0], "Why?", return_evidence=True)[0]["evidence"]
    assert evidence["route"] == "generated"
    assert evidence["prompt"].count("bounding box") == 4
    assert "[CAP]" not in evidence["prompt"]
    processor = KBVQAProcessor.from_pretrained(directory, reader=tiny_reader, **settings)
    marker_ids = processor.add_markers()
    (tokens,) = processor(images=noise_images[0], text="Why?")["input_ids"]
    assert [token for token in tokens if token in marker_ids][-len(MARKERS) :] == marker_ids
