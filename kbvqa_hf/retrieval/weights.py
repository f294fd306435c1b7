"""The fitted weights of retrieval and verification, which `benchmarks/documents/fit.py` writes."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from scipy.special import softmax

WEIGHTS_PATH = Path(__file__).with_name("weights.json")

type Features = Mapping[str, np.ndarray]
"""For each feature, by name, its value for each candidate."""


@cache
def load_weights() -> dict[str, dict[str, float]]:
    """Return the weights of each log-linear model, by its name and then by feature."""
    return json.loads(WEIGHTS_PATH.read_bytes())


def compute_logits(model_name: str, features: Features) -> np.ndarray:
    weights = load_weights()[model_name]
    return weights["bias"] + np.sum([weights[name] * values for name, values in features.items()], axis=0)


def compute_probabilities(logits: np.ndarray, none_logit: float = 0.0) -> np.ndarray:
    """Return each candidate's probability, in a softmax that also has the option that none is correct.

    >>> compute_probabilities(np.zeros(3)).tolist()
    [0.25, 0.25, 0.25]
    """
    return softmax(np.append(logits, none_logit))[:-1]
