import numpy as np
import pytest

from kbvqa_hf.utils.validation import validate_choices, validate_question


def test_validate_question_strips_only_surrounding_whitespace():
    assert validate_question("  Où est [/QES] ça?\n") == "Où est [/QES] ça?"


def test_validate_choices_drops_blank_choices_and_keeps_the_order():
    assert validate_choices(np.array([" b", "A", " ", "b"])) == ("b", "A", "b")


@pytest.mark.parametrize(
    ("question", "message"),
    [(" \n", "empty"), (None, "NoneType"), (b"Why?", "bytes"), ("a" * 4001, "4,000"), ("caf\udce9", "character 4")],
    ids=["blank", "None", "bytes", "too long", "lone surrogate"],
)
def test_validate_question_rejects_invalid_text(question, message):
    with pytest.raises(ValueError, match=message):
        validate_question(question)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("red", "list of strings"),
        ({"red", "green"}, "not set"),
        ([], "not 0"),
        (["a"] * 1001, "not 1,001"),
        (["a" * 1001], "Choice 1 has 1,001 characters"),
        (["a" * 1000] * 17, "17,000 characters together"),
        ([" ", ""], "Every choice is empty"),
        (["", 3], "Choice 2 must be a string"),
    ],
)
def test_validate_choices_rejects_invalid_choices(choices, message):
    with pytest.raises(ValueError, match=message):
        validate_choices(choices)
