"""Loading a model's weights onto a device."""

from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils import logging

from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.imports import import_optional


def load_weights(
    auto_class: Any, model_id: str, device_config: DeviceConfig, compiled: bool = False, **kwargs: Any
) -> PreTrainedModel:
    """Return a model in eval mode, on the device and in the dtype of `device_config`.

    With `compiled`, the weights keep their stored dtype. They then stay memory-mapped, and are never read if a
    cached graph replaces them.
    """
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if device_config.device.type != "cpu" or "quantization_config" in kwargs:
        kwargs.setdefault("device_map", device_config.device)
    model = load_model(auto_class, model_id, **kwargs, dtype="auto" if compiled else device_config.dtype)
    for layer in model.modules():  # The fast 4-bit CPU kernel of bitsandbytes crashes on other sizes.
        if hasattr(layer, "support_avx512bf16_for_cpu") and (layer.in_features % 64 or layer.out_features % 32):
            layer.support_avx512bf16_for_cpu = False
    return model


def load_model(auto_class: Any, model_id: str, **kwargs: Any) -> PreTrainedModel:
    """Call `from_pretrained` without its progress bar for mapping weights. Downloads keep theirs."""
    # By default, transformers fetches compiled kernels from the Hub and runs them, which fails offline.
    kwargs.setdefault("use_kernels", False)
    # The Auto classes look for an adapter with `adapter_kwargs` alone, so they would ignore these two.
    kwargs["adapter_kwargs"] = {name: kwargs[name] for name in ("local_files_only", "cache_dir") if name in kwargs}
    previous_hook = logging.set_tqdm_hook(lambda create, args, options: create(*args, **{**options, "disable": True}))
    try:
        return auto_class.from_pretrained(model_id, **kwargs).eval()
    finally:
        logging.set_tqdm_hook(previous_hook)


def create_quantization_config(bits: int | None, device_config: DeviceConfig) -> BitsAndBytesConfig | None:
    """Return the bitsandbytes settings for NF4 or 8 bits, or None if `bits` is None."""
    if bits is None:
        return None
    import_optional("bitsandbytes", "quantization")
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device_config.dtype)
