import pytest

from kbvqa_hf.processing.lettered_options import LetteredQuestion, parse_lettered_options

CHOICES = ("a dog", "vitamin A", "St. Louis")


@pytest.mark.parametrize(
    "options",
    [
        " A. a dog B. vitamin A C. St. Louis",
        " (A) a dog (B) vitamin A (C) St. Louis",
        " (a) a dog, (b) vitamin A, or (c) St. Louis?",
        " A) a dog; B) vitamin A; C) St. Louis.",
        "\nOptions:\nA: a dog\nB: vitamin A\nC: St. Louis\n",
        "\r\nA. a dog\r\nB. vitamin A\r\nC. St. Louis\r\nSelect the best one.",
    ],
)
def test_parse_lettered_options_reads_each_style(options):
    assert parse_lettered_options(f"Which is it?{options}") == LetteredQuestion("Which is it?", CHOICES)


def test_parse_lettered_options_reads_alternatives_inside_a_question():
    assert parse_lettered_options("Is it (a) a cat or (b) a dog?").choices == ("a cat", "a dog")


def test_parse_lettered_options_returns_letters_if_the_question_requests_a_letter():
    assert parse_lettered_options("Which? A. up B. down Answer with the letter.").letters == ("A", "B")


@pytest.mark.parametrize(
    "question",
    [
        "What is a baby of this animal called?",
        "This has vitamin A. Does it have vitamin B. too?",
        "Did A. Smith or B. Jones paint this?",
        "What is part (a) for?",
        "Which is larger, (a) or (b)?",
        "What connects the parts (a) and (b) in this diagram?",
        "A. What is it? B. Where is it?",
    ],
)
def test_parse_lettered_options_ignores_other_questions(question):
    assert parse_lettered_options(question) is None
