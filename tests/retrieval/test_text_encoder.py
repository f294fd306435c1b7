from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kbvqa_hf.retrieval.text_encoder import TextEncoder
from kbvqa_hf.utils.embedding_cache import embed_cached
from kbvqa_hf.utils.files import compute_digest
from tests import default_models, tiny_models

TEXTS = ["a much longer text than the others", "cat", "dog [SEP]", "cat"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    return tmp_path


def create_encoder(directory, seed=0):
    torch.manual_seed(seed)
    return TextEncoder(tiny_models.save(directory, *default_models.create_text_encoder()), "cpu")


def test_embed_gives_the_unit_mean_of_an_unbatched_pass(tmp_path):
    encoder = create_encoder(tmp_path / "model")
    for text, embedding in zip(TEXTS, encoder.embed(TEXTS), strict=True):
        inputs = encoder.tokenizer(text, return_tensors="pt")
        assert inputs["input_ids"][0].tolist().count(encoder.tokenizer.sep_token_id) == 1
        mean = encoder.model(**inputs).last_hidden_state[0].mean(0).detach()
        assert embedding == pytest.approx((mean / mean.norm()).numpy(), abs=1e-5)
    assert encoder.embed([]).shape == encoder.embed_cached([]).shape == (0, 32)
    assert encoder.embed(["word " * 1000]).shape == (1, 32)


def test_embed_cached_embeds_only_new_texts(tmp_path, monkeypatch):
    first = create_encoder(tmp_path / "model").embed_cached(TEXTS)
    later = TextEncoder(str(tmp_path / "model"), "cpu")
    assert first == pytest.approx(later.embed(TEXTS), abs=1e-5)
    embedded, embed = [], later.embed
    monkeypatch.setattr(later, "embed", lambda texts: embedded.extend(texts) or embed(texts))
    assert np.array_equal(later.embed_cached(["new", *TEXTS])[1:], first)
    assert embedded == ["new"]


def test_embed_cached_separates_other_weights_at_the_same_path(tmp_path):
    create_encoder(tmp_path / "model").embed_cached(TEXTS)
    other = create_encoder(tmp_path / "model", seed=1)
    assert other.embed_cached(TEXTS) == pytest.approx(other.embed(TEXTS), abs=1e-5)


def test_embed_cached_supports_concurrent_writers():
    keys = [str(index) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(
            pool.map(lambda _: embed_cached("model", keys, lambda indices: np.array(indices)[:, None]), range(4))
        )
    assert [run[:, 0].tolist() for run in runs] == [list(range(100))] * 4


def test_embed_cached_bypasses_a_corrupt_cache_with_a_warning(cache_directory):
    directory = cache_directory / "kbvqa_hf" / "vectors"
    directory.mkdir(parents=True)
    (directory / f"{compute_digest('model')}.sqlite").write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match=r"\.sqlite is not usable"):
        assert embed_cached("model", ["a"], lambda indices: np.ones((1, 2))).tolist() == [[1, 1]]
