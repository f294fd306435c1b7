"""Step 4 of answering from documents: whether a field or passage supports the reader's answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from rapidfuzz.distance import Prefix

from kbvqa_hf.modeling.readers import GeneratedAnswer
from kbvqa_hf.normalization import find_answer_span, normalize_answer, normalize_strict_answer
from kbvqa_hf.processing.prompts import NOT_STATED
from kbvqa_hf.retrieval.selection import Excerpt, FieldSelection
from kbvqa_hf.retrieval.terms import extract_stems, humanize_header, is_yes_no_question, tokenize
from kbvqa_hf.retrieval.weights import Features

MIN_LOGPROB = -5.0
"""The log-probability of an answer that the reader did not generate."""
ASSUMED_LOGPROB = -0.2
"""That of the answer of a hosted reader that gives no probabilities."""
MIN_ROOT_CHARACTERS = 4
BOOLEAN_CELLS = {
    **dict.fromkeys(("yes", "y", "true", "✓", "✔"), "yes"),
    **dict.fromkeys(("no", "n", "false", "✗", "✘"), "no"),
}
KIND_STEMS = frozenset(extract_stems("item product thing object one animal pet plant tool device vehicle food dish"))
NEGATIONS = frozenset({"not", "no", "non", "t", "out", "without", "never"})


@dataclass(frozen=True)
class QuotedAnswer:
    """An answer of the reader, as the excerpt that supports it spells it."""

    text: str
    logprob: float
    excerpt: Excerpt


def get_logprobs(generated: Sequence[GeneratedAnswer]) -> tuple[list[tuple[str, float]], float]:
    """Return the reader's answers with their log-probabilities, and that of "not stated"."""
    answers = [(text, ASSUMED_LOGPROB if logprob is None else logprob) for text, logprob in generated]
    abstentions = [logprob for text, logprob in answers if normalize_answer(text) == NOT_STATED]
    stated = [(text, logprob) for text, logprob in answers if normalize_answer(text) != NOT_STATED]
    return stated, _sum_logprobs(abstentions) if answers else ASSUMED_LOGPROB


def compute_field_features(
    generated: Sequence[GeneratedAnswer], question: str, cells: Mapping[str, str], selection: FieldSelection
) -> Features:
    """Return, for each header of `selection`, the evidence that the question asks for its cell."""
    logits = selection.logits
    overlaps_by_header = np.array([_compute_overlap(humanize_header(header), question) for header in logits])
    is_name = np.array([header == selection.table.name_header for header in logits])
    answers, abstention_logprob = get_logprobs(generated)
    logprobs: dict[str, list[float]] = {header: [] for header in logits}
    for answer, logprob in answers:
        equal = [header for header in logits if is_same_answer(answer, cells[header])]
        for header in equal or [header for header in logits if overlaps(answer, cells[header])]:
            logprobs[header].append(logprob)
    return {
        "selection": np.array(list(logits.values())),
        "reader": np.array(list(map(_sum_logprobs, logprobs.values()))),
        "abstention": np.full(len(logits), abstention_logprob),
        "header_overlap": overlaps_by_header * ~is_name,
        # "This tool" does not ask for the column "Tool".
        "name_header_overlap": overlaps_by_header * is_name,
    }


def find_quoted_answers(
    generated: Sequence[GeneratedAnswer], excerpts: Sequence[Excerpt], question: str, subject: str
) -> tuple[list[QuotedAnswer], Features]:
    """Return the reader's answers that one of `excerpts` supports, and the evidence that each is correct."""
    answers, abstention_logprob = get_logprobs(generated)
    quoted = []
    for answer, logprob in answers:
        spans = ((_find_support(answer, excerpt.text, question, subject), excerpt) for excerpt in excerpts)
        if support := next((pair for pair in spans if pair[0]), None):
            quoted.append(QuotedAnswer(str(support[0]), logprob, support[1]))
    subject_stems = set(extract_stems(subject))
    # "Genus Egretta" and "Egretta" are one answer, so they do not divide the reader's probability.
    totals = [_sum_logprobs([other.logprob for other in quoted if overlaps(item.text, other.text)]) for item in quoted]
    return quoted, {
        "selection": np.array([item.excerpt.logit for item in quoted]),
        "reader": np.array([item.logprob for item in quoted]).clip(MIN_LOGPROB),
        "reader_total": np.array(totals),
        "abstention": np.full(len(quoted), abstention_logprob),
        "is_subject": np.array([float(set(extract_stems(item.text)) == subject_stems) for item in quoted]),
    }


def asks_for_header(question: str, header: str, subject: str) -> bool:
    """Return whether a yes-or-no `question` asks exactly what `header` says, so that the cell has its polarity.

    >>> asks_for_header("Is this in stock?", "in stock", ""), asks_for_header("Is it out of stock?", "in stock", "")
    (True, False)
    """
    has_same_negations = NEGATIONS.intersection(tokenize(question)) == NEGATIONS.intersection(tokenize(header))
    return has_same_negations and _get_topic_stems(question, subject) == _get_topic_stems(header, subject)


def is_same_answer(first: str, second: str) -> bool:
    return (normalize_strict_answer(first) or first.casefold()) == (
        normalize_strict_answer(second) or second.casefold()
    )


def _find_support(answer: str, text: str, question: str, subject: str) -> str | None:
    if is_yes_no_question(question):
        is_on_topic = _get_topic_stems(question, subject) <= set(extract_stems(text))
        return answer.lower() if answer.lower() in ("yes", "no") and is_on_topic else None
    # The words of the question are why the passage was found, and no evidence, unless it offers them as options.
    if "or" not in tokenize(question) and set(tokenize(answer)) <= set(tokenize(question)):
        return None
    if span := find_answer_span(answer, text):
        return span
    stems = set(extract_stems(answer))
    is_reworded = stems and stems <= set(extract_stems(text)) and not any(map(str.isdigit, answer))
    return answer if is_reworded else None


def _compute_overlap(header: str, question: str) -> float:
    """Return the fraction of the words of `header` that `question` has in some form ("supplies", "supplier")."""

    def is_related(first: str, second: str) -> bool:
        prefix_length = Prefix.similarity(first, second)
        return first == second or prefix_length >= max(MIN_ROOT_CHARACTERS, min(len(first), len(second)) - 1)

    stems = extract_stems(question)
    return fmean([any(is_related(word, stem) for stem in stems) for word in extract_stems(header)] or [False])


def _get_topic_stems(question: str, subject: str) -> set[str]:
    return set(extract_stems(question)) - KIND_STEMS - set(extract_stems(subject))


def overlaps(first: str, second: str) -> bool:
    return bool(find_answer_span(first, second) or find_answer_span(second, first))


def _sum_logprobs(logprobs: Sequence[float]) -> float:
    return min(max(float(np.logaddexp.reduce([-math.inf, *logprobs])), MIN_LOGPROB), 0.0)
