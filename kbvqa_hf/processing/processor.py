"""`KBVQAProcessor`: images and questions to contexts (`describe`), and contexts to the reader's tokens (`encode`)."""

import json
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, Self

from transformers import (
    AutoTokenizer,
    BatchFeature,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import PROCESSOR_NAME, PaddingStrategy

from kbvqa_hf.configuration import SETTING_NAMES, KBVQAConfig
from kbvqa_hf.processing.markers import add_markers
from kbvqa_hf.processing.prompts import Prompt, PromptBuilder
from kbvqa_hf.processing.stored_settings import PROCESSOR_CLASS, load_stored_settings, merge_settings
from kbvqa_hf.schema import Context, QuestionFeatures
from kbvqa_hf.utils.devices import DeviceConfig, DeviceLike, DtypeLike
from kbvqa_hf.utils.files import guard_overwrite, stage_files
from kbvqa_hf.utils.hub import HubOptions, find_optional_file, push_files
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.utils.templates import render_template
from kbvqa_hf.utils.validation import validate_choices, validate_question
from kbvqa_hf.vision.captioners import Captioner, convert_to_captioner, get_model_name
from kbvqa_hf.vision.extractor import ContextExtractor

logger = logging.getLogger(__name__)
BATCH_SIZE = 16
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"


class KBVQAProcessor(ProcessorMixin):
    """Turns an image and a question into the reader's inputs.

    Args:
        tokenizer: The reader's tokenizer. By default, that of the `reader` setting is loaded on first use.
        device: Where the vision models run. By default, on the accelerator if there is one.
        dtype: Their precision. By default, the fastest on that device.
        **kwargs: Any field of `KBVQAConfig`, such as `detector=None`, and the Hub options `token`, `cache_dir`,
            `local_files_only` and `revisions`. `captioner` may also be a loaded model, or a (model, processor) pair.

    Raises:
        ValueError: If a setting is unknown or invalid.

    Example:
        >>> processor = KBVQAProcessor(detector=None)
        >>> processor.settings.get_enabled_fields()
        ('caption', 'text')
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
        **kwargs: Any,
    ) -> None:
        self.chat_template, self.loaded_tokenizer = None, tokenizer
        hub = HubOptions.pop_from(kwargs)
        self.calibrated_for: str | None = kwargs.pop("calibrated_for", None)
        """A digest that identifies the reader for which `settings.calibration` holds, if that is known."""
        captioner = _pop_loaded_captioner(kwargs, hub)
        self.overrides = kwargs
        """The settings that were passed. A pipeline takes the others from its checkpoint."""
        self.settings = KBVQAConfig(**kwargs)
        device_config = DeviceConfig.resolve(device, dtype)
        self.extractor = ContextExtractor(self.settings.get_vision_config(), device_config, hub, captioner=captioner)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.loaded_tokenizer is None:
            reader = self.settings.reader
            self.loaded_tokenizer = AutoTokenizer.from_pretrained(reader, **self.extractor.hub.get_kwargs(reader))
        return self.loaded_tokenizer

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self.settings, self.tokenizer)

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        *,
        choices: Sequence[str] | None = None,
        padding: bool | str = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str = "left",
        return_tensors: str | None = None,
    ) -> BatchFeature:
        """Return the `input_ids` and `attention_mask` of the reader's prompts.

        Args:
            images: An image, or a list. Two lists are paired, and a single item is paired with each of the others.
            text: A question, or a list.
            choices: The only possible answers, for every question.
            padding: True or "longest", "max_length", or False, as for a tokenizer.
            truncation: Whether to fit each prompt into `max_length`. The context is truncated, never the question.
            max_length: The length for `padding="max_length"` and `truncation`. By default, the prompt limit.
            pad_to_multiple_of: Round the padded length up to a multiple of this.
            padding_side: "left", as generation requires, or "right".
            return_tensors: "pt" or "np". By default, lists.

        Raises:
            ValueError: If an input is missing or invalid.
        """
        if images is None or text is None:
            raise ValueError("Pass both an image and a question: processor(images=..., text=...).")
        if padding_side not in ("left", "right"):
            raise ValueError(f'`padding_side=` is "left" or "right", not {padding_side!r}.')
        strategy = PaddingStrategy({True: "longest", False: "do_not_pad"}.get(padding, padding))  # type: ignore[arg-type]
        images = list(images) if isinstance(images, (list, tuple)) else [load_image(images)]
        questions = list(text) if isinstance(text, (list, tuple)) else [text] * len(images)
        if len(images) == 1:
            images *= len(questions)
        options = () if choices is None else validate_choices(choices)
        # The reader's input has no candidates, so they are not generated.
        contexts = self._extract_contexts(images, questions, None, bool(self.settings.guided_captions))
        max_tokens = max_length if truncation not in (None, False, "do_not_truncate") else None
        rows = [list(self.encode(context, choices=options, max_tokens=max_tokens).input_ids) for context in contexts]
        width = 0
        if strategy == PaddingStrategy.LONGEST:
            width = max(map(len, rows), default=0)
        elif strategy == PaddingStrategy.MAX_LENGTH:
            width = max_length or self.prompt_builder.max_tokens
        width += -width % (pad_to_multiple_of or 1)
        pad_ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        pad_id = next(token for token in pad_ids if token is not None)

        def pad(values: list[int], fill_value: int) -> list[int]:
            filler = [fill_value] * (width - len(values))
            return filler + values if padding_side == "left" else values + filler

        inputs = {
            "input_ids": [pad(row, pad_id) for row in rows],
            "attention_mask": [pad([1] * len(row), 0) for row in rows],
        }
        return BatchFeature(inputs, tensor_type=return_tensors)

    def describe(
        self, images: Sequence[Any], questions: Sequence[str], choices: Sequence[Sequence[str] | None] | None = None
    ) -> list[Context]:
        """Run the vision models.

        Args:
            images: One image for each question.
            questions: The questions.
            choices: For each question, its choices or None.

        Returns:
            Each question's complete `Context`, whose `to_row()` is a row of a built dataset.

        Raises:
            ValueError: If the lists differ in length, or an input is invalid.
        """
        return self._extract_contexts(images, questions, choices, with_question_features=True)

    def encode(self, context: Context, **kwargs: Any) -> Prompt:
        """Return the reader's prompt for `context`, with any `choices`, `shots` and `passages`. Runs no model."""
        return self.prompt_builder.build(context, **kwargs)

    def add_markers(self) -> list[int]:
        """Add the six marker tokens and use them. Returns their ids, whose embeddings need training."""
        token_ids = add_markers(self.tokenizer)
        self.overrides = self.overrides | {"markers": True}
        self.settings = KBVQAConfig(**self.overrides)
        self.__dict__.pop("prompt_builder", None)
        return token_ids

    def replace(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device_config: DeviceConfig | None = None,
        hub: HubOptions | None = None,
        base_settings: Mapping[str, Any] | None = None,
        reader_digest: str | None = None,
        **settings: Any,
    ) -> Self:
        """Return a processor with these changes, which shares every model that stays the same.

        Args:
            tokenizer: Another tokenizer.
            device_config: Another device or precision.
            hub: The Hub options to change.
            base_settings: The values of the settings that were never passed, in place of the defaults.
            reader_digest: Identifies the reader. A calibration that was fitted for another is dropped.
            **settings: Fields of `KBVQAConfig`.
        """
        extractor = self.extractor
        hub, device_config = extractor.hub.merge(hub or extractor.hub), device_config or extractor.device_config
        keeps_captioner = not {"captioner", "captioner_bits"} & settings.keys()
        captioner = extractor.loaded_captioner if keeps_captioner else _pop_loaded_captioner(settings, hub)
        overrides, base_settings = dict(self.overrides), base_settings or {}
        if reader_digest and self.calibrated_for not in (None, reader_digest) and overrides.pop("calibration", None):
            reader_calibration = KBVQAConfig(calibration=base_settings.get("calibration", {})).calibration
            if self.settings.calibration != reader_calibration:
                logger.warning("The processor's calibration was fitted for another reader, and is not used.")
        merged = merge_settings(merge_settings(base_settings, overrides), settings)
        other = type(self)(self.loaded_tokenizer if tokenizer is None else tokenizer, **merged)
        other.calibrated_for = reader_digest or self.calibrated_for
        arguments = other.settings.get_vision_config(), device_config, hub
        is_unchanged = arguments == (extractor.config, extractor.device_config, extractor.hub)
        if is_unchanged and captioner is extractor.loaded_captioner:
            other.extractor = extractor
        else:
            other.extractor = ContextExtractor(*arguments, extractor.models, captioner)
        return other

    def clear_cache(self) -> None:
        """Drop the cached results, so that later ones do not depend on earlier batches."""
        self.extractor.clear_cache()

    def provenance(self) -> dict[str, Any]:
        """Return the settings and model revisions that determine the output of `describe`. Loads no weights."""
        return self.extractor.get_provenance()

    def to_dict(self) -> dict[str, Any]:
        values = {"processor_class": PROCESSOR_CLASS, **asdict(self.settings)}
        if self.settings.calibration and self.calibrated_for:
            values["calibrated_for"] = self.calibrated_for
        return values

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.to_json_string()}"

    def write_files(self, directory: Path, with_defaults: bool = True) -> None:
        """Write the settings and any loaded tokenizer to an existing directory, replacing any files.

        Without `with_defaults`, the settings that were never passed are omitted, and still come from a checkpoint.
        """
        if self.loaded_tokenizer is not None:
            self.loaded_tokenizer.save_pretrained(directory)
        omitted_names = set() if with_defaults else SETTING_NAMES - self.overrides.keys()
        values = {name: value for name, value in self.to_dict().items() if name not in omitted_names}
        (directory / PROCESSOR_NAME).write_bytes(f"{json.dumps(values, indent=2, sort_keys=True)}\n".encode())

    def find_lost_settings(self, directory: Path) -> list[str]:
        """Return what saving this processor would lose of the `processor_config.json` in `directory`."""
        if not (directory / PROCESSOR_NAME).exists():
            return []
        stored = load_stored_settings(str(directory))
        if stored is None:
            return [f"another model's {PROCESSOR_NAME}"]
        stored.pop("calibrated_for", None)
        old, new = asdict(KBVQAConfig(**stored)), asdict(self.settings)
        changed = [name for name in old if old[name] != new[name] and (name != "calibration" or old[name])]
        return [f"its settings for {', '.join(changed)}"] if changed else []

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, overwrite: bool = False, **kwargs: Any
    ) -> None:
        """Save the settings that were passed, and the tokenizer if it is loaded.

        Args:
            save_directory: The directory, which is created if necessary.
            push_to_hub: Also push them, to the repository `repo_id` or else one with the directory's name.
            overwrite: Replace other settings or another tokenizer that the directory holds.
            **kwargs: The arguments of `push_to_hub`.

        Raises:
            FileExistsError: If the directory holds other settings or another tokenizer, and `overwrite` is False.
        """
        directory = Path(save_directory).expanduser()
        losses = self.find_lost_settings(directory)
        if self.loaded_tokenizer is not None and (directory / TOKENIZER_CONFIG_NAME).exists():
            old_vocabulary = AutoTokenizer.from_pretrained(directory).get_vocab()
            if old_vocabulary.items() - self.loaded_tokenizer.get_vocab().items():
                losses.append("another tokenizer")
        guard_overwrite(directory, losses, overwrite)
        with stage_files(directory, PROCESSOR_NAME) as staging_directory:
            self.write_files(staging_directory, with_defaults=False)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", directory.name), **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str:
        """Upload the settings and the tokenizer, and a card if the repository has none. Returns the commit's URL.

        `kwargs` are `private`, `token`, `commit_message`, `commit_description`, `revision`, `create_pr` and `tags`.
        """

        def write(directory: Path) -> None:
            self.write_files(directory, with_defaults=False)
            (directory / "README.md").write_bytes(render_template("processor_card.md", repo_id=repo_id).encode())

        return push_files(write, repo_id, keeps_card=True, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """Load a processor from a directory or Hub repository that holds a `processor_config.json`.

        Args:
            pretrained_model_name_or_path: The directory or repository.
            **kwargs: `revision` and `subfolder`, and the constructor's arguments. Settings override the stored ones.

        Raises:
            ValueError: If there is no KB-VQA processor.
        """
        model_id = os.fspath(pretrained_model_name_or_path)
        for name in ("trust_remote_code", "_from_auto"):  # `AutoProcessor` passes these.
            kwargs.pop(name, None)
        location = {name: kwargs.pop(name, None) for name in ("revision", "subfolder")}
        hub_kwargs = HubOptions.pop_from(dict(kwargs)).get_kwargs(model_id, **location)
        settings = load_stored_settings(model_id, **hub_kwargs)
        if settings is None:
            raise ValueError(
                f"{model_id} holds no KB-VQA {PROCESSOR_NAME}. For a plain language model, use "
                f"KBVQAProcessor(reader={model_id!r})."
            )
        if "tokenizer" not in kwargs and find_optional_file(model_id, TOKENIZER_CONFIG_NAME, **hub_kwargs):
            kwargs["tokenizer"] = AutoTokenizer.from_pretrained(model_id, **hub_kwargs)
        return cls(**merge_settings(settings, kwargs))

    def _extract_contexts(
        self,
        images: Sequence[Any],
        questions: Sequence[object],
        choices: Sequence[Sequence[str] | None] | None,
        with_question_features: bool,
    ) -> list[Context]:
        choices = [None] * len(questions) if choices is None else choices
        if isinstance(questions, str) or not len(images) == len(questions) == len(choices):
            raise ValueError("Pass lists of the same length: an image, a question and any choices for each row.")
        valid_questions = list(map(validate_question, questions))
        valid_choices = [() if options is None else validate_choices(options) for options in choices]
        contexts: list[Context] = []
        for batch in batched(zip(images, valid_questions, valid_choices, strict=True), BATCH_SIZE, strict=False):
            sources, texts, options = zip(*batch, strict=True)
            distinct_sources = {get_image_key(source): source for source in sources}
            decoded = {key: load_image(source) for key, source in distinct_sources.items()}
            batch_images = [decoded[get_image_key(source)] for source in sources]
            features = [QuestionFeatures()] * len(batch)
            if with_question_features:
                features = self.extractor.extract_question_features(batch_images, texts, options)
            scenes, hashes = self.extractor.extract_scenes(batch_images), [image.hash for image in batch_images]
            contexts += map(Context, texts, scenes, features, hashes, strict=True)
        return contexts


def get_image_key(source: Any) -> Hashable:
    """Return a key that is equal for two mentions of one image within a call, so that it is decoded once."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, (str, os.PathLike)):
        return "path", os.fspath(source)
    return source if isinstance(source, bytes) else id(source)


def _pop_loaded_captioner(settings: dict[str, Any], hub: HubOptions) -> Captioner | None:
    """If `settings["captioner"]` is a loaded model, replace it with its name and return it as a captioner."""
    if captioner := convert_to_captioner(settings.get("captioner"), hub):
        settings["captioner"] = get_model_name(captioner.model)
    return captioner
