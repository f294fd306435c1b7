"""Llama-style language models and SigLIP-style encoders that run as int8 graphs on a CPU."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kbvqa_hf.runtime.compilation import EMBEDDINGS_FILE, CompiledGraph, GraphId
from kbvqa_hf.runtime.packed import PackedBackend

MASKED_SCORE = np.float32(-1e30)


def can_compile_decoder(config: PreTrainedConfig) -> bool:
    config = config.get_text_config()
    return (
        config.model_type == "llama"
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in ("default", "llama3", "linear")
    )


def can_compile_encoder(config: PreTrainedConfig) -> bool:
    """Return whether the layers of an Idefics3, SmolVLM or SigLIP encoder have the activation of the graph."""
    return config.hidden_act == "gelu_pytorch_tanh"


class CompiledEncoder:
    """A replacement for encoder `layers`. `create_sample` returns a calibration input, and is rarely called."""

    def __init__(self, graph_id: GraphId, layers: Sequence[nn.Module], create_sample: Callable[[], Tensor]) -> None:
        def write(directory: Path) -> None:
            from kbvqa_hf.runtime.graph_writers import write_encoder_graph

            write_encoder_graph(directory, layers, create_sample())

        self._graph = CompiledGraph(graph_id, write)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self._graph.run({"hidden_states": hidden_states.contiguous().numpy()})[0]


class CompiledBackend(PackedBackend):
    """A Llama-style language model.

    Args:
        graph_id: Identifies the weights.
        config: The model's config.
        load_model: Returns the torch model. It is called only to compile.
        create_sample: Returns the embeddings of a calibration sequence, given the table of token embeddings.
    """

    def __init__(
        self,
        graph_id: GraphId,
        config: PreTrainedConfig,
        load_model: Callable[[], PreTrainedModel],
        create_sample: Callable[[Tensor], Tensor],
    ) -> None:
        def write(directory: Path) -> None:
            from kbvqa_hf.runtime.graph_writers import write_llama_graph

            write_llama_graph(directory, load_model(), create_sample)

        config = config.get_text_config()
        self.device, self.kv_dtype = torch.device("cpu"), torch.float32
        self.kv_shape = 2 * config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        self.bytes_per_token = math.prod(self.kv_shape) * self.kv_dtype.itemsize
        self._group_size = config.num_attention_heads // config.num_key_value_heads
        self._graph = CompiledGraph(graph_id, write)
        with safe_open(self._graph.directory / EMBEDDINGS_FILE, "pt") as file:
            self._embeddings = file.get_tensor("weight")

    def embed(self, token_ids: Sequence[int] | Tensor) -> Tensor:
        return self._embeddings[torch.as_tensor(token_ids)].float()

    def step(
        self, inputs: Tensor, positions: Tensor, mask: np.ndarray, output_indices: list[int], kv_cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        token_count = len(inputs)
        past = kv_cache[:, :-token_count].numpy()
        if not past.size:  # The graph's products need a past of at least one slot.
            past, mask = np.zeros((len(past), 1, *past.shape[2:]), np.float32), np.pad(mask, ((0, 0), (1, 0)))
        graph_inputs = {
            "embeddings": (inputs if inputs.is_floating_point() else self.embed(inputs)).numpy(),
            "positions": positions[None, -token_count:, None].float().numpy(),
            "mask": np.where(mask, np.float32(0), MASKED_SCORE).repeat(self._group_size, axis=0),
            "output_indices": np.array(output_indices, np.int64),
            "split_sizes": np.array([past.shape[1], token_count], np.int64),
            **{f"past_{index}": entries for index, entries in enumerate(past)},
        }
        logits, hidden_states, new_entries = self._graph.run(graph_inputs)
        kv_cache.numpy()[:, -token_count:] = new_entries.numpy().reshape(len(past), token_count, *past.shape[2:])
        return logits, hidden_states
