"""A reader on an OpenAI-compatible server."""

import io
import re
from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from kbvqa_hf.endpoint import Endpoint, EndpointError
from kbvqa_hf.modeling.readers import GeneratedAnswer, ThresholdFunction
from kbvqa_hf.modeling.replies import has_complete_answer, parse_answer
from kbvqa_hf.processing.prompts import Prompt, PromptBuilder
from kbvqa_hf.utils.images import DecodedImage

ANSWER_INSTRUCTION = (
    "Reply with the answer to the last question below and nothing else. If it has options, copy the right one. "
    "If it has possible answers, they are another model's guesses: take the best, or give a better one."
)
IMAGE_INSTRUCTION = " The attached image is the photo of the last question."
ANSWER_TERMINATORS = ("\n", "\n\n")
"""Some tokenizers have one token for a blank line, so an answer is scored with each."""
FORMATTING_TOKENS = 16
"""Added to the output limit, for the JSON or Markdown around an answer."""
DEFAULT_IMAGE_SIZE = 1024
JPEG_QUALITY = 90

_TEMPLATE_TOKEN_START = re.compile(r"<(?=[^\s<>]+>)|\[(?=/?[A-Z_]{3,}\])")


class HostedReader:
    """A model on an OpenAI-compatible server, for `pipeline("kb-vqa", model=HostedReader(url, name))`.

    Args:
        url: The server's base URL, such as "http://localhost:11434/v1".
        name: The model's name on the server.
        send_images: Whether to send each question's image, for a vision-language model. By default only text is sent.
        max_image_size: The maximum side of a sent image, in pixels.
        weigh: Whether to score the candidates, if the server gives the log-probabilities of supplied text. Otherwise,
            and always with `send_images`, the model generates its answer.
        api_key: By default `KBVQA_API_KEY`. `OPENAI_API_KEY` and the Hugging Face token go only to their own hosts.
        concurrency: The number of simultaneous requests within a batch.
        timeout: The total seconds for one request, including its retries.
        retries: The number of retries after a connection error, a rate limit or a server error.

    Raises:
        ValueError: If an argument is not valid. No request is sent until the reader is used.
    """

    device = None  # transformers' `pipeline` reads it.

    def __init__(
        self,
        url: str,
        name: str,
        *,
        send_images: bool = False,
        max_image_size: int = DEFAULT_IMAGE_SIZE,
        weigh: bool = True,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 120,
        retries: int = 5,
    ) -> None:
        if not isinstance(send_images, bool):  # The string "false" must not send an image.
            raise ValueError(f"`send_images` is True or False, not {send_images!r}.")
        if not isinstance(max_image_size, int) or max_image_size < 1:
            raise ValueError(f"`max_image_size` is a whole number of at least 1, not {max_image_size!r}.")
        self.endpoint = Endpoint(url, name, api_key=api_key, concurrency=concurrency, timeout=timeout, retries=retries)
        self.accepts_images = send_images
        self.max_image_size = max_image_size
        self._scoring_enabled = weigh and not send_images

    def __repr__(self) -> str:
        options = ", send_images=True" if self.accepts_images else ""
        return f"{type(self).__name__}({self.endpoint.url!r}, {self.endpoint.name!r}{options})"

    @property
    def supports_scoring(self) -> bool:
        """Whether `score_candidates` works. The first use may send a probe, which holds no user data."""
        return self._scoring_enabled and self.endpoint.supports_scoring

    @property
    def returns_logprobs(self) -> bool:
        """Whether `generate` gives log-probabilities. The first use may send a probe, which holds no user data."""
        return self.endpoint.returns_logprobs

    def score_candidates(
        self, prompt_builder: PromptBuilder, prompts: Sequence[Prompt], answers: Sequence[Sequence[str]], listed: bool
    ) -> list[list[float]]:
        """Return each answer's log-probability after its prompt, normalized over the answers if they are `listed`."""

        async def score_answers(index: int) -> list[float]:
            continuations = [
                f" {escape_special_tokens(prompt_builder.escape(answer))}{terminator}"
                for answer in answers[index]
                for terminator in ANSWER_TERMINATORS
            ]
            totals = await self.endpoint.score_continuations(escape_special_tokens(prompts[index].text), continuations)
            if totals is None:
                raise EndpointError(f"{self.endpoint.url} stopped giving log-probabilities. Pass `weigh=False`.")
            logprobs = np.reshape(totals, (-1, len(ANSWER_TERMINATORS))).max(axis=1)
            return (logprobs - np.logaddexp.reduce(logprobs) if listed else logprobs).tolist()

        return self.endpoint.map(score_answers, range(len(prompts)))

    def score_and_generate(
        self,
        prompt_builder: PromptBuilder,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[str]],
        thresholds: Sequence[ThresholdFunction],
    ) -> list[tuple[list[float], list[GeneratedAnswer]]]:
        """Return each prompt's `score_candidates`, and the model's own answer if it reaches the threshold."""
        generations = self.generate(prompts, 1, prompt_builder.settings.max_answer_tokens)
        generated_texts = [[text for text, _ in generation] for generation in generations]
        all_answers = [[*supplied, *generated] for supplied, generated in zip(answers, generated_texts, strict=True)]
        all_logprobs = self.score_candidates(prompt_builder, prompts, all_answers, False)
        results = []
        for supplied, texts, logprobs, get_threshold in zip(
            answers, generated_texts, all_logprobs, thresholds, strict=True
        ):
            supplied_logprobs = logprobs[: len(supplied)]
            retained_answers: list[GeneratedAnswer] = [
                (text, logprob)
                for text, logprob in zip(texts, logprobs[len(supplied) :], strict=True)
                if logprob >= get_threshold(supplied_logprobs)
            ]
            results.append((supplied_logprobs, retained_answers))
        return results

    def generate(self, prompts: Sequence[Prompt], beams: int, max_tokens: int) -> list[list[GeneratedAnswer]]:
        """Generate at most one answer to each prompt, since the API has no beam search.

        Args:
            prompts: The prompts. Where one has `choices`, its answer is exactly one of them.
            beams: Ignored.
            max_tokens: The expected maximum length of an answer.

        Returns:
            For each prompt, the bare answer with its tokens' log-probability, which is None if the server gives none.
            The list is empty if the model refuses, does not know, or names none of the choices.

        Raises:
            EndpointError: If a request fails, or the server truncated a prompt.
        """

        async def generate_answer(prompt: Prompt) -> list[GeneratedAnswer]:
            image_url = self._get_image_url(prompt)
            instruction = ANSWER_INSTRUCTION + IMAGE_INSTRUCTION if image_url else ANSWER_INSTRUCTION
            shown_choices = [escape_special_tokens(" ".join(choice.split())) for choice in prompt.choices]
            reply = await self.endpoint.chat(
                f"{instruction}\n\n{escape_special_tokens(prompt.text)}",
                image_url=image_url,
                max_tokens=max_tokens + FORMATTING_TOKENS,
                logprobs=True,
                json_schema=build_answer_schema(shown_choices),
                is_usable=has_complete_answer,
            )
            answer = parse_answer(reply.text, shown_choices)
            if not answer or (reply.truncated and not has_complete_answer(reply.text)):
                return []
            text = prompt.choices[shown_choices.index(answer.text)] if prompt.choices else answer.text
            return [(text, reply.compute_logprob(answer.start, answer.end))]

        return self.endpoint.map(generate_answer, prompts)

    def generate_text(self, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        """Return the reply to each prompt's `text` on one line, without reasoning or template tokens."""

        async def generate_reply(prompt: Prompt) -> str:
            reply = await self.endpoint.chat(
                escape_special_tokens(prompt.text),
                image_url=self._get_image_url(prompt),
                max_tokens=max_tokens,
                is_usable=lambda text: bool(get_complete_sentences(text)),
            )
            return " ".join((get_complete_sentences(reply.text) if reply.truncated else reply.text).split())

        return self.endpoint.map(generate_reply, prompts)

    def provenance(self) -> dict[str, str | bool | int]:
        """Return what determines the reader's answers. It holds no key."""
        record: dict[str, str | bool | int] = {
            "url": self.endpoint.url,
            "name": self.endpoint.name,
            "weighs": self.supports_scoring,
        }
        if self.accepts_images:
            record["send_images"] = True
            if self.max_image_size != DEFAULT_IMAGE_SIZE:
                record["max_image_size"] = self.max_image_size
        return record

    def _get_image_url(self, prompt: Prompt) -> str | None:
        return encode_image(prompt.image, self.max_image_size) if self.accepts_images and prompt.image else None


def encode_image(decoded_image: DecodedImage, max_size: int) -> str:
    """Return a JPEG data URI of the image's pixels alone, at most `max_size` a side."""
    image, output = decoded_image.image.convert("RGB"), io.BytesIO()
    image.thumbnail((max_size, max_size))
    image.info = {}  # Pillow would write a comment from here.
    image.save(output, "JPEG", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{b64encode(output.getvalue()).decode()}"


def build_answer_schema(choices: Sequence[str]) -> dict[str, object]:
    answer_schema = {"type": "string", "enum": list(dict.fromkeys(choices))} if choices else {"type": "string"}
    return {
        "type": "object",
        "properties": {"answer": answer_schema},
        "required": ["answer"],
        "additionalProperties": False,
    }


def escape_special_tokens(text: str) -> str:
    """Put a space in anything shaped like <|im_end|>, </s> or [INST], since the server's tokenizer is unknown."""
    return _TEMPLATE_TOKEN_START.sub(r"\g<0> ", text)


def get_complete_sentences(truncated_text: str) -> str:
    match = re.match(r"(?s).*[.!?](?=\s|$)", truncated_text)
    return match[0] if match else ""
