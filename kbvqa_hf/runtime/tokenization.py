"""Tokenization of templates together with users' text, which must never become a special token."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

BREAK = "\0"
"""Marks a position at which `SafeTokenizer.encode` splits the text."""


class SafeTokenizer:
    """`escape` users' text, put it in a template, and `encode` the result.

    `split_special_tokens=True` is not enough: it misses added tokens that are not special, such as `<think>`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        reserved_tokens = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        patterns = sorted(re.escape(token) for token in reserved_tokens if len(token.strip()) > 1)
        self._reserved_token_start = re.compile(f"(?=(?:{'|'.join(patterns) or '(?!)'}))(.)", re.IGNORECASE)

    def escape(self, text: str) -> str:
        """Return `text` on one line, with a `BREAK` inside each reserved token that it spells."""
        return self._reserved_token_start.sub(rf"\1{BREAK}", collapse_whitespace(text))

    def encode(self, text: str) -> list[int]:
        pieces = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def encode_after(self, prefix: str, text: str) -> list[int]:
        """Return the tokens of `text` where it follows `prefix`. Alone, SentencePiece would add a leading space."""
        prefix_tokens, tokens = self.encode(prefix), self.encode(prefix + text)
        if tokens[: len(prefix_tokens)] == prefix_tokens and len(tokens) > len(prefix_tokens):
            return tokens[len(prefix_tokens) :]
        return self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)

    def get_stop_token_ids(self, eos_token_ids: int | Iterable[int] | None) -> list[int]:
        """Return the tokens that end a short answer.

        An instruction-tuned model ends its turn as often as it ends the line. The start of reasoning is a stop token
        too, which leaves a search the beams that answer directly.
        """
        reasoning_token_id = self.tokenizer.get_added_vocab().get("<think>")
        end_ids = [eos_token_ids] if isinstance(eos_token_ids, int) else list(eos_token_ids or ())
        return sorted({*end_ids, self.tokenizer.eos_token_id, reasoning_token_id, *self._newline_ids} - {None})

    @cached_property
    def _newline_ids(self) -> list[int]:
        spellings = ("\n", "Ċ", "<0x0A>")  # Plain, byte-level BPE, byte fallback.
        return [index for token, index in self.tokenizer.get_vocab().items() if token.startswith(spellings)]


def collapse_whitespace(text: str) -> str:
    return " ".join(text.replace(BREAK, " ").split())
