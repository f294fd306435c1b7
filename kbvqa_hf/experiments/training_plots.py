"""The plots in a trained reader's model card."""

import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from kbvqa_hf.evaluation.plots import PRIMARY_COLOR, SECONDARY_COLOR, create_axes, get_figure, render_svg
from kbvqa_hf.modeling.training.card import TrainingRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


def render_training_plots(record: TrainingRecord, lengths: Sequence[int]) -> dict[str, bytes]:
    """Return the learning curves and the histogram of `lengths` by file name, or nothing without matplotlib."""
    if not find_spec("matplotlib"):
        logger.warning('The card has no plots, since matplotlib is not installed. To add it: pip install ".[plots]"')
        return {}
    return {
        "learning_curves.svg": render_svg(plot_losses(record["loss"], record["held_out_loss"])),
        "token_lengths.svg": render_svg(plot_lengths(lengths, record["recipe"]["max_tokens"])),
    }


def plot_losses(train_losses: Mapping[int, float], held_out_losses: Mapping[int, float]) -> Figure:
    axes = create_axes("Step", "Loss (nats per answer token)")
    steps, losses = list(train_losses), list(train_losses.values())
    axes.plot(steps, losses, color=SECONDARY_COLOR, linewidth=0.8, alpha=0.7, label="Each batch")
    if (window := len(steps) // 10) > 1:
        means = [np.convolve(series, np.ones(window) / window, "valid") for series in (steps, losses)]
        axes.plot(*means, color=PRIMARY_COLOR, label=f"Mean of {window} batches")
    if held_out_losses:
        axes.plot(list(held_out_losses), list(held_out_losses.values()), "o", color="#c05621", label="Held out")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return get_figure(axes)


def plot_lengths(lengths: Sequence[int], max_tokens: int) -> Figure:
    axes = create_axes("Tokens in a row's prompt and longest answer", "Rows")
    retained = [length for length in lengths if length <= max_tokens]
    dropped = [length for length in lengths if length > max_tokens]
    bin_width = (max(lengths) - min(lengths)) // 40 + 1
    bins = np.arange(min(lengths), max(lengths) + bin_width + 1, bin_width) - 0.5
    labels = [f"Kept: {len(retained):,}", f"Over {max_tokens:,} tokens: {len(dropped):,}"]
    axes.hist([retained, dropped], bins.tolist(), stacked=True, color=[PRIMARY_COLOR, SECONDARY_COLOR], label=labels)
    axes.locator_params(integer=True)
    axes.legend(frameon=False)
    return get_figure(axes)
