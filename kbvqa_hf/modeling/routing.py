"""Selecting how a question is answered: by the captioner alone, by both models, or by the reader alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kbvqa_hf.modeling import calibration
from kbvqa_hf.modeling.image_text import find_ocr_spelling, is_non_answer, requires_ocr
from kbvqa_hf.modeling.ranking import ScoredCandidate, aggregate_rankings, rank_candidates
from kbvqa_hf.modeling.readers import GeneratedAnswer, Reader
from kbvqa_hf.normalization import lowercase_answer, normalize_answer, parse_counts
from kbvqa_hf.processing.prompts import NOT_STATED, Prompt, PromptBuilder
from kbvqa_hf.schema import Candidate, Context, Passage, Shot
from kbvqa_hf.utils.images import DecodedImage

if TYPE_CHECKING:
    from kbvqa_hf.modeling.image_text_scoring import ImageTextScorer

UNLISTED_ANSWER_PENALTY = 4.0
"""An answer that is not among the candidates counts as this many nats below the captioner's best.

It is multiplied by a `reader_weight` over 1, which would otherwise favor the reader's own answers twice."""
MAX_VISUAL_COUNT = 20
"""Choices that are all counts up to this skip the reader, except at high effort, since it cannot see the image."""
MIN_GENERATED_LOGPROB = -4.0
"""The search for the reader's own answers stops below this log-probability."""


@dataclass(frozen=True)
class Effort:
    early_exit_margin: float
    """The reader is skipped if the captioner's best answer leads its second by this many nats."""
    max_logprob_gap: float
    """The reader scores the candidates within this many nats of the best."""
    is_high: bool = False
    """Whether the image-text score and the calibration of high effort apply."""


EFFORTS = {"low": Effort(0.0, 0.0), "medium": Effort(1.5, 3.0), "high": Effort(math.inf, 5.0, True)}


@dataclass(frozen=True)
class ReaderInput:
    context: Context
    choices: tuple[str, ...] = ()
    shots: tuple[Shot, ...] = ()
    image: DecodedImage | None = None
    """None for a row of a built dataset whose image is not needed."""
    allows_early_exit: bool = True
    """False if the captioner's margin is no evidence that its best candidate is correct."""


@dataclass(frozen=True)
class AnswerOutput:
    route: str
    ranking: Sequence[ScoredCandidate]
    scores: Sequence[float | None]
    prompts: Sequence[Prompt] = ()
    features: Sequence[float] = ()
    """The inputs of the calibration that gave the best answer's score."""
    citation: Passage | None = None
    """The passage that supports the answer, on the route "documents"."""

    def count_prompt_tokens(self) -> int | None:
        """Return None if the reader was skipped, or has no tokenizer of ours."""
        return len(self.prompts[0].input_ids) or None if self.prompts else None


class AnswerRouter:
    def __init__(self, reader: Reader, prompt_builder: PromptBuilder, scorer: ImageTextScorer | None = None) -> None:
        self.reader, self.prompt_builder, self.settings = reader, prompt_builder, prompt_builder.settings
        self.image_text_scorer = scorer
        self.coefficients = calibration.resolve_coefficients(self.settings.calibration)

    def requires_reader(self, item: ReaderInput, effort: Effort) -> bool:
        """Depends on the candidates and not on the scene, which therefore need not be computed if this is False."""
        logprobs = sorted((candidate.logprob for candidate in self._get_candidates(item)), reverse=True)
        if not logprobs:
            return True
        margin = logprobs[0] - logprobs[1] if len(logprobs) > 1 else calibration.MAX_MARGIN
        if not effort.is_high and max(map(int, parse_counts(item.choices)), default=math.inf) <= MAX_VISUAL_COUNT:
            return False
        return (margin if item.allows_early_exit else 0.0) < effort.early_exit_margin

    def get_image_text_scorer(self, effort: Effort) -> ImageTextScorer | None:
        return self.image_text_scorer if effort.is_high else None

    def attach_image(self, prompt: Prompt, image: DecodedImage | None) -> Prompt:
        """Return `prompt` with `image`, if the reader accepts images."""
        return replace(prompt, image=image if self.reader.accepts_images else None)

    def screen_candidates(self, item: ReaderInput) -> ReaderInput:
        """Return `item` without its non-answers, and without the early exit if it had one first or needs OCR."""
        question, features = item.context.question, item.context.question_features
        if not features.candidates:
            return item
        candidates = tuple(each for each in features.candidates if not is_non_answer(each.answer, question))
        best_answer = features.candidates[0].answer
        needs_ocr = "text" in self.settings.get_enabled_fields() and requires_ocr(question, best_answer)
        return replace(
            item,
            context=replace(item.context, question_features=replace(features, candidates=candidates)),
            allows_early_exit=not needs_ocr and not is_non_answer(best_answer, question),
        )

    def answer(self, inputs: Sequence[ReaderInput], effort: Effort) -> list[AnswerOutput]:
        indices_by_route = defaultdict(list)
        for index, item in enumerate(inputs):
            indices_by_route[self._select_route(item, effort)].append(index)
        outputs: dict[int, AnswerOutput] = {}
        for route, indices in indices_by_route.items():
            outputs |= zip(indices, self._run_route(route, [inputs[index] for index in indices], effort), strict=True)
        return [outputs[index] for index in range(len(inputs))]

    def _select_route(self, item: ReaderInput, effort: Effort) -> str:
        if not self.requires_reader(item, effort):
            return "vision"
        if not self.reader.supports_scoring:
            return "chosen"
        if item.choices:
            return "choices"
        return "weighed" if self._get_candidates(item) else "generated"

    def _run_route(self, route: str, inputs: Sequence[ReaderInput], effort: Effort) -> list[AnswerOutput]:
        if route == "vision":
            return [self._create_output(route, item, [self._shortlist(item, math.inf)], (), effort) for item in inputs]
        prompts = [self._build_prompts(item, shows_candidates=route == "chosen") for item in inputs]
        flat_inputs = [item for item, item_prompts in zip(inputs, prompts, strict=True) for _ in item_prompts]
        flat_prompts = [prompt for item_prompts in prompts for prompt in item_prompts]
        if route in ("weighed", "choices"):
            reranked = self._rerank(flat_inputs, flat_prompts, effort, has_choices=route == "choices")
            scorer = self.get_image_text_scorer(effort)
            results = (
                scorer.add_scores(self._rank(item, candidates), item.image) if scorer and item.image else candidates
                for item, candidates in zip(flat_inputs, reranked, strict=True)
            )
        else:
            results = (candidates for candidates in self._generate(flat_prompts, route))
        return [
            self._create_output(route, item, [next(results) for _ in item_prompts], item_prompts, effort)
            for item, item_prompts in zip(inputs, prompts, strict=True)
        ]

    def _generate(self, prompts: Sequence[Prompt], route: str) -> list[list[ScoredCandidate]]:
        generated = self.reader.generate(prompts, self.settings.beams, self.settings.max_answer_tokens)
        if route == "generated":
            generated = list(map(drop_abstentions, generated))
        return [
            [ScoredCandidate(answer, reader_logprob=logprob) for answer, logprob in answers] for answers in generated
        ]

    def _rerank(
        self, inputs: Sequence[ReaderInput], prompts: Sequence[Prompt], effort: Effort, has_choices: bool
    ) -> list[list[ScoredCandidate]]:
        shortlists = [self._shortlist(item, math.inf if has_choices else effort.max_logprob_gap) for item in inputs]
        answers = [[candidate.answer for candidate in shortlist] for shortlist in shortlists]
        if has_choices:
            logprobs = self.reader.score_candidates(self.prompt_builder, prompts, answers, True)
            return list(map(attach_logprobs, shortlists, logprobs, strict=True))
        thresholds = [partial(self._compute_threshold, shortlist) for shortlist in shortlists]
        results = self.reader.score_and_generate(self.prompt_builder, prompts, answers, thresholds)
        return [
            merge_generated(attach_logprobs(shortlist, shortlist_logprobs), generated, self.settings.reader_weight)
            for shortlist, (shortlist_logprobs, generated) in zip(shortlists, results, strict=True)
        ]

    def _compute_threshold(self, shortlist: Sequence[ScoredCandidate], logprobs: Sequence[float]) -> float:
        """Return the log-probability that the reader must give an unlisted answer for it to rank first."""
        weight = self.settings.reader_weight
        best_score = rank_candidates(attach_logprobs(shortlist, logprobs), weight)[0].combined_score
        return (
            max((best_score - get_fallback_logprob(shortlist, weight)) / weight, MIN_GENERATED_LOGPROB)
            if weight
            else math.inf
        )

    def _rank(self, item: ReaderInput, candidates: Sequence[ScoredCandidate]) -> list[ScoredCandidate]:
        weight = self.settings.choice_reader_weight if item.choices else None
        return rank_candidates(candidates, self.settings.reader_weight if weight is None else weight)

    def _get_candidates(self, item: ReaderInput) -> Sequence[Candidate]:
        count, features = self.settings.get_candidate_count(), item.context.question_features
        if not item.choices:
            return features.candidates[:count]
        has_same_choices = tuple(choice.answer for choice in features.choices) == item.choices
        return list(dict.fromkeys(features.choices)) if count and has_same_choices else ()

    def _shortlist(self, item: ReaderInput, max_logprob_gap: float) -> list[ScoredCandidate]:
        if not (candidates := self._get_candidates(item)):
            return list(map(ScoredCandidate, dict.fromkeys(item.choices)))
        floor = candidates[0].logprob - max_logprob_gap
        return [ScoredCandidate(each.answer, each.logprob) for each in candidates if each.logprob >= floor]

    def _build_prompts(self, item: ReaderInput, shows_candidates: bool) -> list[Prompt]:
        suggestions = [each.answer for each in self._get_candidates(item) if shows_candidates and not item.choices]
        count = min(self.settings.prompts, len(item.shots)) or 1
        contents: dict[str, Any] = {"choices": item.choices, "suggestions": suggestions}
        # Round-robin, so that each prompt gets some of the most similar examples.
        prompts = [
            self.prompt_builder.build(item.context, shots=item.shots[start::count], **contents)
            for start in range(count)
        ]
        return [self.attach_image(prompt, item.image) for prompt in prompts]

    def _match_ocr_text(self, candidate: ScoredCandidate, item: ReaderInput) -> ScoredCandidate:
        lines = item.context.scene.text if "text" in self.settings.get_enabled_fields() else ()
        if (spelling := find_ocr_spelling(candidate.answer, lines)) is None:
            return candidate
        return replace(candidate, answer=spelling, is_transcribed=requires_ocr(item.context.question, spelling))

    def _create_output(
        self,
        route: str,
        item: ReaderInput,
        results: Sequence[Sequence[ScoredCandidate]],
        prompts: Sequence[Prompt],
        effort: Effort,
    ) -> AnswerOutput:
        if route != "vision" and not item.choices:
            results = [[self._match_ocr_text(candidate, item) for candidate in candidates] for candidates in results]
        rankings = [self._rank(item, candidates) for candidates in results]
        ranking = aggregate_rankings(rankings, exact=bool(item.choices))
        prompts = [replace(prompt, image=None) for prompt in prompts]
        if not ranking:
            return AnswerOutput(route, (), (), prompts)
        if route != "vision" and ranking[0].reader_logprob is None:  # A hosted reader gave no probability.
            return AnswerOutput(route, ranking, [None] * len(ranking), prompts)
        route = "choices" if item.choices and route != "chosen" else route
        features = calibration.extract_features(ranking)
        key = calibration.HIGH_EFFORT_KEYS.get(route, route) if effort.is_high else route
        scores = calibration.compute_scores(ranking, features, self.coefficients.get(key, self.coefficients[route]))
        return AnswerOutput(route, ranking, scores, prompts, features)


def attach_logprobs(shortlist: Sequence[ScoredCandidate], logprobs: Sequence[float]) -> list[ScoredCandidate]:
    return [replace(item, reader_logprob=logprob) for item, logprob in zip(shortlist, logprobs, strict=True)]


def get_fallback_logprob(shortlist: Sequence[ScoredCandidate], reader_weight: float) -> float:
    """Return the captioner's assumed log-probability of an answer that it did not generate."""
    return (shortlist[0].vision_logprob or 0.0) - UNLISTED_ANSWER_PENALTY * max(reader_weight, 1.0)


def merge_generated(
    shortlist: Sequence[ScoredCandidate], generated: Sequence[GeneratedAnswer], reader_weight: float
) -> list[ScoredCandidate]:
    """Add the reader's own answers. One that differs from a candidate only in letter case replaces a lower score."""
    logprobs = {answer.lower(): logprob for answer, logprob in reversed(generated) if logprob is not None}
    listed = [
        replace(item, reader_logprob=max(item.reader_logprob or 0.0, logprobs.get(item.answer.lower(), -math.inf)))
        for item in shortlist
    ]
    excluded = {normalize_answer(item.answer) for item in shortlist} | {NOT_STATED}
    return listed + [
        ScoredCandidate(lowercase_answer(answer), get_fallback_logprob(shortlist, reader_weight), logprob)
        for answer, logprob in generated
        if normalize_answer(answer) not in excluded
    ]


def drop_abstentions(generated: list[GeneratedAnswer]) -> list[GeneratedAnswer]:
    """A reader that learned "not stated" for documents also says it without any. Its next answer is better."""
    return [item for item in generated if normalize_answer(item[0]) != NOT_STATED] or generated
