"""Embeddings on disk, keyed by a digest of their content."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

import numpy as np
from huggingface_hub import constants
from tqdm.auto import tqdm

from kbvqa_hf.utils.cache import SQLiteCache
from kbvqa_hf.utils.files import compute_digest

BATCH_SIZE = 32


def embed_cached(
    model_key: object, keys: Sequence[str], embed: Callable[[Sequence[int]], np.ndarray], unit: str = "text"
) -> np.ndarray:
    """Return an embedding for each of `keys`, which must not be empty.

    The cache holds digests of the keys, never the keys. An interrupted run keeps the batches that it finished.

    Args:
        model_key: JSON values that identify the model's weights and precision.
        keys: The content of each item, or a digest of it.
        embed: Returns the embeddings of the items at some indices, shortest keys first.
        unit: What the progress bar counts.
    """
    digests = [hashlib.sha256(key.encode()).digest() for key in keys]
    path = Path(constants.HF_ASSETS_CACHE, "kbvqa_hf", "vectors", f"{compute_digest(model_key)}.sqlite")
    with closing(SQLiteCache(path, "vectors", "vector")) as cache:
        stored: dict = cache.get_many(dict.fromkeys(digests))
        missing = {digest: index for index, digest in enumerate(digests) if digest not in stored}
        with tqdm(desc="Indexing", total=len(missing), unit=unit, delay=3, disable=None) as progress:
            for batch in batched(
                sorted(missing.values(), key=lambda index: len(keys[index])), BATCH_SIZE, strict=False
            ):
                rows = zip(batch, embed(batch).astype("<f4"), strict=True)
                new_entries: dict = {digests[index]: embedding.tobytes() for index, embedding in rows}
                cache.put_many(new_entries)
                stored |= new_entries
                progress.update(len(batch))
    return np.frombuffer(bytearray().join(stored[digest] for digest in digests), "<f4").reshape(len(keys), -1)
