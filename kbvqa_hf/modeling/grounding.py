"""Answering from the user's documents, with a citation or not at all."""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, logit

from kbvqa_hf.modeling import calibration, verification
from kbvqa_hf.modeling.ranking import ScoredCandidate
from kbvqa_hf.modeling.readers import GeneratedAnswer
from kbvqa_hf.modeling.routing import AnswerOutput, AnswerRouter
from kbvqa_hf.processing.prompts import NOT_STATED, Prompt
from kbvqa_hf.retrieval.identification import Query
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.retrieval.retriever import DocumentRetriever, DocumentSearch, Retrieval
from kbvqa_hf.retrieval.selection import FieldSelection
from kbvqa_hf.retrieval.terms import humanize_header, is_yes_no_question
from kbvqa_hf.retrieval.weights import compute_logits
from kbvqa_hf.schema import Context, Passage, Scene
from kbvqa_hf.vision.extractor import ContextExtractor

if TYPE_CHECKING:
    from kbvqa_hf.modeling.model import Request

ROUTE = "documents"
MIN_CITATION_PROBABILITY = 0.5
"""An answer is cited if it is more probably right than wrong."""
MIN_FIELD_PROBABILITY = 0.7
"""Another field's value is worse than no answer, so the field itself has to be clear."""
MIN_TOPIC_PROBABILITY = 0.5
"""A question that the documents answer for other items with this probability gets no guess."""
CERTAIN_FIELD_PROBABILITY = 0.9
"""The cell of a field that is this probable is the answer, without the reader."""
MIN_BEAMS = 3
"""One of the beams is often "not stated"."""
MAX_PROBABILITY = 0.999

type Reading[Result] = Generator[Prompt, Sequence[GeneratedAnswer], Result]
"""A computation that yields prompts and is sent the reader's answers, so that a batch's prompts run together."""


@dataclass(frozen=True)
class GroundedAnswer:
    text: str
    probability: float
    citation: Passage
    reader_logprob: float | None = None


def requires_verification(question: str, selection: FieldSelection) -> bool:
    """Return whether the reader has to confirm the selected field. A reply of "yes" would not show which it read."""
    header, probability = selection.get_best_field()
    # A header such as "Tool" is near every question about "this tool".
    is_certain = probability >= CERTAIN_FIELD_PROBABILITY and header != selection.table.name_header
    return not is_certain and not is_yes_no_question(question)


class DocumentAnswerer:
    """Identifies the entity, selects its field or passages, reads them, and verifies the answer."""

    def __init__(self, retriever: DocumentRetriever, router: AnswerRouter, extractor: ContextExtractor) -> None:
        self.retriever, self.router, self.extractor = retriever, router, extractor
        self.reader, self.settings = router.reader, router.settings
        self.search = DocumentSearch(retriever, RetrievalModels(self.settings, extractor))

    def answer(
        self, requests: Sequence[Request], require_citation: bool
    ) -> list[tuple[Retrieval, AnswerOutput | None]]:
        """Return what was retrieved for each request, and its cited answer or abstention.

        None in place of the answer means that the question is a general one, for the models' own knowledge.
        """
        queries = list(map(self.create_query, requests))
        retrievals = [self.search.search(query, self.settings.passages) for query in queries]
        readings = [
            self._find_answer(query, retrieval, request.choices, require_citation)
            for query, retrieval, request in zip(queries, retrievals, requests, strict=True)
        ]
        results, prompts = self.run_readings(readings)
        outputs = [
            self._create_output(answer, item_prompts) if answer or forbids_guess else None
            for (answer, forbids_guess), item_prompts in zip(results, prompts, strict=True)
        ]
        return list(zip(retrievals, outputs, strict=True))

    def provenance(self) -> dict[str, Any]:
        return self.search.provenance()

    def create_query(self, request: Request) -> Query:
        config, context = self.extractor.config, request.precomputed_context

        def get_scene(fields: Collection[str]) -> Scene:
            if context is None:
                assert request.image is not None
                return self.extractor.extract_scenes([request.image], fields)[0]
            return Scene(
                context.scene.caption if config.captioner and config.caption_max_tokens else "",
                context.scene.objects if config.detector else (),
                context.scene.text if config.ocr else (),
            )

        search_text = request.row.get("search_text")
        is_missing = search_text is None or search_text != search_text  # A DataFrame's empty cell is NaN.
        return Query(request.question, "" if is_missing else str(search_text), request.image, get_scene)

    def run_readings[Result](self, readings: Sequence[Reading[Result]]) -> tuple[list[Result], list[list[Prompt]]]:
        """Return the result of each of `readings`, and its prompts."""
        results: dict[int, Result] = {}
        prompts: list[list[Prompt]] = [[] for _ in readings]
        replies: dict[int, Any] = dict.fromkeys(range(len(readings)))
        while replies:
            pending = {}
            for index, reply in replies.items():
                try:
                    pending[index] = readings[index].send(reply)
                    prompts[index].append(replace(pending[index], image=None))
                except StopIteration as stop:
                    results[index] = stop.value
            replies = dict(zip(pending, self.run_reader(list(pending.values())), strict=True))
        return [results[index] for index in range(len(readings))], prompts

    def build_field_prompt(self, query: Query, selection: FieldSelection) -> tuple[Prompt, dict[str, str]]:
        """Return a prompt that shows which column the question asks for, and the cells in it.

        Another row's value stands in for each empty cell, and for all if the entity is unknown. It is never cited.
        """
        table, row = selection.table, selection.rows[0].fields if selection.rows else {}
        cells = {
            header: row.get(header) or example or "unknown"
            for header, example in table.examples.items()
            if header in selection.logits or header == table.name_header
        }
        text = "; ".join(f"{humanize_header(header)}: {cell}" for header, cell in cells.items())
        return self.build_prompt(query, [text], cells[table.name_header] if table.name_header else ""), cells

    def build_prompt(self, query: Query, texts: Sequence[str], subject: str, choices: Sequence[str] = ()) -> Prompt:
        """Return a prompt with the documents `texts`. It has the scene only if no `subject` was identified."""
        scene = Scene() if subject else query.get_scene(self.settings.get_enabled_fields())
        passages = [Passage(text, "") for text in texts]
        prompt = self.router.prompt_builder.build(
            Context(query.question, scene), passages=passages, subject=subject, choices=choices
        )
        return self.router.attach_image(prompt, query.image)

    def _find_answer(
        self, query: Query, retrieval: Retrieval, choices: Sequence[str], require_citation: bool
    ) -> Reading[tuple[GroundedAnswer | None, bool]]:
        """Return the answer to cite, if any, and whether to abstain without one, as on a field of the documents."""
        answer, selection = None, retrieval.fields
        forbids_guess = require_citation or retrieval.topic_probability >= MIN_TOPIC_PROBABILITY
        prose_probability = expit(retrieval.excerpts[0].logit) if retrieval.excerpts else 0.0
        reads_prose_first = selection is None or prose_probability > selection.get_best_field()[1]
        if reads_prose_first:
            answer = yield from self._read_excerpts(query, retrieval)
        if answer is None and selection and (selection.rows or not forbids_guess):
            header, probability = yield from self._verify_field(query, selection)
            # "What is this?" is a general question too, so an unknown item may still get an answer.
            forbids_guess |= probability >= MIN_TOPIC_PROBABILITY and header != selection.table.name_header
            answer = yield from self._read_cell(query, retrieval, header, probability)
        if answer is None and not reads_prose_first:
            answer = yield from self._read_excerpts(query, retrieval)
        if answer and choices:
            answer = yield from self._select_choice(query, retrieval, answer, choices)
        return answer, forbids_guess

    def _verify_field(self, query: Query, selection: FieldSelection) -> Reading[tuple[str, float]]:
        """Return the header that the question most probably asks for, and that probability."""
        if not requires_verification(query.question, selection):
            return selection.get_best_field()
        prompt, cells = self.build_field_prompt(query, selection)
        features = verification.compute_field_features((yield prompt), query.question, cells, selection)
        logits = dict(zip(selection.logits, compute_logits("verified_field", features).tolist(), strict=True))
        return replace(selection, logits=logits).get_best_field()

    def _read_cell(
        self, query: Query, retrieval: Retrieval, header: str, probability: float
    ) -> Reading[GroundedAnswer | None]:
        assert retrieval.fields is not None
        rows = retrieval.fields.rows
        if not retrieval.match or not rows or probability < MIN_FIELD_PROBABILITY:
            return None
        # Rows with one name and different values are items that the image does not tell apart.
        cell, *other_cells = {row.fields[header] for row in rows}
        probability *= retrieval.match.score
        if not cell or other_cells or probability < MIN_CITATION_PROBABILITY:
            return None
        citation = next((row for row in rows if f"{header}: {cell}" in row.text), rows[0])
        if not is_yes_no_question(query.question):
            return GroundedAnswer(cell, probability, citation)
        name, subject = humanize_header(header), retrieval.match.entity.name
        stated = verification.BOOLEAN_CELLS.get(cell.lower())
        if stated and verification.asks_for_header(query.question, name, " ".join(citation.fields.values())):
            return GroundedAnswer(stated, probability, citation)
        prompt = self.build_prompt(query, [f"name: {subject}; {name}: {stated or cell}"], subject)
        answers, _ = verification.get_logprobs((yield prompt))
        for text, logprob in answers[:1]:
            # A small reader repeats a "yes" whatever is asked, also for "safe" under the header "toxic".
            if text.lower() in {"yes", "no"} - {stated} and probability * np.exp(logprob) >= MIN_CITATION_PROBABILITY:
                return GroundedAnswer(text.lower(), probability * float(np.exp(logprob)), citation, logprob)
        return GroundedAnswer(f"{name}: {stated or cell}", probability, citation)

    def _read_excerpts(self, query: Query, retrieval: Retrieval) -> Reading[GroundedAnswer | None]:
        if not (excerpts := retrieval.excerpts):
            return None
        subject = retrieval.match.entity.name if retrieval.match else ""
        generated = yield self.build_prompt(query, [excerpt.text for excerpt in excerpts], subject)
        quoted, features = verification.find_quoted_answers(generated, excerpts, query.question, subject)
        if not quoted:
            return None
        entity_score = retrieval.match.score if retrieval.match else 0.0
        probabilities = expit(compute_logits("verified_passage", features))
        probabilities *= [1.0 if item.excerpt.is_general else entity_score for item in quoted]
        best, probability = quoted[probabilities.argmax()], float(probabilities.max())
        if probability < MIN_CITATION_PROBABILITY:
            return None
        return GroundedAnswer(best.text, probability, best.excerpt.passage, best.logprob)

    def _select_choice(
        self, query: Query, retrieval: Retrieval, answer: GroundedAnswer, choices: Sequence[str]
    ) -> Reading[GroundedAnswer | None]:
        """Return `answer` as one of `choices`, or None if the documents support none of them."""
        matches = [choice for choice in choices if verification.is_same_answer(choice, answer.text)]
        matches = matches or [choice for choice in choices if verification.overlaps(choice, answer.text)]
        if len(set(matches)) == 1:
            return replace(answer, text=matches[0])
        subject, options = retrieval.get_subject(answer.citation), [*(matches or choices), NOT_STATED]
        answers, _ = verification.get_logprobs(
            (yield self.build_prompt(query, [answer.citation.text], subject, options))
        )
        for text, logprob in sorted(answers, key=lambda item: -item[1])[:1]:
            # A choice that is another cell of the row is not the answer, however the reader scores it.
            is_other_value = not matches and verification.find_answer_span(text, answer.citation.text)
            probability = answer.probability * float(np.exp(logprob))
            if probability >= MIN_CITATION_PROBABILITY and not is_other_value:
                return replace(answer, text=text, probability=probability, reader_logprob=logprob)
        return None

    def run_reader(self, prompts: Sequence[Prompt]) -> list[Sequence[GeneratedAnswer]]:
        scored = [prompt for prompt in prompts if prompt.choices and self.reader.supports_scoring]
        generated = [prompt for prompt in prompts if not (prompt.choices and self.reader.supports_scoring)]
        replies: dict[int, Sequence[GeneratedAnswer]] = {}
        if scored:
            choices = [prompt.choices for prompt in scored]
            logprobs = self.reader.score_candidates(self.router.prompt_builder, scored, choices, True)
            for prompt, values in zip(scored, logprobs, strict=True):
                replies[id(prompt)] = list(zip(prompt.choices, values, strict=True))
        if generated:
            beams, max_tokens = max(self.settings.beams, MIN_BEAMS), self.settings.max_answer_tokens
            replies |= zip(map(id, generated), self.reader.generate(generated, beams, max_tokens), strict=True)
        return [replies[id(prompt)] for prompt in prompts]

    def _create_output(self, answer: GroundedAnswer | None, prompts: Sequence[Prompt]) -> AnswerOutput:
        prompts = prompts[::-1]  # Evidence shows the first.
        if answer is None:
            return AnswerOutput(ROUTE, (), (), prompts)
        features = (float(logit(min(answer.probability, MAX_PROBABILITY))),)
        score = calibration.predict_probability(self.router.coefficients[ROUTE], features)
        candidate = ScoredCandidate(answer.text, reader_logprob=answer.reader_logprob)
        return AnswerOutput(ROUTE, [candidate], [score], prompts, features, answer.citation)
