from typing import Any

from kbvqa_hf.metrics.protocols import compute_answer_ranks
from kbvqa_hf.metrics.validated import ValidatedMetric, summarize_scores


class VQAAnswerRank(ValidatedMetric):
    """Answer frequency rank: the more frequent an answer is among the references, the higher it scores."""

    def _score(
        self, predictions: list[str], references: list[list[str]], per_question: bool = False
    ) -> dict[str, Any]:
        """
        Args:
            predictions, references: As for `vqa_score`.
            per_question: Whether to also return each question's points.

        Returns:
            `vqa_answer_rank`: the mean points. Of N distinct frequencies, the r-th highest scores N - r + 1.
        """
        return summarize_scores("vqa_answer_rank", compute_answer_ranks(predictions, references), per_question)
