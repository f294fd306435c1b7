from collections import Counter
from random import Random

from kbvqa_hf.modeling.training.synthetic import (
    create_document_example,
    create_unrelated_example,
    find_main_object,
    find_mention,
)
from kbvqa_hf.processing.prompts import NOT_STATED
from kbvqa_hf.schema import Context, DetectedObject, Scene

OBJECT_SIZES = {"person": 90, "couch": 50, "dog": 20, "cat": 10}
OBJECTS = tuple(DetectedObject(label, 0.9, (0, 0, size, size)) for label, size in OBJECT_SIZES.items())
SCENE = Scene("A man and his dog on a sofa", OBJECTS)


def test_find_main_object_prefers_the_caption_then_the_largest():
    assert find_main_object(SCENE) == "dog"
    assert find_main_object(Scene("", OBJECTS)) == "couch"
    assert find_main_object(Scene("", OBJECTS[:1])) is None


def test_document_example_states_the_answer_about_the_main_object():
    random = Random(0)
    examples = [create_document_example(Context("Why?", SCENE), random) for _ in range(400)]
    for example in examples:
        (answer,), texts = example.answers, [passage.text for passage in example.passages]
        assert 1 <= len(texts) <= 3
        assert "this " in example.context.question
        assert "dog" not in example.context.question
        assert answer == NOT_STATED or any(answer in text and find_mention("dog", text) is not None for text in texts)
        assert all(find_mention("cat", text) is None for text in texts)  # It could be "this animal" too.
    answer_counts = Counter(example.answers[0] for example in examples)
    assert 70 < answer_counts[NOT_STATED] < 130
    assert len(answer_counts) > 200


def test_unrelated_example_keeps_the_question_and_abstains():
    example = create_unrelated_example(Context("Why?", Scene()), Random(0))
    assert example.passages
    assert example.context.question == "Why?"
    assert example.answers == (NOT_STATED,)
