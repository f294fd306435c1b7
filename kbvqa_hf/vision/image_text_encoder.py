"""Embeddings of images and texts in one space, from SigLIP, CLIP or BLIP's image-text matching model."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from transformers import (
    MODEL_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoTokenizer,
    BlipForImageTextRetrieval,
    PreTrainedTokenizerBase,
)

from kbvqa_hf.runtime.compilation import GraphId
from kbvqa_hf.runtime.compiled_models import CompiledEncoder, can_compile_encoder
from kbvqa_hf.runtime.weights import load_model
from kbvqa_hf.utils.devices import DeviceLike, resolve_device
from kbvqa_hf.utils.embedding_cache import embed_cached
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions, get_revision
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.vlm import create_calibration_image

DEFAULT_TEMPERATURE = 0.07
"""The initial temperature of contrastive training, for a model such as BLIP that does not store the final one."""
CALIBRATION_TEXTS = (
    "a red bus on a street", "granny smith apple", "oat milk, 1 liter", "tennis", "a portrait of an old man",
    "kitchen", "two zebras graze near a river in africa", "1950s",
)  # fmt: skip


class ImageTextEncoder:
    """Returns unit vectors. With `compiled`, SigLIP's two encoders run as int8 graphs."""

    def __init__(
        self,
        model_id: str,
        device: DeviceLike = None,
        dtype: torch.dtype = torch.float32,
        hub: HubOptions = DEFAULT_HUB_OPTIONS,
        compiled: bool = False,
    ) -> None:
        self.model_id = str(model_id)
        hub_kwargs = hub.get_kwargs(self.model_id)
        with _hide_default_config_warning():
            config = AutoConfig.from_pretrained(model_id, **hub_kwargs)
        self.is_blip = config.architectures == ["BlipForImageTextRetrieval"]
        self._is_siglip = config.model_type.startswith("siglip")
        self._compiled = compiled and config.model_type == "siglip" and can_compile_encoder(config.vision_config)
        is_dual_encoder = hasattr(MODEL_MAPPING.get(type(config), None), "get_text_features")
        if not self.is_blip and (config.model_type == "blip" or not is_dual_encoder):
            raise ValueError(
                f"{model_id} cannot compare images with text. Pass a SigLIP or CLIP model, or one of BLIP's for "
                "image-text matching, such as Salesforce/blip-itm-base-coco."
            )
        # AutoModel would give BlipModel, whose text encoder these checkpoints leave random.
        model_class = BlipForImageTextRetrieval if self.is_blip else AutoModel
        dtype = torch.float32 if self._compiled else dtype
        self.model = load_model(model_class, model_id, dtype=dtype, **hub_kwargs).to(resolve_device(device))
        self.model.requires_grad_(False)
        self.image_processor = AutoImageProcessor.from_pretrained(model_id, **hub_kwargs)
        self._hub_kwargs, self._revision = hub_kwargs, get_revision(self.model_id, **hub_kwargs)
        self._cache_key = [self.model_id, self._revision, "mixed int8" if self._compiled else str(dtype)]
        self._lock = threading.RLock()
        log_scale = getattr(self.model, "logit_scale", None)
        self.logit_scale = 1 / DEFAULT_TEMPERATURE if log_scale is None else log_scale.exp().item()
        """The factor that turns a cosine into the logit that the model was trained on."""

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        # SigLIP was trained on lowercase text at its full length, without a mask.
        texts = [text.lower() for text in texts] if self._is_siglip else list(texts)
        options = {"padding": "max_length" if self._is_siglip else True, "truncation": True, "return_tensors": "pt"}
        with self._lock:  # Padding and truncation are state of the tokenizer.
            inputs = self.tokenizer(texts, max_length=self.model.config.text_config.max_position_embeddings, **options)
        names = ["input_ids"] if self._is_siglip else ["input_ids", "attention_mask"]
        return {name: inputs[name].to(self.model.device) for name in names}

    @torch.no_grad()
    def encode_blip_image(self, image: DecodedImage) -> tuple[Tensor, np.ndarray]:
        """For BLIP, return the vision encoder's last hidden states and the image's embedding."""
        hidden_states = self.model.vision_model(**self._preprocess([image.image])).last_hidden_state
        return hidden_states, _to_unit_vectors(self.model.vision_proj(hidden_states[:, 0]))[0]

    @torch.no_grad()
    def embed_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        inputs, model = self._preprocess(images), self.model
        if self.is_blip:
            return _to_unit_vectors(model.vision_proj(model.vision_model(**inputs).last_hidden_state[:, 0]))
        if not self._compiled:
            return _to_unit_vectors(model.get_image_features(**inputs).pooler_output)
        vision = model.vision_model
        hidden_states = torch.cat([self._vision_graph(row[None]) for row in vision.embeddings(inputs["pixel_values"])])
        for layer in vision.encoder.layers[self._count_compiled_layers() :]:
            hidden_states = layer(hidden_states, None)
        return _to_unit_vectors(vision.head(vision.post_layernorm(hidden_states)))

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        inputs, model = self.tokenize(texts), self.model
        if self.is_blip:
            return _to_unit_vectors(model.text_proj(model.text_encoder(**inputs).last_hidden_state[:, 0]))
        if not self._compiled:
            return _to_unit_vectors(model.get_text_features(**inputs).pooler_output)
        text = model.text_model
        hidden_states = torch.cat([self._text_graph(rows) for rows in text.embeddings(inputs["input_ids"]).split(4)])
        return _to_unit_vectors(text.head(text.final_layer_norm(hidden_states[:, -1])))

    def embed_cached(self, texts: Sequence[str]) -> np.ndarray:
        """Return the same as `embed`, through the cache on disk."""
        return embed_cached(self._cache_key, texts, lambda indices: self.embed([texts[index] for index in indices]))

    def embed_images_cached(self, hashes: Sequence[str], load: Callable[[int], DecodedImage]) -> np.ndarray:
        """Return the embeddings of the images with `hashes`. `load` decodes one that is not cached, by its index."""

        def embed_batch(indices: Sequence[int]) -> np.ndarray:  # One at a time, so that few are decoded at once.
            return np.concatenate([self.embed_images([load(index).image]) for index in indices])

        return embed_cached([*self._cache_key, "images"], hashes, embed_batch, "image")

    def _preprocess(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        return dict(
            self.image_processor(images=list(images), return_tensors="pt").to(self.model.device, self.model.dtype)
        )

    def _count_compiled_layers(self) -> int:
        # The last quarter has activations over 1,000. In int8 they leave a cosine of 0.8 with the true embedding.
        return 3 * len(self.model.vision_model.encoder.layers) // 4

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.model_id, split_special_tokens=True, **self._hub_kwargs)

    @cached_property
    def _vision_graph(self) -> CompiledEncoder:
        vision = self.model.vision_model
        return CompiledEncoder(
            GraphId(f"{self.model_id} (lower vision layers)", self._revision),
            vision.encoder.layers[: self._count_compiled_layers()],
            lambda: vision.embeddings(self._preprocess([create_calibration_image()])["pixel_values"]),
        )

    @cached_property
    def _text_graph(self) -> CompiledEncoder:
        text = self.model.text_model
        return CompiledEncoder(
            GraphId(f"{self.model_id} (text encoder)", self._revision),
            text.encoder.layers,
            lambda: text.embeddings(self.tokenize(CALIBRATION_TEXTS)["input_ids"]),
        )


@contextmanager
def _hide_default_config_warning() -> Iterator[None]:
    """Transformers warns, once, that its own default SigLIP config has token ids outside the vocabulary."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "vocabulary (between 0 and 31999), got 4940" not in record.getMessage()

    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _to_unit_vectors(embeddings: Tensor) -> np.ndarray:
    return normalize(embeddings.float()).cpu().numpy()
