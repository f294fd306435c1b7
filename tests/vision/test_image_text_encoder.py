import numpy as np
import pytest
import torch
from PIL import Image

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder
from tests import default_models, tiny_models

TEXTS = ["a cat", "Granny Smith", "oat milk", "a red bus on a street", "tennis"]


def compare_with_torch(model_id, images):
    """Return the lowest cosine between the int8 and the float32 embeddings of an image or a text."""
    encoders = [ImageTextEncoder(model_id, "cpu", compiled=compiled) for compiled in (True, False)]
    compiled, expected = (np.concatenate([item.embed_images(images), item.embed(TEXTS)]) for item in encoders)
    assert not np.array_equal(compiled, expected)
    return (compiled * expected).sum(axis=1).min()


def test_compiled_encoder_matches_torch(tmp_path, noise_images):
    torch.manual_seed(0)
    directory = tiny_models.save(tmp_path, *default_models.create_image_text_encoder(layer_count=4))
    assert compare_with_torch(directory, noise_images) > 0.995


@pytest.mark.real_models
def test_compiled_default_encoder_matches_torch_despite_its_outliers():
    data = pytest.importorskip("skimage.data")
    images = [Image.fromarray(data.chelsea()), Image.fromarray(data.coffee())]
    assert compare_with_torch(KBVQAConfig.image_text_encoder, images) > 0.99
