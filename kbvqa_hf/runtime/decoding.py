"""Decoding tasks: scoring given answers, beam search for short answers, and greedy decoding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from kbvqa_hf.normalization import normalize_answer
from kbvqa_hf.runtime.token_tree import DecodingTask, NextToken, TokenNode
from kbvqa_hf.schema import Candidate

BEAM_PRUNING_THRESHOLD = 7.0
"""A beam this many nats behind the best is dropped: it is a thousand times less probable."""
LONG_ANSWER_TOKENS = 4
LONG_BEAM_PRUNING_THRESHOLD = 2.0
"""Past `LONG_ANSWER_TOKENS`, each forward pass serves few beams, so only close contenders continue."""

type Tokens = tuple[int, ...]
type PrefixPredictions = dict[Tokens, NextToken]
"""The prediction after each prefix of an answer that has been processed."""


@dataclass(frozen=True)
class BeamSearchConfig:
    width: int
    max_tokens: int
    decode: Callable[[Sequence[int]], str]
    is_complete: Callable[[Sequence[int]], bool]
    """Whether an answer has ended without a stop token."""
    pruning_threshold: float = BEAM_PRUNING_THRESHOLD


@dataclass(frozen=True)
class Beam:
    tokens: Tokens
    logprob: float


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def score_answers(prompt: TokenNode, answers: Sequence[Sequence[int]]) -> DecodingTask[list[float]]:
    """Return the log-probability that each answer, and then a stop token, follows `prompt`."""
    predictions = yield from _predict_prefixes(prompt, answers, answers)
    return [_sum_logprobs(tokens, predictions, with_stop=True) for tokens in answers]


def score_and_generate(
    prompt: TokenNode,
    answers: Sequence[Sequence[int]],
    config: BeamSearchConfig,
    compute_threshold: Callable[[list[float]], float],
) -> DecodingTask[tuple[list[float], list[Candidate]]]:
    """Score `answers`, then search for answers above `compute_threshold` of those scores.

    Usually no answer can reach the threshold, and the search then costs no forward pass.
    """
    predictions = yield from _predict_prefixes(prompt, answers, answers, config.width + 1)
    logprobs = [_sum_logprobs(tokens, predictions, with_stop=True) for tokens in answers]
    return logprobs, (yield from _search_beams(predictions, config, compute_threshold(logprobs), prompt))


def score_choices(prompt: TokenNode, choices: Sequence[Sequence[int]]) -> DecodingTask[list[float]]:
    """Return normalized log-probabilities, from only the tokens that distinguish the choices, so length is free."""
    distinct = sorted(set(map(tuple, choices)))
    shared_lengths = dict.fromkeys(distinct, 0)
    for first, second in pairwise(distinct):
        shared_lengths[second] = count_common_prefix(first, second)
        shared_lengths[first] = max(shared_lengths[first], shared_lengths[second])
    prefixes = {tokens: tokens[: length + 1] for tokens, length in shared_lengths.items()}
    shared_prefixes = [tokens[:length] for tokens, length in shared_lengths.items()]
    predictions = yield from _predict_prefixes(prompt, shared_prefixes, list(prefixes.values()))
    logprobs = {  # A choice that is a prefix of another differs from it by stopping.
        tokens: _sum_logprobs(prefixes[tokens], predictions, with_stop=length == len(tokens))
        for tokens, length in shared_lengths.items()
    }
    total = float(np.logaddexp.reduce(list(logprobs.values())))
    return [logprobs[tuple(tokens)] - total for tokens in choices]


def generate_answers(prompt: TokenNode, config: BeamSearchConfig) -> DecodingTask[tuple[list[Candidate], np.ndarray]]:
    """Return the most probable answers, and the model's hidden state at their start."""
    prompt.top_k, prompt.returns_hidden_state = config.width + 1, True
    ((prediction,),) = yield [prompt]
    return (yield from _search_beams({(): prediction}, config, -math.inf, prompt)), prediction.hidden_state


def decode_greedy(prompt: TokenNode, max_tokens: int, min_tokens: int = 0) -> DecodingTask[list[int]]:
    node = replace(prompt, top_k=1)
    tokens: list[int] = []
    while len(tokens) < max_tokens:
        ((prediction,),) = yield [node]
        token, logprob = prediction.top_tokens[0]
        if len(tokens) >= min_tokens and prediction.best_stop_logprob >= logprob:
            break
        tokens.append(token)
        node = TokenNode([token], node, top_k=1)
    return tokens


def _predict_prefixes(
    prompt: TokenNode, prefixes: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], top_k: int = 0
) -> DecodingTask[PrefixPredictions]:
    """Process `prefixes` in one step, requesting the log-probabilities of the tokens in `targets`."""
    prompt.top_k, prompt.target_tokens = top_k, {token for tokens in targets for token in tokens}
    inner_prefixes = {tuple(tokens[:length]) for tokens in prefixes for length in range(len(tokens))}
    leaves = [tokens for tokens in dict.fromkeys(map(tuple, prefixes)) if tokens and tokens not in inner_prefixes]
    (first,), *outputs = yield [prompt, *(TokenNode(tokens, prompt, len(tokens), top_k) for tokens in leaves)]
    predictions: PrefixPredictions = {(): first}
    for tokens, leaf_predictions in zip(leaves, outputs, strict=True):
        predictions |= {tokens[:length]: prediction for length, prediction in enumerate(leaf_predictions, 1)}
    return predictions


def _sum_logprobs(tokens: Sequence[int], predictions: PrefixPredictions, with_stop: bool) -> float:
    total = sum(predictions[tuple(tokens[:length])].get_logprob(token) for length, token in enumerate(tokens))
    return total + (predictions[tuple(tokens)].stop_logprob if with_stop else 0.0)


def _search_beams(
    predictions: PrefixPredictions, config: BeamSearchConfig, min_logprob: float, prompt: TokenNode
) -> DecodingTask[list[Candidate]]:
    """Return up to `config.width` answers of at least `min_logprob`, with equivalent spellings merged."""
    spellings: dict[str, list[Candidate]] = {}

    def finish_beam(tokens: Tokens, logprob: float) -> None:
        answer = config.decode(tokens).strip()
        if answer.strip(" .,:;\"'"):
            spellings.setdefault(normalize_answer(answer) or answer, []).append(Candidate(answer, logprob))

    width, beams = config.width, [Beam((), 0.0)]
    nodes: dict[Tokens, TokenNode] = {}
    for length in range(1, config.max_tokens + 1):
        if pending := [beam.tokens for beam in beams if beam.tokens not in predictions]:
            for tokens in pending:
                parent = nodes.get(tokens[:-1])
                nodes[tokens] = TokenNode(tokens[-1:] if parent else tokens, parent or prompt, top_k=width + 1)
            outputs = yield [nodes[tokens] for tokens in pending]
            predictions |= {tokens: output[-1] for tokens, output in zip(pending, outputs, strict=True)}
        extensions = []
        for beam in beams:
            prediction = predictions[beam.tokens]
            finish_beam(beam.tokens, beam.logprob + prediction.stop_logprob)
            top_tokens = prediction.top_tokens[: width + 1]
            extensions += [Beam((*beam.tokens, token), beam.logprob + logprob) for token, logprob in top_tokens]
        beams = []
        for beam in sorted(extensions, key=lambda beam: -beam.logprob)[: 2 * width]:
            if config.is_complete(beam.tokens) or length == config.max_tokens:
                finish_beam(beam.tokens, beam.logprob)
            else:
                beams.append(beam)
        totals = [candidate.logprob for candidate in _merge_spellings(spellings)]
        threshold = config.pruning_threshold if length <= LONG_ANSWER_TOKENS else LONG_BEAM_PRUNING_THRESHOLD
        best_logprob = max([*totals[:1], *(beam.logprob for beam in beams[:1])], default=0.0)
        floor = max([min_logprob, best_logprob - threshold, *totals[width - 1 : width]])
        beams = [beam for beam in beams[:width] if beam.logprob >= floor]
        if not beams:
            break
    best = _merge_spellings(spellings)[:width]
    return [item for item in best if item.logprob >= max(min_logprob, best[0].logprob - config.pruning_threshold)]


def _merge_spellings(spellings: Mapping[str, Sequence[Candidate]]) -> list[Candidate]:
    """Return each answer in its most probable spelling, with the probability of all of them, best first."""
    merged = [
        Candidate(
            max(group, key=lambda candidate: candidate.logprob).answer,
            float(np.logaddexp.reduce([candidate.logprob for candidate in group])),
        )
        for group in spellings.values()
    ]
    return sorted(merged, key=lambda candidate: -candidate.logprob)
