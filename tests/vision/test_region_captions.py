import torch

from kbvqa_hf import KBVQAProcessor
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision.region_captions import compute_attention, select_regions


def test_select_regions_enlarges_the_heaviest_window_first():
    weights = torch.zeros(4, 4)
    weights[:2, 2:], weights[2:, :2] = 1.0, 0.9
    first, second = select_regions(weights, 2)
    assert first.reshape(4, 4).tolist() == [[2, 2, 3, 3]] * 2 + [[6, 6, 7, 7]] * 2
    assert set(second.tolist()) == {8, 9, 12, 13}


def test_compute_attention_depends_on_the_question_and_restores_the_model(tiny_components, noise_images):
    extractor = KBVQAProcessor(**tiny_components, guided_captions=1).extractor
    captioner = extractor.get_captioner()
    (image,) = captioner.encode_images([load_image(noise_images[0])], extractor.config)
    first, second = (compute_attention(captioner, image, question) for question in ("Which color?", "What animal?"))
    assert first.shape == (4, 4)
    assert not torch.allclose(first, second)
    assert captioner.model.config.text_config._attn_implementation == "sdpa"
