"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.vqa_answer_rank import VQAAnswerRank

__all__ = ["VQAAnswerRank"]
