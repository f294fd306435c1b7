"""95% confidence intervals for a mean score and for the difference between two systems."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float

    def format_percent(self, signed: bool = False) -> str:
        """Return the interval in percent, such as "61.16 (59.88 to 62.42)"."""
        sign = "+" if signed else ""
        mean, low, high = (f"{100 * value:{sign}.2f}" for value in (self.mean, self.low, self.high))
        return f"{mean} ({low} to {high})"


def compute_mean_interval(scores: Sequence[float]) -> Interval:
    """Return the mean of per-question `scores`, from 0 to 1, with the Agresti-Coull interval.

    That is the normal interval after adding about two correct and two wrong answers. Unlike a bootstrap interval, it
    has a nonzero width for a small category whose answers are all correct.
    """
    values = _validate_scores(scores)
    z = ndtri(_UPPER_QUANTILE)
    count = len(values) + z**2
    center = (values.sum() + z**2 / 2) / count
    variance = (np.square(values).sum() + z**2 / 2) / count - center**2
    margin = z * np.sqrt(variance / count)
    return Interval(float(values.mean()), float(max(center - margin, 0)), float(min(center + margin, 1)))


def compute_paired_difference(scores: Sequence[float], baseline_scores: Sequence[float]) -> Interval:
    """Return the mean of `scores` minus `baseline_scores`, on the same questions, with Student's t interval."""
    if len(scores) != len(baseline_scores):
        raise ValueError(
            f"A paired difference needs the same questions, but got {len(scores)} and {len(baseline_scores)} scores."
        )
    differences = _validate_scores(scores) - _validate_scores(baseline_scores)
    return _create_difference_interval(float(differences.mean()), _compute_t_margin(differences))


def compute_harmonic_interval(mean: float, groups: Sequence[Sequence[float]]) -> Interval:
    """Return an interval around `mean`, the harmonic mean of the `groups`' mean scores, by the delta method."""
    intervals, gradient = list(map(compute_mean_interval, groups)), _compute_harmonic_gradient(groups)
    low_margin = np.linalg.norm(gradient * [interval.mean - interval.low for interval in intervals])
    high_margin = np.linalg.norm(gradient * [interval.high - interval.mean for interval in intervals])
    return Interval(mean, float(max(mean - low_margin, 0)), float(min(mean + high_margin, 1)))


def compute_harmonic_difference(
    difference: float, groups: Sequence[Sequence[float]], baseline_groups: Sequence[Sequence[float]]
) -> Interval:
    """Return an interval around the paired `difference` of two harmonic means, by the delta method."""
    gradient, baseline_gradient = _compute_harmonic_gradient(groups), _compute_harmonic_gradient(baseline_groups)
    margins = [
        _compute_t_margin(gradient[index] * np.array(scores) - baseline_gradient[index] * np.array(baseline_scores))
        for index, (scores, baseline_scores) in enumerate(zip(groups, baseline_groups, strict=True))
    ]
    return _create_difference_interval(difference, float(np.linalg.norm(margins)))


def _compute_harmonic_gradient(groups: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """Return the derivative of the harmonic mean with respect to each group's mean."""
    reciprocals = 1 / np.maximum([np.mean(group) for group in groups], 1e-12)
    return len(groups) * np.square(reciprocals / reciprocals.sum())


def _compute_t_margin(values: NDArray[np.float64]) -> float:
    if len(values) < 2:
        return np.inf
    return float(stdtrit(len(values) - 1, _UPPER_QUANTILE) * values.std(ddof=1) / np.sqrt(len(values)))


def _create_difference_interval(mean: float, margin: float) -> Interval:
    return Interval(mean, max(mean - margin, -1.0), min(mean + margin, 1.0))


def _validate_scores(scores: Sequence[float]) -> NDArray[np.float64]:
    values = np.asarray(scores, dtype=np.float64)
    if not len(values):
        raise ValueError("There are no scores to average.")
    if not np.all((values >= 0) & (values <= 1)):
        raise ValueError("Every score must be a number from 0 to 1.")
    return values
