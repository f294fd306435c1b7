"""A resumable training run, from built datasets to a checkpoint."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import TrainerCallback

from kbvqa_hf.data.batch_store import open_batch_store
from kbvqa_hf.experiments.training_plots import render_training_plots
from kbvqa_hf.modeling.training.arguments import get_evaluation_arguments, resolve_training_dtype, training_arguments
from kbvqa_hf.modeling.training.base_model import create_training_processor, load_base_config
from kbvqa_hf.modeling.training.callbacks import TrainingGuardCallback
from kbvqa_hf.modeling.training.card import TrainingRecord, count_rows_by_kind
from kbvqa_hf.modeling.training.encoding import TokenizedDataset, tokenize_examples
from kbvqa_hf.modeling.training.memory import MemoryPlan, plan_memory
from kbvqa_hf.modeling.training.mixture import build_mixture
from kbvqa_hf.modeling.training.outputs import describe_other_run, find_last_checkpoint, guard_checkpoint_directory
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.splits import TrainingData, get_vision_settings
from kbvqa_hf.modeling.training.trainer import KBVQATrainer
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.utils.devices import DeviceConfig, resolve_device
from kbvqa_hf.utils.distributed import all_gather_json, get_rank_and_world_size
from kbvqa_hf.utils.files import guard_overwrite

logger = logging.getLogger(__name__)

STATE_DIRECTORY = Path(".unfinished", "state")
"""Holds the intermediate checkpoints, within the output directory, until the run ends."""


@dataclass(frozen=True)
class PreparedRun:
    """Everything that is known before any weights load. `str` gives a summary."""

    recipe: Recipe
    processor: KBVQAProcessor
    train_dataset: TokenizedDataset
    eval_dataset: TokenizedDataset
    plan: MemoryPlan
    use_cpu: bool

    def __str__(self) -> str:
        examples, held_out_count = self.train_dataset.examples, len(self.eval_dataset.examples)
        token_count = sum(example.token_count for example in examples)
        lines = [f"{len(examples):,} rows of {token_count:,} tokens; {held_out_count:,} held out"]
        for kind, totals in count_rows_by_kind(examples).items():
            lines.append(f"  {kind}: {totals['rows']:,} rows, {totals['tokens']:,} tokens")
        lines += [f"  dropped ({reason}): {count:,} rows" for reason, count in self.train_dataset.dropped.items()]
        return "\n".join([*lines, str(self.plan)])


def prepare(
    recipe: Recipe,
    data: Sequence[TrainingData],
    source: str | Path | None = None,
    cpu: bool = False,
    captions: Sequence[str | Path] = (),
) -> PreparedRun:
    """Sample and tokenize the rows of a run, and plan its memory. Loads no weights.

    Args:
        recipe: The run's settings.
        data: Built datasets. Their train splits are trained on, without any image of their other splits.
        source: The directory of the benchmarks' official files.
        cpu: Whether to leave any accelerator unused.
        captions: JSON files that map the ids of train questions in `source` to captions.

    Returns:
        The input of `train`.

    Raises:
        ValueError: If no row can be trained on, or the recipe needs a `source` or `captions` that is missing.
        ConnectionError: If OK-VQA's validation images must be excluded and cannot be determined.
        MemoryError: If the run cannot fit in memory.
    """
    config = load_base_config(recipe.model)
    mixture = build_mixture(recipe, [data] if isinstance(data, str | Path) else data, source, captions)
    processor = create_training_processor(recipe, config, None, get_vision_settings(mixture.train_splits[0]))
    for split in mixture.train_splits:
        if names := [
            name for name, value in get_vision_settings(split).items() if getattr(processor.settings, name) != value
        ]:
            logger.warning(
                f"{split.dataset_name} was built with another {', '.join(names)} than the checkpoint will use."
            )
    train_dataset = tokenize_examples(mixture.train_examples, processor.prompt_builder, recipe, training=True)
    eval_dataset = tokenize_examples(mixture.eval_examples, processor.prompt_builder, recipe)
    dropped = mixture.dropped + train_dataset.dropped + eval_dataset.dropped
    train_dataset = replace(train_dataset, dropped=dropped, sources=mixture.sources)
    train_dataset.require_examples()
    device = resolve_device("cpu" if cpu else None)
    device_config = DeviceConfig(device, resolve_training_dtype(recipe, device))
    plan = plan_memory(recipe, config, device_config, train_dataset.examples, processor.prompt_builder.markers)
    return PreparedRun(recipe, processor, train_dataset, eval_dataset, plan, device.type == "cpu")


def train(
    prepared: PreparedRun,
    out: str | Path,
    progress: bool = True,
    callbacks: Sequence[TrainerCallback] = (),
    overwrite: bool = False,
) -> TrainingRecord | None:
    """Train and save a checkpoint. An interrupted run with the same inputs resumes from its last saved step.

    Args:
        prepared: The result of `prepare`.
        out: The checkpoint's directory.
        progress: Whether to show a progress bar.
        callbacks: Additional callbacks for the trainer.
        overwrite: Whether to replace a checkpoint in `out`, once training ends, or a different unfinished run.

    Returns:
        The contents of `training.json`, or None in a process other than the first.

    Raises:
        OverwriteError: If `out` holds a checkpoint or a different unfinished run, and `overwrite` is False.
        ValueError: If the loss diverges.
    """
    output_directory, recipe = Path(out).expanduser(), prepared.recipe
    state_directory, is_main_process = output_directory / STATE_DIRECTORY, get_rank_and_world_size()[0] == 0
    guard_checkpoint_directory(output_directory, overwrite)
    with open_batch_store(state_directory.parent, output_directory) if is_main_process else nullcontext():
        evaluation = get_evaluation_arguments(recipe) if prepared.eval_dataset.examples else {}
        trainer = KBVQATrainer(
            args=training_arguments(
                recipe, state_directory, use_cpu=prepared.use_cpu, disable_tqdm=not progress, **evaluation
            ),
            train_dataset=prepared.train_dataset,
            eval_dataset=prepared.eval_dataset,
            processing_class=prepared.processor,
            recipe=recipe,
            callbacks=[TrainingGuardCallback(), *callbacks],
        )
        losses = describe_other_run(state_directory, trainer.describe_run()) if is_main_process else []
        guard_overwrite(output_directory, all_gather_json(losses)[0], overwrite)
        if losses:
            shutil.rmtree(state_directory)
            state_directory.mkdir()
        if checkpoint := all_gather_json(str(find_last_checkpoint(state_directory) or "") if is_main_process else "")[
            0
        ]:
            logger.warning(f"Resuming from step {checkpoint.rpartition('-')[2]}.")
            trainer.args.eval_on_start = False
        trainer.train(checkpoint or None)
        if not is_main_process:
            return None
        record = trainer.create_record()
        plots = render_training_plots(record, prepared.train_dataset.lengths)
        trainer.save_model(output_directory, overwrite=overwrite, plots=plots)
        shutil.rmtree(state_directory)
    return record
