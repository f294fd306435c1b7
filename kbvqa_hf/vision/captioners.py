"""Loading a captioner, and the captioners that take no prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import ADAPTER_CONFIG_NAME

from kbvqa_hf.configuration import VisionConfig
from kbvqa_hf.runtime.compilation import GraphId
from kbvqa_hf.runtime.weights import create_quantization_config, load_weights
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.hub import HubOptions, find_optional_file, get_revision, resolve_hub_kwargs
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.generic_vlm import EmbeddingVLM, GenericVLM, resize_to_fit
from kbvqa_hf.vision.smolvlm import SmolVLM, can_compile_smolvlm, is_smolvlm
from kbvqa_hf.vision.vlm import CandidateGenerator

VLM_ADAPTER_MESSAGE = (
    "{model_id} is an adapter of a vision-language model. Load it with `AutoModelForImageTextToText`, and pass the "
    "model with its processor: as captioner=(model, processor), or as `model=` and `processor=`."
)


class PlainCaptioner:
    """BLIP, GIT or another image-to-text model that takes no prompt, and therefore generates no candidates."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model, self.processor = model, processor

    @torch.no_grad()
    def caption(self, images: Sequence[DecodedImage], config: VisionConfig) -> list[str]:
        resized = [resize_to_fit(image.image, config.caption_photo_size) for image in images]
        inputs = self.processor(images=resized, return_tensors="pt").to(self.model.device, self.model.dtype)
        lengths = {"min_new_tokens": config.caption_min_tokens, "max_new_tokens": config.caption_max_tokens}
        tokens = self.model.generate(**inputs, **lengths, do_sample=False)
        return [text.strip() for text in self.processor.batch_decode(tokens, skip_special_tokens=True)]


type Captioner = CandidateGenerator[Any] | PlainCaptioner


def is_image_to_text(config: PreTrainedConfig) -> bool:
    is_remote = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    return is_remote or config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def takes_prompt(config: PreTrainedConfig) -> bool:
    """Return whether the model is a vision-language model, whose prompt has a placeholder token for the image."""
    return is_image_to_text(config) and any(hasattr(config, name) for name in ("image_token_id", "image_token_index"))


def create_captioner(model: PreTrainedModel, processor: ProcessorMixin, graph_id: GraphId | None = None) -> Captioner:
    if is_smolvlm(model.config) and processor.chat_template:
        return SmolVLM(model, processor, graph_id)
    if model.config.model_type in EmbeddingVLM.MODEL_TYPES:
        return EmbeddingVLM(model, processor)
    return GenericVLM(model, processor) if takes_prompt(model.config) else PlainCaptioner(model, processor)


def convert_to_captioner(value: object, hub: HubOptions) -> Captioner | None:
    """Return a loaded model, or a (model, processor) pair, as a captioner. Returns None for anything else."""
    model, processor = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    if hasattr(model, "get_base_model"):  # The adapter's layers are inside the base model of a peft model.
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        return value if isinstance(value, CandidateGenerator | PlainCaptioner) else None
    if processor is None and (model_id := model.name_or_path):
        processor = AutoProcessor.from_pretrained(model_id, **hub.get_kwargs(model_id))
    _validate_config(model.config, type(model).__name__)
    if not isinstance(processor, ProcessorMixin):
        raise ValueError(
            f"This {type(model).__name__} needs its processor, from `AutoProcessor`. Pass it as "
            "captioner=(model, processor), or as `processor=` beside `model=`."
        )
    return create_captioner(model.eval(), processor)


def get_model_name(model: PreTrainedModel) -> str:
    """Return the id by which a loaded model is recorded. With an adapter, it is no longer its base model's."""
    name = model.name_or_path or type(model).__name__
    return f"{name} (with an adapter)" if hasattr(model, "peft_config") else name


def load_captioner(
    model_id: str, device_config: DeviceConfig, bits: int | None, hub_kwargs: dict[str, Any], **model_kwargs: Any
) -> Captioner:
    """Load a captioner by id. `model_kwargs` go to `from_pretrained`, and rule out the int8 graphs."""
    remote_code = {"trust_remote_code": model_kwargs.pop("trust_remote_code", False)}
    hub_kwargs = resolve_hub_kwargs(model_id, hub_kwargs)
    if find_optional_file(model_id, ADAPTER_CONFIG_NAME, **hub_kwargs):
        raise ValueError(VLM_ADAPTER_MESSAGE.format(model_id=model_id))
    config = AutoConfig.from_pretrained(model_id, **hub_kwargs, **remote_code)
    _validate_config(config, model_id)
    if bits:
        model_kwargs.setdefault("quantization_config", create_quantization_config(bits, device_config))
    is_unchanged = not model_kwargs and not hasattr(config, "quantization_config")
    compiled = device_config.compiled and is_unchanged and can_compile_smolvlm(config)
    model = load_weights(
        AutoModelForImageTextToText, model_id, device_config, compiled, **hub_kwargs, **remote_code, **model_kwargs
    )
    processor = AutoProcessor.from_pretrained(model_id, **hub_kwargs, **remote_code)
    name = "/".join(filter(None, [model_id, hub_kwargs.get("subfolder")]))
    return create_captioner(
        model, processor, GraphId(name, get_revision(model_id, **hub_kwargs)) if compiled else None
    )


def _validate_config(config: PreTrainedConfig, name: str) -> None:
    if not is_image_to_text(config):
        raise ValueError(
            f"captioner={name!r} is a {config.model_type} model, which generates no text from images. "
            f"Pass an image-to-text model, such as {VisionConfig.captioner!r}."
        )
