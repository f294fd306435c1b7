"""Loading the model that is fine-tuned, and creating its processor."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from kbvqa_hf.modeling.loading import validate_language_model
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.processing.markers import has_markers
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.processing.prompts import PromptBuilder
from kbvqa_hf.runtime.weights import create_quantization_config, load_weights
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions, find_optional_file

logger = logging.getLogger(__name__)

MINIMAL_PROMPT_SETTINGS = {"instruction": "", "builtin_examples": False}
"""A fine-tuned reader needs neither, and each omitted token saves time."""


def load_base_config(model_id: str, hub_options: HubOptions = DEFAULT_HUB_OPTIONS) -> PreTrainedConfig:
    """Return the config of `model_id`, or raise a ValueError if it is an adapter or not a causal language model."""
    hub_kwargs = hub_options.get_kwargs(model_id)
    if find_optional_file(model_id, "adapter_config.json", **hub_kwargs):
        raise ValueError(f"{model_id} is an adapter. Train from its base model, which its adapter_config.json names.")
    config = AutoConfig.from_pretrained(model_id, trust_remote_code=False, **hub_kwargs)
    validate_language_model(config, model_id)
    return config


def load_base_tokenizer(model_id: str, hub_options: HubOptions) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(model_id, trust_remote_code=False, **hub_options.get_kwargs(model_id))


def load_base_model(recipe: Recipe, device_config: DeviceConfig, hub_options: HubOptions) -> PreTrainedModel:
    return load_weights(
        AutoModelForCausalLM,
        recipe.model,
        device_config,
        quantization_config=create_quantization_config(recipe.bits, device_config),
        trust_remote_code=False,
        **hub_options.get_kwargs(recipe.model),
    )


def get_stored_dtype(config: PreTrainedConfig) -> torch.dtype:
    return config.dtype or torch.float32


def apply_model(recipe: Recipe, model: str | Path | nn.Module | None) -> Recipe:
    """Return `recipe` with the name of `model`, and with its quantization if it is loaded.

    Raises:
        ValueError: If a loaded `model` has no name, or its quantization differs from `recipe.bits`.
    """
    if not isinstance(model, nn.Module):
        return replace(recipe, model=str(model or recipe.model))
    if not (model.name_or_path or recipe.is_specified("model")):
        raise ValueError(
            "A checkpoint refers to its base model by name. Save `model`, and load it with `from_pretrained`."
        )
    bits = get_loaded_bits(model)
    if recipe.bits not in (None, bits):
        raise ValueError(f"`recipe` sets `bits` to {recipe.bits}, but `model` is not loaded that way. Pass its id.")
    return replace(recipe, model=model.name_or_path or recipe.model, bits=bits)


def get_loaded_bits(model: PreTrainedModel) -> Literal[4, 8] | None:
    """Return the `bits` that would load a model with the bitsandbytes quantization of `model`."""
    if getattr(model, "is_loaded_in_8bit", False):
        return 8
    if not getattr(model, "is_loaded_in_4bit", False):
        return None
    if model.config.quantization_config.bnb_4bit_quant_type == "nf4":
        return 4
    logger.warning(
        '`model` is quantized as FP4, so its checkpoint reloads unquantized. Use bnb_4bit_quant_type="nf4".'
    )
    return None


def has_pretrained_markers(model_id: str, hub_options: HubOptions) -> bool:
    """Return whether the base model's own tokenizer has the markers, so that their embeddings are already trained."""
    if not find_optional_file(model_id, "tokenizer_config.json", **hub_options.get_kwargs(model_id)):
        return False
    return has_markers(load_base_tokenizer(model_id, hub_options))


def create_training_processor(
    recipe: Recipe,
    config: PreTrainedConfig,
    processing_class: KBVQAProcessor | PreTrainedTokenizerBase | None = None,
    vision_settings: Mapping[str, Any] | None = None,
    hub_options: HubOptions = DEFAULT_HUB_OPTIONS,
) -> KBVQAProcessor:
    """Return the processor that the checkpoint will hold.

    Args:
        recipe: Its `settings` override those of `processing_class`, of `recipe.processor`, or else the defaults.
        config: The base model's config.
        processing_class: The user's processor or tokenizer. By default, the base model's tokenizer.
        vision_settings: The settings that the dataset was built with, for a processor that has none of its own.
        hub_options: The download options.

    Raises:
        TypeError: If `processing_class` is of another type.
    """
    settings = {**recipe.settings, "reader": recipe.model, "reader_bits": recipe.bits}
    settings["calibration"] = {}  # A calibration describes the reader that it was fitted on.
    if isinstance(processing_class, KBVQAProcessor):
        processor = processing_class
    elif processing_class is None or isinstance(processing_class, PreTrainedTokenizerBase):
        tokenizer = processing_class or load_base_tokenizer(recipe.model, hub_options)
        if recipe.processor:
            hub_kwargs = hub_options.get_kwargs(recipe.processor)
            processor = KBVQAProcessor.from_pretrained(recipe.processor, tokenizer=tokenizer, **hub_kwargs)
        else:
            processor = KBVQAProcessor(tokenizer, **{**(vision_settings or {}), **MINIMAL_PROMPT_SETTINGS})
    else:
        raise TypeError(
            f"`processing_class` must be a KBVQAProcessor or a tokenizer, not {type(processing_class).__name__}."
        )
    processor = processor.replace(**settings)
    if processor.settings.markers:
        processor.add_markers()
    context_length = getattr(config.get_text_config(), "max_position_embeddings", None)
    processor.prompt_builder = PromptBuilder(processor.settings, processor.tokenizer, context_length)
    return processor
