import os
import tempfile

import numpy as np
import pytest
from PIL import Image

# Set before huggingface_hub is imported, so that tiny models' graphs and embeddings stay out of the user's cache.
ASSETS = tempfile.TemporaryDirectory(prefix="kbvqa-tests-", ignore_cleanup_errors=True)
os.environ.setdefault("HF_ASSETS_CACHE", ASSETS.name)
os.environ.setdefault("HF_DATASETS_CACHE", f"{ASSETS.name}/datasets")
# huggingface_hub passes this to a socket timeout, which overflows for a huge value.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


@pytest.fixture(scope="session")
def tiny_reader(tmp_path_factory):
    """The directory of a tiny random Llama."""
    from tests import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("reader"), *tiny_models.create_reader())


@pytest.fixture(scope="session")
def tiny_captioner(tmp_path_factory):
    """The directory of a tiny random model of SmolVLM's class."""
    from tests import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("captioner"), *tiny_models.create_captioner())


@pytest.fixture(scope="session")
def tiny_blip(tmp_path_factory):
    """The directories of a tiny random BLIP captioner and of its image-text matching model."""
    from tests import tiny_models

    heads = ("BlipForConditionalGeneration", "BlipForImageTextRetrieval")
    return [tiny_models.save(tmp_path_factory.mktemp("blip"), *tiny_models.create_blip(head)) for head in heads]


@pytest.fixture(scope="session")
def tiny_detector(tmp_path_factory):
    """The directory of a tiny random DETR. It finds objects only with `detector_threshold=0`."""
    from tests import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("detector"), *tiny_models.create_detector())


@pytest.fixture(scope="session")
def tiny_components(tiny_captioner):
    """Keywords for `KBVQAProcessor` or `pipeline`. float32 keeps results exact, and skips compiling."""
    return {
        "captioner": tiny_captioner,
        "detector": None,
        "ocr": False,
        "caption_max_tokens": 6,
        "candidates": 4,
        "dtype": "float32",
    }


@pytest.fixture(scope="session")
def tiny_flags(tiny_captioner):
    """The same, for the command line. Commands that answer also need `--model`."""
    settings = ["--set", "caption_max_tokens=6", "--set", "candidates=4"]
    return ["--captioner", tiny_captioner, "--detector", "none", "--no-ocr", "--dtype", "float32", *settings]


@pytest.fixture(scope="session")
def vqa(tiny_reader, tiny_components):
    from kbvqa_hf import pipeline

    return pipeline("kb-vqa", model=tiny_reader, **tiny_components)


@pytest.fixture(scope="session")
def noise_images():
    random = np.random.default_rng(0)
    blocks = [random.integers(0, 256, (4, 5, 3), dtype=np.uint8) for _ in range(4)]
    return [Image.fromarray(block).resize((80 + 10 * index, 64)) for index, block in enumerate(blocks)]
