"""Int8 ONNX graphs of the two architectures that run on ONNX Runtime: Llama and the SigLIP-style encoder.

Each layer is converted to float32, calibrated and quantized alone, so memory holds one layer at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from onnx import TensorProto
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from kbvqa_hf.runtime.compilation import EMBEDDINGS_FILE
from kbvqa_hf.runtime.onnx_graph import CONTRIB, GraphBuilder, write_graph


def write_encoder_graph(directory: Path, layers: Sequence[nn.Module], sample: Tensor) -> None:
    """Write pre-norm encoder `layers`, as a function of `hidden_states` of (batch, tokens, width)."""
    with write_graph(directory) as graph:
        inputs = graph.add_input("hidden_states")
        shape, hidden = graph.add_node("Shape", inputs), graph.add_node("Reshape", inputs, [-1, sample.shape[-1]])

        def normalize(values: str, norm: nn.LayerNorm) -> str:
            return graph.add_node("LayerNormalization", values, norm.weight, norm.bias, epsilon=norm.eps)

        for stored_layer in _show_progress(layers):
            with graph.calibrate(stored_layer) as layer:
                sample, attention, mlp = layer(sample, None), layer.self_attn, layer.mlp
                projections = attention.q_proj, attention.k_proj, attention.v_proj
                projected = graph.add_linear(normalize(hidden, layer.layer_norm1), *projections)
                batched = [graph.add_node("Reshape", values, shape) for values in projected]
                attended = graph.add_node(
                    "MultiHeadAttention", *batched, domain=CONTRIB, num_heads=attention.num_heads
                )
                attended = graph.add_node("Reshape", attended, [-1, sample.shape[-1]])
                hidden = graph.add_node("Add", hidden, *graph.add_linear(attended, attention.out_proj))
                expanded = graph.add_linear(normalize(hidden, layer.layer_norm2), mlp.fc1)
                activated = graph.add_node("FastGelu", *expanded, domain=CONTRIB)
                hidden = graph.add_node("Add", hidden, *graph.add_linear(activated, mlp.fc2))
        graph.add_output(graph.add_node("Reshape", hidden, shape))


def write_llama_graph(directory: Path, model: PreTrainedModel, create_sample: Callable[[Tensor], Tensor]) -> None:
    """Write one packed step of `model`'s language model, and its token embeddings.

    Args:
        directory: Where the files are written.
        model: A model whose decoder is a Llama, with or without a LoRA adapter.
        create_sample: Returns the embeddings of a calibration sequence, given the table of token embeddings.
    """
    decoder = model.get_decoder()
    with write_graph(directory) as graph:
        with graph.calibrate(model.get_input_embeddings()) as embedding:
            sample = create_sample(embedding.weight)[None]
            save_file({"weight": embedding.weight.to(decoder.norm.weight.dtype)}, directory / EMBEDDINGS_FILE)
        del embedding
        rotary = decoder.rotary_emb(sample, torch.arange(sample.shape[1])[None])
        writer = LlamaWriter(graph, decoder)
        for stored_layer in _show_progress(decoder.layers):
            with graph.calibrate(stored_layer) as layer:
                sample = layer(sample, position_embeddings=rotary)
                writer.add_layer(layer, is_last=stored_layer is decoder.layers[-1])
        with graph.calibrate(model.get_output_embeddings()) as head:
            graph.samples[head] = decoder.norm(sample).float()
            hidden = writer.normalize(writer.hidden, decoder.norm)
            for output in (*graph.add_linear(hidden, head), hidden, graph.add_node("Concat", *writer.new_kv, axis=0)):
                graph.add_output(output)


class LlamaWriter:
    """Adds Llama layers. Keys and values are (slots, heads, head size), as `PackedBackend.step` stores them."""

    def __init__(self, graph: GraphBuilder, decoder: PreTrainedModel) -> None:
        self.graph, self.config = graph, decoder.config
        self.hidden, self.mask = graph.add_input("embeddings"), graph.add_input("mask")
        self.output_indices = graph.add_input("output_indices", TensorProto.INT64)
        self.split_sizes = graph.add_input("split_sizes", TensorProto.INT64)
        angles = graph.add_node("Mul", graph.add_input("positions"), decoder.rotary_emb.inv_freq.float())
        self.cos, self.sin = graph.add_node("Cos", angles), graph.add_node("Sin", angles)
        self.new_kv: list[str] = []

    def normalize(self, values: str, norm: Any) -> str:
        return self.graph.add_node("RMSNormalization", values, norm.weight.float(), epsilon=norm.variance_epsilon)

    def add_layer(self, layer: Any, is_last: bool) -> None:
        graph, attention, mlp = self.graph, layer.self_attn, layer.mlp
        normalized = self.normalize(self.hidden, layer.input_layernorm)
        attended = self._attend(*graph.add_linear(normalized, attention.q_proj, attention.k_proj, attention.v_proj))
        if is_last:  # Only the outputs need the rest of the last layer.
            self.hidden = graph.add_node("Gather", self.hidden, self.output_indices)
            attended = graph.add_node("Gather", attended, self.output_indices)
        hidden = graph.add_node("Add", self.hidden, *graph.add_linear(attended, attention.o_proj))
        gate, up = graph.add_linear(self.normalize(hidden, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj)
        activated = graph.add_node("Mul", graph.add_node("QuickGelu", gate, domain=CONTRIB, alpha=1.0), up)  # SiLU
        self.hidden = graph.add_node("Add", hidden, *graph.add_linear(activated, mlp.down_proj))

    def _attend(self, queries: str, keys: str, values: str) -> str:
        """Attend to the past and the new tokens separately, since concatenating them would copy the whole cache."""
        add, config = self.graph.add_node, self.config
        kv_heads, head_size = config.num_key_value_heads, config.head_dim
        group_width = config.num_attention_heads // kv_heads * head_size
        keys = add("Reshape", self._rotate(keys, kv_heads), [-1, kv_heads, head_size])
        values = add("Reshape", values, [-1, kv_heads, head_size])
        past_keys, past_values = (self.graph.add_input(f"past_{len(self.new_kv) + offset}") for offset in (0, 1))
        self.new_kv += [keys, values]
        # Heads that share their keys are stacked as more queries.
        queries = add("Reshape", self._rotate(queries, config.num_attention_heads), [-1, kv_heads, group_width])
        queries = add("Reshape", add("Transpose", queries, perm=[1, 0, 2]), [kv_heads, -1, head_size])
        scores = [
            add("FusedMatMul", queries, part, domain=CONTRIB, transBatchB=1, transB=1, alpha=head_size**-0.5)
            for part in (past_keys, keys)
        ]
        probabilities = add("Softmax", add("Add", add("Concat", *scores, axis=2), self.mask))
        weights = self.graph.add_multi_output_node("Split", [probabilities, self.split_sizes], 2, axis=2)
        parts = [
            add("FusedMatMul", part_weights, part, domain=CONTRIB, transBatchB=1)
            for part_weights, part in zip(weights, (past_values, values), strict=True)
        ]
        attended = add("Reshape", add("Add", *parts), [kv_heads, -1, group_width])
        return add("Reshape", add("Transpose", attended, perm=[1, 0, 2]), [-1, kv_heads * group_width])

    def _rotate(self, values: str, head_count: int) -> str:
        batched = self.graph.add_node("Unsqueeze", values, [0])
        return self.graph.add_node("RotaryEmbedding", batched, self.cos, self.sin, num_heads=head_count)


def _show_progress(layers: Iterable[nn.Module]) -> Iterable[nn.Module]:
    return tqdm(layers, "Quantizing", unit="layer", leave=False, disable=None)
