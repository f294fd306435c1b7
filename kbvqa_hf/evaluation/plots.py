"""Plots as matplotlib figures. None uses pyplot, so they need no display and are safe in a server's threads."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from kbvqa_hf.evaluation.intervals import Interval, compute_mean_interval
from kbvqa_hf.utils.imports import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PRIMARY_COLOR = "#2b6cb0"
SECONDARY_COLOR = "#8a94a0"
FIGURE_WIDTH = 6.4
MAX_BINS = 10
MIN_BIN_SIZE = 20


@dataclass(frozen=True)
class Bin:
    center: float
    """The mean of the values in the bin."""
    score: Interval
    question_count: int


def bin_scores(values: Sequence[float], scores: Sequence[float]) -> list[Bin]:
    """Return the mean score in up to `MAX_BINS` quantile bins of `values`. Equal values share a bin."""
    value_array, score_array = np.asarray(values, dtype=float), np.asarray(scores, dtype=float)
    bin_count = int(np.clip(len(values) // MIN_BIN_SIZE, 2, MAX_BINS))
    bin_indices = np.searchsorted(np.quantile(value_array, np.linspace(0, 1, bin_count + 1)[1:-1]), value_array)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return [
        Bin(float(value_array[mask].mean()), compute_mean_interval(score_array[mask].tolist()), int(mask.sum()))
        for mask in masks
    ]


def compute_calibration_error(confidences: Sequence[float], scores: Sequence[float]) -> float:
    """Return the expected calibration error: the weighted mean gap between a bin's confidence and its score."""
    bins = bin_scores(confidences, scores)
    return sum(abs(bin.center - bin.score.mean) * bin.question_count for bin in bins) / len(scores)


def create_axes(xlabel: str = "", ylabel: str = "", height: float = 4.0) -> Axes:
    """Return empty axes in the project's style, on a new figure."""
    axes = (
        import_optional("matplotlib.figure", "plots").Figure((FIGURE_WIDTH, height), layout="constrained").subplots()
    )
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return axes


def get_figure(axes: Axes) -> Figure:
    return cast("Figure", axes.figure)


def plot_intervals(scores: Mapping[str, Interval], label: str = "VQA score") -> Figure:
    """Plot a horizontal bar for each name, in percent and with its interval."""
    axes = create_axes(f"{label} (%), with 95% interval", height=0.9 + 0.36 * len(scores))
    means, errors = _compute_error_bars(list(scores.values()))
    axes.barh(range(len(scores)), means, xerr=errors, color=PRIMARY_COLOR, alpha=0.75, error_kw={"linewidth": 1})
    names = [textwrap.fill(name, 26, max_lines=2, placeholder="...") for name in scores]
    axes.set_yticks(range(len(scores)), names, parse_math=False)  # Otherwise a name with two $ is parsed as TeX.
    axes.set_ylim(len(scores) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    return get_figure(axes)


def plot_trend(xs: Sequence[float], scores: Sequence[Interval], xlabel: str, label: str = "VQA score") -> Figure:
    """Plot `scores` against `xs`, in percent and with their intervals."""
    axes = create_axes(xlabel, f"{label} (%), with 95% interval")
    means, errors = _compute_error_bars(scores)
    axes.errorbar(xs, means, errors, color=PRIMARY_COLOR, marker="o", capsize=3, elinewidth=1, clip_on=False)
    axes.grid(alpha=0.3)
    return get_figure(axes)


def plot_prompt_length(token_counts: Sequence[float], scores: Sequence[float], label: str = "VQA score") -> Figure:
    """Plot the mean score against the prompt's token count."""
    bins = bin_scores(token_counts, scores)
    figure = plot_trend([bin.center for bin in bins], [bin.score for bin in bins], "Prompt length (tokens)", label)
    figure.axes[0].set_ylim(0, 100)
    return figure


def plot_calibration(confidences: Sequence[float], scores: Sequence[float], label: str = "VQA score") -> Figure:
    """Plot a reliability diagram: the mean score against the confidence."""
    bins = bin_scores(confidences, scores)
    figure = plot_trend([100 * bin.center for bin in bins], [bin.score for bin in bins], "Confidence (%)", label)
    axes = figure.axes[0]
    axes.plot(
        [0, 100], [0, 100], color=SECONDARY_COLOR, linestyle="--", linewidth=1, label="Perfect calibration", zorder=1
    )
    axes.set(xlim=(0, 100), ylim=(0, 100))
    axes.legend(loc="lower right", frameon=False)
    return figure


def plot_coverage(confidences: Sequence[float], scores: Sequence[float], label: str = "VQA score") -> Figure:
    """Plot precision against coverage, as `min_score` varies."""
    order = np.argsort(-np.asarray(confidences), kind="stable")
    counts = np.arange(1, len(order) + 1)
    coverages, means = 100 * counts / len(order), 100 * np.cumsum(np.asarray(scores)[order]) / counts
    axes = create_axes("Questions answered (%)", f"{label} of those (%)")
    start = min(MIN_BIN_SIZE, len(order) // 2)  # The precision of fewer answers is noise.
    axes.plot(coverages[start:], means[start:], color=PRIMARY_COLOR)
    for min_score in (0.3, 0.5, 0.7, 0.9):
        if start < (answered_count := int(np.sum(np.asarray(confidences) >= min_score))) < len(order):
            point = coverages[answered_count - 1], means[answered_count - 1]
            axes.plot(*point, marker="o", color=PRIMARY_COLOR)
            axes.annotate(f"min_score={min_score}", point, xytext=(4, 7), textcoords="offset points", fontsize=9)
    axes.set(xlim=(0, 100), ylim=(0, 104))
    axes.grid(alpha=0.3)
    return get_figure(axes)


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as SVG. Text is not converted to paths, so the viewer's fonts supply any missing glyphs."""
    file = io.BytesIO()
    with (
        import_optional("matplotlib", "plots").rc_context({"svg.fonttype": "none", "svg.hashsalt": "kbvqa"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _compute_error_bars(intervals: Sequence[Interval]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the means and the distances to each interval's ends, in percent."""
    means, lows, highs = 100 * np.array([(score.mean, score.low, score.high) for score in intervals]).T
    return means, np.maximum([means - lows, highs - means], 0)
