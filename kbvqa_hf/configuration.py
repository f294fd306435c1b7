"""Every setting of the pipeline, validated once. The field names are the keys of `processor_config.json`."""

import os
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, StrictBool

from kbvqa_hf.utils.validated_dataclass import (
    Count,
    NonNegativeNumber,
    PositiveCount,
    Probability,
    validated_dataclass,
)

DEFAULT_READER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PromptField = Literal["caption", "guided_captions", "objects", "text"]
PROMPT_FIELDS: tuple[PromptField, ...] = get_args(PromptField)


def _convert_model_id(value: object) -> object:
    if value is None or value is False or value == "":
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a model id or directory, or None to disable the model")
    return os.fspath(value)


ModelId = Annotated[str, BeforeValidator(_convert_model_id)]
OptionalModelId = Annotated[str | None, BeforeValidator(_convert_model_id)]


@validated_dataclass
class VisionConfig:
    """The settings that determine a `Context`, and therefore a built dataset."""

    captioner: OptionalModelId = "HuggingFaceTB/SmolVLM-500M-Instruct"
    """The vision-language model that writes captions and generates answer candidates."""
    captioner_bits: Literal[4, 8] | None = None
    """Quantize the captioner with bitsandbytes."""
    caption_instruction: str = "Caption this image briefly."
    """The captioner's prompt. BLIP takes none."""
    caption_min_tokens: Count = 0
    """The minimum length of a caption."""
    caption_max_tokens: Count = 24
    """The maximum length of a caption. 0 disables captions."""
    caption_photo_size: PositiveCount | None = None
    """The maximum side of the image that the captioner's own processor receives."""
    candidates: Count = 10
    """The maximum number of answer candidates. With 0, the reader answers alone."""
    detector: OptionalModelId = "facebook/detr-resnet-50"
    """The object detector."""
    detector_threshold: Probability = 0.7
    """The minimum confidence of an object."""
    detector_size: Annotated[PositiveCount, Field(ge=32)] | None = 384
    """The shortest side of the detector's input. None uses the model's default."""
    ocr: StrictBool = True
    """Read the text in the image."""
    guided_captions: Count = 0
    """The number of question-guided captions."""
    guide: OptionalModelId = None
    """A BLIP image-text matching model that guides captions by GradCAM, in place of the captioner's attention."""


@validated_dataclass
class PromptConfig:
    """The settings that turn a `Context` into the reader's prompt."""

    reader: ModelId = DEFAULT_READER
    """The model whose tokenizer a processor loads when it is used without a pipeline."""
    instruction: str = "Each photo is described in words. Answer its question in a word or two, from what you know."
    """The start of the prompt. Lines that name a marker token are omitted for a reader without markers."""
    show: tuple[PromptField, ...] = PROMPT_FIELDS
    """The fields of the context that the prompt includes."""
    chat: StrictBool = False
    """Use the reader's chat template."""
    markers: StrictBool = False
    """Delimit the fields with the six marker tokens, if the tokenizer has them."""
    object_format: Literal["names", "lines"] = "names"
    """List the objects' names, or give each object a line with its box and confidence."""
    max_prompt_tokens: Count | None = None
    """The maximum prompt length: 2,048 if unset, and never more than the reader's context length."""
    builtin_examples: StrictBool = True
    """Include synthetic few-shot examples when there are no others."""
    shots: Count = 10
    """The number of few-shot examples in a prompt."""
    prompts: PositiveCount = 1
    """The number of few-shot prompts that vote."""
    shot_selection: Literal["similarity", "latent", "random"] = "similarity"
    """How few-shot examples are selected."""
    shot_encoder: OptionalModelId = None
    """An image-text encoder for the selection by similarity."""
    shot_vectors: str | None = None
    """A column of precomputed embeddings for the selection in latent space."""
    passages: PositiveCount = 3
    """The maximum number of retrieved passages in a prompt."""


@validated_dataclass
class AnswerConfig:
    """The settings that turn the reader's output into ranked answers."""

    reader_bits: Literal[4, 8] | None = None
    """Quantize the reader with bitsandbytes. A QLoRA checkpoint sets it."""
    answering: Literal["weigh", "generate"] = "weigh"
    """Whether the reader reranks the candidates, or generates an answer alone."""
    beams: PositiveCount = 2
    """The beam width for the reader's own answers."""
    max_answer_tokens: PositiveCount = 16
    """The maximum length of the reader's own answers."""
    reader_weight: NonNegativeNumber = 0.85
    """The weight of the reader's log-probability. The captioner's has weight 1."""
    choice_reader_weight: NonNegativeNumber | None = None
    """The same for multiple choice. None uses `reader_weight`."""
    image_text_weight: NonNegativeNumber = 0.0
    """At high effort, the weight of `image_text_encoder`'s logit for the image and each answer. 0 does not load it."""
    calibration: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The coefficients of `score` for each route, as `kbvqa calibrate` fits them."""


@validated_dataclass
class RetrievalConfig:
    """The models that search `knowledge=`. Each is loaded when it is first needed."""

    image_text_encoder: OptionalModelId = "google/siglip2-base-patch16-224"
    """Compares the image with reference images, names and answers. With None, the scene identifies the entity."""
    reranker: ModelId = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """The cross-encoder that scores fields and passages against the question."""


@validated_dataclass
class KBVQAConfig(RetrievalConfig, AnswerConfig, PromptConfig, VisionConfig):
    """Every setting. Each field is also a keyword of `pipeline`, `KBVQAPipeline.replace` and `KBVQAProcessor`."""

    def get_vision_config(self) -> VisionConfig:
        return VisionConfig(**{item.name: getattr(self, item.name) for item in fields(VisionConfig)})

    def get_enabled_fields(self) -> tuple[PromptField, ...]:
        """Return the fields of `show` whose component is enabled. A stored row may hold others, which stay hidden."""
        is_enabled = {
            "caption": self.captioner and self.caption_max_tokens,
            "guided_captions": self.guided_captions,
            "objects": self.detector,
            "text": self.ocr,
        }
        return tuple(name for name in self.show if is_enabled[name])

    def get_candidate_count(self) -> int:
        """Return how many of the captioner's candidates are ranked."""
        return self.candidates if self.captioner and self.answering == "weigh" else 0


SETTING_NAMES = frozenset(item.name for item in fields(KBVQAConfig))


def validate_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"`{name}` is a whole number of at least {minimum}, not {value!r}.")
