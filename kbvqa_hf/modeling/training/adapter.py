"""Adding a peft adapter and the markers' embeddings to a base model."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import set_additional_trainable_modules
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from kbvqa_hf.modeling.loading import resize_embeddings
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.processing.markers import MARKERS

MARKER_WORDS = dict(zip(MARKERS, ("Photo:", "\n-", "Objects:", "\n-", "Question:", "?\n"), strict=True))
"""The text whose mean embedding initializes each marker.

Each has several tokens: with tied embeddings, a copy of one token's row would take half of that token's probability.
"""


def get_adapted_layers(recipe: Recipe, model: PreTrainedModel) -> range:
    return range(model.config.get_text_config().num_hidden_layers)[-recipe.top_layers :]


def create_lora_config(model: PreTrainedModel, recipe: Recipe) -> LoraConfig:
    """Return the adapter that `recipe` specifies for `model`.

    Raises:
        ValueError: If `recipe.modules` names a layer that `model` lacks.
    """
    linear_layers = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and re.search(r"\.\d+\.", name)
    }
    if unknown_names := [name for name in recipe.modules if name.rpartition(".")[2] not in linear_layers]:
        raise ValueError(
            f"`modules` names {unknown_names[0]!r}, but this model's linear layers are: {', '.join(linear_layers)}."
        )
    adapted_layers = get_adapted_layers(recipe, model)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        lora_dropout=recipe.dropout,
        target_modules=list(recipe.modules or linear_layers),
        layers_to_transform=list(adapted_layers) if adapted_layers.start else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear_layers.values()),
    )


def get_lora_values(peft_config: PeftConfig) -> dict[str, Any]:
    """Return a user's `peft_config` under the recipe's keys. None means that a key does not apply."""
    modules = getattr(peft_config, "target_modules", None)
    return {
        "rank": getattr(peft_config, "r", None),
        "alpha": getattr(peft_config, "lora_alpha", None),
        "dropout": getattr(peft_config, "lora_dropout", None),
        "modules": [modules] if isinstance(modules, str) else sorted(modules or ()),
        "top_layers": 0 if getattr(peft_config, "layers_to_transform", None) is None else None,
    }


def resolve_peft_config(model: object, peft_config: PeftConfig | None, recipe: Recipe) -> PeftConfig | None:
    """Return the user's own adapter config, from `model` or `peft_config`, or None if the recipe's applies.

    Raises:
        ValueError: If two of the arguments specify different adapters, or the adapter is not a weight update.
    """
    if isinstance(model, PeftModel):
        if peft_config is not None:
            raise ValueError("`model` already has an adapter. Pass its base model, or remove `peft_config=`.")
        peft_config = model.active_peft_config
    elif getattr(model, "peft_config", None):
        raise ValueError("`model` has an adapter but is no PeftModel. Load it with peft's `is_trainable=True`.")
    if peft_config is None:
        return None
    if peft_config.is_prompt_learning:
        raise ValueError(
            f"{type(peft_config).__name__} learns a prompt. A reader's adapter changes weights, as LoRA does."
        )
    recipe_values = recipe.to_dict() | {"modules": sorted(recipe.modules)}
    for key, value in get_lora_values(peft_config).items():
        if recipe.is_specified(key) and recipe_values[key] != value:
            raise ValueError(
                f"`recipe` sets `{key}` to {recipe_values[key]!r}, which conflicts with the adapter's own "
                f"{type(peft_config).__name__}. Remove `{key}` from the recipe."
            )
    return peft_config


def add_adapter(model: PreTrainedModel, recipe: Recipe, peft_config: PeftConfig | None = None) -> PeftModel:
    """Freeze `model` and add the adapter of `peft_config`, or else of `recipe`."""
    peft_config = copy.deepcopy(peft_config) or create_lora_config(model, recipe)  # peft modifies it.
    peft_config.task_type = peft_config.task_type or "CAUSAL_LM"
    return get_peft_model(model, peft_config)


def add_marker_embeddings(model: PeftModel, tokenizer: PreTrainedTokenizerBase, initialize: bool) -> None:
    """Make the markers' embeddings a trainable part of the active adapter, in place.

    Args:
        model: The model, whose embedding matrix grows if necessary.
        tokenizer: A tokenizer that has the markers.
        initialize: Whether the embeddings start from `MARKER_WORDS`, and not from the base model's rows.

    Raises:
        ValueError: If the adapter already modifies the embeddings in a way that excludes the markers.
    """
    base_model, peft_config = model.get_base_model(), model.active_peft_config
    marker_ids, embeddings = tokenizer.convert_tokens_to_ids(list(MARKERS)), base_model.get_input_embeddings()
    trained_ids = getattr(peft_config, "trainable_token_indices", None) or ()
    if isinstance(trained_ids, dict):
        trained_ids = set.union(*map(set, trained_ids.values()))
    trains_whole_matrix = hasattr(embeddings, "modules_to_save") and max(marker_ids) < len(embeddings.weight)
    if trains_whole_matrix or set(marker_ids) <= set(trained_ids):
        return
    if not hasattr(peft_config, "trainable_token_indices") or not all(
        isinstance(layer, nn.Embedding | nn.Linear) for layer in (embeddings, base_model.get_output_embeddings())
    ):
        raise ValueError(
            "The markers' embeddings cannot be added to this adapter. Use a LoraConfig that leaves the embeddings and "
            "the output layer alone, or add the markers yourself and list them in `trainable_token_indices`."
        )
    resize_embeddings(base_model, len(tokenizer))
    embedding_matrix = base_model.get_input_embeddings().weight.requires_grad_(False)
    base_model.get_output_embeddings().requires_grad_(False)
    peft_config.trainable_token_indices = marker_ids
    set_additional_trainable_modules(base_model, peft_config, base_model.config.to_dict(), model.active_adapter)
    if initialize:
        word_ids = tokenizer(list(MARKER_WORDS.values()), add_special_tokens=False)["input_ids"]
        deltas = base_model.get_input_embeddings().token_adapter.trainable_tokens_delta
        deltas[model.active_adapter].data = torch.stack([embedding_matrix[ids].float().mean(0) for ids in word_ids])


def find_token_adapters(model: nn.Module) -> list[TrainableTokensLayer]:
    return [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]


def set_tokens_frozen(token_adapters: Sequence[TrainableTokensLayer], frozen: bool) -> None:
    """Merge or unmerge trainable tokens. Merged, they need no gradient and no copy of the matrix in each pass."""
    for layer in token_adapters:
        if frozen and not layer.merged:
            layer.merge()
        elif layer.merged and not frozen:
            layer.unmerge()


def prepare_for_training(model: PeftModel) -> None:
    """Keep the trained weights in float32, and keep gradients flowing through 4-bit layers on a CPU."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in model.modules():
        # bitsandbytes would repack the weights at the first evaluation, after which no gradient passes them.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


@contextmanager
def disable_input_casts(model: nn.Module) -> Iterator[None]:
    """Stop peft from copying each adapted layer's input to float32, only for autocast to copy it back.

    peft's own `disable_input_dtype_casting` fails on a model with trainable tokens.
    """
    layers = [module for module in model.modules() if getattr(module, "cast_input_dtype_enabled", False)]
    for layer in layers:
        layer.cast_input_dtype_enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.cast_input_dtype_enabled = True
