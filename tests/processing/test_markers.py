import json

import pytest
import transformers
from tokenizers import Tokenizer

from kbvqa_hf.configuration import DEFAULT_READER
from kbvqa_hf.processing.markers import MARKERS, add_markers
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS
from tests import tiny_models

TEXTS = [
    tiny_models.CORPUS,
    "Où est À Á õ ö ÷ ø ù ú û ü ý þ ÿ? <0xC0> 東京 🐈 \U0010ffff\t  two spaces\r\n",
    "".join(map(chr, range(1, 0x800))),
]


def create_tokenizer_without_spare_bytes(special_tokens):
    """Like SmolLM2's, its vocabulary lacks the bytes that UTF-8 never contains."""
    state = json.loads(tiny_models.create_tokenizer().backend_tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    for character, token in zip("ÀÁõö÷øùúûüýþÿ", special_tokens, strict=True):
        vocabulary[token] = vocabulary.pop(character)
    template = tiny_models.CHAT + "<｜User｜>"  # noqa: RUF001
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)), chat_template=template
    )
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    return tokenizer


def load_default_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEFAULT_READER, **DEFAULT_HUB_OPTIONS.get_kwargs(DEFAULT_READER))


@pytest.mark.parametrize(
    "create_tokenizer",
    [
        tiny_models.create_tokenizer,
        tiny_models.create_byte_fallback_tokenizer,
        lambda: create_tokenizer_without_spare_bytes([*(f"<unused{index}>" for index in range(12)), "<｜User｜>"]),  # noqa: RUF001
        pytest.param(load_default_tokenizer, marks=pytest.mark.real_models),
    ],
    ids=["byte-level", "byte fallback", "special tokens", "default reader"],
)
def test_add_markers_reuses_ids_and_changes_no_other_text_after_reloading(create_tokenizer, tmp_path):
    original, tokenizer = create_tokenizer(), create_tokenizer()
    texts = [*TEXTS, original.chat_template or ""]
    marker_ids = add_markers(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    for actual in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert len(actual) == len(original)
        assert add_markers(actual) == marker_ids
        assert actual.encode("".join(MARKERS), add_special_tokens=False) == marker_ids
        assert actual.decode(marker_ids, skip_special_tokens=True) == ""
        assert actual.special_tokens_map == original.special_tokens_map
        for text in texts:
            assert actual.encode(text) == original.encode(text)
            assert actual.decode(actual.encode(text)) == original.decode(original.encode(text))


def test_add_markers_appends_them_if_no_id_is_free():
    tokenizer = tiny_models.create_word_tokenizer()
    size = len(tokenizer)
    assert add_markers(tokenizer) == list(range(size, size + len(MARKERS)))
