import pytest

from kbvqa_hf.utils.reasoning import mask_reasoning


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\nA cat?\n</think>\n\ndog",
        "A cat? No.</think>dog",
        "<thinking>A cat?</thinking> dog",
        "[THINK]A cat?[/THINK]dog",
        "<|channel>thought\nA cat?<channel|>dog<turn|>",
        "<|channel|>analysis<|message|>A cat?<|end|><|start|>assistant<|channel|>final<|message|>dog<|return|>",
        "Thinking Process:\n\n1. **Analyze:** A cat?\n2. It barks.\n\ndog",
        "Thinking Process:\n1. A cat?\n2. It barks.\ndog",
        "Thinking Process: the user asks about a cat.\n\nOr is it barking?\n\ndog",
        "Here's a thinking process that leads to the answer:\n\n* A cat?\n\ndog\n",
        "dog<|eot_id|><|start_header_id|>assistant<|end_header_id|>cat",
        "<|im_start|>assistant\ndog<|im_end|>",
        "<|begin_of_box|>dog<|end_of_box|>",
        "<s> dog</s>",
        "dog<end_of_utterance>",
    ],
)
def test_mask_reasoning_leaves_the_answer_at_its_offset(reply):
    text = mask_reasoning(reply)
    assert text.strip() == "dog"
    assert text.index("dog") == reply.index("dog")


@pytest.mark.parametrize(
    ("reply", "truncated"),
    [
        ("<think>A cat", False),
        ("<|channel|>analysis<|message|>A cat", True),
        ("**Thinking Process:**\n\nA cat", False),
        ("Thinking Process:\n\n1. A cat?\n\n2. A cow?", False),
        ("Thinking Process:\n\n1. The answer is cat?\n\nOr", True),
    ],
)
def test_mask_reasoning_leaves_nothing_of_unfinished_reasoning(reply, truncated):
    assert not mask_reasoning(reply, truncated).strip()


@pytest.mark.parametrize("reply", ["thinking", "3 < 4 > 2", "a <b> tag", "analysis"])
def test_mask_reasoning_keeps_ordinary_text(reply):
    assert mask_reasoning(reply) == reply
