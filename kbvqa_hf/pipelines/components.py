"""From the arguments of `pipeline` to its reader, processor, retriever and example selector."""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.modeling.loading import (
    IMAGE_READER_SETTINGS,
    Checkpoint,
    LazyReader,
    LoadedReader,
    load_reader,
    load_tokenizer,
    open_checkpoint,
    validate_language_model,
)
from kbvqa_hf.modeling.readers import LanguageModelReader, Reader, VLMReader, unwrap_model
from kbvqa_hf.modeling.routing import AnswerRouter
from kbvqa_hf.pipelines.inputs import disable_image_decoding
from kbvqa_hf.processing.markers import MARKERS, has_markers
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.processing.stored_settings import compute_model_id_digest
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions
from kbvqa_hf.utils.model_cache import show_loading
from kbvqa_hf.vision.captioners import convert_to_captioner, get_model_name, load_captioner, takes_prompt
from kbvqa_hf.vision.extractor import ContextExtractor
from kbvqa_hf.vision.vlm import CandidateGenerator

if TYPE_CHECKING:
    from kbvqa_hf.modeling.grounding import DocumentAnswerer
    from kbvqa_hf.modeling.image_text_scoring import ImageTextScorer
    from kbvqa_hf.retrieval.few_shot import ExampleSelector
    from kbvqa_hf.retrieval.retriever import DocumentRetriever


@dataclass(frozen=True)
class ReaderSpec:
    """What `model=` resolves to. `reader` is None until the weights of `checkpoint` are loaded."""

    digest: str
    """Identifies the weights, for calibration."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that replace the defaults for this reader."""
    tokenizer: PreTrainedTokenizerBase | None = None
    checkpoint: Checkpoint | None = None
    reader: Reader | None = None


def resolve_reader(
    model: Any, tokenizer: Any, processor: KBVQAProcessor, device_config: DeviceConfig, hub: HubOptions
) -> ReaderSpec:
    """Identify `model` without loading weights. `tokenizer` may be the processor of a vision-language model."""
    if isinstance(model, ReaderSpec):
        return model
    if isinstance(tokenizer, str):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer, **hub.get_kwargs(tokenizer))
    if isinstance(model, LazyReader):
        checkpoint = open_checkpoint(model)
        if tokenizer is not None and (checkpoint.is_vlm or isinstance(tokenizer, ProcessorMixin)):
            raise ValueError("A vision-language model's processor goes with a loaded `model=`, not with an id.")
        if tokenizer is None and not checkpoint.is_vlm:
            tokenizer = load_tokenizer(checkpoint)
        return ReaderSpec(checkpoint.digest, checkpoint.get_settings(), tokenizer, checkpoint)
    if isinstance(model, Reader):
        settings = {"captioner": None, **IMAGE_READER_SETTINGS} if model.accepts_images else {}
        return ReaderSpec(compute_digest(repr(model)), settings, reader=model)
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if not hasattr(model, "config"):
        raise ValueError(f"`model=` is an id, a directory, a loaded model or a HostedReader, not {model!r:.60}.")
    has_adapter = hasattr(model, "peft_config")
    # `KBVQATrainer` trains a text reader, also if the base model has a vision encoder.
    is_vlm = takes_prompt(model.config) and (isinstance(tokenizer, ProcessorMixin) or not (has_adapter or tokenizer))
    if not is_vlm:
        validate_language_model(model.config, type(model).__name__)
    if not (getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)):
        model = model.to(device_config.device)
    name = get_model_name(unwrap_model(model))
    is_as_stored = model.name_or_path and not has_adapter
    digest = compute_model_id_digest(name) if is_as_stored else compute_digest([name, id(model)])
    if is_vlm:
        vlm: Any = convert_to_captioner((model, tokenizer), hub)
        reader = VLMReader(vlm, {name: None}, KBVQAConfig().get_vision_config())
        return ReaderSpec(digest, {"captioner": name, **IMAGE_READER_SETTINGS}, reader=reader)
    tokenizer = _select_tokenizer(model.name_or_path, processor, hub) if tokenizer is None else tokenizer
    loaded = LoadedReader.from_model(model.eval(), tokenizer, {model.name_or_path: None})
    return ReaderSpec(digest, tokenizer=tokenizer, reader=LanguageModelReader(loaded))


def _select_tokenizer(model_id: str, processor: KBVQAProcessor, hub: HubOptions) -> PreTrainedTokenizerBase:
    """Return a loaded model's own tokenizer, or the processor's if that is the same one with markers."""
    if not model_id:
        raise ValueError("This model was not loaded from a directory or the Hub, so pass its `tokenizer=` too.")
    tokenizer = AutoTokenizer.from_pretrained(model_id, **hub.get_kwargs(model_id))
    if (other := processor.loaded_tokenizer) is None or not has_markers(other):
        return tokenizer
    return other if len(tokenizer.get_vocab().items() - other.get_vocab().items()) <= len(MARKERS) else tokenizer


def load_reader_weights(spec: ReaderSpec, settings: KBVQAConfig, device_config: DeviceConfig) -> ReaderSpec:
    checkpoint = spec.checkpoint
    if isinstance(spec.reader, VLMReader):
        return replace(spec, reader=VLMReader(spec.reader.vlm, spec.reader.revisions, settings.get_vision_config()))
    if spec.reader or checkpoint is None:
        return spec
    if not checkpoint.is_vlm:
        loaded = load_reader(checkpoint, spec.tokenizer, device_config, settings.reader_bits)
        return replace(spec, reader=LanguageModelReader(loaded))
    model_id, bits = checkpoint.base_id, settings.reader_bits or settings.captioner_bits
    with show_loading(model_id):
        vlm = load_captioner(model_id, device_config, bits, checkpoint.base_kwargs, **checkpoint.source.model_kwargs)
    assert isinstance(vlm, CandidateGenerator)
    return replace(spec, reader=VLMReader(vlm, checkpoint.revisions, settings.get_vision_config()))


def resolve_processor(processor: Any, hub: HubOptions) -> KBVQAProcessor:
    if processor is None:
        return KBVQAProcessor()
    if isinstance(processor, KBVQAProcessor):
        return processor
    if not isinstance(processor, str | os.PathLike):
        raise ValueError(f"`processor=` is a KBVQAProcessor, or its directory or Hub id, not {processor!r:.60}.")
    return KBVQAProcessor.from_pretrained(processor, **hub.get_kwargs(os.fspath(processor)))


def create_image_text_scorer(settings: KBVQAConfig, extractor: ContextExtractor) -> ImageTextScorer | None:
    if not (settings.image_text_weight and settings.image_text_encoder):
        return None
    from kbvqa_hf.modeling.image_text_scoring import ImageTextScorer
    from kbvqa_hf.retrieval.models import RetrievalModels

    return ImageTextScorer(RetrievalModels(settings, extractor), settings.image_text_weight)


def create_retriever(source: Any) -> DocumentRetriever | None:
    if source is None:
        return None
    from kbvqa_hf.retrieval.retriever import DocumentRetriever

    return source if isinstance(source, DocumentRetriever) else DocumentRetriever(source)


def create_document_answerer(
    source: Any, router: AnswerRouter, extractor: ContextExtractor
) -> DocumentAnswerer | None:
    """Return the component that answers from `source`, which is indexed now. Returns None without a `source`."""
    if (retriever := create_retriever(source)) is None:
        return None
    from kbvqa_hf.modeling.grounding import DocumentAnswerer

    return DocumentAnswerer(retriever, router, extractor)


def create_example_selector(
    source: Any, settings: KBVQAConfig, device: Any = None, hub: HubOptions = DEFAULT_HUB_OPTIONS
) -> ExampleSelector | None:
    """Return the selector over `source`: a built dataset's directory, the rows of one split, or a selector."""
    if source is None:
        return None
    from kbvqa_hf.retrieval.few_shot import ExampleSelector

    if isinstance(source, ExampleSelector):
        return source
    arguments = get_selector_arguments(settings)
    if isinstance(source, (str, os.PathLike)):
        source = load_example_rows(source, bool(arguments["encoder"]))
    return ExampleSelector(disable_image_decoding(source), **arguments, device=device, hub=hub)


def get_selector_arguments(settings: KBVQAConfig) -> dict[str, Any]:
    """Return the arguments of `ExampleSelector`. An encoder or a column counts only under its own strategy."""
    strategy = settings.shot_selection
    return {
        "strategy": strategy,
        "encoder": settings.shot_encoder if strategy == "similarity" else None,
        "column": (strategy == "latent" and settings.shot_vectors) or "latent_vector",
    }


def load_example_rows(name: str | os.PathLike[str], with_images: bool) -> Any:
    """Return the train split, or the only split, of the built dataset in a directory or a Hub repository."""
    from kbvqa_hf.data.sources import resolve_built_dataset

    source = resolve_built_dataset(name)
    names = list(source.splits)
    if "train" not in names and len(names) > 1:
        raise ValueError(f"{name} has no train split for examples, only {', '.join(names)}. Build one.")
    split = source.open_split("train" if "train" in names else names[0], with_images)
    if not with_images:
        return split
    from datasets import Dataset  # Images are looked up by index, which a stream of rows does not allow.

    return Dataset.from_parquet([str(file) for file in split.files])
