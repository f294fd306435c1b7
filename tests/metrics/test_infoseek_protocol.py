import pytest

from kbvqa_hf.metrics.infoseek_protocol import compute_infoseek_score, parse_infoseek_reference, score_infoseek_answer


def parse_reference(answer_eval, **fields):
    return parse_infoseek_reference({"answer_eval": answer_eval, "data_split": "val_unseen_entity", **fields})


@pytest.mark.parametrize(
    ("prediction", "numeric_range", "expected"),
    [
        ("about 1,100 meters", [900, 1100], 1),
        ("1101", [900, 1100], 0),
        ("1e3", [900, 1100], 1),
        ("950-1000", [900, 1100], 1),
        ("900 to 1300", [900, 1100], 1),
        ("900 to 1301", [900, 1100], 0),
        ("1000 or 5", [900, 1100], 1),
        ("between 910 and 990, since 1950", [900, 1100], 1),
        ("-3.2--2.8", [-3.3, -2.7], 1),
        ("3", [-3.3, -2.7], 0),
        ("-3.", [-3.3, -2.7], 1),
        ("unknown", [-1, 1], 1),
        ("unknown", [1, 2], 0),
        (None, [-1, 1], 0),
        (".5", [4, 6], 1),
        ("-.5.3", [-1, -0.4], 1),
        ("1 to 1e999", [1, 2], 0),
    ],
)
def test_numerical_answer_is_compared_with_the_range(prediction, numeric_range, expected):
    assert score_infoseek_answer(prediction, parse_reference([{"range": numeric_range}])) == expected


@pytest.mark.parametrize(("prediction", "expected"), [("The N. Ridge.", 1), ("north-ridge", 0), ("in North Ridge", 0)])
def test_string_answer_needs_an_exact_match(prediction, expected):
    assert score_infoseek_answer(prediction, parse_reference(["North Ridge", "N. Ridge"])) == expected


@pytest.mark.parametrize("answer_eval", [{"range": [1, 2]}, '[{"range": [1, 2]}]', [{"range": ["1", "2"]}]])
def test_reference_range_is_parsed_in_every_notation(answer_eval):
    assert parse_reference(answer_eval).numeric_range == (1, 2)


@pytest.mark.parametrize("answer_eval", [[], ["18"], "eighteen", [{"wikidata": 18}]])
def test_numerical_reference_without_a_range_is_rejected(answer_eval):
    with pytest.raises(ValueError, match="answer_eval is"):
        parse_reference(answer_eval, question_type="Numerical")


@pytest.mark.parametrize(
    ("first_split", "second_split", "expected"),
    [([1, 0, 0], [1], 0.5), ([1] + [0] * 6, [1], 0.2501), ([0], [1], 0)],
)
def test_score_is_the_harmonic_mean_of_rounded_accuracies(first_split, second_split, expected):
    assert compute_infoseek_score({"unseen_question": first_split, "unseen_entity": second_split}) == expected
