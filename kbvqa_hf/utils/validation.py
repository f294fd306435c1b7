"""Validation of questions and choices, before any model runs."""

from collections.abc import Iterable, Mapping, Set

MAX_QUESTION_CHARACTERS = 4000
MAX_CHOICE_CHARACTERS = 1000
MAX_CHOICES = 1000
MAX_TOTAL_CHOICE_CHARACTERS = 16_000
"""A prompt lists every choice."""


def validate_question(question: object) -> str:
    """Return `question` without surrounding whitespace."""
    return _validate_text(question, "The question", MAX_QUESTION_CHARACTERS)


def validate_choices(choices: object) -> tuple[str, ...]:
    """Return `choices` in order, without surrounding whitespace and without blank ones, which A-OKVQA has."""
    if isinstance(choices, (str, bytes, Mapping, Set)) or not isinstance(choices, Iterable):
        raise ValueError(f'choices must be a list of strings, such as ["red", "green"], not {type(choices).__name__}')
    choices = tuple(choices)
    if not 1 <= len(choices) <= MAX_CHOICES:
        raise ValueError(f"choices must hold 1 to {MAX_CHOICES:,} answers, not {len(choices):,}")
    if all(map(is_blank, choices)):
        raise ValueError("Every choice is empty")
    texts = tuple(
        _validate_text(choice, f"Choice {index}", MAX_CHOICE_CHARACTERS)
        for index, choice in enumerate(choices, 1)
        if not is_blank(choice)
    )
    if (length := sum(map(len, texts))) > MAX_TOTAL_CHOICE_CHARACTERS:
        raise ValueError(
            f"The choices have {length:,} characters together, over the limit of {MAX_TOTAL_CHOICE_CHARACTERS:,}. "
            "Pass fewer or shorter ones."
        )
    return texts


def is_blank(text: object) -> bool:
    return isinstance(text, str) and not text.strip()


def _validate_text(text: object, name: str, max_length: int) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")
    text = text.strip()
    if not text:
        raise ValueError(f"{name} is empty")
    if len(text) > max_length:
        raise ValueError(f"{name} has {len(text):,} characters, over the limit of {max_length:,}: {text[:40]!r}...")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Tokenizers reject lone surrogates with a TypeError that names nothing.
        raise ValueError(f"{name} is not valid Unicode at character {error.start + 1}: {text[:40]!a}") from error
    return text
