"""Knowledge-based visual question answering for Hugging Face.

Start with `pipeline("kb-vqa")`. The public names are imported on first use, so that scoring does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from kbvqa_hf.configuration import KBVQAConfig as KBVQAConfig
    from kbvqa_hf.metrics import metric_path as metric_path
    from kbvqa_hf.modeling.hosted import HostedReader as HostedReader
    from kbvqa_hf.modeling.training.recipe import Recipe as Recipe
    from kbvqa_hf.modeling.training.trainer import KBVQATrainer as KBVQATrainer
    from kbvqa_hf.pipelines.factory import pipeline as pipeline
    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline as KBVQAPipeline
    from kbvqa_hf.pipelines.options import Options as Options
    from kbvqa_hf.processing.processor import KBVQAProcessor as KBVQAProcessor
    from kbvqa_hf.retrieval.loaders import load_documents as load_documents
    from kbvqa_hf.retrieval.retriever import DocumentRetriever as DocumentRetriever
    from kbvqa_hf.vision.drawing import draw_boxes as draw_boxes

__version__ = "0.1.0"

_MODULES_BY_NAME = {
    "pipeline": "pipelines.factory",
    "KBVQAPipeline": "pipelines.kbvqa",
    "Options": "pipelines.options",
    "KBVQAConfig": "configuration",
    "KBVQAProcessor": "processing.processor",
    "HostedReader": "modeling.hosted",
    "KBVQATrainer": "modeling.training.trainer",
    "Recipe": "modeling.training.recipe",
    "load_documents": "retrieval.loaders",
    "DocumentRetriever": "retrieval.retriever",
    "draw_boxes": "vision.drawing",
    "metric_path": "metrics",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# The task and the processor are registered when transformers first needs them, since they import torch.
register_post_import_hook(lambda _: import_module(f"{__name__}.pipelines.kbvqa"), "transformers.pipelines")
register_post_import_hook(
    lambda _: import_module(f"{__name__}.processing.registration"), "transformers.models.auto.processing_auto"
)
