"""`pipeline`, the entry point."""

import os
from typing import Any

import transformers

from kbvqa_hf.modeling.loading import LazyReader
from kbvqa_hf.pipelines.kbvqa import DEFAULT_MODEL, TASK, KBVQAPipeline

LOADING_ARGUMENTS = ("revision", "subfolder", "trust_remote_code", "device_map")


def pipeline(task: str | None = TASK, model: Any = None, **kwargs: Any) -> Any:
    """Create a pipeline, as `transformers.pipeline` does.

    For "kb-vqa", `revision` applies to an adapter and not also to its base model, and a start with all models cached
    makes no request. `transformers.pipeline("kb-vqa")` works too, once `kbvqa_hf` is imported.

    Args:
        task: "kb-vqa". Any other task goes to `transformers.pipeline`.
        model: The reader, by Hub id, directory or object. By default, the shipped checkpoint.
        **kwargs: The arguments of `KBVQAPipeline`, and `revision`, `subfolder`, `token`, `cache_dir`,
            `local_files_only`, `device_map`, `trust_remote_code`, `model_kwargs` and `pipeline_class`.

    Returns:
        A `KBVQAPipeline`.

    Raises:
        ValueError: If a setting is unknown or invalid, or `model` is not a reader.
    """
    if task != TASK:
        return transformers.pipeline(task, model, **kwargs)
    pipeline_class = kwargs.pop("pipeline_class", None) or KBVQAPipeline
    loading_kwargs = {name: kwargs.pop(name) for name in LOADING_ARGUMENTS if name in kwargs}
    loading_kwargs |= kwargs.pop("model_kwargs", None) or {}
    if torch_dtype := kwargs.pop("torch_dtype", None):
        kwargs["dtype"] = torch_dtype
    if model is None or isinstance(model, str | os.PathLike):
        model = LazyReader.from_pretrained(DEFAULT_MODEL if model is None else os.fspath(model), **loading_kwargs)
    return pipeline_class(model, task, **kwargs)
