"""The six marker tokens that delimit a prompt's caption, objects and question."""

import json

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

MARKERS = ("[CAP]", "[/CAP]", "[OBJ]", "[/OBJ]", "[QES]", "[/QES]")
INVALID_UTF8_BYTES = (0xC0, 0xC1, *range(0xF5, 0x100))


def has_markers(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.get_added_vocab().keys() >= set(MARKERS)


def add_markers(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Add the markers to `tokenizer` as special tokens, and return their ids.

    They take over the ids of unreachable tokens if there are six, and are appended otherwise. The embedding matrix
    then keeps its size, so `AutoModelForCausalLM` can load an adapter that trained the markers.
    """
    if not has_markers(tokenizer):
        if hasattr(tokenizer, "backend_tokenizer"):
            _rename_unreachable_tokens(tokenizer)
        # A closing marker absorbs the space before it, which would otherwise be a token.
        tokens = [AddedToken(text, lstrip="/" in text, normalized=False, special=True) for text in MARKERS]
        tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer.convert_tokens_to_ids(list(MARKERS))


def _rename_unreachable_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    """Rename the tokens of bytes that UTF-8 never contains, or else special tokens that nothing refers to."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    model = state["model"]
    if model["type"] != "BPE" or model["vocab"].keys() & set(MARKERS):
        return
    names = [f"<0x{byte:02X}>" for byte in INVALID_UTF8_BYTES]
    if "ByteLevel" in json.dumps(state["pre_tokenizer"]):
        merged_tokens = {token for merge in model["merges"] for token in merge}
        characters = [bytes_to_unicode()[byte] for byte in INVALID_UTF8_BYTES]
        names += [character for character in characters if character not in merged_tokens]
    references = str([tokenizer.chat_template, tokenizer.special_tokens_map, state["post_processor"]])
    names += [
        token["content"]
        for token in reversed(state["added_tokens"])
        if token["special"] and token["content"] not in references
    ]
    names = [name for name in names if name in model["vocab"]][: len(MARKERS)]
    if len(names) < len(MARKERS):
        return
    for name, marker in zip(names, MARKERS, strict=True):
        model["vocab"][marker] = model["vocab"].pop(name)
    state["added_tokens"] = [token for token in state["added_tokens"] if token["content"] not in names]
    tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))
    tokenizer.extra_special_tokens = [token for token in tokenizer.extra_special_tokens if str(token) not in names]
