"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.vqa_multiple_choice import VQAMultipleChoice

__all__ = ["VQAMultipleChoice"]
