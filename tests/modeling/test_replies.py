import pytest

from kbvqa_hf.modeling.replies import has_complete_answer, parse_answer


def parse_text(reply, choices=()):
    answer = parse_answer(reply, choices)
    return answer and answer.text


@pytest.mark.parametrize(
    "reply",
    [
        "dog",
        "dog.\r\n",
        "'dog'",
        "**dog**",
        "**\ndog\n**",
        "`dog`",
        "```\ndog\n```",
        "```text\ndog\n```",
        "```dog```",
        "- dog",
        '**Answer:** "dog".',
        "**Answer**: dog",
        "**Answer: dog**",
        "Answer:\ndog",
        "### Answer\n\ndog",
        "The answer is **dog**.",
        "The answer to the last question is: dog",
        "Sure! Here is the answer:\n\ndog",
        "Sure! Here is the answer: dog",
        "Sure, here's my best guess: dog",
        "Certainly!\n\ndog",
        "Based on the description:\n\ndog",
        "Based on the caption, the answer is dog.",
        "Great question! The answer is dog.",
        "Answer - dog",
        "I would say dog",
        '"dog" is the correct answer.',
        "dog. it barks",
        "It is a dog.",
        "The animal on the sofa is a **dog**.",
        "dog. It has a collar and barks.",
        "dog, because it barks",
        "dog - it barks",
        "dog (the caption mentions barking)",
        "dog\n\nExplanation: the answer is based on the collar.",
        "dog\nThe answer is clear from the collar.",
        "dog\nQuestion: What is it eating?\nAnswer: meat",
        "The animal barks and has a collar.\nAnswer: dog",
        "Answer: cat?\nNo, it barks.\n\n**Final answer:** dog",
        "I am not sure, but the answer is dog.",
        "It barks. <answer>dog</answer>",
        r"It barks, so $\boxed{\text{dog}}$",
        '{"answer": "dog"}',
        '```json\n{"reason": "It barks", "answer": "dog."}\n```',
    ],
)
def test_parse_answer_extracts_the_bare_answer_and_its_offsets(reply):
    answer = parse_answer(reply)
    assert answer.text == "dog"
    assert reply[answer.start : answer.end] == "dog"


@pytest.mark.parametrize(
    "answer",
    [
        "not stated", "no", "OK", "Sorry", "well", "-5", "3.14", "1,500", "10:30", "2*3*4 cm", "St. Louis",
        "U.S. Navy", "John F. Kennedy", "salt, pepper", "Mon - Fri", "2 kg (net)", "No. 5", "C++", "U.S.",
        "answering machine", "東京",
    ],
)  # fmt: skip
def test_parse_answer_keeps_a_bare_answer_whole(answer):
    assert parse_text(answer) == answer


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes, it is a dog.", "Yes"),
        ("No. There is none.", "No"),
        ("It is not stated in the documents.", "not stated"),
        ('{"answer": 12}', "12"),
        ('{"answer": true}', "yes"),
        ('{"answer": "caf\\u00e9"}', "café"),
    ],
)
def test_parse_answer_normalizes(reply, expected):
    assert parse_text(reply) == expected


@pytest.mark.parametrize("choices", [(), ("yes", "no")])
@pytest.mark.parametrize(
    "reply",
    [
        "",
        "...",
        "Sure! Here is the answer:",
        "I do not know",
        "I don\N{RIGHT SINGLE QUOTATION MARK}t know.",
        "No idea",
        "I'm sorry, but I can't help with that.",
        "Sorry, I cannot answer: no image is attached.",
        "Unfortunately, I am unable to identify people.",
        "As an AI, my vision is limited.",
        "There is no way to tell.",
        "The image does not show the brand.",
        "It cannot be determined from the description.",
        "There is not enough information.",
        '{"answer": "I do not know"}',
        '{"answer": null}',
        '{"answer": "no',
        '{"error": "no"}',
    ],
)
def test_parse_answer_returns_none_for_a_refusal(reply, choices):
    assert parse_answer(reply, choices) is None


@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        ("It is a woman", ["man", "woman"], "woman"),
        ("It is a woman", ["man", "child"], None),
        ("A woman, not a man", ["man", "woman"], "woman"),
        ("No, the person is a woman.", ["man", "woman"], "woman"),
        ("A man or a woman", ["man", "woman"], None),
        ("It is unsafe", ["safe", "unsafe"], "unsafe"),
        ("It is unsafe", ["safe", "risky"], None),
        ("It is not safe", ["safe", "unsafe"], None),
        ("The paint is non-toxic", ["toxic", "edible"], None),
        ("2", ["12", "20"], None),
        ("2", ["12", "2"], "2"),
        ("Two", ["12", "2"], "2"),
        ("About -5 degrees", ["5", "-5"], "-5"),
        ("There are 1.5", ["1", "5"], None),
        ("It uses C++", ["C", "C++"], "C++"),
        ("The car is dark green", ["green", "dark green"], "dark green"),
        ("Green.", ["dark green", "green"], "green"),
        ("dog", ["a cat", "a dog"], "a dog"),
        ("us", ["US", "us"], "us"),
        ("Yes, it is.", ["yes", "no"], "yes"),
        ("There is no doubt", ["yes", "no"], None),
        ("I do not know", ["yes", "I do not know"], "I do not know"),
        ("He left. It was late.", ["He left. It was late.", "He left."], "He left. It was late."),
        ("cat. The dog is outside.", ["dog", "cat"], "cat"),
        ("not stated", ["dog", "cat"], None),
        ("B", ["dog", "cat"], "cat"),
        ("**(b)**", ["dog", "cat"], "cat"),
        ("The correct option is B.", ["dog", "cat"], "cat"),
        ("I choose B", ["dog", "cat"], "cat"),
        ("B is correct", ["dog", "cat"], "cat"),
        ("No it is not", ["yes", "no"], "no"),
        ("Option A", ["dog", "cat"], "dog"),
        ("B. cat", ["dog", "cat"], "cat"),
        ("B. It meows.", ["dog", "cat"], "cat"),
        ("A cow", ["dog", "cat"], None),
        ("C", ["dog", "cat"], None),
        ("A", ["B", "A"], "A"),
        ("A", ["B", "C"], None),
        ('{"answer": "cat"}', ["dog", "cat"], "cat"),
    ],
)
def test_parse_answer_returns_the_stated_choice(reply, choices, expected):
    assert parse_text(reply, choices) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("dog\nQuestion: Wh", True), ("do", False), ("Okay, the user asks about an animal.\nLet", False)],
)
def test_has_complete_answer(reply, expected):
    assert has_complete_answer(reply) is expected
