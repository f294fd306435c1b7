"""The protocols that score an answer against a question's references."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kbvqa_hf.metrics.columns import parse_predictions, parse_references, validate_columns, validate_texts
from kbvqa_hf.metrics.lenient import is_lenient_match
from kbvqa_hf.normalization import (
    canonicalize_answer,
    normalize_answer,
    normalize_squad_answer,
    normalize_strict_answer,
    stem_answer,
)

MATCHES_FOR_FULL_SCORE = 3

MatchCounter = Callable[[str, Sequence[str]], int]


@dataclass(frozen=True)
class ScoringProtocol:
    summary: str
    count_matches: MatchCounter
    """Returns the number of references that match a prediction."""
    compute_score: Callable[[int, int], float]
    """Returns a question's score from its numbers of matches and of references."""
    expects_stemmed_references: bool = False
    omits_difficult: bool = False


def _create_match_counter(normalize: Callable[[str], str], allow_empty: bool = True) -> MatchCounter:
    def count_equal_references(prediction: str, references: Sequence[str]) -> int:
        normalized = normalize(prediction)
        return list(map(normalize, references)).count(normalized) if normalized or allow_empty else 0

    return count_equal_references


def _strip_whitespace(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def _count_official_matches(prediction: str, references: Sequence[str]) -> int:
    is_unanimous = len(set(map(_strip_whitespace, references))) == 1
    return _create_match_counter(_strip_whitespace if is_unanimous else normalize_answer)(prediction, references)


def _count_lenient_matches(prediction: str, references: Sequence[str]) -> int:
    return sum(is_lenient_match(prediction, reference) for reference in references)


def _compute_vqa_accuracy(match_count: int, reference_count: int) -> float:
    return min(match_count / MATCHES_FOR_FULL_SCORE, 1.0)


def _compute_adaptive_accuracy(match_count: int, reference_count: int) -> float:
    """Return the VQA accuracy, or exact match if there are too few references to reach a full VQA accuracy."""
    if reference_count < MATCHES_FOR_FULL_SCORE:
        return float(match_count > 0)
    return _compute_vqa_accuracy(match_count, reference_count)


def _compute_leave_one_out_accuracy(match_count: int, reference_count: int) -> float:
    without_match = match_count * _compute_vqa_accuracy(match_count - 1, reference_count)
    without_mismatch = (reference_count - match_count) * _compute_vqa_accuracy(match_count, reference_count)
    return (without_match + without_mismatch) / reference_count


PROTOCOLS = {
    "standard": ScoringProtocol(
        "VQA normalization; min(n/3, 1)",
        _create_match_counter(canonicalize_answer, allow_empty=False),
        _compute_adaptive_accuracy,
    ),
    "strict": ScoringProtocol(
        "no case, punctuation or articles, but signs, decimal marks and fractions count; min(n/3, 1)",
        _create_match_counter(normalize_strict_answer, allow_empty=False),
        _compute_adaptive_accuracy,
    ),
    "lmms-eval": ScoringProtocol(
        "VQA normalization; leave-one-out", _create_match_counter(normalize_answer), _compute_leave_one_out_accuracy
    ),
    "official": ScoringProtocol(
        "VQA normalization unless the references are unanimous; leave-one-out",
        _count_official_matches,
        _compute_leave_one_out_accuracy,
        expects_stemmed_references=True,
    ),
    "aokvqa": ScoringProtocol(
        "exact strings, difficult questions excluded; min(n/3, 1)",
        _create_match_counter(str),
        _compute_vqa_accuracy,
        omits_difficult=True,
    ),
    "squad": ScoringProtocol(
        "no case, punctuation or articles; min(n/3, 1)",
        _create_match_counter(normalize_squad_answer),
        _compute_vqa_accuracy,
    ),
    "lenient": ScoringProtocol(
        "stems, compounds, word order, typos; min(n/3, 1)", _count_lenient_matches, _compute_adaptive_accuracy
    ),
}


def get_protocol(name: str) -> ScoringProtocol:
    """Return the protocol called `name`, or raise a ValueError that lists the protocols."""
    if name not in PROTOCOLS:
        raise ValueError(f"There is no protocol {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]


def count_matches(
    predictions: Sequence[str | None],
    references: Sequence[Sequence[str]],
    protocol: str = "standard",
    stem: bool = False,
) -> list[int]:
    """Return the number of each question's references that match its prediction.

    Args:
        predictions: One answer for each question. None, an abstention, matches nothing.
        references: A list of answers for each question, repeats included.
        protocol: A key of `PROTOCOLS`.
        stem: Whether to stem the predictions, for references that are stemmed.

    Raises:
        ValueError: If the lengths differ or a row has the wrong type.
    """
    count = get_protocol(protocol).count_matches
    validate_columns(predictions=predictions, references=references)
    return [
        0 if answer is None else count(stem_answer(answer) if stem else answer, row)
        for answer, row in zip(parse_predictions(predictions), parse_references(references), strict=True)
    ]


def compute_vqa_scores(
    predictions: Sequence[str | None],
    references: Sequence[Sequence[str]],
    protocol: str = "standard",
    stem: bool = False,
) -> list[float]:
    """Return each question's score, from 0 to 1. The arguments and errors are those of `count_matches`.

    >>> compute_vqa_scores(["Italy.", "rome"], [["italy"] * 9 + ["rome"]] * 2)
    [1.0, 0.3333333333333333]
    """
    match_counts = count_matches(predictions, references, protocol, stem)
    return list(map(get_protocol(protocol).compute_score, match_counts, map(len, references)))


def compute_choice_scores(predictions: Sequence[str | None], references: Sequence[str]) -> list[float]:
    """Return 1 where the prediction is the text of the correct choice. Indices are ambiguous if choices repeat."""
    validate_columns(predictions=predictions, references=references)
    validate_texts("references", references)
    pairs = zip(parse_predictions(predictions), references, strict=True)
    return [float(choice == correct_choice) for choice, correct_choice in pairs]


def compute_answer_ranks(predictions: Sequence[str | None], references: Sequence[Sequence[str]]) -> list[int]:
    """Return N - r + 1 for an answer whose frequency has rank r of N among the references, and 0 if it is absent."""
    ranks = []
    for match_count, answers in zip(count_matches(predictions, references), references, strict=True):
        frequencies = set(Counter(map(canonicalize_answer, answers)).values())
        ranks.append(sum(frequency <= match_count for frequency in frequencies))
    return ranks


def validate_answers(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    """Raise a ValueError unless each prediction is a string and has a list of references."""
    validate_columns(predictions=predictions, references=references)
    validate_texts("predictions", predictions)
    parse_references(references)
