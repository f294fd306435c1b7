import pytest

from kbvqa_hf.modeling import calibration
from kbvqa_hf.modeling.ranking import ScoredCandidate, aggregate_rankings, rank_candidates


def create_ranking(**logprobs):
    candidates = [ScoredCandidate(answer, reader_logprob=logprob) for answer, logprob in logprobs.items()]
    return rank_candidates(candidates, 1.0)


def get_answers(ranking):
    return [candidate.answer for candidate in ranking]


@pytest.mark.parametrize(("reader_weight", "expected"), [(1.0, ["dog", "cat"]), (0.25, ["cat", "dog"])])
def test_rank_candidates_weights_the_readers_logprob(reader_weight, expected):
    candidates = [
        ScoredCandidate("cat", vision_logprob=-1.0, reader_logprob=-3.0),
        ScoredCandidate("dog", vision_logprob=-2.0, reader_logprob=-1.0),
    ]
    assert get_answers(rank_candidates(candidates, reader_weight)) == expected


def test_aggregate_rankings_counts_equivalent_spellings_as_one_answer():
    ranking = aggregate_rankings([create_ranking(two=-3.0), create_ranking(cat=-0.1), create_ranking(**{"2": -2.0})])
    assert [(candidate.answer, candidate.votes) for candidate in ranking] == [("2", 2), ("cat", 1)]


@pytest.mark.parametrize("order", [1, -1])
def test_aggregate_rankings_breaks_a_tie_by_probability(order):
    rankings = [create_ranking(cat=-2.0, dog=-2.5), create_ranking(dog=-0.5, cat=-4.0)]
    assert get_answers(aggregate_rankings(rankings[::order])) == ["dog", "cat"]


def test_aggregate_rankings_keeps_exact_spellings_apart_on_request():
    assert get_answers(aggregate_rankings([create_ranking(a=-1.0, A=-2.0, the=-3.0)], exact=True)) == ["a", "A", "the"]


@pytest.mark.parametrize("route", ["vision", "weighed", "choices", "generated", "chosen"])
def test_scores_are_probabilities_in_descending_order(route):
    logprobs = [{"cat": -3.0}, {"cat": -3.0}, {"dog": -0.01}, {"cow": -900.0}]
    ranking = aggregate_rankings([create_ranking(**item) for item in logprobs])
    scores = calibration.compute_scores(
        ranking, calibration.extract_features(ranking), calibration.COEFFICIENTS[route]
    )
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] < scores[0] <= 1
