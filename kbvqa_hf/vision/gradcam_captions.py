"""Question-guided captions as PNP-VQA generates them (Tiong et al., 2022), ranked as in Xenos et al. (2023)."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoTokenizer, BlipForConditionalGeneration, LogitsProcessor

from kbvqa_hf.runtime.weights import load_model
from kbvqa_hf.utils.devices import resolve_device
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder

DEFAULT_ITM_MODEL = "Salesforce/blip-itm-large-coco"
DEFAULT_CAPTIONER = "Salesforce/blip-image-captioning-large"


@dataclass(frozen=True)
class GradCamSettings:
    """The defaults are those of the papers."""

    layer_index: int = 7
    """The cross-attention layer on which GradCAM is computed."""
    patch_count: int = 20
    """The number of image patches sampled for each caption."""
    sample_count: int = 50
    """The number of distinct captions to generate."""
    return_count: int = 9
    """The number of captions to return."""
    max_attempts: int = 200
    top_k: int = 50
    min_tokens: int = 10
    max_tokens: int = 20
    """Both lengths include the prompt."""
    prompt: str = "a picture of"
    """The prefix that BLIP's captioners were trained with."""

    def __post_init__(self) -> None:
        for name in ("patch_count", "sample_count", "return_count", "max_attempts", "top_k", "max_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"`{name}=` must be at least 1, not {getattr(self, name)}.")


@dataclass(frozen=True)
class _EncodedImage:
    image_hash: str
    itm_states: torch.Tensor
    embedding: np.ndarray
    patch_states: torch.Tensor
    """The captioner's hidden states, without the class token."""


class GradCamCaptioner:
    """Captions the image patches that contribute most to the match between the question and the image.

    Args:
        itm_model_id: A BLIP image-text matching model.
        captioner_id: A BLIP captioner with the same number of patches.
        settings: The sampling settings.
        device: The device that runs both models.
        dtype: The precision of both models.
        hub: The options for downloads.

    Raises:
        ValueError: If the models do not fit each other or `settings`.
    """

    def __init__(
        self,
        itm_model_id: str = DEFAULT_ITM_MODEL,
        captioner_id: str = DEFAULT_CAPTIONER,
        settings: GradCamSettings | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        hub: HubOptions = DEFAULT_HUB_OPTIONS,
    ) -> None:
        self.settings = settings = settings or GradCamSettings()
        with torch.inference_mode(False):  # Autograd cannot use weights that were created in inference mode.
            self.itm_encoder = ImageTextEncoder(itm_model_id, device, dtype, hub)
        if not self.itm_encoder.is_blip:
            raise ValueError(
                f"{itm_model_id} has no cross-attention for GradCAM. Pass one such as {DEFAULT_ITM_MODEL}."
            )
        hub_kwargs = hub.get_kwargs(captioner_id)
        model = load_model(BlipForConditionalGeneration, captioner_id, dtype=dtype, **hub_kwargs)
        self.model = model.to(resolve_device(device))
        self.image_processor = AutoImageProcessor.from_pretrained(captioner_id, **hub_kwargs)
        self.tokenizer = AutoTokenizer.from_pretrained(captioner_id, **hub_kwargs)
        # In the last layer, the attention of the question's tokens does not affect the match score.
        max_index = self.itm_encoder.model.config.text_config.num_hidden_layers - 2
        if not 0 <= settings.layer_index <= max_index:
            raise ValueError(
                f"`layer_index=` must be 0 to {max_index} for {itm_model_id}, not {settings.layer_index}."
            )
        itm_patch_count = self.itm_encoder.model.vision_model.embeddings.num_patches
        captioner_patch_count = self.model.vision_model.embeddings.num_patches
        if itm_patch_count != captioner_patch_count or itm_patch_count < settings.patch_count:
            raise ValueError(
                f"{itm_model_id} has {itm_patch_count} patches and {captioner_id} has {captioner_patch_count}. "
                f"They must have the same number, and at least `patch_count={settings.patch_count}`."
            )
        self._last_image: _EncodedImage | None = None

    def caption(self, image: DecodedImage, question: str, seed: int = 0) -> tuple[str, ...]:
        """Return captions in descending order of similarity to `image`. The last image's encoding is cached."""
        settings, encoded_image = self.settings, self._encode_image(image)
        generator = torch.Generator().manual_seed(seed)
        # GradCAM can leave fewer than `patch_count` patches above zero.
        weights = self.compute_patch_weights(image, question).clamp(min=1e-20)
        captions: list[str] = []
        attempt_count = 0
        while len(captions) < settings.sample_count and attempt_count < settings.max_attempts:
            batch_size = min(settings.sample_count - len(captions), settings.max_attempts - attempt_count)
            indices = torch.multinomial(weights.expand(batch_size, -1), settings.patch_count, generator=generator)
            new_captions = self._generate_captions(encoded_image.patch_states[indices.sort().values], generator)
            captions = deduplicate_captions(captions + new_captions)
            attempt_count += batch_size
        if not captions:
            return ()
        order = np.argsort(-(self.itm_encoder.embed(captions) @ encoded_image.embedding), kind="stable")
        return tuple(captions[index] for index in order[: settings.return_count])

    def compute_patch_weights(self, image: DecodedImage, question: str) -> torch.Tensor:
        """Return attention x max(gradient, 0) for each patch, averaged over heads and the question's tokens."""
        model, encoded_image = self.itm_encoder.model, self._encode_image(image)
        with torch.inference_mode(False), torch.enable_grad():
            inputs = self.itm_encoder.tokenize([question])
            states = encoded_image.itm_states.clone().requires_grad_()
            output = model.text_encoder(**inputs, encoder_hidden_states=states, output_attentions=True)
            attention = output.cross_attentions[self.settings.layer_index]
            match_logit = model.itm_head(output.last_hidden_state[:, 0])[0, 1]
            [gradient] = torch.autograd.grad(match_logit, attention)
        relevance = attention.detach().float() * gradient.float().clamp(min=0)
        # The slices drop the special tokens around the question, and the image's class token.
        return relevance[0, :, 1:-1, 1:].mean(dim=(0, 1)).nan_to_num().cpu()

    @torch.no_grad()
    def _encode_image(self, image: DecodedImage) -> _EncodedImage:
        encoded_image = self._last_image
        if encoded_image is None or encoded_image.image_hash != image.hash:
            pixel_values = self.image_processor(images=image.image, return_tensors="pt")["pixel_values"]
            states = self.model.vision_model(pixel_values.to(self.model.device, self.model.dtype)).last_hidden_state
            itm_states, embedding = self.itm_encoder.encode_blip_image(image)
            self._last_image = encoded_image = _EncodedImage(image.hash, itm_states, embedding, states[0, 1:])
        return encoded_image

    @torch.no_grad()
    def _generate_captions(self, patch_states: torch.Tensor, generator: torch.Generator) -> list[str]:
        settings, config = self.settings, self.model.config.text_config
        prompt_ids = [config.bos_token_id, *self.tokenizer.encode(settings.prompt, add_special_tokens=False)]
        output_ids = self.model.text_decoder.generate(
            input_ids=torch.tensor([prompt_ids] * len(patch_states), device=patch_states.device),
            encoder_hidden_states=patch_states,
            eos_token_id=config.sep_token_id,
            pad_token_id=config.pad_token_id,
            min_length=settings.min_tokens,
            max_length=settings.max_tokens,
            do_sample=False,
            logits_processor=[_TopKSampler(settings.top_k, generator)],
        )
        return self.tokenizer.batch_decode(output_ids[:, len(prompt_ids) :], skip_special_tokens=True)


class _TopKSampler(LogitsProcessor):
    """Masks all but one sampled token, because `generate` can sample only from torch's global generator."""

    def __init__(self, top_k: int, generator: torch.Generator) -> None:
        self.top_k, self.generator = top_k, generator

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        top = scores.topk(min(self.top_k, scores.shape[-1]))
        samples = torch.multinomial(top.values.softmax(-1).cpu(), 1, generator=self.generator).to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, top.indices.gather(1, samples), 0.0)


def deduplicate_captions(captions: list[str]) -> list[str]:
    """Return the captions that are neither empty nor a substring of another.

    >>> deduplicate_captions(["a cat", "a dog", "a cat on a mat", "a dog", ""])
    ['a dog', 'a cat on a mat']
    """
    distinct = list(dict.fromkeys(filter(None, map(str.strip, captions))))
    return [caption for caption in distinct if not any(caption in other for other in distinct if other != caption)]
