"""Forward passes of transformers models that the torch backends share."""

import inspect
import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from kbvqa_hf.runtime.token_tree import TokenNode


def estimate_bytes_per_token(model: PreTrainedModel) -> int:
    """Return the size of one token's keys and values, as if every layer had full attention."""
    config = model.config.get_text_config(decoder=True)
    head_count = getattr(config, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or head_count) // head_count
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize


def forward_with_hidden_states(model: PreTrainedModel, **inputs: Any) -> tuple[ModelOutput, Tensor]:
    """Return the model's output, and the hidden states that its output layer received."""
    hidden_states, thread_id = [], threading.get_ident()

    def record_input(_: nn.Module, args: tuple[Tensor]) -> None:
        if threading.get_ident() == thread_id:
            hidden_states.append(args[0])

    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        inputs.pop("logits_to_keep", None)
    with model.get_output_embeddings().register_forward_pre_hook(record_input):
        return model(**inputs), hidden_states[-1]


def prefill_root(model: PreTrainedModel, root: TokenNode, cache: Cache | None = None) -> tuple[Tensor, Tensor, Cache]:
    """Run `root.model_inputs`, and set `root.position_offset` from the positions that the model assigns.

    Returns:
        The logits and the hidden state after the last token, and the model's cache.
    """
    assert root.model_inputs is not None
    thread_id = threading.get_ident()

    def record_positions(_: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if threading.get_ident() == thread_id and (positions := kwargs.get("position_ids")) is not None:
            root.position_offset = int(positions.flatten()[-1]) + 1 - len(root.tokens)

    with model.get_decoder().register_forward_pre_hook(record_positions, with_kwargs=True):
        output, hidden_states = forward_with_hidden_states(
            model, **root.model_inputs, cache=cache, use_cache=True, logits_to_keep=1
        )
    return output.logits[0, -1:], hidden_states[0, -1:], output.cache
