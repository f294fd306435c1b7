"""`KBVQAModel`: one batch of requests, from images to ranked answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kbvqa_hf.configuration import PROMPT_FIELDS
from kbvqa_hf.modeling.routing import EFFORTS, AnswerOutput, AnswerRouter, ReaderInput
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.extractor import ContextExtractor

if TYPE_CHECKING:
    from kbvqa_hf.modeling.grounding import DocumentAnswerer
    from kbvqa_hf.retrieval.few_shot import ExampleSelector
    from kbvqa_hf.retrieval.retriever import Retrieval

MAX_EXPLANATION_TOKENS = 60
ABSTENTION_EXPLANATION = "No answer is supported by the evidence."


@dataclass(frozen=True)
class Request:
    """One validated question."""

    question: str
    choices: tuple[str, ...]
    row: Mapping[str, Any]
    """The input as the user gave it."""
    precomputed_context: Context | None = None
    """From a row of a built dataset, in place of the vision models."""
    image: DecodedImage | None = None
    """Decoded when the request joins a batch, if it is needed."""
    letters: tuple[str, ...] = ()
    """The letter of each choice, if the question asks for a letter as its answer."""


@dataclass(frozen=True)
class ModelOutput:
    """A question's answers, and the inputs that led to them."""

    reader_input: ReaderInput
    answers: AnswerOutput
    explanation: str | None = None
    retrieval: Retrieval | None = None
    """What was found in the documents, if the pipeline has any."""

    def build_evidence(self) -> dict[str, Any]:
        """Return the evidence as JSON values."""
        row, answers = self.reader_input.context.to_row(), self.answers
        entities, passages = (self.retrieval.entities, self.retrieval.passages) if self.retrieval else ((), ())
        has_image_text_scores = any(item.image_text_score for item in answers.ranking)
        return {
            "caption": row["caption"],
            "objects": row["objects"],
            "text": row["photo_text"],
            "guided_captions": row["guided_captions"],
            "candidates": [
                {
                    "answer": item.answer,
                    "score": score,
                    "vision_logprob": item.vision_logprob,
                    "reader_logprob": item.reader_logprob,
                }
                | ({"image_text_score": item.image_text_score} if has_image_text_scores else {})
                for item, score in zip(answers.ranking, answers.scores, strict=True)
            ],
            "entities": [match.to_dict() for match in entities],
            "passages": [passage.to_dict() for passage in passages],
            "shots": [
                [{"question": shot.context.question, "answer": shot.answer} for shot in prompt.shots]
                for prompt in answers.prompts
                if prompt.shots
            ],
            "votes": {item.answer: item.votes for item in answers.ranking if item.votes},
            "prompt": answers.prompts[0].text if answers.prompts else None,
            "prompt_tokens": answers.count_prompt_tokens(),
            "route": answers.route,
            "signals": list(answers.features) or None,
        }


class KBVQAModel:
    """Runs the vision models, retrieval and the reader, each only for the questions that need it."""

    def __init__(
        self,
        extractor: ContextExtractor,
        router: AnswerRouter,
        document_answerer: DocumentAnswerer | None = None,
        example_selector: ExampleSelector | None = None,
    ) -> None:
        self.extractor, self.router = extractor, router
        self.document_answerer, self.example_selector = document_answerer, example_selector
        self.retriever = document_answerer.retriever if document_answerer else None
        self.reader, self.settings, self.device = router.reader, router.settings, extractor.device_config.device

    @property
    def requires_images(self) -> bool:
        """Whether rows with a precomputed context need their image too."""
        return self.reader.accepts_images or bool(self.example_selector and self.example_selector.requires_images)

    def uses_images(self, effort: str) -> bool:
        """Return whether such rows use their image if they have one."""
        return self.requires_images or bool(self.retriever or self.router.get_image_text_scorer(EFFORTS[effort]))

    def validate_request(self, request: Request, effort: str) -> None:
        """Raise a ValueError if the request cannot be answered. Runs no model."""
        if self.requires_images and request.row.get("image") is None:
            raise ValueError(
                'This pipeline needs each row\'s "image", also in a built dataset. Use its default config, not "text".'
            )
        if effort != "low" or not self.settings.get_candidate_count():
            self.router.prompt_builder.validate_length(request.question, request.choices)

    def __call__(
        self,
        requests: Sequence[Request],
        effort: str,
        with_scenes: bool = False,
        explain: bool = False,
        require_citation: bool = False,
    ) -> list[ModelOutput]:
        """Answer `requests`. With `with_scenes`, complete scenes are computed afterward, and change no answer."""
        results = self.document_answerer.answer(requests, require_citation) if self.document_answerer else []
        outputs = {
            index: ModelOutput(self._create_input(requests[index]), answers)
            for index, (_, answers) in enumerate(results)
            if answers is not None
        }
        general_indices = [index for index in range(len(requests)) if index not in outputs]
        general_outputs = self._answer_without_documents([requests[index] for index in general_indices], effort)
        outputs |= zip(general_indices, general_outputs, strict=True)
        inputs = [outputs[index].reader_input for index in range(len(requests))]
        answers = [outputs[index].answers for index in range(len(requests))]
        retrievals = [results[index][0] if results else None for index in range(len(requests))]
        if with_scenes or explain:
            self._add_scenes(requests, inputs, range(len(requests)) if with_scenes else general_indices, PROMPT_FIELDS)
        explanations = self._explain(inputs, answers, retrievals) if explain else [None] * len(inputs)
        inputs = [replace(item, image=None) for item in inputs]
        answers = list(map(_apply_letters, answers, requests, strict=True))
        return list(map(ModelOutput, inputs, answers, explanations, retrievals, strict=True))

    def _answer_without_documents(self, requests: Sequence[Request], effort: str) -> list[ModelOutput]:
        inputs = self._create_inputs(requests)
        is_plain_vlm = effort == "low" and self.reader.accepts_images
        inputs = inputs if is_plain_vlm else list(map(self.router.screen_candidates, inputs))
        reader_indices = [
            index for index, item in enumerate(inputs) if self.router.requires_reader(item, EFFORTS[effort])
        ]
        self._add_scenes(requests, inputs, reader_indices, () if is_plain_vlm else self.settings.get_enabled_fields())
        self._add_shots(requests, inputs, reader_indices)
        return list(map(ModelOutput, inputs, self.router.answer(inputs, EFFORTS[effort]), strict=True))

    def _get_live_images(self, requests: Sequence[Request]) -> dict[int, DecodedImage]:
        """Return the images that the vision models process, by index."""
        # A reader that sees the image must not take its candidates from another model's stored output.
        return {
            index: request.image
            for index, request in enumerate(requests)
            if request.image and (request.precomputed_context is None or self.reader.accepts_images)
        }

    def _add_scenes(
        self, requests: Sequence[Request], inputs: list[ReaderInput], indices: Sequence[int], fields: Sequence[str]
    ) -> None:
        live_images = self._get_live_images(requests)
        indices = [index for index in indices if index in live_images]
        scenes = self.extractor.extract_scenes([live_images[index] for index in indices], fields)
        for index, scene in zip(indices, scenes, strict=True):
            inputs[index] = replace(inputs[index], context=replace(inputs[index].context, scene=scene))

    def _create_input(self, request: Request, context: Context | None = None) -> ReaderInput:
        context = context or request.precomputed_context or Context(request.question)
        return ReaderInput(context, request.choices, image=request.image)

    def _create_inputs(self, requests: Sequence[Request]) -> list[ReaderInput]:
        live_images = self._get_live_images(requests)
        live_requests = [requests[index] for index in live_images]
        questions, choices = [item.question for item in live_requests], [item.choices for item in live_requests]
        features = self.extractor.extract_question_features(
            list(live_images.values()), questions, choices, single_prompt=self.reader.accepts_images
        )
        contexts = {
            index: Context(requests[index].question, question_features=question_features, image_hash=image.hash)
            for (index, image), question_features in zip(live_images.items(), features, strict=True)
        }
        return [self._create_input(request, contexts.get(index)) for index, request in enumerate(requests)]

    def _add_shots(self, requests: Sequence[Request], inputs: list[ReaderInput], indices: Sequence[int]) -> None:
        if self.example_selector is None:
            return
        shots = self.example_selector.select_examples(
            [inputs[index].context for index in indices],
            self.settings.shots * self.settings.prompts,
            rows=[requests[index].row for index in indices],
            images=[requests[index].image for index in indices],
        )
        for index, item_shots in zip(indices, shots, strict=True):
            inputs[index] = replace(inputs[index], shots=item_shots)

    def _explain(
        self, inputs: Sequence[ReaderInput], outputs: Sequence[AnswerOutput], retrievals: Sequence[Retrieval | None]
    ) -> list[str]:
        prompts = {}
        for index, (item, output, retrieval) in enumerate(zip(inputs, outputs, retrievals, strict=True)):
            if output.ranking:
                context, answer = item.context, output.ranking[0].answer
                if output.citation and retrieval:
                    subject = retrieval.get_subject(output.citation)
                    prompt = self.router.prompt_builder.build_explanation(
                        Context(context.question), answer, [output.citation], subject
                    )
                else:
                    prompt = self.router.prompt_builder.build_explanation(context, answer)
                prompts[index] = self.router.attach_image(prompt, item.image)
        texts = self.reader.generate_text(list(prompts.values()), MAX_EXPLANATION_TOKENS) if prompts else []
        explanations = dict(zip(prompts, texts, strict=True))
        return [explanations.get(index, ABSTENTION_EXPLANATION) for index in range(len(inputs))]


def _apply_letters(output: AnswerOutput, request: Request) -> AnswerOutput:
    letters = dict(zip(request.choices, request.letters, strict=False))
    ranking = [replace(item, answer=letters.get(item.answer, item.answer)) for item in output.ranking]
    return replace(output, ranking=ranking)
