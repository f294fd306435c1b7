import numpy as np
import pytest
from scipy import stats

from kbvqa_hf.evaluation.intervals import (
    compute_harmonic_difference,
    compute_harmonic_interval,
    compute_mean_interval,
    compute_paired_difference,
)

LEVELS, PROBABILITIES = np.array([0, 2 / 3, 1]), np.array([0.35, 0.15, 0.5])


@pytest.mark.parametrize("size", [10, 400])
def test_mean_interval_has_95_percent_coverage(size):
    samples = np.random.default_rng(0).choice(LEVELS, (2000, size), p=PROBABILITIES)
    covered = [
        interval.low <= LEVELS @ PROBABILITIES <= interval.high for interval in map(compute_mean_interval, samples)
    ]
    assert 0.935 < np.mean(covered) < 0.98


def test_mean_interval_of_five_correct_answers_is_wide():
    interval = compute_mean_interval([1] * 5)
    assert (interval.mean, interval.high) == (1, 1)
    assert interval.low < 0.6


def test_paired_difference_agrees_with_scipy():
    first, second = np.random.default_rng(0).choice(LEVELS, (2, 50))
    interval = compute_paired_difference(first, second)
    assert (interval.low, interval.high) == pytest.approx(stats.ttest_rel(first, second).confidence_interval())
    assert compute_paired_difference([1], [0]).format_percent(signed=True) == "+100.00 (-100.00 to +100.00)"


@pytest.mark.parametrize("scores", [[], [55.0], [float("nan")], [None]])
def test_mean_interval_rejects_invalid_scores(scores):
    with pytest.raises(ValueError, match="score"):
        compute_mean_interval(scores)


def test_paired_difference_rejects_unequal_lengths():
    with pytest.raises(ValueError, match="same questions"):
        compute_paired_difference([1], [1, 0])


def test_harmonic_intervals_have_95_percent_coverage():
    accuracies, baseline_accuracies = np.array([0.3, 0.6]), np.array([0.2, 0.55])
    true_mean = stats.hmean(accuracies)
    true_difference = true_mean - stats.hmean(baseline_accuracies)
    covered = []
    for draws in np.random.default_rng(0).random((1000, 2, 200)):
        groups, baseline_groups = draws < accuracies[:, None], draws < baseline_accuracies[:, None]
        mean = stats.hmean(groups.mean(axis=1))
        interval = compute_harmonic_interval(mean, groups)
        difference = compute_harmonic_difference(
            mean - stats.hmean(baseline_groups.mean(axis=1)), groups, baseline_groups
        )
        covered.append(
            (interval.low <= true_mean <= interval.high, difference.low <= true_difference <= difference.high)
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.025)
