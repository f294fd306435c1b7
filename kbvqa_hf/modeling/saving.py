"""Writing a checkpoint: a reader or its adapter, with the processor's settings, the tokenizer and a model card."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData, RepoCard
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from transformers import PreTrainedModel
from transformers.utils import PROCESSOR_NAME

from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.utils.files import guard_overwrite, stage_files
from kbvqa_hf.utils.templates import TEMPLATE_DIRECTORY
from kbvqa_hf.utils.text_tables import format_table

CARD_NAME = "README.md"
WEIGHT_PATTERNS = ("adapter_model.*", "model*.safetensors", "pytorch_model*.bin")
MODEL_FILE_PATTERNS = (
    *WEIGHT_PATTERNS, "*.index.json", "adapter_config.json", "config.json", "generation_config.json", "tokenizer*.*",
    "chat_template.jinja", "training.json", "learning_curves.svg", "token_lengths.svg",
    "calibration.svg", "coverage.svg",
)  # fmt: skip
"""The files that describe one model's weights, and become wrong when those are replaced."""
SHADOWING_FILE_NAMES = ("adapter_config.json", "adapter_model.safetensors", "model.safetensors")
"""An earlier model's files that would load in place of a full model that is pushed over them."""


def save_checkpoint(
    model: PreTrainedModel,
    processor: KBVQAProcessor,
    directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    card: RepoCard | str | None = None,
    overwrite: bool = False,
    **model_kwargs: Any,
) -> None:
    """Write what `pipeline("kb-vqa")`, `AutoProcessor` and `AutoModelForCausalLM` load.

    Args:
        model: A peft model, of which only the adapter is saved, or a full model.
        processor: The settings and the tokenizer.
        directory: The destination, which is created if necessary.
        dtype: The precision of an adapter's weights. By default, their own.
        card: The model card. By default, one that lists the models. An existing card of the same weights stays.
        overwrite: Replace other weights or settings, together with the files that describe them.
        **model_kwargs: Arguments of a full model's `save_pretrained`, such as `max_shard_size`.

    Raises:
        FileExistsError: If `directory` holds other weights, settings or another card, and `overwrite` is False.
    """
    directory = Path(directory).expanduser()
    with stage_files(directory, PROCESSOR_NAME) as staging_directory:
        if hasattr(model, "peft_config"):
            _write_adapter(model, staging_directory, dtype)
        else:
            model.save_pretrained(staging_directory, **model_kwargs)
        processor.write_files(staging_directory)
        old_weights, new_weights = (_find_files(path, WEIGHT_PATTERNS) for path in (directory, staging_directory))
        has_same_weights = bool(old_weights) and _are_equal_weights(old_weights, new_weights)
        losses = processor.find_lost_settings(directory)
        if old_weights and not has_same_weights:
            losses.insert(0, f"another model's weights ({old_weights[0].name})")
        has_card = (directory / CARD_NAME).exists()
        if has_card and not old_weights:
            losses.append(f"its {CARD_NAME}")
        guard_overwrite(directory, losses, overwrite)
        if losses or not has_card:
            text = str(create_default_card(model, processor) if card is None else card)
            (staging_directory / CARD_NAME).write_bytes(text.encode())
        stale_patterns = MODEL_FILE_PATTERNS if not has_same_weights else ("config.json",)
        stale_files = _find_files(directory, stale_patterns) if old_weights else []
        stale_files = [path for path in stale_files if not (staging_directory / path.name).exists()]
    for path in stale_files:
        path.unlink()


def create_default_card(model: PreTrainedModel, processor: KBVQAProcessor) -> ModelCard:
    settings = processor.settings
    models = {"Reader": model.name_or_path, "Captioner": settings.captioner, "Detector": settings.detector}
    rows = [[role, Path(name).name if Path(name).exists() else name] for role, name in models.items() if name]
    metadata = ModelCardData(
        base_model=None if Path(model.name_or_path).exists() else model.name_or_path,
        library_name="peft" if hasattr(model, "peft_config") else "transformers",
        pipeline_tag="visual-question-answering",
        tags=["kb-vqa"],
    )
    components = format_table([["Component", "Model"], *rows], "markdown")
    return ModelCard.from_template(metadata, str(TEMPLATE_DIRECTORY / "pipeline_card.md"), components=components)


def _write_adapter(model: PreTrainedModel, directory: Path, dtype: torch.dtype | None) -> None:
    from peft import get_peft_model_state_dict

    name = model.active_adapters[0] if isinstance(model.active_adapters, list) else model.active_adapters()[0]
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    weights = {key: weight.to("cpu", dtype, copy=True).contiguous() for key, weight in weights.items()}
    # `save_file` would make the file unreadable to other users.
    (directory / "adapter_model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))
    model.peft_config[name].save_pretrained(directory)


def _find_files(directory: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in directory.glob(pattern)})


def _are_equal_weights(old_paths: list[Path], new_paths: list[Path]) -> bool:
    """Return whether the new files hold the old files' values, in any precision that loses none of them."""
    try:
        old, new = (
            {key: file for file in (safe_open(path, "pt") for path in paths) for key in file.keys()}  # noqa: SIM118
            for paths in (old_paths, new_paths)
        )
    except SafetensorError:
        return False
    return old.keys() == new.keys() and all(
        torch.equal(old[key].get_tensor(key).float(), new[key].get_tensor(key).float()) for key in old
    )
