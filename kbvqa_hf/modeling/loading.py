"""From `model=` to a checkpoint's files and settings, and from those to its weights."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from kbvqa_hf.configuration import DEFAULT_READER
from kbvqa_hf.processing.stored_settings import ADAPTER_WEIGHTS_NAME, compute_reader_digest, load_stored_settings
from kbvqa_hf.runtime.compilation import GraphId
from kbvqa_hf.runtime.compiled_models import can_compile_decoder
from kbvqa_hf.runtime.weights import create_quantization_config, load_weights
from kbvqa_hf.utils.devices import DeviceConfig, DtypeLike, resolve_device
from kbvqa_hf.utils.files import compute_file_digest
from kbvqa_hf.utils.hub import HubOptions, find_optional_file, get_revision, resolve_hub_kwargs
from kbvqa_hf.utils.model_cache import show_loading
from kbvqa_hf.vision.captioners import VLM_ADAPTER_MESSAGE, takes_prompt

SHIPPED_CHECKPOINT = Path(__file__).parent.parent / "checkpoint"
SHIPPED_BASE_CONFIG = SHIPPED_CHECKPOINT / "base_config.json"
"""What `transformers.pipeline` opens as the default model. It needs a config, and a `config.json` beside an adapter
would make `AutoModelForCausalLM` take the directory for a full model."""
AUTOMATIC_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
IMAGE_READER_SETTINGS = {"caption_max_tokens": 0, "builtin_examples": False, "instruction": ""}
"""A reader that sees the image needs no caption."""


@dataclass(frozen=True)
class LazyReader:
    """The model that `pipeline` was asked to load.

    It is registered in place of a model class. transformers would load before the device is known, swallow the
    loader's errors, and mishandle an adapter with added tokens.
    """

    model_id: str
    hub: HubOptions = field(default_factory=HubOptions)
    location: Mapping[str, str | None] = field(default_factory=dict)
    """`revision` and `subfolder`."""
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtype: DtypeLike = None
    device: torch.device | None = None
    """The device that `device_map` names, if it names just one."""

    @classmethod
    def from_pretrained(cls, model_id: str, **kwargs: Any) -> LazyReader:
        model_id = str(SHIPPED_CHECKPOINT) if Path(model_id) == SHIPPED_BASE_CONFIG else model_id
        for name in ("config", "_from_pipeline"):
            kwargs.pop(name, None)
        dtypes = [kwargs.pop(name, None) for name in ("dtype", "torch_dtype")]
        hub = HubOptions.pop_from(kwargs)
        location = {name: kwargs.pop(name, None) for name in ("revision", "subfolder")}
        # transformers has resolved it to a commit of an adapter's base model, or to `main` in place of a pinned one.
        location["revision"] = getattr(location["revision"], "initial", location["revision"])
        if (device := _find_single_device(kwargs.get("device_map"))) is not None:
            del kwargs["device_map"]
        model_kwargs = {name: value for name, value in kwargs.items() if value is not None}
        return cls(model_id, hub, location, model_kwargs, dtypes[0] or dtypes[1], device)


def _find_single_device(device_map: Any) -> torch.device | None:
    if device_map is None:
        return None
    if device_map in AUTOMATIC_DEVICE_MAPS:
        return None if torch.accelerator.device_count() > 1 or torch.cuda.is_available() else resolve_device()
    devices = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    try:
        return resolve_device(devices.pop()) if len(devices) == 1 else None
    except ValueError:
        return None  # `open_checkpoint` reports it, since transformers would swallow an error here.


def _validate_device_map(device_map: Any) -> None:
    is_split = isinstance(device_map, Mapping) and all(
        isinstance(device, int) or str(device).startswith("cuda") for device in device_map.values()
    )
    if (
        device_map is not None
        and device_map not in AUTOMATIC_DEVICE_MAPS
        and not (is_split and torch.cuda.is_available())
    ):
        raise ValueError(
            f"`device_map` cannot be {device_map!r:.80}. Pass one device, one of {AUTOMATIC_DEVICE_MAPS}, or a map "
            "from modules to available GPUs. To fit a larger model, pass `reader_bits=4`."
        )


@dataclass(frozen=True)
class Checkpoint:
    """All that is known about a reader before its weights load."""

    source: LazyReader
    hub_kwargs: dict[str, Any]
    base_id: str
    base_kwargs: dict[str, Any]
    config: PreTrainedConfig
    adapter_config: dict[str, Any]
    stored_settings: dict[str, Any] | None

    @property
    def is_vlm(self) -> bool:
        """A checkpoint of ours was trained as a text reader, also if its base model has a vision encoder."""
        return takes_prompt(self.config) and self.stored_settings is None

    @property
    def digest(self) -> str:
        """Identifies the weights, for calibration."""
        return compute_reader_digest(self.source.model_id, **self.hub_kwargs)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that replace the defaults for this reader."""
        return {"captioner": self.base_id, **IMAGE_READER_SETTINGS} if self.is_vlm else self.stored_settings or {}

    @cached_property
    def revisions(self) -> dict[str, str | None]:
        """Of the base model, then of any adapter. A local adapter is identified by its content."""
        model_id = self.source.model_id
        subfolder = self.hub_kwargs.get("subfolder") or ""
        name = (
            "the shipped adapter"
            if Path(model_id) == SHIPPED_CHECKPOINT
            else "/".join(filter(None, [model_id, subfolder]))
        )
        base_revision = get_revision(self.base_id, **self.base_kwargs)
        if not self.adapter_config:
            return {name: base_revision}
        if Path(model_id).is_dir():
            revision = compute_file_digest(sorted(Path(model_id, subfolder).glob("adapter_*")), 40)
        else:
            revision = get_revision(model_id, ADAPTER_CONFIG_NAME, **self.hub_kwargs)
        return {self.base_id: base_revision, name: revision}


def open_checkpoint(source: LazyReader) -> Checkpoint:
    """Read a reader's configuration files.

    Raises:
        ValueError: If it is neither a causal language model, an adapter of one, nor a vision-language model.
    """
    model_id, hub = source.model_id, source.hub
    _validate_device_map(source.model_kwargs.get("device_map"))
    hub_kwargs = resolve_hub_kwargs(model_id, hub.get_kwargs(model_id, **source.location))
    adapter_path = find_optional_file(model_id, ADAPTER_CONFIG_NAME, **hub_kwargs)
    adapter_config = json.loads(adapter_path.read_bytes()) if adapter_path else {}
    base_id, base_kwargs = model_id, hub_kwargs
    if adapter_config:
        if "num_virtual_tokens" in adapter_config:
            raise ValueError(
                f"{model_id} is a prompt-tuning adapter. A reader's adapter changes weights, as LoRA does."
            )
        base_id = adapter_config["base_model_name_or_path"]
        base_revision = hub.revisions.get(base_id) or adapter_config.get("revision")
        base_kwargs = resolve_hub_kwargs(base_id, hub.get_kwargs(base_id, revision=base_revision))
    trust_remote_code = source.model_kwargs.get("trust_remote_code", False)
    config = AutoConfig.from_pretrained(base_id, **base_kwargs, trust_remote_code=trust_remote_code)
    settings = load_stored_settings(model_id, **hub_kwargs)
    checkpoint = Checkpoint(source, hub_kwargs, base_id, base_kwargs, config, adapter_config, settings)
    if checkpoint.is_vlm and adapter_config:
        raise ValueError(VLM_ADAPTER_MESSAGE.format(model_id=model_id))
    if not checkpoint.is_vlm:
        validate_language_model(config, model_id)
    return checkpoint


@dataclass(frozen=True)
class LoadedReader:
    """A causal language model. With a `graph_id`, its weights are loaded only to compile or on request."""

    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    eos_token_ids: int | list[int] | None
    revisions: dict[str, str | None]
    load_model: Callable[[], PreTrainedModel]
    graph_id: GraphId | None = None

    @cached_property
    def model(self) -> PreTrainedModel:
        return self.load_model()

    @classmethod
    def from_model(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, revisions: dict[str, str | None]
    ) -> LoadedReader:
        return cls(model.config, tokenizer, model.generation_config.eos_token_id, revisions, lambda: model)


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    model_id, hub_kwargs = checkpoint.source.model_id, checkpoint.hub_kwargs
    if not find_optional_file(model_id, "tokenizer_config.json", **hub_kwargs):
        model_id, hub_kwargs = checkpoint.base_id, checkpoint.base_kwargs
    trust_remote_code = checkpoint.source.model_kwargs.get("trust_remote_code", False)
    return AutoTokenizer.from_pretrained(
        model_id, **hub_kwargs, config=checkpoint.config, trust_remote_code=trust_remote_code
    )


def load_reader(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, device_config: DeviceConfig, bits: int | None
) -> LoadedReader:
    model_kwargs = dict(checkpoint.source.model_kwargs)
    config, adapter_config = checkpoint.config, checkpoint.adapter_config
    is_prequantized = hasattr(config, "quantization_config")
    if bits and not is_prequantized:
        model_kwargs.setdefault("quantization_config", create_quantization_config(bits, device_config))
    is_unchanged = not is_prequantized and model_kwargs.keys() <= {"trust_remote_code"}
    compiled = (
        device_config.compiled and is_unchanged and can_compile_decoder(config) and _is_plain_lora(adapter_config)
    )
    load_model = partial(_load_model, checkpoint, len(tokenizer), device_config, compiled, model_kwargs)
    revisions = checkpoint.revisions
    if not compiled:
        with show_loading(" + ".join(revisions)):
            model = load_model()
        if _is_plain_lora(adapter_config) and adapter_config and not getattr(model, "is_quantized", False):
            model.merge_adapter()  # Merging into quantized weights would round the adapter away.
        return LoadedReader.from_model(model, tokenizer, revisions)
    generation_path = find_optional_file(checkpoint.base_id, GENERATION_CONFIG_NAME, **checkpoint.base_kwargs)
    generation_config = GenerationConfig.from_pretrained(generation_path.parent) if generation_path else config
    graph_id = GraphId(" + ".join(revisions), "+".join(map(str, revisions.values())))
    return LoadedReader(config, tokenizer, generation_config.eos_token_id, revisions, load_model, graph_id)


def _is_plain_lora(adapter_config: Mapping[str, Any]) -> bool:
    """Return whether there is no adapter, or one that merges into its base model's layers."""
    unmergeable_options = ("modules_to_save", "layer_replication", "alora_invocation_tokens", "arrow_config")
    return adapter_config.get("peft_type", "LORA") == "LORA" and not any(map(adapter_config.get, unmergeable_options))


def _load_model(
    checkpoint: Checkpoint,
    vocabulary_size: int,
    device_config: DeviceConfig,
    compiled: bool,
    kwargs: Mapping[str, Any],
) -> PreTrainedModel:
    model = load_weights(
        AutoModelForCausalLM, checkpoint.base_id, device_config, compiled, **checkpoint.base_kwargs, **kwargs
    )
    if not checkpoint.adapter_config:
        return model
    from peft import PeftModel

    resize_embeddings(model, vocabulary_size)
    # By its local path, since peft would ask the Hub which files exist.
    weights_path = find_optional_file(checkpoint.source.model_id, ADAPTER_WEIGHTS_NAME, **checkpoint.hub_kwargs)
    if weights_path is None:
        raise FileNotFoundError(f"{checkpoint.source.model_id} has no {ADAPTER_WEIGHTS_NAME}. Save it as safetensors.")
    return PeftModel.from_pretrained(model, str(weights_path.parent), autocast_adapter_dtype=False).eval()


def resize_embeddings(model: PreTrainedModel, vocabulary_size: int) -> None:
    """Add rows at the mean for new tokens. They are not random, since those of an untied head are never saved."""
    row_count = model.get_input_embeddings().weight.shape[0]
    if vocabulary_size > row_count:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[row_count:] = layer.weight.data[:row_count].mean(0)


def validate_language_model(config: PreTrainedConfig, name: str) -> None:
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # transformers has causal variants of BERT and BART, which their checkpoints were not trained as.
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.is_encoder_decoder
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_remote and (not is_causal or (is_encoder and not getattr(config, "is_decoder", False))):
        raise ValueError(
            f"model={name!r} is a {config.model_type} model, but the reader is a causal language model such as "
            f"{DEFAULT_READER!r}, a KB-VQA checkpoint, a vision-language model that takes a prompt, or a "
            "HostedReader. Omit it for the default, and pass any other image-to-text model as `captioner=`."
        )
