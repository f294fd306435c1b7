"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.vqa_judge import VQAJudge

__all__ = ["VQAJudge"]
