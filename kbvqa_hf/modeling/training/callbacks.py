"""The `Trainer` callbacks of a training run."""

import math
import time
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class LossProgressCallback(ProgressCallback):
    """Shows the latest losses in the progress bar, where `ProgressCallback` prints a line for each step."""

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.training_bar is not None:
            names = ("loss", "eval_loss", "eval_vqa_score")
            self.training_bar.set_postfix(
                {name: entry[name] for entry in state.log_history for name in names if name in entry}
            )


class ThroughputCallback(TrainerCallback):
    """Counts the tokens and the duration of the optimizer steps, without evaluation and saving."""

    def __init__(self) -> None:
        self.token_count, self.seconds, self.start_time = 0, 0.0, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.start_time

    def pop_totals(self) -> dict[str, float]:
        """Return the totals since the last call. Logged as increments, their sums hold across a resumed run."""
        totals = {"tokens": self.token_count, "seconds": self.seconds}
        self.token_count, self.seconds = 0, 0.0
        return totals


class TrainingGuardCallback(TrainerCallback):
    """Stops a run whose loss is not finite, and ends a run with an evaluation in place of a checkpoint."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step >= state.max_steps:  # Resumed from its last step, `Trainer` may take another.
            control.should_save = False
            control.should_evaluate = args.eval_strategy == "steps"

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not math.isfinite(loss := kwargs["logs"].get("loss", 0)):
            raise ValueError(
                f"The loss is {loss} at step {state.global_step}. Lower `learning_rate`, or choose a wider `dtype`."
            )
