"""Answer candidates from a vision-language model that encodes each image once."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from kbvqa_hf.configuration import VisionConfig
from kbvqa_hf.normalization import lowercase_answer
from kbvqa_hf.runtime import decoding
from kbvqa_hf.runtime.decoder import Backend, Decoder
from kbvqa_hf.runtime.token_tree import DecodingTask, TokenNode
from kbvqa_hf.runtime.tokenization import SafeTokenizer
from kbvqa_hf.schema import Candidate, QuestionFeatures
from kbvqa_hf.utils.images import DecodedImage

ANSWER_REQUEST = "{question}\nAnswer briefly."
CHOICE_REQUEST = "{question}\nAnswer with one of the options.\nOptions: {choices}."
MAX_ANSWER_TOKENS = 20
IMAGE_CACHE_SIZE = 32
PLACEHOLDER = "\x01"
# A period after a number or an abbreviation ("3.5", "St. Louis") may not end the answer.
SENTENCE_END = re.compile(r"[^\W\d]{3}\.$")


@dataclass(frozen=True)
class EncodedImage:
    features: Tensor
    """The embeddings that represent the image in the language model, one row for each token."""
    node: TokenNode | None
    """The start of the prompt, up to the end of the image. None if a prompt can only be processed whole."""


class CandidateGenerator[Encoded: EncodedImage](ABC):
    """A vision-language model that captions images, and generates and scores short answers. Threads may share it."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model, self.processor = model, processor
        self.tokenizer = SafeTokenizer(processor.tokenizer)
        self.template_start, self.template_end = "", ""
        """The chat template's text before and after the request."""
        if getattr(processor, "chat_template", None):
            messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PLACEHOLDER}]}]
            options = {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
            text = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
            self.template_start, self.template_end = text.split(PLACEHOLDER)
        self._encoded_images: LRUCache[Any, Encoded] = LRUCache(IMAGE_CACHE_SIZE)
        self._lock = threading.RLock()

    @abstractmethod
    def create_backend(self) -> Backend: ...

    @abstractmethod
    def encode_batch(self, images: Sequence[Image.Image], max_side: int | None) -> list[Encoded]: ...

    @abstractmethod
    def generate_text(
        self, images: Sequence[Encoded], requests: Sequence[str], max_tokens: int, min_tokens: int = 0
    ) -> list[str]:
        """Return the greedy reply to each escaped request."""

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(
            self.create_backend(), self.tokenizer.get_stop_token_ids(self.model.generation_config.eos_token_id)
        )

    def encode_images(self, images: Sequence[DecodedImage], config: VisionConfig) -> list[Encoded]:
        keys = [(image.hash, config.caption_photo_size) for image in images]
        with self._lock:
            encoded = {key: self._encoded_images[key] for key in keys if key in self._encoded_images}
            if missing := {key: image.image for key, image in zip(keys, images, strict=True) if key not in encoded}:
                encoded |= zip(
                    missing, self.encode_batch(list(missing.values()), config.caption_photo_size), strict=True
                )
                self._encoded_images.update({key: encoded[key] for key in missing})
        return [encoded[key] for key in keys]

    def clear_cache(self) -> None:
        with self._lock:
            self._encoded_images.clear()

    def caption(self, images: Sequence[DecodedImage], config: VisionConfig) -> list[str]:
        requests = [self.format_caption_request(config.caption_instruction)] * len(images)
        encoded = self.encode_images(images, config)
        return self.generate_text(encoded, requests, config.caption_max_tokens, config.caption_min_tokens)

    def generate_candidates(
        self, images: Sequence[DecodedImage], questions: Sequence[str], config: VisionConfig
    ) -> list[QuestionFeatures]:
        """Return each question's candidates, and the embeddings by which few-shot examples are selected."""
        encoded = self.encode_images(images, config)
        search = self.get_beam_search_config(config.candidates, MAX_ANSWER_TOKENS)
        requests = [self.format_answer_request(self.tokenizer.escape(question)) for question in questions]
        prompts = map(self.create_prompt, encoded, requests, strict=True)
        results = self.decoder.run([decoding.generate_answers(prompt, search) for prompt in prompts])
        return [
            QuestionFeatures(
                candidates=tuple(
                    Candidate(lowercase_answer(item.answer.rstrip(". ")), item.logprob) for item in candidates
                ),
                image_embedding=embedding,
                latent_embedding=tuple(hidden_state.tolist()),
            )
            for embedding, (candidates, hidden_state) in zip(self._pool_features(encoded), results, strict=True)
        ]

    def score_choices(
        self, images: Sequence[Encoded], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        """Return the log-probability of each choice. `questions` are escaped, and `choices` are not."""
        return self.decoder.run(list(map(self.create_choice_task, images, questions, choices, strict=True)))

    def score_choices_by_ensemble(
        self, images: Sequence[Encoded], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        """Return the same as `score_choices`, from several prompts if their weights are known for this model."""
        return self.score_choices(images, questions, choices)

    def create_choice_task(self, image: Encoded, question: str, choices: Sequence[str]) -> DecodingTask[list[float]]:
        request = self.format_choice_request(question, ", ".join(map(self.tokenizer.escape, choices)))
        return decoding.score_choices(self.create_prompt(image, request), list(map(self.encode_answer, choices)))

    def format_choice_request(self, question: str, choices: str) -> str:
        return CHOICE_REQUEST.format(question=question, choices=choices)

    def encode_answer(self, answer: str) -> list[int]:
        """Return the tokens of `answer` as a chat model writes it: capitalized, and with a period."""
        separator = "" if self.template_end[-1:].isspace() else " "
        text = self.tokenizer.escape(f"{answer[:1].upper()}{answer[1:]}.")
        return self.tokenizer.encode_after(self.template_end, separator + text)

    def format_answer_request(self, question: str) -> str:
        return ANSWER_REQUEST.format(question=question)

    def format_caption_request(self, instruction: str) -> str:
        return self.tokenizer.escape(instruction)

    def create_prompt(self, image: Encoded, request: str) -> TokenNode:
        """Return the node after which the reply to the escaped `request` starts."""
        return TokenNode(self.tokenizer.encode(request + self.template_end), image.node)

    def get_beam_search_config(self, width: int, max_tokens: int) -> decoding.BeamSearchConfig:
        decode = self.tokenizer.decode
        return decoding.BeamSearchConfig(width, max_tokens, decode, lambda ids: bool(SENTENCE_END.search(decode(ids))))

    def _pool_features(self, images: Sequence[Encoded]) -> list[tuple[float, ...]]:
        return list(map(tuple, torch.stack([image.features.float().mean(0) for image in images]).tolist()))


def create_calibration_image() -> Image.Image:
    """Return overlapping discs of all sizes, which have the statistics of a photograph."""
    random, side = np.random.default_rng(0), 512
    rows, columns = np.mgrid[:side, :side]
    pixels = np.full((side, side, 3), 128.0)
    for radius in np.geomspace(250, 4, 150):
        row, column = random.uniform(0, side, 2)
        color = random.uniform(20, 235) + random.normal(0, 30, 3)
        pixels[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = color
    return Image.fromarray((pixels + random.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8))
