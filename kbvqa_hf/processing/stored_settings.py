"""The settings in a checkpoint's or processor's `processor_config.json`, and how overrides combine with them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, PROCESSOR_NAME

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.utils.files import compute_digest, compute_file_digest
from kbvqa_hf.utils.hub import find_optional_file

PROCESSOR_CLASS = "KBVQAProcessor"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
CALIBRATED_SETTINGS = ("captioner", "captioner_bits", "reader_bits")
"""A calibration maps one captioner's and one reader's log-probabilities to a score, and holds for no others."""


def load_stored_settings(model_id: str, **hub_kwargs: Any) -> dict[str, Any] | None:
    """Return the keywords of the `KBVQAProcessor` in a directory or repository, or None if it holds none."""
    path = find_optional_file(model_id, PROCESSOR_NAME, **hub_kwargs)
    try:
        settings = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict) or settings.pop("processor_class", None) != PROCESSOR_CLASS:
        return None
    is_reader_unknown = settings.get("calibration") and not settings.get("calibrated_for")
    if is_reader_unknown and any(
        find_optional_file(model_id, name, **hub_kwargs) for name in (ADAPTER_WEIGHTS_NAME, CONFIG_NAME)
    ):
        settings["calibrated_for"] = compute_reader_digest(model_id, **hub_kwargs)
    return settings


def compute_reader_digest(model_id: str, **hub_kwargs: Any) -> str:
    """Return a reader's `calibrated_for`. An adapter's is that of its weights, so it survives a copy or an upload."""
    if adapter_path := find_optional_file(model_id, ADAPTER_WEIGHTS_NAME, **hub_kwargs):
        return compute_file_digest([adapter_path], 24)
    return compute_model_id_digest("/".join(filter(None, [model_id, hub_kwargs.get("subfolder")])))


def compute_model_id_digest(model_id: str) -> str:
    return compute_digest(str(Path(model_id).resolve()) if Path(model_id).exists() else model_id)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides`. If they change a model, the calibration of `base` is dropped."""
    merged = {**base, **overrides}
    old, new = (
        [str(values.get(name, getattr(KBVQAConfig, name))) for name in CALIBRATED_SETTINGS]
        for values in (base, merged)
    )
    if old != new and base.get("calibration") and "calibration" not in overrides:
        merged["calibration"] = {}
    return merged
