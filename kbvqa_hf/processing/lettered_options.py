"""Multiple-choice options that are written into a question, as in "Which is it? (A) a cat (B) a dog"."""

import re
from dataclasses import dataclass
from itertools import pairwise

OPTION_LABEL = re.compile(r"(?<!\S)(?:\((?P<enclosed>[A-Za-z])\)\s*|(?P<bare>[A-Za-z])(?:\)\s*|[.:]\s+))")
OPTIONS_HEADING = re.compile(r"\s*\b(?:options|choices)(?: are)?:\s*$", re.IGNORECASE)
INSTRUCTION_START = re.compile(r"\n|(?<=\s)(?=(?:Answer|Reply|Respond|Please|Select|Choose|Pick|Give)\b)")
OPTION_END = re.compile(r"(?:[\s,;]+or)?[\s,;.?]*$")


@dataclass(frozen=True)
class LetteredQuestion:
    question: str
    """Without the options and any instruction after them."""
    choices: tuple[str, ...]
    letters: tuple[str, ...] = ()
    """Each choice's letter, if the instruction asks for the letter."""


def parse_lettered_options(text: str) -> LetteredQuestion | None:
    """Split a question that ends in options labeled A, B and so on, or return None if it has none.

    >>> parse_lettered_options("Which animal is this? a) a dog, b) a cat or c) a fox?")
    LetteredQuestion(question='Which animal is this?', choices=('a dog', 'a cat', 'a fox'), letters=())
    """
    matches = list(OPTION_LABEL.finditer(text))
    for first in reversed([match for match in matches if _get_letter(match) in "Aa"]):
        labels = [first]
        for match in matches:
            expected = labels[-1][0].strip().replace(letter := _get_letter(labels[-1]), chr(ord(letter) + 1))
            if match.start() >= labels[-1].end() and match[0].strip() == expected:
                labels.append(match)
        question = OPTIONS_HEADING.sub("", text[: first.start()]).strip()
        last_option, *instruction = INSTRUCTION_START.split(text[labels[-1].end() :], maxsplit=1)
        options = [text[label.end() : following.start()] for label, following in pairwise(labels)]
        choices = tuple(OPTION_END.sub("", option).strip() for option in (*options, last_option))
        # Letters in the middle of a sentence are options only as alternatives: "Is it (a) a cat or (b) a dog?"
        follows_sentence = re.search(r"[?:.\n]\s*$", text[: first.start()])
        are_alternatives = options and ")" in first[0] and options[-1].rstrip().endswith(" or")
        if options and all(choices) and question and (follows_sentence or are_alternatives):
            asks_for_letter = re.search(r"\bletter\b", "".join(instruction), re.IGNORECASE)
            return LetteredQuestion(question, choices, tuple(map(_get_letter, labels)) if asks_for_letter else ())
    return None


def _get_letter(match: re.Match[str]) -> str:
    return match["enclosed"] or match["bare"]
