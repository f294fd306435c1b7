import pytest
import torch

from kbvqa_hf.retrieval.reranker import Reranker
from tests import default_models, tiny_models


def test_reranker_scores_each_text_as_if_alone(tmp_path):
    torch.manual_seed(0)
    reranker = Reranker(tiny_models.save(tmp_path, *default_models.create_reranker()), "cpu")
    texts = ["word " * 1000, "cat", "a longer text [SEP]", *"abcdefgh"]
    expected = [reranker.score_texts("who?", [text])[0] for text in texts]
    assert reranker.score_texts("who?", texts) == pytest.approx(expected, abs=1e-6)


def test_reranker_rejects_a_model_that_is_no_cross_encoder(tmp_path):
    with pytest.raises(ValueError, match="`reranker=` must be a cross-encoder"):
        Reranker(tiny_models.save(tmp_path, *default_models.create_text_encoder()), "cpu")
