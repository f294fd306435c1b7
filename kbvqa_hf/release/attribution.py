"""The section of a card that lists the base models and their licenses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_type_hints

from httpx2 import HTTPError
from huggingface_hub import HfApi

from kbvqa_hf.configuration import KBVQAConfig, ModelId, OptionalModelId
from kbvqa_hf.utils.hub import is_yolo_id
from kbvqa_hf.utils.templates import render_template

LOCAL_MODEL_PREFIX = "local:"
"""Precedes the name of a model that was loaded from a path. No Hub id can contain it."""
MODEL_SETTINGS = tuple(
    name
    for name, annotation in get_type_hints(KBVQAConfig, include_extras=True).items()
    if annotation in (ModelId, OptionalModelId) and name != "reader"
)
"""The settings that name a model other than the reader."""


@dataclass(frozen=True)
class Attribution:
    license: str | None
    training_data: str = ""


# From each model's own card, so that the default models need no request.
DEFAULT_ATTRIBUTIONS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Attribution("apache-2.0"),
    "HuggingFaceTB/SmolVLM-500M-Instruct": Attribution(
        "apache-2.0",
        "SmolVLM was trained on The Cauldron and Docmatix. The Cauldron includes the train splits of OK-VQA and "
        "A-OKVQA, so scores on those benchmarks are not zero-shot.",
    ),
    "facebook/detr-resnet-50": Attribution(
        "apache-2.0",
        "DETR was trained on COCO 2017, from which both benchmarks take their images, and detects only its classes.",
    ),
    "sentence-transformers/all-MiniLM-L6-v2": Attribution("apache-2.0"),
    "google/siglip2-base-patch16-224": Attribution("apache-2.0"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": Attribution("apache-2.0"),
}


def render_attribution(models: Mapping[str, str]) -> str:
    """Return the Markdown section for `models`, which maps a setting's name to a model id."""
    attributions = {model_id: _get_attribution(model_id) for model_id in dict.fromkeys(models.values())}
    rows = [
        (name.replace("_", " ").capitalize(), _format_model(model_id), attributions[model_id].license)
        for name, model_id in models.items()
    ]
    remarks = [attribution.training_data for attribution in attributions.values() if attribution.training_data]
    return render_template("release_attribution.md", rows=rows, remarks=remarks)


def _format_model(model_id: str) -> str:
    if is_yolo_id(model_id) or model_id.startswith(LOCAL_MODEL_PREFIX):
        return "`" + re.sub(r"[`|\s]+", " ", model_id) + "`"
    return f"[{model_id}](https://huggingface.co/{model_id})"


def _get_attribution(model_id: str) -> Attribution:
    if is_yolo_id(model_id):
        return Attribution("agpl-3.0")  # The license of ultralytics, which runs it.
    if model_id.startswith(LOCAL_MODEL_PREFIX):
        return Attribution("Not stated")
    return DEFAULT_ATTRIBUTIONS.get(model_id) or Attribution(_fetch_license(model_id))


def _fetch_license(model_id: str) -> str | None:
    try:
        data = HfApi().model_info(model_id, timeout=30).card_data  # Unlike the card's file, this is never gated.
    except OSError, HTTPError:  # Offline, or no such model.
        return None
    name = str(data.license_name or data.license or "") if data else ""
    return name if re.fullmatch(r"[\w. +-]+", name) else None
