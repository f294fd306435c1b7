"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.vqa_exact_match import VQAExactMatch

__all__ = ["VQAExactMatch"]
