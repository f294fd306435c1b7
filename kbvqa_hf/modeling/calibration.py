"""From a ranking to the probability that each answer is correct."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit

from kbvqa_hf.modeling.ranking import ScoredCandidate

MAX_MARGIN = 6.0
MIN_LOGPROB = -12.0
PRIOR_STRENGTH = 2.0

COEFFICIENTS: Mapping[str, tuple[float, ...]] = {
    "vision": (0.288, 0.396, 0.825, 0.0, 0.0),
    "weighed": (1.361, 0.105, 0.469, 0.385, 0.0),
    "choices": (-0.069, 0.357, 0.092, 0.158, 0.0),
    "documents": (0.0, 1.0),
    "generated": (0.5, 0.0, 0.0, 0.8, 0.0),
    "chosen": (0.5, 0.0, 0.0, 0.8, 0.0),
}
"""For each route, a logistic model: the intercept, then a weight for each value of `extract_features`.

The one feature of "documents" is the logit of the probability from retrieval and verification. These are the priors
for models that have no `calibration` setting.
"""
HIGH_EFFORT_KEYS = {"weighed": "weighed_high", "choices": "choices_high"}
"""At high effort these routes also take the easy questions, and have a third score, so they may have their own fit."""


def resolve_coefficients(stored: Mapping[str, tuple[float, ...]]) -> dict[str, tuple[float, ...]]:
    """Return each route's `stored` coefficients, or its prior if it has none or they were fitted on other features."""
    priors = {**COEFFICIENTS, **{key: COEFFICIENTS[route] for route, key in HIGH_EFFORT_KEYS.items()}}
    return dict(COEFFICIENTS) | {key: stored[key] for key in priors if len(stored.get(key, ())) == len(priors[key])}


def extract_features(ranking: Sequence[ScoredCandidate]) -> tuple[float, ...]:
    """Return the best answer's margin over all others together, both log-probabilities, and whether OCR read it.

    The captioner's log-probability of a long code is low even if it is right, so it counts as 0 once OCR confirms it.
    """
    best, *others = ranking
    margin = best.combined_score - float(np.logaddexp.reduce([-math.inf, *(item.combined_score for item in others)]))
    vision_logprob = None if best.is_transcribed else best.vision_logprob
    logprobs = (max(logprob or 0.0, MIN_LOGPROB) for logprob in (vision_logprob, best.reader_logprob))
    return min(margin, MAX_MARGIN), *logprobs, float(best.is_transcribed)


def predict_probability(coefficients: Sequence[float], features: Sequence[float]) -> float:
    return float(expit(np.dot(coefficients, (1.0, *features))))


def compute_scores(
    ranking: Sequence[ScoredCandidate], features: Sequence[float], coefficients: Sequence[float]
) -> list[float]:
    """Return the best answer's calibrated probability, and for each other answer, that times its odds against it."""
    odds = [math.exp(min(item.combined_score - ranking[0].combined_score, 0.0)) for item in ranking]
    return (predict_probability(coefficients, features) * np.minimum.accumulate(odds)).tolist()


def fit_coefficients(
    features: Sequence[Sequence[float]], targets: Sequence[float], prior: Sequence[float]
) -> tuple[float, ...]:
    """Fit a logistic regression to `targets` between 0 and 1, regularized toward `prior`."""
    from scipy import optimize

    inputs, target_values = np.column_stack([np.ones(len(features)), features]), np.asarray(targets)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offsets = inputs @ coefficients, coefficients - prior
        loss = (np.logaddexp(0, logits) - target_values * logits).sum() + PRIOR_STRENGTH * offsets @ offsets / 2
        return loss, inputs.T @ (expit(logits) - target_values) + PRIOR_STRENGTH * offsets

    return tuple(optimize.minimize(compute_loss, np.asarray(prior, float), jac=True).x.round(3).tolist())
