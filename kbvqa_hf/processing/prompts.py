"""Building the reader's prompt from a context, within its context length. Training and inference share this code."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.processing import builtin_examples
from kbvqa_hf.processing.builtin_examples import NOT_STATED
from kbvqa_hf.processing.markers import MARKERS, has_markers
from kbvqa_hf.runtime.decoding import count_common_prefix
from kbvqa_hf.runtime.tokenization import BREAK, SafeTokenizer, collapse_whitespace
from kbvqa_hf.schema import Context, DetectedObject, Passage, Shot
from kbvqa_hf.utils.images import DecodedImage

__all__ = ["MARKERS", "NOT_STATED", "Prompt", "PromptBuilder"]

DEFAULT_MAX_PROMPT_TOKENS = 2048
CHARACTERS_PER_TOKEN = 3
"""A conservative estimate, for a reader whose tokenizer is not available."""
TRUNCATION_ORDER = ("objects", "text", "guided_captions", "suggestions", "shots", "passages", "caption", "instruction")
DOCUMENT_INSTRUCTION = f'Answer from the documents alone. If they do not give the answer, reply "{NOT_STATED}".'
EXPLANATION_INSTRUCTION = "Explain each answer in one sentence, from the description and any document."
EXPLANATION_REQUEST = "Explain in one sentence why this is the answer."


@dataclass(frozen=True)
class Prompt:
    text: str
    input_ids: tuple[int, ...]
    """Empty if the builder has no tokenizer."""
    prefix_length: int = 0
    """The number of leading tokens that every question shares."""
    shots: tuple[Shot, ...] = ()
    """The user's few-shot examples that fit."""
    choices: tuple[str, ...] = ()
    """The choices that the text lists."""
    image: DecodedImage | None = None
    """The question's image, for a reader that accepts images."""
    request: str = ""
    """The passages, the scene and the question alone, for a reader that has its own template."""


@dataclass(frozen=True)
class PromptFields:
    """The contents of a prompt or of one few-shot example. Each sequence can be truncated from its end."""

    question: str
    caption: Sequence[str] = ()
    """Its words."""
    guided_captions: Sequence[str] = ()
    objects: Sequence[DetectedObject] = ()
    text: Sequence[str] = ()
    passages: Sequence[Passage] = ()
    choices: Sequence[str] = ()
    suggestions: Sequence[str] = ()
    answer: str = ""
    shots: Sequence[PromptFields] = ()
    instruction: Sequence[str] = ()


class PromptBuilder:
    """Builds prompts under `settings`. Without a tokenizer, prompts are text alone.

    Attributes:
        markers: Whether the prompts use the marker tokens.
        max_tokens: The maximum length of a prompt.
    """

    def __init__(
        self, settings: KBVQAConfig, tokenizer: PreTrainedTokenizerBase | None, context_length: int | None = None
    ) -> None:
        self.settings = settings
        self.tokenizer = SafeTokenizer(tokenizer) if tokenizer is not None else None
        self.escape = self.tokenizer.escape if self.tokenizer else collapse_whitespace
        self.markers = settings.markers and tokenizer is not None and has_markers(tokenizer)
        self.chat = settings.chat and bool(getattr(tokenizer, "chat_template", None))
        self._is_reasoning_model = tokenizer is not None and "</think>" in tokenizer.get_added_vocab()
        self._start_tokens: list[int] = []
        if tokenizer is not None and not self.chat and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
            self._start_tokens = [tokenizer.bos_token_id]
        lengths = filter(None, (context_length, getattr(tokenizer, "model_max_length", None)))
        limits = [length - settings.max_answer_tokens for length in lengths]
        self.max_tokens = min([settings.max_prompt_tokens or DEFAULT_MAX_PROMPT_TOKENS, *limits])
        self._ending = self._render(PromptFields("?")).rpartition("?")[2]

    def build(
        self,
        context: Context,
        *,
        choices: Sequence[str] = (),
        shots: Sequence[Shot] = (),
        passages: Sequence[Passage] = (),
        subject: str = "",
        suggestions: Sequence[str] = (),
        max_tokens: int | None = None,
        with_objects: bool = False,
    ) -> Prompt:
        """Return the prompt for `context`, truncated to fit.

        Args:
            context: The question and its scene.
            choices: The only possible answers.
            shots: Few-shot examples, the most similar first.
            passages: Retrieved passages, the best first.
            subject: The name of the entity in the image, which replaces the scene.
            suggestions: Candidates to show to a reader that cannot score them.
            max_tokens: A lower limit than `self.max_tokens`.
            with_objects: Include the objects even if the setting `show` omits them.

        Raises:
            ValueError: If the question and the choices alone are too long.
        """
        limit = min(max_tokens or self.max_tokens, self.max_tokens)
        fields = replace(
            self._get_fields(context, subject),
            choices=choices,
            passages=passages,
            suggestions=suggestions,
            shots=list(map(self._get_example_fields, shots)) or self._get_builtin_examples(choices, passages),
            instruction=[self.settings.instruction] if self.settings.instruction else [],
        )
        if with_objects:
            fields = replace(fields, objects=context.scene.objects)
        # A fine-tuned reader has learned this instruction.
        if passages and (self.settings.builtin_examples or self.tokenizer is None):
            fields = replace(fields, instruction=[*fields.instruction, DOCUMENT_INSTRUCTION])
        text, tokens = self._encode(fields)
        if self._count_tokens(text, tokens) > limit:
            fields = self._truncate(fields, limit)
            text, tokens = self._encode(fields)
        _, blank_tokens = self._encode(
            PromptFields("?", shots=() if shots else fields.shots, instruction=fields.instruction)
        )
        prefix_length = max(count_common_prefix(tokens, blank_tokens) - 2, 0)  # Before the first label, which varies.
        document_instruction = [DOCUMENT_INSTRUCTION] if passages else []
        request = "\n".join([*self._format_context(fields), *document_instruction, self.escape(fields.question)])
        used_shots = tuple(shots[: len(fields.shots)])
        return Prompt(
            text.replace(BREAK, ""), tuple(tokens), prefix_length, used_shots, tuple(choices), request=request
        )

    def build_explanation(
        self, context: Context, answer: str, passages: Sequence[Passage] = (), subject: str = ""
    ) -> Prompt:
        """Return a prompt whose continuation says why `answer` is the answer. It never uses markers or a template."""

        def format_example(fields: PromptFields) -> str:
            question = f"Question: {self.escape(fields.question)}"
            return "\n".join([*self._format_context(fields), question, f"Answer: {self.escape(fields.answer)}"])

        fields = replace(self._get_fields(context, subject), passages=passages, answer=answer)
        fields = self._truncate(fields, self.max_tokens)
        examples = [
            f"{format_example(PromptFields(shot.context.question, [shot.context.scene.caption], answer=shot.answer))}"
            f"\nExplanation: {explanation}"
            for shot, explanation in builtin_examples.EXPLANATION_EXAMPLES
        ]
        text = "\n\n".join([EXPLANATION_INSTRUCTION, *examples, f"{format_example(fields)}\nExplanation:"])
        prefix = text[: text.rindex("\n\n")]
        tokens, prefix_tokens = self._tokenize(text), self._tokenize(prefix)
        request = f"{format_example(fields)}\n{EXPLANATION_REQUEST}"
        if self.tokenizer is None:
            return Prompt(request, (), request=request)
        return Prompt(
            text.replace(BREAK, ""), tuple(tokens), count_common_prefix(tokens, prefix_tokens), request=request
        )

    def validate_length(self, question: str, choices: Sequence[str]) -> None:
        """Raise a ValueError if no prompt for `question` can fit. Short inputs are not tokenized."""
        if len(f"{question}{', '.join(choices)}".encode()) > self.max_tokens // 2:
            self._truncate(PromptFields(question, choices=choices), self.max_tokens)

    def encode_answer(self, answer: str) -> list[int]:
        """Return the tokens of `answer` as they follow any prompt, without a stop token."""
        assert self.tokenizer is not None
        separator = "" if self._ending[-1:].isspace() else " "
        return self.tokenizer.encode_after(self._ending, separator + self.escape(answer))

    def _get_fields(self, context: Context, subject: str = "") -> PromptFields:
        if subject:
            return PromptFields(context.question, caption=subject.split())
        scene = context.scene
        values: dict[str, Any] = {
            "caption": scene.caption.split(),
            "guided_captions": context.question_features.guided_captions[: self.settings.guided_captions],
            "objects": scene.objects,
            "text": scene.text,
        }
        return PromptFields(context.question, **{name: values[name] for name in self.settings.get_enabled_fields()})

    def _get_example_fields(self, shot: Shot) -> PromptFields:
        return replace(self._get_fields(shot.context), answer=shot.answer)

    def _get_builtin_examples(self, choices: Sequence[str], passages: Sequence[Passage]) -> list[PromptFields]:
        if not self.settings.builtin_examples:
            return []
        if choices:
            examples = builtin_examples.MULTIPLE_CHOICE_EXAMPLES
            return [replace(self._get_example_fields(shot), choices=options) for shot, options in examples]
        if passages:
            return [
                replace(self._get_example_fields(shot), passages=[Passage(text, "") for text in texts])
                for shot, texts in builtin_examples.DOCUMENT_EXAMPLES
            ]
        return list(map(self._get_example_fields, builtin_examples.DIRECT_ANSWER_EXAMPLES))

    def _truncate(self, fields: PromptFields, limit: int) -> PromptFields:
        def is_too_long(candidate: PromptFields, max_tokens: int = limit) -> bool:
            return self._count_tokens(*self._encode(candidate)) > max_tokens

        def truncate_field(fields: PromptFields, name: str, min_count: int = 0) -> PromptFields:
            def keep_first(count: int) -> PromptFields:
                change: dict[str, Any] = {name: getattr(fields, name)[:count]}
                return replace(fields, **change)

            counts = range(min_count + 1, len(getattr(fields, name)) + 1)
            return keep_first(
                min_count + bisect_right(counts, False, key=lambda count: is_too_long(keep_first(count)))
            )

        # The few-shot examples may keep half of the limit while the question's own context is truncated.
        protected_shot_count = bisect_right(
            range(1, len(fields.shots) + 1),
            False,
            key=lambda count: is_too_long(PromptFields("?", shots=fields.shots[:count]), limit // 2),
        )
        fields = truncate_field(fields, "shots", protected_shot_count)
        for name in TRUNCATION_ORDER:
            if not is_too_long(fields):
                return fields
            fields = truncate_field(fields, name)
        if (token_count := self._count_tokens(*self._encode(fields))) > limit:
            raise ValueError(
                f"The question {fields.question[:40]!r}... needs {token_count:,} tokens, "
                f"choices included, and a prompt may have {limit:,}. Shorten it, or raise `max_prompt_tokens` if the "
                "reader's context length allows."
            )
        return fields

    def _count_tokens(self, text: str, tokens: Sequence[int]) -> int:
        return len(tokens) if self.tokenizer else len(text) // CHARACTERS_PER_TOKEN

    def _encode(self, fields: PromptFields) -> tuple[str, list[int]]:
        text = self._render(fields)
        return text, self._tokenize(text)

    def _tokenize(self, text: str) -> list[int]:
        return self._start_tokens + self.tokenizer.encode(text) if self.tokenizer else []

    def _render(self, fields: PromptFields) -> str:
        instruction = list(map(self._format_instruction, fields.instruction))
        # The most similar example comes last, next to the question.
        shots = [(self._format_question(shot), self.escape(shot.answer)) for shot in reversed(fields.shots)]
        if not self.chat:
            examples = [f"{question}\nAnswer: {answer}" for question, answer in shots]
            return "\n\n".join([*instruction, *examples, f"{self._format_question(fields)}\nAnswer:"])
        turns = [*(text for shot in shots for text in shot), self._format_question(fields)]
        try:
            text = self._apply_chat_template(instruction, turns)
        except TemplateError:  # Some templates, such as Gemma's, have no system role.
            text = self._apply_chat_template([], ["\n\n".join([*instruction, turns[0]]), *turns[1:]])
        if self._is_reasoning_model and not text.rstrip().endswith("</think>"):
            text += "\n</think>\n\n" if text.rstrip().endswith("<think>") else "<think>\n\n</think>\n\n"
        return text

    def _format_instruction(self, text: str) -> str:
        """Omit the lines that name a marker, unless the reader has the markers."""
        if self.markers:
            return text
        return " ".join(line for line in text.split("\n") if not any(marker in line for marker in MARKERS))

    def _apply_chat_template(self, system_texts: Sequence[str], turns: Sequence[str]) -> str:
        assert self.tokenizer is not None
        messages = [{"role": "system", "content": text} for text in system_texts]
        messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return self.tokenizer.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _format_question(self, fields: PromptFields) -> str:
        question = self.escape(fields.question)
        options = self._format_list("Options", fields.choices) + self._format_list(
            "Possible answers", fields.suggestions
        )
        if not self.markers:
            return "\n".join([*self._format_context(fields), f"Question: {question}", *options])
        sections = {
            "CAP": [*self._format_passages(fields), self._format_captions(fields), *self._format_ocr_text(fields)],
            "OBJ": [self._format_objects(fields)],
            "QES": [question, *options],
        }
        contents = {name: "\n".join(filter(None, lines)) for name, lines in sections.items()}
        return " ".join(f"[{name}] {text} [/{name}]" for name, text in contents.items() if text)

    def _format_context(self, fields: PromptFields) -> list[str]:
        scene = {"Photo": self._format_captions(fields), "Objects": self._format_objects(fields)}
        scene_lines = [f"{label}: {text}" for label, text in scene.items() if text]
        return [*self._format_passages(fields), *scene_lines, *self._format_ocr_text(fields)]

    def _format_list(self, label: str, texts: Sequence[str], separator: str = ", ") -> list[str]:
        return [f"{label}: {separator.join(map(self.escape, texts))}"] if texts else []

    def _format_passages(self, fields: PromptFields) -> list[str]:
        return [f"Document: {self.escape(passage.text)}" for passage in reversed(fields.passages)]

    def _format_ocr_text(self, fields: PromptFields) -> list[str]:
        return self._format_list("Text in the photo", fields.text, " | ")

    def _format_captions(self, fields: PromptFields) -> str:
        captions = filter(None, (" ".join(fields.caption), *fields.guided_captions))
        return self.escape(" ".join(text if text[-1] in ".!?" else f"{text}." for text in captions))

    def _format_objects(self, fields: PromptFields) -> str:
        if self.settings.object_format == "names":
            return ", ".join(dict.fromkeys(self.escape(item.label) for item in fields.objects))
        return "\n".join(
            f"{{object: {self.escape(item.label)}, bounding box: {[round(float(edge), 2) for edge in item.box]}, "
            f"certainty: {item.score:.2%}}}"
            for item in fields.objects
        )
