"""Combining the captioner's and the reader's log-probabilities, and aggregating the rankings of several prompts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbvqa_hf.normalization import is_code, normalize_answer

TRANSCRIBED_CODE_BONUS = 4.0
"""In nats. Both models prefer a familiar misspelling of a code to the characters that OCR read."""


@dataclass(frozen=True)
class ScoredCandidate:
    """An answer with each model's log-probability of it. That is None if the model did not or cannot score it."""

    answer: str
    vision_logprob: float | None = None
    reader_logprob: float | None = None
    image_text_score: float = 0.0
    """The weighted logit of the image-text encoder, relative to that of the answer that matches the image best."""
    combined_score: float = 0.0
    votes: int = 0
    is_transcribed: bool = False
    """Whether the question asks for text in the image, and OCR read this answer there."""


def rank_candidates(candidates: Sequence[ScoredCandidate], reader_weight: float) -> list[ScoredCandidate]:
    """Sort `candidates` by the weighted sum of their scores, best first. Ties keep their order."""

    def combine(candidate: ScoredCandidate) -> ScoredCandidate:
        weight = 1.0 if candidate.vision_logprob is None else reader_weight
        score = (candidate.vision_logprob or 0.0) + weight * (candidate.reader_logprob or 0.0)
        score += TRANSCRIBED_CODE_BONUS if candidate.is_transcribed and is_code(candidate.answer) else 0.0
        return replace(candidate, combined_score=score + candidate.image_text_score)

    return sorted(map(combine, candidates), key=lambda candidate: -candidate.combined_score)


def aggregate_rankings(rankings: Sequence[Sequence[ScoredCandidate]], exact: bool = False) -> list[ScoredCandidate]:
    """Merge rankings by majority vote of their first answers. Ties go to the more probable answer.

    Equivalent spellings count as one answer, unless `exact` is set.
    """
    groups: dict[str, list[ScoredCandidate]] = defaultdict(list)
    for ranking in rankings:
        for rank, candidate in enumerate(ranking):
            key = candidate.answer if exact else normalize_answer(candidate.answer) or candidate.answer
            groups[key].append(replace(candidate, votes=int(rank == 0)))

    def average_probability(logprobs: Sequence[float | None]) -> float | None:
        values = [logprob for logprob in logprobs if logprob is not None]
        return float(np.logaddexp.reduce(values)) - math.log(len(rankings)) if values else None

    merged = [
        replace(
            max(group, key=lambda candidate: candidate.combined_score),
            reader_logprob=average_probability([candidate.reader_logprob for candidate in group]),
            combined_score=average_probability([candidate.combined_score for candidate in group]) or 0.0,
            votes=sum(candidate.votes for candidate in group),
        )
        for group in groups.values()
    ]
    return sorted(merged, key=lambda candidate: (-candidate.votes, -candidate.combined_score))
