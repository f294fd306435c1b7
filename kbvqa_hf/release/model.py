"""A checkpoint as a model repository: the files that load it, and its completed card."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.release.attribution import MODEL_SETTINGS, render_attribution
from kbvqa_hf.release.image_metadata import strip_image_metadata
from kbvqa_hf.release.repository import (
    CARD_NAME,
    CARD_SEPARATOR,
    HUB_ID_PLACEHOLDER,
    RELATIVE_LINK,
    Repository,
    read_card,
)
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.files import compute_file_digest
from kbvqa_hf.utils.hub import is_local_model
from kbvqa_hf.utils.templates import render_template

# A training directory also holds pickles, logs and perhaps its owner's rows, so files are selected by name.
ALLOWED_FILE_PATTERN = re.compile(
    r"(adapter_|generation_|processor_|(video_)?preprocessor_|tokenizer_)?config\.json"
    r"|(adapter_)?model[-\w]*\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt|chat_template\.jinja"
    r"|(LICENSE|NOTICE|USE_POLICY)(\.txt|\.md)?"
)
FIGURE_SUFFIXES = (".svg", ".png", ".jpg", ".jpeg")
_PATH_KEY = re.compile(r".*_(path|file|dir)")


def build_model_repository(directory: Path, repo_id: str) -> Repository:
    """Plan the release of a checkpoint.

    Args:
        directory: A checkpoint that `kbvqa train` or `save_pretrained` wrote.
        repo_id: The repository's id on the Hub.

    Returns:
        The repository.

    Raises:
        FileNotFoundError: If `directory` is not a checkpoint, or has no safetensors weights.
        ValueError: If the checkpoint would not load on another machine, or its card is not valid.
    """
    base_models = _read_base_models(directory)
    card = _build_card(directory, repo_id, base_models)
    linked_names = {link["target"] for link in RELATIVE_LINK.finditer(card.text)}
    tokenizer_id = repo_id if (directory / "tokenizer_config.json").is_file() else base_models.get("reader", repo_id)

    files: dict[str, Path | bytes] = {}
    skipped_names = []
    for path in sorted(directory.iterdir()):
        if ALLOWED_FILE_PATTERN.fullmatch(path.name):
            files[path.name] = _sanitize_config(path, tokenizer_id) if path.name.endswith("config.json") else path
        elif path.name in linked_names and path.suffix in FIGURE_SUFFIXES:
            files[path.name] = path if path.suffix == ".svg" else strip_image_metadata(path.read_bytes())
        elif path.name != CARD_NAME:
            skipped_names.append(path.name)

    card_path, data = directory / CARD_NAME, cast(ModelCardData, card.data)
    notes = {
        f"Left out: {', '.join(skipped_names)}.": skipped_names,
        f"No results are stated. They come from `model-index` in {card_path}.": not data.eval_results,
        f"No license is stated. It comes from `license` in {card_path}.": not data.license,
        f"The reader's origin is not stated. It comes from `base_model` in {card_path}.": not data.base_model,
    }
    digest = compute_file_digest(directory / name for name in files if name.endswith(".safetensors"))
    applicable_notes = [note for note, applies in notes.items() if applies]
    return Repository("model", repo_id, card, files, applicable_notes, [f"the weights with digest {digest}"])


def _read_base_models(directory: Path) -> dict[str, str]:
    """Return the models that the checkpoint loads, by setting. Raise unless it would load on another machine."""
    settings = _read_json(directory / "processor_config.json")
    if settings.get("processor_class") != "KBVQAProcessor":
        raise ValueError(f"{directory / 'processor_config.json'} is not that of a KBVQAProcessor.")
    is_adapter = (directory / "adapter_config.json").is_file()
    config_path = directory / "config.json"  # Optional for an adapter.
    if (config_path.is_file() or not is_adapter) and "custom_pipelines" in _read_json(config_path):
        raise ValueError(f"Delete custom_pipelines from {config_path}: it would ask users for remote code.")
    if not any(directory.glob("adapter_model.safetensors" if is_adapter else "model*.safetensors")):
        raise FileNotFoundError(f"{directory} has no weights as safetensors. Pickled weights are not released.")

    models = {name: settings.get(name, getattr(KBVQAConfig, name)) for name in MODEL_SETTINGS}
    if is_adapter:
        models = {"reader": _read_json(directory / "adapter_config.json").get("base_model_name_or_path")} | models
    for name, model_id in models.items():
        if model_id and is_local_model(model_id, directory):
            raise ValueError(
                f"{directory} names {model_id} as its `{name}`, which others cannot load. Put that model on the Hub, "
                f"and write its id in {'adapter' if name == 'reader' else 'processor'}_config.json."
            )
    return {name: model_id for name, model_id in models.items() if model_id}


def _sanitize_config(path: Path, tokenizer_id: str) -> Path | bytes:
    """Return a JSON configuration without the local paths that transformers and the processor record in it."""

    def remove_paths(config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: remove_paths(value) if isinstance(value, dict) else value
            for key, value in config.items()
            if not (_PATH_KEY.fullmatch(key) and isinstance(value, str) and is_local_model(value, path.parent))
        }

    original_config = _read_json(path)
    config = remove_paths(original_config)
    if config.get("reader") and is_local_model(config["reader"], path.parent):
        config["reader"] = tokenizer_id
    return path if config == original_config else (json.dumps(config, indent=2) + "\n").encode()


def _build_card(directory: Path, repo_id: str, base_models: Mapping[str, str]) -> ModelCard:
    path = directory / CARD_NAME
    card = read_card(path, ModelCard) if path.is_file() else ModelCard("---\n{}\n---\n")
    data, text = cast(ModelCardData, card.data), card.text.partition(CARD_SEPARATOR)[0].strip()
    _validate_results(data.eval_results or [], path)
    if not text or "[More Information Needed]" in text:  # The empty template that peft saves.
        text = f"# {repo_id.partition('/')[2]}\n\nA reader for knowledge-based visual question answering."

    data.base_model = base_models.get("reader") or data.base_model
    if isinstance(data.base_model, str):
        if is_local_model(data.base_model, directory):
            data.base_model = None
        else:
            base_models = {"reader": data.base_model, **base_models}
    data.library_name = "peft" if (directory / "adapter_config.json").is_file() else "transformers"
    data.pipeline_tag = "visual-question-answering"
    data.tags = list(dict.fromkeys([*(data.tags or []), "kb-vqa"]))
    card.text = render_template(
        "release_model.md",
        text=HUB_ID_PLACEHOLDER.sub(f'"{repo_id}"', text),
        separator=CARD_SEPARATOR,
        repo_id=repo_id,
        attribution=render_attribution(base_models),
        has_limits=bool(re.search(r"(?im)^#+ .*\blimit", text)),
    )
    return card


def _validate_results(results: Sequence[EvalResult], card_path: Path) -> None:
    for result in results:
        value = result.metric_value
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(
                f"{card_path}: in model-index, {result.metric_type} on {result.dataset_name} is {value!r}. "
                "Give the measured number, or delete that entry."
            )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} is not a checkpoint: it has no {path.name}. `kbvqa train` and `save_pretrained` write one."
        )
    with prefix_errors(f"{path} is damaged", TypeError):
        return dict(json.loads(path.read_bytes()))
