"""Candidates from any `AutoModelForImageTextToText` that takes a prompt."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from kbvqa_hf.runtime.backends import select_backend
from kbvqa_hf.runtime.decoder import Backend
from kbvqa_hf.runtime.token_tree import DecodingTask, TokenNode
from kbvqa_hf.runtime.tokenization import BREAK
from kbvqa_hf.runtime.unpacked import is_prefix_lm_input, replace_tokens
from kbvqa_hf.vision.vlm import CandidateGenerator, EncodedImage, create_calibration_image

PROBE_REQUEST = "Why?"
"""Stands for the request while the processor lays out an image's prompt."""
VERIFICATION_IMAGE_SIDE = 224
MAX_ASPECT_RATIO = 16
"""A more elongated image is squeezed, since the processors that keep the aspect ratio reject it."""


@dataclass(frozen=True)
class PlainFormat:
    """The prompts of a model that has no chat template."""

    answer_request: str = "Question: {question} Short answer:"
    caption_request: str = ""
    answer_separator: str = " "
    start: str = ""
    """The image's placeholder, if the processor expects one."""


PLAIN_FORMATS = {
    "paligemma": PlainFormat("answer en {question}", "caption en", "", "<image>"),
    "florence2": PlainFormat("{question}", "What does the image describe?", ""),
    "instructblip": PlainFormat(caption_request="{instruction}"),
}
"""For the models that were trained on other prompts than BLIP-2's."""


@dataclass(frozen=True)
class GenericEncodedImage(EncodedImage):
    model_inputs: Mapping[str, Any]
    """For a prompt that holds `PROBE_REQUEST`, with the vision encoder's output in place of the pixels."""
    request_span: slice
    """The tokens of `PROBE_REQUEST` and of the template after it."""


class GenericVLM(CandidateGenerator[GenericEncodedImage]):
    """Runs a model on its own processor's inputs. The processor and the vision encoder run once for each image.

    The prefix that holds the image is prefilled once too, unless it attends to the question, as in PaliGemma and
    encoder-decoder models. Users' text never reaches the processor, which would expand the placeholders in it.
    """

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(model, processor)
        self.language_model = model
        """The model that the decoder runs."""
        self._plain_format = None
        if not self.template_start:
            self._plain_format = PLAIN_FORMATS.get(model.config.model_type, PlainFormat())
            self.template_start = self._plain_format.start
        elif self.template_end.rstrip().endswith("<think>"):  # The template cannot disable reasoning.
            self.template_end += "\n</think>\n\n"
        eos_token_ids = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
        self._eos_token_ids = sorted({*eos_token_ids, processor.tokenizer.eos_token_id} - {None})

    def create_backend(self) -> Backend:
        (image,) = self.encode_batch([create_calibration_image()], VERIFICATION_IMAGE_SIDE)
        return select_backend(self.language_model, self.create_prompt(image, PROBE_REQUEST).get_path()[0])

    @torch.no_grad()
    def encode_batch(self, images: Sequence[Image.Image], max_side: int | None) -> list[GenericEncodedImage]:
        return [self._encode_image(resize_to_fit(image, max_side)) for image in images]

    def format_answer_request(self, question: str) -> str:
        if self._plain_format is None:
            return super().format_answer_request(question)
        return self._plain_format.answer_request.format(question=question)

    def format_caption_request(self, instruction: str) -> str:
        request = super().format_caption_request(instruction)
        return self._plain_format.caption_request.format(instruction=request) if self._plain_format else request

    def encode_answer(self, answer: str) -> list[int]:
        if self._plain_format is None:
            return super().encode_answer(answer)
        return self.tokenizer.encode_after("\n", self._plain_format.answer_separator + self.tokenizer.escape(answer))

    def format_choice_request(self, question: str, choices: str) -> str:
        if self._plain_format is None:
            return super().format_choice_request(question, choices)
        return self.format_answer_request(f"{question} Options: {choices}.")

    def create_prompt(self, image: GenericEncodedImage, request: str) -> TokenNode:
        inputs = replace_tokens(image.model_inputs, image.request_span, self._encode_request(request))
        tokens = inputs["input_ids"][0].tolist()
        text_config = self.language_model.config.get_text_config()
        has_position_table = not getattr(text_config, "rope_parameters", None)
        max_length = getattr(text_config, "max_position_embeddings", None)
        if has_position_table and max_length and len(tokens) > max_length:
            raise ValueError(
                f"The image and the prompt have {len(tokens):,} tokens, and {type(self.model).__name__} takes "
                f"{max_length:,}. Shorten the question or the choices, or lower `max_prompt_tokens`."
            )
        if image.node:
            return TokenNode(tokens[image.request_span.start :], image.node)
        return TokenNode(tokens, model_inputs=inputs | self._create_decoder_inputs())

    def generate_text(
        self, images: Sequence[GenericEncodedImage], requests: Sequence[str], max_tokens: int, min_tokens: int = 0
    ) -> list[str]:
        prompts = map(self.create_prompt, images, requests, strict=True)
        replies = self.decoder.run([self._decode_reply(prompt, max_tokens, min_tokens) for prompt in prompts])
        return [self.tokenizer.decode(tokens).strip() for tokens in replies]

    def _decode_reply(self, prompt: TokenNode, max_tokens: int, min_tokens: int) -> DecodingTask[list[int]]:
        """Decode greedily, also past a line break, since chat models often introduce their reply on its own line."""
        stop_token_ids = self.decoder.stop_token_ids
        line_break_ids = [token for token in stop_token_ids if self.tokenizer.decode([token]).startswith("\n")]
        node = replace(prompt, top_k=1, target_tokens=stop_token_ids)
        tokens: list[int] = []
        while len(tokens) < max_tokens:
            ((prediction,),) = yield [node]
            allowed_ids = line_break_ids + (self._eos_token_ids if len(tokens) >= min_tokens else [])
            logprobs = dict(prediction.top_tokens) | {token: prediction.get_logprob(token) for token in allowed_ids}
            if (token := max(logprobs, key=logprobs.__getitem__)) in self._eos_token_ids:
                break
            tokens.append(token)
            node = TokenNode([token], node, top_k=1, target_tokens=stop_token_ids)
        return tokens

    def _create_decoder_inputs(self) -> dict[str, Tensor]:
        """Return the start of an encoder-decoder model's reply. For any other model, this is empty."""
        if not self.language_model.config.is_encoder_decoder:
            return {}
        config = self.language_model.generation_config
        start_id = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        tokens = [start_id] if config.forced_bos_token_id is None else [start_id, config.forced_bos_token_id]
        return {"decoder_input_ids": torch.tensor([tokens], device=self.model.device)}

    def _encode_request(self, request: str) -> list[int]:
        prefix = self.template_start.rstrip(" ")  # A space belongs to the token of the next word.
        return self.tokenizer.encode_after(prefix, self.template_start[len(prefix) :] + request + self.template_end)

    def _encode_image(self, image: Image.Image) -> GenericEncodedImage:
        text, bos_token = self.template_start + PROBE_REQUEST + self.template_end, self.processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos_token and text.startswith(bos_token) else {}
        with self._lock:
            inputs = self.processor(images=[image], text=[text], return_tensors="pt", **options)
        inputs.pop("labels", None)
        features, inputs = self._run_vision_encoder(dict(inputs.to(self.model.device, self.model.dtype)))
        tokens = inputs["input_ids"][0].tolist()
        span, node = self._find_request_span(tokens), None
        attends_to_request = self.model.config.is_encoder_decoder or is_prefix_lm_input(inputs)
        if self.language_model is self.model and not attends_to_request:
            prefix_inputs = replace_tokens(inputs, slice(span.start, None), [])
            node = TokenNode(tokens[: span.start], is_persistent=True, model_inputs=prefix_inputs)
        return GenericEncodedImage(features, node, inputs, span)

    def _find_request_span(self, tokens: list[int]) -> slice:
        request_tokens = self._encode_request(PROBE_REQUEST)
        for start in reversed(range(len(tokens))):
            if tokens[start : start + len(request_tokens)] == request_tokens:
                return slice(start, start + len(request_tokens))
        raise ValueError(
            f"The prompt of {type(self.processor).__name__} does not end with the question. Pass a processor whose "
            "`chat_template` puts the image before the text, as captioner=(model, processor)."
        )

    def _run_vision_encoder(self, inputs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """Return the image's features, and `inputs` with the encoder's output in place of the pixels."""
        if "mm_encoder_outputs" not in inspect.signature(self.model.forward).parameters:
            return torch.zeros(1, 0), inputs  # The prefill runs the encoder.
        encode = self.model.base_model.get_image_features
        arguments = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
        outputs = encode(**arguments, return_dict=True)
        features_name = "pooler_output" if "pooler_output" in outputs else "last_hidden_state"
        # The encoder's hidden states can be a hundred times the size of its output.
        unused_names = {"hidden_states", "attentions", "last_hidden_state"} - {features_name}
        outputs = type(outputs)(**{name: value for name, value in outputs.items() if name not in unused_names})
        features = torch.cat([rows.reshape(-1, rows.shape[-1]) for rows in outputs[features_name]])
        inputs = {name: value for name, value in inputs.items() if "pixel_" not in name and name != "image_patches"}
        return features, inputs | {"mm_encoder_outputs": {"image": outputs}}


class EmbeddingVLM(GenericVLM):
    """BLIP-2, InstructBLIP and Florence-2. Their `forward` requires pixels, so the language model gets embeddings."""

    MODEL_TYPES = ("blip-2", "instructblip", "florence2")

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(model, processor)
        self.language_model = getattr(model, "language_model", model)

    def create_prompt(self, image: GenericEncodedImage, request: str) -> TokenNode:
        tokens, embeddings = self._embed_prompt(image, request)
        if self.language_model.config.is_encoder_decoder:
            return TokenNode(tokens, model_inputs={"inputs_embeds": embeddings, **self._create_decoder_inputs()})
        return TokenNode(embeddings[0])

    @torch.no_grad()
    def generate_text(
        self, images: Sequence[GenericEncodedImage], requests: Sequence[str], max_tokens: int, min_tokens: int = 0
    ) -> list[str]:
        """Call `generate`, since there is no prefix to reuse, and Florence-2 relies on its generation config."""
        options = {"min_new_tokens": min_tokens, "max_new_tokens": max_tokens, "eos_token_id": self._eos_token_ids}
        replies = []
        for image, request in zip(images, requests, strict=True):
            _, embeddings = self._embed_prompt(image, request)
            mask = torch.ones(embeddings.shape[:2], dtype=torch.long, device=embeddings.device)
            inputs = {"inputs_embeds": embeddings}
            if self.language_model.config.is_encoder_decoder:
                inputs = {"encoder_outputs": self.language_model.get_encoder()(**inputs)}
            tokens = self.language_model.generate(**inputs, attention_mask=mask, do_sample=False, **options)
            replies.append(self.tokenizer.decode(tokens[0].tolist()).strip())
        return replies

    @torch.no_grad()
    def _embed_prompt(self, image: GenericEncodedImage, request: str) -> tuple[Sequence[int], Tensor]:
        tokens, features = super().create_prompt(image, request).tokens, image.features
        if "patch_states" in image.model_inputs:
            features = self._run_qformer(image.model_inputs["patch_states"], request)
        token_ids = torch.tensor([tokens], device=self.model.device)
        embeddings = self.model.get_input_embeddings()(token_ids)
        embeddings[token_ids == self.model.config.image_token_id] = features.to(embeddings)
        return tokens, embeddings

    def _run_vision_encoder(self, inputs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        token_inputs = {"input_ids": inputs["input_ids"]}
        if "qformer_input_ids" not in inputs:
            return self.model.get_image_features(inputs["pixel_values"]).pooler_output[0], token_inputs
        patch_states = self.model.vision_model(inputs["pixel_values"]).last_hidden_state
        return self._run_qformer(patch_states, ""), token_inputs | {"patch_states": patch_states}

    def _run_qformer(self, patch_states: Tensor, request: str) -> Tensor:
        """Return InstructBLIP's image features, which depend on the request."""
        max_length, query_tokens = self.model.qformer.config.max_position_embeddings, self.model.query_tokens
        with self._lock:
            inputs = self.processor.qformer_tokenizer(
                request.replace(BREAK, ""), truncation=True, max_length=max_length, split_special_tokens=True
            )
        token_ids = torch.tensor([inputs["input_ids"]], device=query_tokens.device)
        outputs = self.model.qformer(token_ids, query_embeds=query_tokens, encoder_hidden_states=patch_states)
        return self.model.language_projection(outputs.last_hidden_state[0, : query_tokens.shape[1]])


def resize_to_fit(image: Image.Image, max_side: int | None) -> Image.Image:
    if max_side and max(image.size) > max_side:
        image = image.copy()
        image.thumbnail((max_side, max_side))
    longest_side = min(image.size) * MAX_ASPECT_RATIO
    return image.resize((min(image.width, longest_side), min(image.height, longest_side)))
