"""Sentence embeddings, for passage retrieval and few-shot example selection."""

import threading
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from kbvqa_hf.runtime.weights import load_model
from kbvqa_hf.utils.devices import DeviceLike, resolve_device
from kbvqa_hf.utils.embedding_cache import BATCH_SIZE, embed_cached
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions, get_revision

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class TextEncoder:
    """Unit vectors from the mean of an encoder's last hidden states, as sentence-transformers trains them."""

    def __init__(
        self, model_id: str = DEFAULT_TEXT_ENCODER, device: DeviceLike = None, hub: HubOptions = DEFAULT_HUB_OPTIONS
    ) -> None:
        self.model_id = str(model_id)
        hub_kwargs = hub.get_kwargs(self.model_id)
        self.tokenizer = AutoTokenizer.from_pretrained(model_id, split_special_tokens=True, **hub_kwargs)
        self.model = load_model(AutoModel, model_id, dtype=torch.float32, **hub_kwargs).to(resolve_device(device))
        self._cache_key = [self.model_id, get_revision(self.model_id, **hub_kwargs)]
        self._tokenizer_lock = threading.Lock()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return a row for each text. Nothing is stored."""
        embeddings = np.empty((len(texts), self.model.config.hidden_size), np.float32)
        for batch in batched(sorted(range(len(texts)), key=lambda index: len(texts[index])), BATCH_SIZE, strict=False):
            embeddings[list(batch)] = self._embed_batch([texts[index] for index in batch])
        return embeddings

    def embed_cached(self, texts: Sequence[str]) -> np.ndarray:
        """Return the same as `embed`, through the cache on disk."""
        if not texts:
            return self.embed(texts)
        return embed_cached(self._cache_key, texts, lambda indices: self.embed([texts[index] for index in indices]))

    @torch.inference_mode()
    def _embed_batch(self, texts: list[str]) -> np.ndarray:
        with self._tokenizer_lock:  # Padding and truncation are state of the tokenizer.
            inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        inputs = inputs.to(self.model.device)
        hidden_states = self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(hidden_states.sum(dim=1)).cpu().numpy()
