"""Estimating a run's memory from the model's config, and selecting the fastest configuration that fits."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import psutil
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from kbvqa_hf.modeling.training.adapter import add_adapter, get_adapted_layers
from kbvqa_hf.modeling.training.base_model import get_stored_dtype
from kbvqa_hf.modeling.training.encoding import TokenizedExample
from kbvqa_hf.modeling.training.int8 import find_projections, should_use_int8
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.devices import DeviceConfig

BYTES_PER_GB = 1e9
WEIGHT_OVERHEAD = 1.2
BYTES_PER_TRAINABLE_PARAMETER = 16
"""The weight, its gradient and Adam's two moments, in float32."""
CPU_TOKENS_PER_PASS = 384
ACCELERATOR_TOKENS_PER_PASS = 2048
"""A longer pass has more efficient matrix products, but spends more on masked pairs of tokens."""


@dataclass(frozen=True)
class MemoryPlan:
    tokens_per_pass: int
    activation_checkpointing: bool
    int8: bool
    """Whether the frozen projections run as int8 products."""
    required_gb: float
    available_gb: float
    frozen_parameter_count: int
    trainable_parameter_count: int
    """Without the markers' embeddings."""

    def __str__(self) -> str:
        options = {"int8 products": self.int8, "activation checkpointing": self.activation_checkpointing}
        suffix = "".join(f", with {name}" for name, is_enabled in options.items() if is_enabled)
        return (
            f"Parameters: {self.frozen_parameter_count:,} frozen, {self.trainable_parameter_count:,} trainable. "
            f"Tokens per pass: {self.tokens_per_pass:,}{suffix}. "
            f"Memory: about {self.required_gb:.1f} of {self.available_gb:.1f} GB."
        )


def get_available_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / BYTES_PER_GB
    return psutil.virtual_memory().available / BYTES_PER_GB / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def plan_memory(
    recipe: Recipe,
    config: PreTrainedConfig,
    device_config: DeviceConfig,
    examples: Sequence[TokenizedExample],
    markers: bool = False,
    is_loaded: bool = False,
) -> MemoryPlan:
    """Return the fastest configuration that fits `recipe.memory_gb`, or else the free memory. Loads no weights.

    Args:
        recipe: The adapter, the quantization and the memory budget.
        config: The base model's config.
        device_config: The device, and the dtype of the activations.
        examples: The training examples, of which the largest must fit in one pass.
        markers: Whether the prompt has markers, whose gradient passes through every layer.
        is_loaded: Whether the base model is already in memory.

    Raises:
        MemoryError: If no configuration fits.
        ValueError: If `recipe.dtype` is "int8" and the model or device does not support that.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
        frozen_count, projections = model.num_parameters(), find_projections(model)
        trainable_count = add_adapter(model, recipe).get_nb_trainable_parameters()[0]
    text_config, item_size = config.get_text_config(), device_config.dtype.itemsize
    layer_count, hidden_size = text_config.num_hidden_layers, text_config.hidden_size
    trains_markers = markers and recipe.marker_steps != 0
    backward_layer_count = layer_count if trains_markers else len(get_adapted_layers(recipe, model))

    weight_bytes = {}  # By whether the projections run in int8, in order of preference.
    if should_use_int8(recipe, config, device_config) and projections:
        projection_count = sum(layer.weight.numel() for layer in projections.values())
        stored_bytes = projection_count * get_stored_dtype(config).itemsize + (frozen_count - projection_count) * 4
        int8_bytes = projection_count * (1 + backward_layer_count / layer_count)  # The backward pass has its own copy.
        weight_bytes[True] = int8_bytes + (0 if is_loaded else stored_bytes)
    if recipe.dtype != "int8":
        parameter_size = recipe.bits / 8 if recipe.bits else item_size
        weight_bytes[False] = 0 if is_loaded else frozen_count * parameter_size * WEIGHT_OVERHEAD
    elif not projections:
        raise ValueError(f'A `dtype` of "int8" does not support {config.model_type} models. Set it to "auto".')

    intermediate_size = getattr(text_config, "intermediate_size", None)
    if not isinstance(intermediate_size, int):
        intermediate_size = 4 * hidden_size
    layer_bytes = (16 * hidden_size + 5 * intermediate_size) * item_size
    token_bytes = {
        False: backward_layer_count * layer_bytes,
        True: layer_bytes + layer_count * hidden_size * item_size,
    }
    largest_example = max((example.token_count for example in examples), default=1)
    available_gb = recipe.memory_gb or get_available_gb(device_config.device)
    default_tokens = CPU_TOKENS_PER_PASS if device_config.device.type == "cpu" else ACCELERATOR_TOKENS_PER_PASS
    pass_sizes = [max((recipe.tokens_per_pass or default_tokens) // divisor, 1) for divisor in (1, 2, 4, 8)]
    estimates = []
    for int8, checkpointing, tokens in product(weight_bytes, (False, True), pass_sizes):
        activation_bytes = token_bytes[checkpointing] * max(tokens, largest_example)
        optimizer_bytes = trainable_count * BYTES_PER_TRAINABLE_PARAMETER
        estimates.append((weight_bytes[int8] + optimizer_bytes + activation_bytes) / BYTES_PER_GB)
        if estimates[-1] <= available_gb:
            return MemoryPlan(tokens, checkpointing, int8, estimates[-1], available_gb, frozen_count, trainable_count)
    remedy = "a smaller model" if recipe.bits == 4 else "a smaller model or `bits=4`"
    raise MemoryError(
        f"Training {recipe.model} needs about {min(estimates):.1f} GB, and {device_config.device} has "
        f"{available_gb:.1f} GB for it. Choose {remedy}, or raise `memory_gb` to try anyway."
    )
