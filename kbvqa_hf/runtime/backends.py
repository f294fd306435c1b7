"""Selection of the fastest torch backend that reproduces a model's plain forward pass."""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kbvqa_hf.runtime.decoder import Backend
from kbvqa_hf.runtime.packed import TorchPackedBackend, supports_tree_attention
from kbvqa_hf.runtime.token_tree import TokenNode
from kbvqa_hf.runtime.unpacked import CachedBackend, UncachedBackend

logger = logging.getLogger(__name__)

MAX_ERROR_IN_FLOAT32 = 0.002
MAX_ERROR_IN_LOW_PRECISION = 0.15
"""Both are relative to the difference between the logits of unrelated branches."""


@torch.no_grad()
def select_backend(model: PreTrainedModel, root: TokenNode | None = None) -> Backend:
    """Return the first of the packed, cached and uncached backends that agrees with the uncached one.

    Args:
        model: A causal language model or a vision-language model.
        root: A prefix like those that the model will be given. By default, a few tokens of text.
    """
    reference, (root, tokens) = UncachedBackend(model), _create_test_root(model, root)
    # The paths of `_compute_test_logits`, in as few passes as possible.
    paths = [TokenNode(tokens[:6], root), TokenNode([*tokens[:3], *tokens[6:]], root, output_count=2)]
    expected = _center(reference.forward(paths)[0][[0, 1, 2, 0]])
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    tolerance = MAX_ERROR_IN_FLOAT32 if is_exact else MAX_ERROR_IN_LOW_PRECISION
    max_error = tolerance * (expected - expected.roll(1, 0)).norm() + 1e-5 * expected.norm()
    backend_classes: list[type[TorchPackedBackend | CachedBackend]] = [TorchPackedBackend, CachedBackend]
    for backend_class in backend_classes[0 if supports_tree_attention(model) else 1 :]:
        try:
            backend = backend_class(model)
            error = (_compute_test_logits(backend, replace(root), tokens) - expected).norm()
        except torch.OutOfMemoryError:
            raise
        except Exception as exception:  # An architecture that lacks what a backend needs can fail in any way.
            logger.info("%s cannot run %s: %r", backend_class.__name__, type(model).__name__, exception)
            continue
        if error <= max_error:
            return backend
        logger.info("%s gives other logits than %s.", backend_class.__name__, type(model).__name__)
    logger.warning(
        "%s gives other logits with a KV cache than without, so it runs without one. That is many times slower.",
        type(model).__name__,
    )
    return reference


def _create_test_root(model: PreTrainedModel, root: TokenNode | None) -> tuple[TokenNode, list[int]]:
    """Return a persistent copy of `root`, and nine tokens of text to continue it with."""
    vocabulary_size = model.config.get_text_config().vocab_size
    tokens = [(vocabulary_size // 8 + offset) % vocabulary_size for offset in range(9)]
    return replace(root or TokenNode(tokens[:2:-1]), is_persistent=True, kv_cache=None), tokens


def _compute_test_logits(backend: Backend, root: TokenNode, tokens: list[int]) -> Tensor:
    """Run a tree that has branches of unequal lengths, a later step, and a prefix from an earlier session."""
    prompt = TokenNode(tokens[:3], root)
    branches = [TokenNode(tokens[3:6], prompt), TokenNode(tokens[6:8], prompt)]
    session = backend.create_session()
    outputs = [
        session.forward(branches),
        session.forward([TokenNode(tokens[8:], branches[1])]),
        backend.create_session().forward([TokenNode(tokens[:6], root)]),
    ]
    return _center(torch.cat([logits for logits, _ in outputs]))


def _center(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(-1, keepdim=True)
