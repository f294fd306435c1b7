"""Which models an extractor loads and shares, and what it extracts."""

import gc
import weakref

import pytest

from kbvqa_hf import KBVQAProcessor
from kbvqa_hf.utils import model_cache


@pytest.fixture
def loaded_names(monkeypatch):
    names, show_loading = [], model_cache.show_loading
    monkeypatch.setattr(model_cache, "show_loading", lambda name: names.append(name) or show_loading(name))
    return names


@pytest.fixture
def settings(tiny_components, tiny_detector):
    return tiny_components | {"detector": tiny_detector, "detector_threshold": 0, "detector_size": None}


@pytest.mark.parametrize(
    "changes",
    [
        {"detector_threshold": 1},
        {"detector_size": 64},
        {"guided_captions": 1},
        {"candidates": 2},
        {"caption_instruction": "What is red?"},
        {"detector": None},
    ],
    ids=str,
)
def test_replace_loads_no_model_and_gives_a_new_processors_context(settings, noise_images, loaded_names, changes):
    arguments = noise_images[:1], ["Why?"]
    expected = KBVQAProcessor(**settings | changes).describe(*arguments)
    processor = KBVQAProcessor(**settings)
    original = processor.describe(*arguments)
    loaded_names.clear()
    assert processor.replace(**changes).describe(*arguments) == expected
    assert expected != original
    processor.clear_cache()
    assert processor.describe(*arguments) == original
    assert loaded_names == []


def test_replace_shares_the_guide_between_caption_counts(tiny_blip, noise_images, loaded_names):
    settings = {"captioner": tiny_blip[0], "guide": tiny_blip[1], "detector": None, "ocr": False, "dtype": "float32"}
    processor = KBVQAProcessor(**settings, guided_captions=3, caption_max_tokens=0)
    three, two = (
        processor.replace(guided_captions=count).describe(noise_images[:1], ["what is red"])[0].question_features
        for count in (3, 2)
    )
    assert len(three.guided_captions) == 3
    assert two.guided_captions == three.guided_captions[:2]
    assert loaded_names == [tiny_blip[1]]


def test_replace_loads_only_the_model_that_changed(settings, tiny_blip, noise_images, loaded_names):
    processor = KBVQAProcessor(**settings)
    processor.describe(noise_images[:1], ["Why?"])
    loaded_names.clear()
    processor.replace(captioner=tiny_blip[0]).describe(noise_images[:1], ["Why?"])
    assert loaded_names == [tiny_blip[0]]


def test_model_is_freed_with_the_last_processor_that_uses_it(settings):
    processor = KBVQAProcessor(**settings)
    captioner, detector = (
        weakref.ref(component.model)
        for component in (processor.extractor.get_captioner(), processor.extractor.get_detector())
    )
    processor = processor.replace(captioner=None)
    gc.collect()
    assert captioner() is None
    assert detector() is processor.extractor.get_detector().model


def test_candidates_do_not_depend_on_the_choices(vqa, noise_images):
    contexts = vqa.processor.describe(noise_images[:1] * 2, ["Why?"] * 2, [None, ["red", "", "green"]])
    direct, with_choices = (context.question_features for context in contexts)
    assert [item.answer for item in direct.candidates] == [item.answer for item in with_choices.candidates]
    assert [choice.answer for choice in with_choices.choices] == ["red", "green"]


def test_guided_captions_need_a_captioner_that_supports_them(tiny_blip, noise_images):
    processor = KBVQAProcessor(captioner=tiny_blip[0], guided_captions=1, detector=None, ocr=False)
    with pytest.raises(ValueError, match="`guided_captions` requires a SmolVLM"):
        processor.describe(noise_images[:1], ["Why?"])
