"""A variant's complete settings, resolved and validated before any weights load."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kbvqa_hf.configuration import KBVQAConfig, VisionConfig
from kbvqa_hf.experiments.ablation.config import QuestionSource, Variant
from kbvqa_hf.modeling.loading import IMAGE_READER_SETTINGS, LazyReader, open_checkpoint
from kbvqa_hf.pipelines.components import get_selector_arguments
from kbvqa_hf.pipelines.kbvqa import DEFAULT_MODEL
from kbvqa_hf.pipelines.options import OPTION_NAMES, Options
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.processing.stored_settings import load_stored_settings, merge_settings

COUNT_SETTINGS = ("guided_captions", "candidates")
"""These are stored best first, so a prefix of a longer list can serve a smaller count."""
RESERVED_OPTIONS = ("top_k", "choices", "return_evidence", "return_prompt_tokens", "batch_size", "progress")
"""`predict` sets these itself."""
EMPTY_CONTEXT = VisionConfig(captioner=None, detector=None, ocr=False)


@dataclass(frozen=True)
class ReaderConfig:
    model: str
    url: str | None = None
    bits: int | None = None
    send_images: bool = False


@dataclass(frozen=True, eq=False)
class ResolvedVariant:
    """One variant on one source."""

    source: QuestionSource
    reader: ReaderConfig
    overrides: dict[str, Any]
    """The keywords of its `KBVQAProcessor`. The pipeline takes the other settings from the checkpoint."""
    settings: KBVQAConfig
    options: dict[str, Any]
    knowledge: str | None
    examples: ResolvedVariant | None
    """The same variant on the source of its few-shot examples."""
    has_image_reader: bool
    """Whether the reader sees the image, and therefore uses no stored context."""

    @property
    def selects_examples_by_image(self) -> bool:
        return bool(self.examples and get_selector_arguments(self.settings)["encoder"])

    @property
    def requires_images(self) -> bool:
        return self.has_image_reader or self.selects_examples_by_image

    @property
    def uses_images(self) -> bool:
        """Whether it reads the images of built rows that have them."""
        has_third_score = self.options.get("effort") == "high" and self.settings.image_text_weight
        return self.requires_images or bool(self.knowledge or has_third_score)

    def get_build_config(self) -> VisionConfig:
        return EMPTY_CONTEXT if self.has_image_reader else self.settings.get_vision_config()

    def get_required_settings(self) -> dict[str, Any]:
        """Return the vision settings that can change an answer."""
        if self.has_image_reader:
            return {}
        settings = self.settings
        enabled_fields = set(settings.get_enabled_fields())
        values = asdict(settings.get_vision_config())
        if not settings.captioner:
            values["candidates"] = 0
        unused_names: set[str] = set()
        if not self.knowledge:  # Retrieval reads the whole scene, whichever fields the prompt has.
            if not enabled_fields & {"caption", "guided_captions"}:
                unused_names |= {"caption_instruction", "caption_min_tokens", "caption_max_tokens"}
                if not values["candidates"]:
                    unused_names |= {"captioner", "captioner_bits", "caption_photo_size"}
            if "objects" not in enabled_fields:
                unused_names |= {"detector", "detector_threshold", "detector_size"}
            if "text" not in enabled_fields:
                unused_names.add("ocr")
        if "guided_captions" not in enabled_fields:
            unused_names.add("guided_captions")
            if not values["candidates"]:  # A build with a `guide` has no candidates.
                unused_names.add("guide")
        return {name: value for name, value in values.items() if name not in unused_names}

    def find_unmet_settings(self, built_config: VisionConfig) -> list[str]:
        """Return the settings for which rows built under `built_config` cannot serve this variant."""
        return [
            name
            for name, value in self.get_required_settings().items()
            if (
                getattr(built_config, name) < value if name in COUNT_SETTINGS else getattr(built_config, name) != value
            )
        ]


def resolve_variant(variant: Variant, source: QuestionSource) -> ResolvedVariant:
    """Merge the settings of the checkpoint, a built `source`, the `processor` and `variant`, in rising precedence."""
    values = dict(variant.settings)
    model, url, bits, send_images, processor, knowledge, examples = (
        values.pop(name, None)
        for name in ("model", "url", "bits", "send_images", "processor", "knowledge", "examples")
    )
    options = {name: values.pop(name) for name in OPTION_NAMES if name in values and name not in RESERVED_OPTIONS}
    Options(**options)
    if bits not in (None, 4, 8):
        raise ValueError(f"`bits` is 4 or 8, not {bits!r}.")
    if not isinstance(send_images, bool | None):
        raise ValueError(f"`send_images` is true or false, not {send_images!r}.")
    if url and (bits or not model):
        raise ValueError("`url` needs `model`, the model's name on that server, and takes no `bits`.")
    if send_images and not url:
        raise ValueError("`send_images` needs `url`.")
    if knowledge and not Path(knowledge).expanduser().exists():
        raise ValueError(f"`knowledge` is a file or directory of documents, and {knowledge} does not exist.")
    if global_names := values.keys() & {"device", "dtype"}:
        raise ValueError(f"`{min(global_names)}` applies to the whole run. Pass `{min(global_names)}=`.")
    if bits:
        values["reader_bits"] = bits
    if values.get("shot_vectors"):
        values.setdefault("shot_selection", "latent")
    model = str(model or DEFAULT_MODEL)
    if url:
        is_image_reader = bool(send_images)
        reader_settings = {"captioner": None, **IMAGE_READER_SETTINGS} if send_images else {}
    else:
        checkpoint = open_checkpoint(LazyReader(model))
        is_image_reader, reader_settings = checkpoint.is_vlm, checkpoint.get_settings()
    processor_settings = load_stored_settings(str(processor)) if processor else {}
    if processor_settings is None:
        raise ValueError(f"`processor` must hold a KB-VQA processor_config.json, and {processor} does not.")

    def resolve_on(source: QuestionSource, examples: ResolvedVariant | None, reads_images: bool) -> ResolvedVariant:
        built_config = None if reads_images else get_built_config(source)
        overrides = merge_settings((asdict(built_config) if built_config else {}) | processor_settings, values)
        settings = KBVQAProcessor(**merge_settings(reader_settings, overrides)).settings
        reader_bits = settings.reader_bits or (settings.captioner_bits if is_image_reader else None)
        reader = ReaderConfig(model, url, reader_bits, bool(send_images))
        return ResolvedVariant(source, reader, overrides, settings, options, knowledge, examples, reads_images)

    return resolve_on(source, examples and resolve_on(examples, None, reads_images=False), is_image_reader)


def get_built_config(source: QuestionSource) -> VisionConfig | None:
    """Return the vision settings of a built dataset, or None for any other source."""
    provenance = source.data_source.processor_provenance
    return KBVQAConfig(**provenance["settings"]).get_vision_config() if provenance else None
