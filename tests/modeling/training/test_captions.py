import json

import pytest

from kbvqa_hf.modeling.training.captions import attach_captions, mask_answers, read_captions, truncate_caption
from kbvqa_hf.modeling.training.recipe import Recipe

ROWS = [{"question_id": index, "answers": ["surf"]} for index in range(5)]
CAPTIONS = {"0": "A man at sea.", "1": "A man surfing.", "2": "A man surfing.", "3": "A man surfing."}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ["A man at sea.", "A man surfing.", "A man surfing.", "A man surfing."]),
        ({"answer_captions": "drop"}, ["A man at sea."]),
        ({"answer_captions": "mask"}, ["A man at sea.", "A man.", "A man.", "A man."]),
        ({"answer_captions": "drop", "answer_caption_fraction": 0.25}, ["A man at sea.", "A man surfing."]),
    ],
)
def test_attach_captions_applies_the_policy_for_stated_answers(overrides, expected):
    assert [row["caption"] for row in attach_captions(ROWS, CAPTIONS, Recipe(**overrides))] == expected


def test_mask_answers_matches_whole_words_only():
    assert mask_answers("A cat on a catamaran.", ["cat", "on a boat"]) == "A on a catamaran."


def test_truncate_caption_keeps_the_first_sentence_of_any_length():
    assert truncate_caption("A dog runs on grass. It is brown.", 2) == "A dog runs on grass."


def test_read_captions_joins_a_list(tmp_path):
    (tmp_path / "captions.json").write_text(json.dumps({"7": ["A dog.", "A sofa."]}), encoding="utf-8-sig")
    assert read_captions(tmp_path / "captions.json") == {"7": "A dog. A sofa."}


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "JSON object"), ('{"7": 1}', "'7' must be text"), ("{", "line 1")]
)
def test_read_captions_names_the_file_and_the_error(tmp_path, text, message):
    (tmp_path / "captions.json").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"captions.json.*{message}"):
        read_captions(tmp_path / "captions.json")
