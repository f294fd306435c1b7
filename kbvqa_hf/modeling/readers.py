"""The models that supply world knowledge: the `Reader` interface, and its local implementations."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from cachetools import LRUCache
from torch import Tensor
from transformers import PreTrainedModel

from kbvqa_hf.configuration import KBVQAConfig, VisionConfig
from kbvqa_hf.modeling.loading import LoadedReader
from kbvqa_hf.processing.builtin_examples import DIRECT_ANSWER_EXAMPLES
from kbvqa_hf.processing.prompts import Prompt, PromptBuilder
from kbvqa_hf.runtime import decoding
from kbvqa_hf.runtime.backends import select_backend
from kbvqa_hf.runtime.compiled_models import CompiledBackend
from kbvqa_hf.runtime.decoder import Backend, Decoder
from kbvqa_hf.runtime.token_tree import TokenNode
from kbvqa_hf.runtime.tokenization import SafeTokenizer
from kbvqa_hf.schema import Candidate
from kbvqa_hf.utils.model_cache import show_loading
from kbvqa_hf.vision.vlm import CandidateGenerator, EncodedImage

type GeneratedAnswer = tuple[str, float | None]
"""An answer that the reader generated, and its log-probability if that is available."""
type ThresholdFunction = Callable[[list[float]], float]
"""Maps the candidates' log-probabilities to the one that a generated answer needs in order to rank first."""

GENERATED_ANSWER_COUNT = 3
PREFIX_CACHE_SIZE = 4


@runtime_checkable
class Reader(Protocol):
    @property
    def supports_scoring(self) -> bool:
        """Whether `score_candidates` and `score_and_generate` work."""

    @property
    def returns_logprobs(self) -> bool:
        """Whether `generate` gives log-probabilities."""

    @property
    def accepts_images(self) -> bool:
        """Whether it reads `Prompt.image`."""

    def score_candidates(
        self,
        prompt_builder: PromptBuilder,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[str]],
        listed: bool,
        /,
    ) -> list[list[float]]:
        """Return each answer's log-probability after its prompt. `listed` answers are the prompt's choices."""

    def score_and_generate(
        self,
        prompt_builder: PromptBuilder,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[str]],
        thresholds: Sequence[ThresholdFunction],
        /,
    ) -> list[tuple[list[float], list[GeneratedAnswer]]]:
        """Return each prompt's scores of `answers`, and the reader's own answers that reach the threshold."""

    def generate(self, prompts: Sequence[Prompt], beams: int, max_tokens: int) -> list[list[GeneratedAnswer]]:
        """Return the reader's own answers to each prompt, best first."""

    def generate_text(self, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        """Return the free-text continuation of each prompt."""

    def provenance(self) -> dict[str, Any]: ...


class DecodingReader(ABC):
    """A reader whose weights are on this machine."""

    supports_scoring = returns_logprobs = True
    decoder: Decoder

    @abstractmethod
    def create_nodes(self, prompts: Sequence[Prompt]) -> list[TokenNode]: ...

    @abstractmethod
    def encode_answer(self, prompt_builder: PromptBuilder, answer: str) -> list[int]: ...

    @abstractmethod
    def get_beam_search_config(self, width: int, max_tokens: int) -> decoding.BeamSearchConfig: ...

    def score_candidates(
        self, prompt_builder: PromptBuilder, prompts: Sequence[Prompt], answers: Sequence[Sequence[str]], listed: bool
    ) -> list[list[float]]:
        score = decoding.score_choices if listed else decoding.score_answers
        tokens = self._encode_answers(prompt_builder, answers)
        return self.decoder.run(list(map(score, self.create_nodes(prompts), tokens, strict=True)))

    def score_and_generate(
        self,
        prompt_builder: PromptBuilder,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[str]],
        thresholds: Sequence[ThresholdFunction],
    ) -> list[tuple[list[float], list[GeneratedAnswer]]]:
        config = self.get_beam_search_config(GENERATED_ANSWER_COUNT, prompt_builder.settings.max_answer_tokens)
        rows = zip(self.create_nodes(prompts), self._encode_answers(prompt_builder, answers), thresholds, strict=True)
        results = self.decoder.run(
            [decoding.score_and_generate(node, tokens, config, threshold) for node, tokens, threshold in rows]
        )
        return [(logprobs, _convert_candidates(generated)) for logprobs, generated in results]

    def generate(self, prompts: Sequence[Prompt], beams: int, max_tokens: int) -> list[list[GeneratedAnswer]]:
        config = self.get_beam_search_config(beams, max_tokens)
        results = self.decoder.run([decoding.generate_answers(node, config) for node in self.create_nodes(prompts)])
        return [_convert_candidates(generated) for generated, _ in results]

    def _encode_answers(
        self, prompt_builder: PromptBuilder, answers: Sequence[Sequence[str]]
    ) -> list[list[list[int]]]:
        return [[self.encode_answer(prompt_builder, answer) for answer in options] for options in answers]


class LanguageModelReader(DecodingReader):
    """A causal language model, which reads a description of the image."""

    accepts_images = False

    def __init__(self, loaded: LoadedReader) -> None:
        self.loaded, self.tokenizer = loaded, SafeTokenizer(loaded.tokenizer)
        self.context_length: int | None = getattr(loaded.config.get_text_config(), "max_position_embeddings", None)
        self._prefixes: LRUCache[tuple[int, ...], TokenNode] = LRUCache(PREFIX_CACHE_SIZE)
        self._decoder: Decoder | None = None
        self._lock = threading.RLock()

    @property
    def model(self) -> PreTrainedModel:
        return self.loaded.model

    @property
    def decoder(self) -> Decoder:  # type: ignore[override]
        with self._lock:
            if self._decoder is None:
                self._decoder = Decoder(
                    self._create_backend(), self.tokenizer.get_stop_token_ids(self.loaded.eos_token_ids)
                )
            return self._decoder

    def create_nodes(self, prompts: Sequence[Prompt]) -> list[TokenNode]:
        nodes = []
        with self._lock:
            for prompt in prompts:
                prefix, suffix = prompt.input_ids[: prompt.prefix_length], prompt.input_ids[prompt.prefix_length :]
                parent = self._prefixes.setdefault(prefix, TokenNode(prefix, is_persistent=True)) if prefix else None
                nodes.append(TokenNode(suffix, parent))
        return nodes

    def encode_answer(self, prompt_builder: PromptBuilder, answer: str) -> list[int]:
        return prompt_builder.encode_answer(answer)

    def get_beam_search_config(self, width: int, max_tokens: int) -> decoding.BeamSearchConfig:
        def has_line_break(tokens: Sequence[int]) -> bool:  # A token such as ".\n" is not a stop token.
            return "\n" in self.tokenizer.decode(tokens[-1:])

        return decoding.BeamSearchConfig(width, max_tokens, self._decode_first_line, has_line_break)

    def generate_text(self, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        replies = self.decoder.run(
            [decoding.decode_greedy(node, max_tokens, 1) for node in self.create_nodes(prompts)]
        )
        return [self._decode_first_line(tokens).strip() for tokens in replies]

    def provenance(self) -> dict[str, Any]:
        if self.loaded.graph_id:
            return {"revisions": self.loaded.revisions, "precision": "int8", "quantization": None}
        return describe_model(self.model, self.loaded.revisions)

    def _decode_first_line(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens).partition("\n")[0]

    def _create_backend(self) -> Backend:
        loaded = self.loaded
        if loaded.graph_id is None:
            return select_backend(unwrap_model(loaded.model))

        def create_sample(embeddings: Tensor) -> Tensor:
            prompt = PromptBuilder(KBVQAConfig(), loaded.tokenizer).build(DIRECT_ANSWER_EXAMPLES[0].context)
            return embeddings[list(prompt.input_ids)]

        with show_loading(loaded.graph_id.name):
            return CompiledBackend(
                loaded.graph_id, loaded.config, lambda: unwrap_model(loaded.load_model()), create_sample
            )


class VLMReader(DecodingReader):
    """A vision-language model, which reads the image together with the retrieved passages, objects and OCR text."""

    accepts_images = True

    def __init__(self, vlm: CandidateGenerator[Any], revisions: dict[str, str | None], config: VisionConfig) -> None:
        self.vlm, self.model, self.revisions, self.config = vlm, vlm.model, revisions, config

    @cached_property
    def decoder(self) -> Decoder:  # type: ignore[override]
        return self.vlm.decoder

    def create_nodes(self, prompts: Sequence[Prompt]) -> list[TokenNode]:
        requests = [self.vlm.format_answer_request(self._escape_request(prompt)) for prompt in prompts]
        return list(map(self.vlm.create_prompt, self._encode_images(prompts), requests, strict=True))

    def encode_answer(self, prompt_builder: PromptBuilder, answer: str) -> list[int]:
        return self.vlm.encode_answer(answer)

    def get_beam_search_config(self, width: int, max_tokens: int) -> decoding.BeamSearchConfig:
        return self.vlm.get_beam_search_config(width, max_tokens)

    def score_candidates(
        self, prompt_builder: PromptBuilder, prompts: Sequence[Prompt], answers: Sequence[Sequence[str]], listed: bool
    ) -> list[list[float]]:
        if not listed:
            return super().score_candidates(prompt_builder, prompts, answers, listed)
        return self.vlm.score_choices(self._encode_images(prompts), list(map(self._escape_request, prompts)), answers)

    def generate_text(self, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        return self.vlm.generate_text(
            self._encode_images(prompts), list(map(self._escape_request, prompts)), max_tokens, min_tokens=1
        )

    def provenance(self) -> dict[str, Any]:
        is_compiled = getattr(self.vlm, "graph_id", None) is not None
        return describe_model(self.model, self.revisions) | ({"precision": "int8"} if is_compiled else {})

    def _encode_images(self, prompts: Sequence[Prompt]) -> list[EncodedImage]:
        return self.vlm.encode_images([prompt.image for prompt in prompts if prompt.image], self.config)

    def _escape_request(self, prompt: Prompt) -> str:
        return "\n".join(map(self.vlm.tokenizer.escape, prompt.request.split("\n")))


def unwrap_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model inside a peft model, with its adapter layers in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def describe_model(model: PreTrainedModel, revisions: dict[str, str | None]) -> dict[str, Any]:
    quantization = getattr(model.config, "quantization_config", None)
    return {
        "revisions": revisions,
        "precision": str(model.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,  # type: ignore[union-attr]
    }


def _convert_candidates(candidates: Sequence[Candidate]) -> list[GeneratedAnswer]:
    return [(candidate.answer.removesuffix("."), candidate.logprob) for candidate in candidates]
