"""The files of a run's output directory, and the checks that precede replacing or uploading them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import PROCESSOR_NAME

from kbvqa_hf.modeling.saving import CARD_NAME, MODEL_FILE_PATTERNS
from kbvqa_hf.modeling.training.card import MODEL_ID_KEYS
from kbvqa_hf.utils.files import guard_overwrite
from kbvqa_hf.utils.hub import is_local_model

RECORD_FILE_NAME = "training.json"
RUN_FILE_NAME = ".kbvqa_run.json"
"""Identifies the run that wrote the intermediate checkpoints beside it."""
CHECKPOINT_PATTERNS = [*MODEL_FILE_PATTERNS, PROCESSOR_NAME, CARD_NAME]
"""The files that a new checkpoint replaces, or that would be mistaken for a part of it."""


def find_checkpoint_files(directory: Path) -> list[Path]:
    return sorted({path for pattern in CHECKPOINT_PATTERNS for path in directory.glob(pattern) if path.is_file()})


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (directory / name).write_bytes(content)


def guard_checkpoint_directory(directory: Path, overwrite: bool) -> None:
    """Raise a FileExistsError if `directory` is a file, or if a checkpoint would replace files without `overwrite`."""
    if directory.is_file():
        raise FileExistsError(f"{directory} is a file, but a checkpoint needs a directory.")
    names = [path.name for path in find_checkpoint_files(directory)]
    guard_overwrite(directory, [f"its {', '.join(names)}"] if names else [], overwrite)


def find_last_checkpoint(directory: Path) -> Path | None:
    """Return the latest complete intermediate checkpoint. `Trainer` would also select one that a kill truncated."""
    checkpoints = {}
    for path in directory.glob(f"checkpoint-*/{TRAINER_STATE_NAME}"):  # This file is written last.
        with suppress(ValueError):
            checkpoints[json.loads(path.read_bytes())["global_step"]] = path.parent
    return checkpoints[max(checkpoints)] if checkpoints else None


def describe_other_run(directory: Path, run: Mapping[str, Any]) -> list[str]:
    """Return the losses for `guard_overwrite`: the intermediate checkpoints, unless an equal `run` wrote them."""
    if not find_last_checkpoint(directory):
        return []
    if not (directory / RUN_FILE_NAME).is_file():
        return ["the intermediate checkpoints of another run"]
    stored_run = json.loads((directory / RUN_FILE_NAME).read_bytes())
    keys = [key for key, value in run.items() if stored_run.get(key) != value]
    return [f"the intermediate checkpoints of a run that differs in {', '.join(keys)}"] if keys else []


def reject_local_models(settings: Mapping[str, Any]) -> None:
    """Raise a ValueError if a processor's `settings` name a local model, which an upload would break and disclose."""
    for key in MODEL_ID_KEYS:
        if settings.get(key) and is_local_model(settings[key]):
            raise ValueError(
                f"The checkpoint's {key} is the local path {settings[key]}, which others cannot load. "
                "Push that model to the Hub and use its id."
            )
