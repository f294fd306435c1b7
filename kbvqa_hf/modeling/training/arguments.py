"""The conversion between a `Recipe` and `TrainingArguments`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.devices import resolve_device, resolve_dtype

ARGUMENT_NAMES = {
    "epochs": "num_train_epochs",
    "max_steps": "max_steps",
    "learning_rate": "learning_rate",
    "schedule": "lr_scheduler_type",
    "warmup": "warmup_steps",
    "weight_decay": "weight_decay",
    "clip": "max_grad_norm",
    "optimizer": "optim",
    "seed": "seed",
    "eval_batch_size": "per_device_eval_batch_size",
    "save_steps": "save_steps",
}
"""The field of `TrainingArguments` for each recipe key that has one."""


def training_arguments(
    recipe: Recipe, output_dir: str | Path = "trainer_output", **overrides: Any
) -> TrainingArguments:
    """Convert a recipe's batch size, optimizer and schedule to `TrainingArguments`.

    Args:
        recipe: The recipe to convert.
        output_dir: The directory for intermediate checkpoints.
        **overrides: Any other fields of `TrainingArguments`.

    Returns:
        The arguments, for `KBVQATrainer(args=..., recipe=recipe)`.

    Raises:
        ValueError: If `recipe.batch_size` cannot be divided among the processes and accumulation steps.
    """
    device = resolve_device("cpu" if overrides.get("use_cpu") else None)
    defaults = {name: getattr(recipe, key) for key, name in ARGUMENT_NAMES.items()} | {
        "max_steps": recipe.max_steps or -1,
        "save_total_limit": 1,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "fp16": resolve_training_dtype(recipe, device) == torch.float16 and not overrides.get("bf16"),
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": False,
        "ddp_broadcast_buffers": False,
        "ddp_find_unused_parameters": False,
        "report_to": "none",
    }
    args = TrainingArguments(str(output_dir), **defaults | overrides)
    if "per_device_train_batch_size" not in overrides:
        divisor = args.world_size * args.gradient_accumulation_steps
        if recipe.batch_size % divisor:
            raise ValueError(
                f"`batch_size` is {recipe.batch_size}, but it must be a multiple of {divisor}: the number of "
                "processes times `gradient_accumulation_steps`."
            )
        args.per_device_train_batch_size = recipe.batch_size // divisor
    return args


def get_evaluation_arguments(recipe: Recipe) -> dict[str, Any]:
    """Return the fields of `TrainingArguments` that evaluate before training and every `recipe.eval_steps`."""
    if recipe.eval_steps:
        return {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": recipe.eval_steps}
    return {"eval_on_start": True, "eval_strategy": "epoch"}


def resolve_training_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the dtype of the activations. A CPU has no gradient scaler, so float16 means "auto" there."""
    if recipe.dtype == "int8":
        return torch.float32
    return resolve_dtype(device, "auto" if (device.type, recipe.dtype) == ("cpu", "float16") else recipe.dtype)


def enable_gradient_scaler(args: TrainingArguments, dtype: torch.dtype) -> None:
    """Make `Trainer` scale the loss if the model computes in float16, where small gradients would underflow."""
    if dtype == torch.float16 and args.mixed_precision == "no":
        args.fp16, args.mixed_precision = True, "fp16"


def get_argument_values(args: TrainingArguments) -> dict[str, Any]:
    """Return what `args` specifies, by recipe key. `warmup` and the intervals may be a step count or a fraction."""
    values = {key: getattr(args, name) for key, name in ARGUMENT_NAMES.items()}
    return values | {
        "max_steps": max(args.max_steps, 0),
        "schedule": args.lr_scheduler_type.value,
        "optimizer": args.optim.value,
        "batch_size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "eval_steps": args.eval_steps if args.eval_strategy == "steps" else 0,
    }


def reconcile_arguments(recipe: Recipe, args: TrainingArguments) -> Recipe:
    """Return `recipe` with the precision that `args` requests.

    Raises:
        ValueError: If `recipe` specifies a key and `args` has another value for it, or `args` smooths labels.
    """
    if args.label_smoothing_factor:
        raise ValueError("KBVQATrainer does not support `label_smoothing_factor`. Its targets are already soft.")
    values = get_argument_values(args)
    if args.eval_strategy == "no":
        del values["eval_steps"]
    if args.fp16 or args.bf16:
        values["dtype"] = "float16" if args.fp16 else "bfloat16"
    conflicts = [
        f"`{key}` is {getattr(recipe, key)!r} in `recipe` and {value!r} in `args`"
        for key, value in values.items()
        if recipe.is_specified(key) and getattr(recipe, key) not in (value, "auto")
    ]
    if conflicts:
        raise ValueError(
            f"`args` and `recipe` conflict: {'; '.join(conflicts)}. Remove these keys from the recipe, or pass "
            "args=training_arguments(recipe, output_dir)."
        )
    return replace(recipe, dtype=values.get("dtype", recipe.dtype))
