"""A cross-encoder that scores texts against a question."""

import threading
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from kbvqa_hf.runtime.weights import load_model
from kbvqa_hf.utils.devices import DeviceLike, resolve_device
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions

BATCH_SIZE = 8
MAX_TOKENS = 256


class Reranker:
    """A sequence classifier with one output, as sentence-transformers' `CrossEncoder` trains them.

    Raises:
        ValueError: If `model_id` is another kind of model.
    """

    def __init__(self, model_id: str, device: DeviceLike = None, hub: HubOptions = DEFAULT_HUB_OPTIONS) -> None:
        hub_kwargs = hub.get_kwargs(model_id)
        config = AutoConfig.from_pretrained(model_id, **hub_kwargs)
        if config.num_labels != 1:
            raise ValueError(
                f"`reranker=` must be a cross-encoder with one output, such as cross-encoder/ms-marco-MiniLM-L6-v2, "
                f"and {model_id} is not one."
            )
        self.tokenizer = AutoTokenizer.from_pretrained(model_id, split_special_tokens=True, **hub_kwargs)
        self.model = load_model(AutoModelForSequenceClassification, model_id, dtype=torch.float32, **hub_kwargs)
        self.model.to(resolve_device(device))
        self._tokenizer_lock = threading.Lock()

    @torch.inference_mode()
    def score_texts(self, question: str, texts: Sequence[str]) -> np.ndarray:
        """Return the relevance logit of each text."""
        logits = np.empty(len(texts), np.float32)
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
        for batch in batched(sorted(range(len(texts)), key=lambda index: len(texts[index])), BATCH_SIZE, strict=False):
            with self._tokenizer_lock:  # Padding and truncation are state of the tokenizer.
                inputs = self.tokenizer([question] * len(batch), [texts[index] for index in batch], **options)
            logits[list(batch)] = self.model(**inputs.to(self.model.device)).logits[:, 0].cpu().numpy()
        return logits
