"""Registers `KBVQAProcessor` with `AutoProcessor`, without importing the models that it can run."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.processing_auto import AutoProcessor


class KBVQAProcessor:
    """What `AutoProcessor` finds under the name that `processor_config.json` stores."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        from kbvqa_hf.processing import processor

        return processor.KBVQAProcessor.from_pretrained(*args, **kwargs)


class RegistryKey(PreTrainedConfig):
    """`AutoProcessor` looks a class up by its name, but registers it only under a config class."""


AutoProcessor.register(RegistryKey, KBVQAProcessor, exist_ok=True)
