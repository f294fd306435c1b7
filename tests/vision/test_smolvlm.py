import numpy as np
import pytest

from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision import smolvlm

CHOICES = ["red", "the cat", "blue"]


@pytest.fixture
def captioner(vqa):
    return vqa.processor.extractor.get_captioner()


@pytest.fixture
def images(vqa, captioner, noise_images):
    return captioner.encode_images(list(map(load_image, noise_images[:2])), vqa.processor.extractor.config)


def select_prompt(monkeypatch, name):
    monkeypatch.setattr(smolvlm, "CHOICE_WEIGHTS", {key: float(key == name) for key in smolvlm.CHOICE_WEIGHTS})


@pytest.mark.parametrize(("name", "step"), [("listed", 1), ("reversed", -1)])
def test_ensemble_returns_each_prompts_scores_in_the_order_of_the_choices(captioner, images, monkeypatch, name, step):
    select_prompt(monkeypatch, name)
    [expected] = captioner.score_choices(images[:1], ["Why?"], [CHOICES[::step]])
    [logprobs] = captioner.score_choices_by_ensemble(images[:1], ["Why?"], [CHOICES])
    assert logprobs == pytest.approx(expected[::step], abs=1e-4)


@pytest.mark.parametrize("name", smolvlm.CHOICE_WEIGHTS)
def test_ensemble_shows_the_image_to_all_prompts_but_one(captioner, images, monkeypatch, name):
    select_prompt(monkeypatch, name)
    first, second = captioner.score_choices_by_ensemble(images, ["Why?"] * 2, [CHOICES] * 2)
    assert (first == pytest.approx(second, abs=1e-5)) == (name == "without_image")


def test_ensemble_scores_more_choices_than_there_are_letters(captioner, images):
    [logprobs] = captioner.score_choices_by_ensemble(images[:1], ["Why?"], [list(map(str, range(30)))])
    assert len(logprobs) == 30
    assert np.exp(logprobs).sum() == pytest.approx(1)
