from kbvqa_hf.modeling.training.examples import compute_answer_distribution, create_choice_example, create_example
from tests.modeling.training.synthetic_data import described_rows


def test_answer_distribution_groups_by_normal_form_and_keeps_spelling():
    answers = ["skis", "Two", "2", "two", "Two"]
    assert compute_answer_distribution(answers) == [("Two", 0.8), ("skis", 0.2)]
    assert compute_answer_distribution(answers, "most_frequent") == [("Two", 1.0)]


def test_create_example_uses_choices_when_row_has_no_answers():
    row = {"question": "Which?", "choices": ["red", "", "blue"], "correct_choice_idx": 2}
    assert create_example(row).choices == ("red", "blue")
    assert create_example(row).answers == ("blue",)
    assert create_example(row | {"correct_choice_idx": None}).answers == ()


def test_create_example_takes_negatives_from_candidates_that_match_no_reference():
    example = create_example(described_rows(1)[0])
    assert example.negatives == ("blue", "green", "the dog")
    assert example.context.question_features.candidates == ()


def test_create_choice_example_takes_negatives_from_wrong_choices():
    row = described_rows(1)[0] | {"choices": ["pink", "red", "gray"], "correct_choice_idx": 1}
    assert create_choice_example(row).negatives == ("pink", "gray")
