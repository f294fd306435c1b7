"""Writing an ONNX graph layer by layer, with its weights streamed to disk."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

from kbvqa_hf.runtime.compilation import GRAPH_FILE, WEIGHTS_FILE
from kbvqa_hf.runtime.heap import page_out_weights
from kbvqa_hf.runtime.quantization import InputTransform

CONTRIB = "com.microsoft"
MAX_INLINE_BYTES = 2**16
ALIGNMENT = 2**16
"""External weights are memory-mapped, and this is the coarsest granularity of any platform."""


class GraphBuilder:
    """Collects nodes. Values are referred to by name."""

    def __init__(self, weights_file: BinaryIO) -> None:
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.samples: dict[nn.Module, Tensor] = {}
        """The calibration input of each linear layer of the module that `calibrate` has open."""
        self._weights_file, self._names = weights_file, (f"v{index}" for index in count())

    def add_input(self, name: str, element_type: int = TensorProto.FLOAT) -> str:
        self.inputs[name] = element_type
        return name

    def add_output(self, value: str) -> None:
        self.outputs[value] = TensorProto.FLOAT

    def add_node(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Add a node with one output. An input that is not a name becomes a constant."""
        return self.add_multi_output_node(operator, inputs, 1, domain, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[Any], output_count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [next(self._names) for _ in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def add_linear(self, inputs: str, *layers: nn.Linear) -> list[str]:
        """Add int8 products of `layers` with their shared input, a matrix with a row for each token."""
        transform = InputTransform.fit(self.samples[layers[0]], [layer.weight for layer in layers])
        smoothed = self.add_node("Mul", self.add_node("Sub", inputs, transform.center), transform.smoothing_scale)
        blocks = self.add_node("Reshape", smoothed, [-1, len(transform.rotation)])
        rotated = self.add_node("MatMul", blocks, transform.rotation)
        rotated = self.add_node("Reshape", rotated, [-1, layers[0].in_features])
        maximum = self.add_node("ReduceMax", rotated, [1], keepdims=0)
        minimum = self.add_node("ReduceMin", rotated, [1], keepdims=0)
        magnitude = self.add_node("Max", maximum, self.add_node("Neg", minimum), np.float32(1e-12))
        scales = self.add_node("Div", magnitude, np.float32(127))
        # Unsigned activations, because x86 multiplies unsigned by signed bytes.
        zero_points = self.add_node("Expand", np.uint8(128), self.add_node("Shape", scales))
        quantized = self.add_node("QuantizeLinear", rotated, scales, zero_points, axis=0)
        row_scales, outputs = self.add_node("Unsqueeze", scales, [1]), []
        for layer in layers:
            weight = transform.quantize_weight(layer.weight, layer.bias)
            arguments = quantized, weight.values, row_scales, weight.scales, np.uint8(128)
            product = self.add_node("MatMulIntegerToFloat", *arguments, domain=CONTRIB)
            outputs.append(self.add_node("Add", product, weight.offsets))
        return outputs

    @contextmanager
    def calibrate(self, module: nn.Module) -> Iterator[Any]:
        """Yield a float32 copy of `module` with any LoRA adapter merged, which records its linear layers' inputs."""
        merged = merge_adapters(copy.deepcopy(module).float())
        page_out_weights(module)
        with ExitStack() as hooks:
            hooks.callback(self.samples.clear)
            for layer in merged.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(self._record_sample))
            yield merged

    def _record_sample(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.samples[layer] = args[0]

    def _add_constant(self, value: Any) -> str:
        array = value.detach().contiguous().numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = next(self._names)
        if array.nbytes <= MAX_INLINE_BYTES:
            self.constants.append(numpy_helper.from_array(array, name))
            return name
        offset = self._weights_file.seek(-self._weights_file.tell() % ALIGNMENT, 1)
        self._weights_file.write(array.data)
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=element_type, data_location=TensorProto.EXTERNAL)
        for key, entry in {"location": WEIGHTS_FILE, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
        self.constants.append(tensor)
        return name


def merge_adapters(module: nn.Module) -> nn.Module:
    """Merge peft's layers in `module` into their base layers, in place, and return the plain module."""
    while hasattr(module, "token_adapter") or hasattr(module, "get_base_layer"):
        adapter = getattr(module, "token_adapter", module)
        adapter.merge()
        module = adapter.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, merge_adapters(child))
    return module


@contextmanager
def write_graph(directory: Path) -> Iterator[GraphBuilder]:
    """Yield a builder, and write its graph to `directory` when the block ends."""

    def describe_values(types: Mapping[str, int]) -> list[Any]:
        return [helper.make_tensor_value_info(name, element_type, None) for name, element_type in types.items()]

    with (directory / WEIGHTS_FILE).open("wb") as weights_file, torch.no_grad():
        builder = GraphBuilder(weights_file)
        yield builder
    inputs, outputs = describe_values(builder.inputs), describe_values(builder.outputs)
    graph = helper.make_graph(builder.nodes, "kbvqa", inputs, outputs, builder.constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    (directory / GRAPH_FILE).write_bytes(model.SerializeToString())
