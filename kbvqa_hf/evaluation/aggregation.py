"""Aggregation of per-question scores into means with intervals, overall and by category."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from kbvqa_hf.evaluation.intervals import (
    Interval,
    compute_harmonic_difference,
    compute_harmonic_interval,
    compute_mean_interval,
    compute_paired_difference,
)
from kbvqa_hf.evaluation.references import References
from kbvqa_hf.metrics.infoseek_protocol import compute_infoseek_score, group_by_split
from kbvqa_hf.normalization import normalize_unicode

NO_CATEGORY = "(none)"

QuestionScores = Mapping[str, float]
"""One metric's scores, by `question_id`."""


@dataclass(frozen=True)
class MetricSummary:
    question_count: int
    score: Interval
    baseline_score: Interval | None = None
    difference: Interval | None = None
    """The paired difference from the baseline. None for a precision, if the two answered different questions."""


def summarize_mean(scores: QuestionScores, baseline_scores: QuestionScores | None) -> MetricSummary:
    """Return the mean of `scores`, compared with that of `baseline_scores` if there are any."""
    values = list(scores.values())
    if not baseline_scores:
        return MetricSummary(len(values), compute_mean_interval(values))
    difference = None
    if scores.keys() == baseline_scores.keys():
        difference = compute_paired_difference(values, [baseline_scores[question_id] for question_id in scores])
    baseline_score = compute_mean_interval(list(baseline_scores.values()))
    return MetricSummary(len(values), compute_mean_interval(values), baseline_score, difference)


def summarize_infoseek(
    scores: QuestionScores, baseline_scores: QuestionScores | None, references: References
) -> MetricSummary:
    """Return InfoSeek's harmonic mean over its splits, compared with that of `baseline_scores` if there are any."""
    rows = [row for question_id in scores if (row := references.by_id[question_id].infoseek)]

    def summarize_run(run_scores: QuestionScores) -> tuple[Interval, list[list[float]]]:
        groups = group_by_split([run_scores[question_id] for question_id in scores], rows)
        return compute_harmonic_interval(compute_infoseek_score(groups), [*groups.values()]), [*groups.values()]

    score, groups = summarize_run(scores)
    if not baseline_scores:
        return MetricSummary(len(scores), score)
    baseline_score, baseline_groups = summarize_run(baseline_scores)
    difference = compute_harmonic_difference(score.mean - baseline_score.mean, groups, baseline_groups)
    return MetricSummary(len(scores), score, baseline_score, difference)


def summarize_categories(
    scores: QuestionScores, baseline_scores: QuestionScores | None, references: References
) -> dict[str, MetricSummary]:
    """Return each category's mean. InfoSeek's categories are its splits, and the question types within each.

    A category that has several spellings ("Pets", "PETS.") is listed under the first.
    """
    ids_by_category: dict[str, list[str]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for question_id in scores:
        reference = references.by_id[question_id]
        if row := reference.infoseek:
            names = [row.split, f"{row.split}, {row.question_type}"] if row.question_type else [row.split]
        else:
            name = reference.category or NO_CATEGORY
            names = [spellings.setdefault(normalize_unicode(name).casefold().rstrip("."), name)]
        for name in names:
            ids_by_category[name].append(question_id)
    if ids_by_category.keys() == {NO_CATEGORY}:
        return {}
    return {
        name: summarize_mean(
            {question_id: scores[question_id] for question_id in question_ids},
            baseline_scores and {question_id: baseline_scores[question_id] for question_id in question_ids},
        )
        for name, question_ids in sorted(ids_by_category.items())
    }
