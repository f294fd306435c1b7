"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.vqa_score import VQAScore

__all__ = ["VQAScore"]
