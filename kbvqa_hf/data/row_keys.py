"""The identity of an input row, by which a rerun is compared with the output that it would replace."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from kbvqa_hf.utils.files import compute_digest


class RowKey(NamedTuple):
    """Two rows are the same input if they have the same question and image content. None is an unknown value."""

    question: str | None = None
    """A digest of the question."""
    choices: str = ""
    """A digest of the choices, or "" if there are none."""
    image_hash: str | None = None
    image_name: str | None = None
    """Compared only if an `image_hash` is unknown."""
    question_id: str | None = None
    """Compared only if a `question` is unknown."""

    @classmethod
    def from_inputs(
        cls, question: str, choices: Sequence[str] | None, image_hash: str | None, image_name: str | None = None
    ) -> RowKey:
        return cls(
            compute_digest(question)[:12], compute_digest(choices)[:12] if choices else "", image_hash, image_name
        )

    @classmethod
    def parse(cls, text: str) -> RowKey:
        question, choices, image_hash = text.split(":", 2)
        return cls(question, choices, image_hash)

    def serialize(self) -> str:
        return f"{self.question}:{self.choices}:{self.image_hash}"


def count_lost_rows(stored_keys: Sequence[RowKey], new_keys: Sequence[RowKey]) -> int:
    """Return how many of `stored_keys` have no counterpart in `new_keys`. Order is ignored, and choices may be added.

    >>> first, second = (RowKey.from_inputs("What is it?", None, image_hash) for image_hash in ("a1", "b2"))
    >>> count_lost_rows([first, second], [second]), count_lost_rows([first], [second, first])
    (1, 0)
    """

    def select_known_field(*names: str) -> list[str]:
        return [name for name in names if all(getattr(key, name) is not None for key in all_keys)][:1]

    def count_unmatched(keys: Sequence[RowKey], *names: str) -> int:
        get_identity = attrgetter(*names)
        return (Counter(map(get_identity, keys)) - Counter(map(get_identity, new_keys))).total()

    all_keys = [*stored_keys, *new_keys]
    names = select_known_field("question", "question_id") + select_known_field("image_hash", "image_name")
    keys_with_choices = [key for key in stored_keys if key.choices]
    return max(count_unmatched(stored_keys, *names), count_unmatched(keys_with_choices, *names, "choices"))


def find_row_losses(stored_keys: Sequence[RowKey], new_keys: Sequence[RowKey], noun: str) -> list[str]:
    """Return the loss of rows as `guard_overwrite` takes it, such as "38 of the 40 answers". Empty if none is lost."""
    if not (lost_count := count_lost_rows(stored_keys, new_keys)):
        return []
    return [f"{lost_count:,} of the {len(stored_keys):,} {noun} (their question or image is absent or changed)"]
