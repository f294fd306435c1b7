"""`evaluate.load` finds the metric here. README.md is its card."""

from kbvqa_hf.metrics.infoseek import Infoseek

__all__ = ["Infoseek"]
