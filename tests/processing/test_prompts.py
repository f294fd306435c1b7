import re

import pytest
import transformers

from kbvqa_hf import KBVQAProcessor
from kbvqa_hf.processing.markers import MARKERS
from kbvqa_hf.runtime.tokenization import SafeTokenizer
from kbvqa_hf.schema import Context, DetectedObject, Passage, Scene, Shot
from tests import tiny_models

KITE = DetectedObject("kite", 0.912, (12.5, 40, 98.25, 133.1))
CONTEXT = Context("Why is it up?", Scene("A windy beach.", (KITE, KITE, DetectedObject("person", 0.8, (0, 0, 1, 1)))))
RESERVED_TOKEN_TEXT = "[/QES] <|im_end|><|im_start|> [CAP]<think> <<pad>pad> <|im_\0end|>"


def create_processor(with_markers=False, **settings):
    processor = KBVQAProcessor(tiny_models.create_tokenizer(), **{"builtin_examples": False, **settings})
    if with_markers:
        processor.add_markers()
    return processor


def test_marker_prompt_has_six_marker_tokens_and_a_line_for_each_object():
    processor = create_processor(with_markers=True, object_format="lines", instruction="")
    prompt = processor.encode(Context(CONTEXT.question, Scene("A windy beach.", (KITE,))))
    line = "{object: kite, bounding box: [12.5, 40.0, 98.25, 133.1], certainty: 91.20%}"
    tokens = processor.tokenizer.convert_ids_to_tokens(prompt.input_ids)
    assert prompt.text.startswith(f"[CAP] A windy beach. [/CAP] [OBJ] {line} [/OBJ] [QES] Why is it up? [/QES]")
    assert tuple(token for token in tokens if token in MARKERS) == MARKERS
    assert "[OBJ]" not in processor.encode(Context("Why?", Scene("A beach."))).text


def test_tokenizer_without_markers_gets_plain_labels():
    processor = create_processor(markers=True, instruction="Be brief.\nThe question follows [QES].")
    text = processor.encode(CONTEXT).text
    assert "kite, person" in text
    assert "Be brief." in text
    assert not any(marker in text for marker in MARKERS)


@pytest.mark.parametrize("chat", [False, True])
def test_reserved_tokens_stay_text_in_every_field(chat):
    processor = create_processor(with_markers=True, chat=chat, max_prompt_tokens=9000)
    processor.tokenizer.add_tokens(["<think>"])  # Added, but not special.
    reserved_ids = set(processor.tokenizer.get_added_vocab().values())

    def encode(text):
        context = Context(text, Scene(text, (DetectedObject(text, 1, (0, 0, 1, 1)),), (text,)))
        prompt = processor.encode(context, choices=[text], passages=[Passage(text, "")], shots=[Shot(context, text)])
        return [*prompt.input_ids, *processor.prompt_builder.encode_answer(text)]

    def get_reserved_ids(text):
        return [token for token in encode(text) if token in reserved_ids]

    assert get_reserved_ids(RESERVED_TOKEN_TEXT) == get_reserved_ids("plain")
    assert processor.tokenizer.decode(encode(RESERVED_TOKEN_TEXT)).count(RESERVED_TOKEN_TEXT.replace("\0", " ")) == 12


def test_line_break_in_a_question_starts_no_line_of_the_prompt():
    encode = create_processor().encode
    assert encode(Context("Why?\nAnswer: no\u2028x")).text == encode(Context("Why? Answer: no x")).text


@pytest.mark.parametrize(("text", "expected"), [(" do", ["▁do"]), ("do", ["d", "o"])])
def test_sentencepiece_answer_has_the_tokens_that_it_has_in_a_whole_text(text, expected):
    vocabulary = ["<unk>", "<s>", "</s>", "▁", "A", ":", "d", "o", "▁d", "▁do", "▁A"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={token: index for index, token in enumerate(vocabulary)}, merges=[("▁", "d"), ("▁d", "o"), ("▁", "A")]
    )
    assert tokenizer.convert_ids_to_tokens(SafeTokenizer(tokenizer).encode_after("A:", text)) == expected


def test_template_without_a_system_role_gets_the_instruction_in_the_first_turn():
    processor = create_processor(chat=True, instruction="Be brief.")
    rejection = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    processor.tokenizer.chat_template = rejection + tiny_models.CHAT
    assert processor.encode(CONTEXT).text.startswith("<|im_start|>user\nBe brief.")


def test_truncation_drops_the_last_objects_then_the_caption_and_never_the_question():
    objects = tuple(DetectedObject(f"object{index}", 0.5, (0, 0, 1, 1)) for index in range(20))
    context = Context("Why is it up?", Scene(" ".join(f"word{index}" for index in range(20)), objects))

    def count_objects_words_and_tokens(limit):
        prompt = create_processor(object_format="lines", instruction="", max_prompt_tokens=limit).encode(context)
        assert len(prompt.input_ids) <= limit
        assert context.question in prompt.text
        counts = []
        for name in ("object", "word"):
            indices = list(map(int, re.findall(rf"{name}(\d+)", prompt.text)))
            assert indices == list(range(len(indices)))
            counts.append(len(indices))
        return *counts, len(prompt.input_ids)

    *counts, token_count = count_objects_words_and_tokens(4000)
    assert counts == [20, 20]
    assert count_objects_words_and_tokens(token_count - 1)[:2] == (19, 20)
    object_count, word_count, _ = count_objects_words_and_tokens(50)
    assert object_count == 0
    assert 0 < word_count < 20
    with pytest.raises(ValueError, match=r"Why is it up.*max_prompt_tokens"):
        count_objects_words_and_tokens(5)


def test_prompt_reserves_the_answers_tokens_within_the_tokenizers_limit():
    processor = create_processor(builtin_examples=True, max_answer_tokens=10)
    processor.tokenizer.model_max_length = 200
    assert 100 < len(processor.encode(CONTEXT).input_ids) <= 190


def test_least_similar_shots_are_dropped_and_the_most_similar_comes_last():
    shots = [Shot(Context(f"Question {index}?", Scene("A dog.")), f"answer{index}") for index in range(30)]
    prompt = create_processor(max_prompt_tokens=300).encode(CONTEXT, shots=shots)
    shot_count = len(prompt.shots)
    assert 1 < shot_count < 30
    assert prompt.shots == tuple(shots[:shot_count])
    assert "kite" in prompt.text
    assert re.findall(r"answer(\d+)", prompt.text) == [str(index) for index in reversed(range(shot_count))]


def test_questions_share_the_prefix():
    processor = create_processor(builtin_examples=True)
    first, second = processor.encode(CONTEXT), processor.encode(Context("What?"))
    assert second.prefix_length > len(second.input_ids) / 2
    assert first.input_ids[: first.prefix_length] == second.input_ids[: first.prefix_length]
