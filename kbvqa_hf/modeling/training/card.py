"""The record of a training run (`training.json`), and the model card that presents it."""

import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, TypedDict

import torch
from huggingface_hub import ModelCard, ModelCardData

from kbvqa_hf.modeling.training.encoding import TokenizedExample
from kbvqa_hf.utils.hub import is_local_model
from kbvqa_hf.utils.templates import TEMPLATE_DIRECTORY
from kbvqa_hf.utils.text_tables import format_table

MODEL_ID_KEYS = (
    "model",
    "processor",
    "reader",
    "captioner",
    "detector",
    "guide",
    "shot_encoder",
    "image_text_encoder",
    "reranker",
)
"""The keys of a recipe or a processor whose value may be a local path."""
KIND_TITLES = {
    "entity": "Synthetic rows and prose about an identified entity",
    "ocr": "Synthetic text in the image",
    "rationale": "Rationales as documents",
    "photo": "Questions with an image context",
    "caption": "Questions with an external caption",
    "text": "Questions without an image context",
    "choice": "Multiple choice",
    "document": "Synthetic documents",
    "unrelated": "Questions with unrelated documents",
}


class TrainingRecord(TypedDict):
    """The contents of `training.json`. The losses and scores are keyed by step."""

    written_by: str
    recipe: dict[str, Any]
    base_revision: str | None
    data: list[dict[str, Any]]
    rows: dict[str, dict[str, int]]
    held_out: int
    dropped: dict[str, int]
    trainable: int
    hardware: str
    precision: str
    steps: int
    tokens: int
    seconds: float
    loss: dict[int, float]
    held_out_loss: dict[int, float]
    held_out_vqa_score: dict[int, float]


def remove_local_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's or a processor's values with each local model path reduced to its last component.

    >>> remove_local_paths({"model": "org/model", "settings": {"captioner": "../private/models/vlm"}})
    {'model': 'org/model', 'settings': {'captioner': 'vlm'}}
    """
    public_values = dict(values)
    for key, value in values.items():
        if key == "settings":
            public_values[key] = remove_local_paths(value)
        elif key in MODEL_ID_KEYS and value and is_local_model(str(value)):
            public_values[key] = PureWindowsPath(value).name  # It splits at either separator.
    return public_values


def count_rows_by_kind(examples: Iterable[TokenizedExample]) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {}
    for example in examples:
        totals = counts.setdefault(example.kind, {"rows": 0, "tokens": 0})
        totals["rows"] += 1
        totals["tokens"] += example.token_count
    return counts


def get_logged_values(log_history: Sequence[Mapping[str, Any]], name: str) -> dict[int, float]:
    """Return the first value of `name` at each step. A later one may come from `evaluate` on other data."""
    values: dict[int, float] = {}
    for entry in log_history:
        if name in entry:
            values.setdefault(entry["step"], round(entry[name], 4))
    return values


def describe_hardware(device: torch.device, process_count: int) -> str:
    if device.type == "cpu":
        name = f"a CPU ({platform.machine()}, threads: {torch.get_num_threads()})"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, in each of {process_count} processes" if process_count > 1 else name


def summarize_record(record: TrainingRecord) -> str:
    """Return the run's throughput and held-out results as sentences."""
    tokens, seconds = record["tokens"], record["seconds"]
    duration = f"{seconds / 60:.1f} minutes" if seconds > 90 else f"{seconds:.1f} seconds"
    speed = tokens / max(seconds, 0.01)
    summary = f"{record['steps']:,} steps processed {tokens:,} tokens in {duration} ({speed:,.0f} per second)."
    for name, series in (("loss", record["held_out_loss"]), ("VQA score", record["held_out_vqa_score"])):
        values = [f"{value:.3f}" if name == "loss" else f"{value:.1%}" for value in series.values()]
        if len(values) > 1:
            summary += f" The held-out {name} went from {values[0]} to {values[-1]}."
        elif values:
            summary += f" The held-out {name} was {values[0]} at step {next(iter(series))}."
    return summary


def create_card(record: TrainingRecord, plot_names: Iterable[str] = (), **metadata: Any) -> ModelCard:
    """Return the model card of a run.

    Args:
        record: The run's record.
        plot_names: The names of the SVG files beside the card.
        **metadata: Fields of `ModelCardData`, such as `license` or `tags`.
    """
    model_id, tags = record["recipe"]["model"], metadata.pop("tags", None) or []
    card_data = ModelCardData(
        tags=["kb-vqa", "lora", *([tags] if isinstance(tags, str) else tags)],
        **{"library_name": "peft", "pipeline_tag": "visual-question-answering", **metadata},
    )
    data_rows = [[source["name"], f"{source['rows']:,}"] for source in record["data"]]
    kind_rows = [
        [KIND_TITLES[kind], f"{totals['rows']:,}", f"{totals['tokens']:,}"] for kind, totals in record["rows"].items()
    ]
    return ModelCard.from_template(
        card_data,
        str(TEMPLATE_DIRECTORY / "trained_reader_card.md"),
        record=record,
        model_id=re.sub(r"[`\s]+", " ", model_id),
        summary=summarize_record(record),
        data_table=format_table([["Dataset", "Train rows"], *data_rows], "markdown"),
        kind_table=format_table([["Trained on", "Rows", "Tokens"], *kind_rows], "markdown"),
        dropped=", ".join(f"{count:,} ({reason})" for reason, count in record["dropped"].items()) or "none",
        plots={name: Path(name).stem.replace("_", " ").capitalize() for name in plot_names},
        recipe_json=json.dumps(record["recipe"], indent=2),
    )
