from random import Random

from kbvqa_hf.modeling.training.reading_examples import (
    create_entity_example,
    create_ocr_example,
    create_rationale_example,
)
from kbvqa_hf.modeling.training.synthetic_facts import BOOLEAN_FACTS
from kbvqa_hf.processing.prompts import NOT_STATED

ROW = {
    "question": "What is the jacket made of?",
    "answers": ["leather", "leather", "hide"],
    "rationales": ["It is black leather.", "It shines.", "Hides are tanned."],
}


def create_entity_examples():
    random = Random(0)
    return [create_entity_example(random) for _ in range(400)]


def test_entity_example_states_its_answer_or_abstains():
    examples = [example for example in create_entity_examples() if example.answers[0] not in ("yes", "no")]
    answered = [example for example in examples if example.answers != (NOT_STATED,)]
    assert 0.5 < len(answered) / len(examples) < 0.7
    assert all(any(example.answers[0] in passage.text for passage in example.passages) for example in answered)


def test_entity_example_inverts_the_cell_for_an_opposite_question():
    opposite_starts = {header: opposite.split("{this}") for header, _, opposite in BOOLEAN_FACTS}
    examples = [example for example in create_entity_examples() if example.answers[0] in ("yes", "no")]
    assert len(examples) > 30
    for example in examples:
        header, cell = example.passages[0].text.split("; ")[1].split(": ")
        start, end = opposite_starts[header]
        is_opposite = example.context.question.startswith(start) and example.context.question.endswith(end)
        assert (example.answers[0] != cell) == is_opposite


def test_ocr_example_has_its_answer_in_the_text():
    random = Random(0)
    for example in (create_ocr_example(random) for _ in range(50)):
        assert any(example.answers[0] in line for line in example.context.scene.text)


def test_rationale_example_abstains_only_without_any_reference():
    examples = [create_rationale_example(ROW, Random(seed)) for seed in range(30)]
    assert {(example.answers[0], example.passages[0].text) for example in examples} == {
        (NOT_STATED, "It shines."),
        ("leather", "It is black leather. It shines."),
        ("leather", "It shines. It is black leather."),
    }


def test_rationale_example_is_none_without_rationales():
    assert create_rationale_example(ROW | {"rationales": None}, Random(0)) is None
