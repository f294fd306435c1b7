"""Every setting of a training run. The field names are the keys of a recipe's TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StrictBool, model_validator
from pydantic_core import ArgsKwargs

from kbvqa_hf.configuration import DEFAULT_READER, SETTING_NAMES, ModelId, OptionalModelId
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.validated_dataclass import (
    Count,
    NonNegativeNumber,
    PositiveCount,
    Probability,
    reject_unknown_names,
    validated_dataclass,
)

RECIPE_KEYS = (
    "model", "bits", "dtype", "processor", "settings",
    "rank", "alpha", "dropout", "modules", "top_layers",
    "target", "max_tokens", "held_out", "photo_rows", "text_rows", "choice_rows", "document_rows", "unrelated_rows",
    "epochs", "batch_size", "learning_rate", "schedule", "warmup", "weight_decay", "clip", "optimizer", "seed",
    "eval_steps", "eval_batch_size", "save_steps", "tokens_per_pass", "memory_gb",
    "max_steps", "marker_steps", "listwise_weight", "hard_negatives", "decontaminate",
    "caption_rows", "caption_max_words", "answer_captions", "answer_caption_fraction",
    "entity_rows", "ocr_rows", "rationale_rows", "object_fraction",
)  # fmt: skip
"""The keys of a TOML file and of `training.json`."""


def resolve_model_directory(model_id: str) -> str:
    """Make a directory absolute, so that a checkpoint finds its base model from any working directory."""
    return str(Path(model_id).resolve()) if Path(model_id).is_dir() else model_id


PositiveNumber = Annotated[NonNegativeNumber, Field(gt=0)]
Fraction = Annotated[NonNegativeNumber, Field(lt=1)]


@validated_dataclass
class Recipe:
    """The model, adapter, data mixture and schedule of a training run.

    Raises:
        ValueError: If a keyword is unknown or its value is invalid.

    Example:
        >>> Recipe(rank=4).with_overrides(epochs=3, markers=True).settings
        {'markers': True}
    """

    model: Annotated[ModelId, AfterValidator(resolve_model_directory)] = DEFAULT_READER
    """The Hub id or directory of the base model."""
    bits: Literal[4, 8] | None = None
    """Quantize the frozen weights with bitsandbytes. 4 is QLoRA."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    """The precision of the frozen layers' matrix products. "auto" is the fastest for the device."""
    processor: OptionalModelId = None
    """The processor to train with. By default: the dataset's vision settings, with no instruction or examples."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of the processor's settings."""

    rank: PositiveCount = 8
    """The LoRA rank."""
    alpha: PositiveNumber = 16
    """The LoRA scaling numerator."""
    dropout: Fraction = 0.0
    """The LoRA dropout."""
    modules: tuple[str, ...] = ()
    """The names of the layers that get an adapter. Empty means every linear layer."""
    top_layers: Count = 12
    """The number of final decoder layers that get adapters. 0 means all."""

    target: Literal["all", "most_frequent"] = "all"
    """Train on every distinct reference, weighted by its frequency, or on the most frequent one."""
    max_tokens: PositiveCount = 1024
    """Drop a row whose prompt and longest answer have more tokens."""
    held_out: Fraction = 0.03
    """The fraction of `photo_rows` whose images are held out for evaluation."""
    photo_rows: Count = 0
    """The number of the datasets' own rows. 0 means all."""
    text_rows: Count = 0
    """The number of official train questions to add without any image context."""
    choice_rows: Count = 0
    """The number of multiple-choice rows to add."""
    document_rows: Count = 0
    """The number of questions about synthetic documents to add."""
    unrelated_rows: Count = 0
    """The number of questions to add with irrelevant passages."""

    epochs: PositiveNumber = 1
    """The number of epochs."""
    batch_size: PositiveCount = 8
    """The number of rows in an optimizer step, over all processes."""
    learning_rate: PositiveNumber = 4e-4
    """The peak learning rate."""
    schedule: str = "linear"
    """The `lr_scheduler_type` of `TrainingArguments`."""
    warmup: Fraction = 0.05
    """The fraction of the steps that warm up the learning rate."""
    weight_decay: Fraction = 0.0
    """The optimizer's weight decay."""
    clip: NonNegativeNumber = 1.0
    """The maximum gradient norm. 0 disables clipping."""
    optimizer: str = "adamw_torch_fused"
    """The `optim` of `TrainingArguments`."""
    seed: Count = 0
    """The seed of the sampled rows, their order and the adapter's initialization."""

    eval_steps: Count = 0
    """Evaluate before training and then at this interval. 0 means after each epoch."""
    eval_batch_size: PositiveCount = 8
    """The number of rows in an evaluation batch."""
    save_steps: PositiveCount = 20
    """The interval at which the state for resuming is saved."""
    tokens_per_pass: Count = 0
    """The size of a micro-batch. 0 selects it by the device and its memory."""
    memory_gb: NonNegativeNumber = 0
    """The memory budget. 0 means the free memory."""

    max_steps: Count = 0
    """The number of optimizer steps, in place of `epochs`. 0 means that `epochs` applies."""
    marker_steps: Count | None = None
    """The number of initial steps in which the markers' embeddings are trained. None means all."""
    listwise_weight: NonNegativeNumber = 0.0
    """The weight of the loss that ranks a row's references above its hard negatives."""
    hard_negatives: PositiveCount = 4
    """The maximum number of hard negatives of a row."""
    decontaminate: StrictBool = True
    """Drop the rows whose image is in an official validation or test split."""
    caption_rows: Count | None = None
    """The number of official train questions to add with a caption from `captions=`. None means all."""
    caption_max_words: Count = 0
    """Keep the leading sentences of such a caption that fit in this many words, and at least one. 0 keeps all."""
    answer_captions: Literal["keep", "drop", "mask"] = "keep"
    """What to do with such a caption if it states a reference answer. "mask" deletes the answer's words."""
    answer_caption_fraction: Probability = 0.0
    """The fraction of each captions file that may state the answer despite `answer_captions`."""
    entity_rows: Count = 0
    """The number of questions to add about the synthetic table row or prose of an identified entity."""
    ocr_rows: Count = 0
    """The number of questions to add whose answer is in synthetic OCR text."""
    rationale_rows: Count = 0
    """The number of official train questions to add with their rationales as the document."""
    object_fraction: Probability = 0.0
    """The fraction of `photo_rows` that show their objects although `show` omits them. It trains their markers."""

    explicit_keys: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The keys that the caller or the TOML file gave. Not a setting: it is filled in on construction."""

    @model_validator(mode="before")
    @classmethod
    def _record_explicit_keys(cls, values: ArgsKwargs) -> ArgsKwargs:
        kwargs = values.kwargs or {}
        return ArgsKwargs(values.args, {"explicit_keys": {*RECIPE_KEYS[: len(values.args)], *kwargs}, **kwargs})

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Recipe:
        """Read a recipe.

        Args:
            path: A TOML file. Its `processor` directory is relative to the file.

        Returns:
            The recipe, with the default for each key that the file omits.

        Raises:
            FileNotFoundError: If `path` is not a file.
            ValueError: If the file is not TOML, or has an unknown key or an invalid value.
        """
        path = Path(path)
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file. A recipe is a TOML file, such as modeling/laptop.toml.")
        with prefix_errors(path):
            recipe = cls().with_overrides(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
        if recipe.processor and (path.parent / recipe.processor).is_dir():
            return replace(recipe, processor=str((path.parent / recipe.processor).resolve()))
        return recipe

    def with_overrides(self, **overrides: Any) -> Recipe:
        """Return a copy with other values.

        Args:
            **overrides: Keys of the recipe, or settings of the processor, which are added to `settings`.

        Raises:
            ValueError: If a keyword is unknown or its value is invalid.
        """
        reject_unknown_names(overrides, SETTING_NAMES.union(RECIPE_KEYS))
        values = {key: overrides.pop(key) for key in RECIPE_KEYS if key in overrides}
        recipe = replace(self, explicit_keys=self.explicit_keys.union(values), **values)
        return replace(recipe, settings={**recipe.settings, **overrides})

    def is_specified(self, key: str) -> bool:
        """Return whether the user chose the value of `key`, even if it equals the default."""
        default = self.__dataclass_fields__[key].default
        return key in self.explicit_keys or getattr(self, key) != ({} if default is MISSING else default)

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe under the keys of its TOML file."""
        return {key: getattr(self, key) for key in RECIPE_KEYS}
