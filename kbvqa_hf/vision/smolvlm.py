"""The fast path for SmolVLM and Idefics3: one tile for each image, batched prefill, and int8 graphs on a CPU."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from string import ascii_uppercase

import numpy as np
import torch
from PIL import Image
from scipy.special import log_softmax
from torch import Tensor, nn
from transformers import BatchFeature, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from kbvqa_hf.normalization import parse_counts
from kbvqa_hf.runtime import decoding
from kbvqa_hf.runtime.backends import select_backend
from kbvqa_hf.runtime.compilation import GraphId
from kbvqa_hf.runtime.compiled_models import CompiledBackend, CompiledEncoder, can_compile_decoder, can_compile_encoder
from kbvqa_hf.runtime.decoder import Backend
from kbvqa_hf.runtime.token_tree import DecodingTask, TokenNode
from kbvqa_hf.vision.vlm import CandidateGenerator, EncodedImage, create_calibration_image

CALIBRATION_QUESTION = "Which country is the dish on the left from?"
CALIBRATION_REPLY = (
    " Two children in red coats watch a brown dog chase a ball across a snowy park, near a bus stop and a cafe. "
    "Japan. Tennis. Oak. Steam engine. 1950s. Vitamin C. Toyota. Yes. Winter. Cotton. Giraffe. Cooking."
)
LETTER_REQUEST = "Question: {question}\nChoices:\n{choices}Answer with the letter."
CHOICE_WEIGHTS = {"listed": 0.25, "reversed": 0.25, "lettered": 0.2, "free": 0.32, "without_image": -0.32}
"""The weight of a choice's log-probability under each prompt, fitted on half of A-OKVQA's dev questions.

Any one prompt is overconfident, and depends on the order of the choices. The last two measure how much the image
raises the probability of the choice as a free answer.
"""


def is_smolvlm(config: PreTrainedConfig) -> bool:
    return config.model_type in ("idefics3", "smolvlm")


def can_compile_smolvlm(config: PreTrainedConfig) -> bool:
    return is_smolvlm(config) and can_compile_decoder(config) and can_compile_encoder(config.vision_config)


class SmolVLM(CandidateGenerator[EncodedImage]):
    """With a `graph_id`, the vision encoder and the language model run as int8 graphs."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, graph_id: GraphId | None = None) -> None:
        super().__init__(model, processor)
        self.graph_id, self._side = graph_id, model.config.vision_config.image_size
        vision = model.model.vision_model
        self._embed_patches, self._project = (
            vision.embeddings,
            nn.Sequential(vision.post_layernorm, model.model.connector),
        )
        if graph_id:  # The weights are in their stored dtype, which the CPU may only emulate.
            self._embed_patches, self._project = deepcopy(self._embed_patches).float(), deepcopy(self._project).float()
        token_ids = self._preprocess([Image.new("RGB", (self._side, self._side))])["input_ids"][0].to(model.device)
        image_indices = (token_ids == model.config.image_token_id).nonzero()
        embeddings = model.get_input_embeddings()(token_ids).detach().to(torch.float32 if graph_id else model.dtype)
        self.before_image, self.after_image = embeddings[: image_indices[0]], embeddings[image_indices[-1] + 1 :]

    def create_backend(self) -> Backend:
        if self.graph_id is None:
            return select_backend(self.model)

        def create_sample(embeddings: Tensor) -> Tensor:
            (image,) = self.encode_batch([create_calibration_image()], None)
            text = self.format_answer_request(CALIBRATION_QUESTION) + self.template_end + CALIBRATION_REPLY
            return torch.cat([self.create_node(image.features).tokens, embeddings[self.tokenizer.encode(text)]])

        graph_id = GraphId(f"{self.graph_id.name} (language model)", self.graph_id.revision)
        return CompiledBackend(graph_id, self.model.config, lambda: self.model, create_sample)

    @torch.no_grad()
    def encode_batch(self, images: Sequence[Image.Image], max_side: int | None) -> list[EncodedImage]:
        # On a CPU, a batch is no faster than single images, and its activations leave the cache.
        batch_size = 1 if self.model.device.type == "cpu" else len(images)
        features: list[Tensor] = []
        for start in range(0, len(images), batch_size):
            features += self._project(self._encoder(self._create_patches(images[start : start + batch_size])))
        return [EncodedImage(rows, self.create_node(rows)) for rows in features]

    def generate_text(
        self, images: Sequence[EncodedImage], requests: Sequence[str], max_tokens: int, min_tokens: int = 0
    ) -> list[str]:
        prompts = map(self.create_prompt, images, requests, strict=True)
        replies = self.decoder.run([decoding.decode_greedy(prompt, max_tokens, min_tokens) for prompt in prompts])
        return [self.tokenizer.decode(tokens).strip() for tokens in replies]

    def score_choices_by_ensemble(
        self, images: Sequence[EncodedImage], questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        tasks = list(map(self._create_ensemble_tasks, images, questions, choices, strict=True))
        results = iter(self.decoder.run([task for named_tasks in tasks for task in named_tasks.values()]))
        logprobs = []
        for named_tasks in tasks:
            scores = [
                CHOICE_WEIGHTS.get(name, 1.0) * np.array(next(results))[:: -1 if name == "reversed" else 1]
                for name in named_tasks
            ]
            logprobs.append(log_softmax(sum(scores)).tolist())
        return logprobs

    def create_node(self, features: Tensor) -> TokenNode:
        """Return the start of the user's turn, with `features` as the image."""
        return TokenNode(torch.cat([self.before_image, features, self.after_image]), is_persistent=True)

    def _create_ensemble_tasks(
        self, image: EncodedImage, question: str, choices: Sequence[str]
    ) -> dict[str, DecodingTask[list[float]]]:
        request, answers = self.format_answer_request(question), list(map(self.encode_answer, choices))
        if counts := parse_counts(choices):
            # The model counts in digits, and a list of options misleads it.
            answers = list(map(self.encode_answer, counts))
            return {"count": decoding.score_answers(self.create_prompt(image, request), answers)}
        text_start = self.template_start.replace(self.processor.image_token, " ")
        prompt_without_image = TokenNode(self.tokenizer.encode(text_start + request + self.template_end))
        tasks = {
            "listed": self.create_choice_task(image, question, choices),
            "reversed": self.create_choice_task(image, question, choices[::-1]),
            "free": decoding.score_answers(self.create_prompt(image, request), answers),
            "without_image": decoding.score_answers(prompt_without_image, answers),
        }
        if len(choices) <= len(ascii_uppercase):
            lines = {
                letter: f"{letter}. {self.tokenizer.escape(choice)}\n"
                for letter, choice in zip(ascii_uppercase, choices, strict=False)
            }
            text = LETTER_REQUEST.format(question=question, choices="".join(lines.values()))
            prompt = TokenNode(self.tokenizer.encode(f"{text}{self.template_end} Answer:"), image.node)
            letters = [self.tokenizer.encode_after(":", f" {letter}") for letter in lines]
            tasks["lettered"] = decoding.score_choices(prompt, letters)
        return tasks

    def _preprocess(self, images: Sequence[Image.Image]) -> BatchFeature:
        # By default, the processor enlarges the image to 2,048 pixels before it reduces it.
        tiles = [[image.resize((self._side, self._side), Image.Resampling.LANCZOS)] for image in images]
        options = {"do_image_splitting": False, "size": {"longest_edge": self._side}, "return_tensors": "pt"}
        return self.processor(text=[self.template_start] * len(tiles), images=tiles, **options)

    def _create_patches(self, images: Sequence[Image.Image]) -> Tensor:
        pixels = self._preprocess(images)["pixel_values"][:, 0].to(self._embed_patches.patch_embedding.weight)
        patches_per_side = self._side // self._embed_patches.patch_size
        mask = torch.ones(len(images), patches_per_side, patches_per_side, dtype=torch.bool, device=pixels.device)
        return self._embed_patches(pixels, mask)

    @cached_property
    def _encoder(self) -> Callable[[Tensor], Tensor]:
        encoder = self.model.model.vision_model.encoder
        if self.graph_id is None:
            return lambda patches: encoder(inputs_embeds=patches).last_hidden_state
        graph_id = GraphId(f"{self.graph_id.name} (vision encoder)", self.graph_id.revision)
        return CompiledEncoder(graph_id, encoder.layers, lambda: self._create_patches([create_calibration_image()]))
