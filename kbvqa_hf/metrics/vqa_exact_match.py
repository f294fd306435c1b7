from typing import Any

from kbvqa_hf.metrics.protocols import count_matches
from kbvqa_hf.metrics.validated import ValidatedMetric, mask_difficult_scores, summarize_scores


class VQAExactMatch(ValidatedMetric):
    """The fraction of answers that match at least one of their question's references."""

    abstention = None

    def _score(
        self,
        predictions: list[str | None],
        references: list[list[str]],
        protocol: str = "standard",
        stem: bool = False,
        difficult: list[bool] | None = None,
        per_question: bool = False,
    ) -> dict[str, Any]:
        """
        Args:
            predictions, references, protocol, stem, difficult, per_question: As for `vqa_score`.

        Returns:
            `vqa_exact_match`, from 0 to 1, and `protocol`.
        """
        is_match = [float(count > 0) for count in count_matches(predictions, references, protocol, stem)]
        scores = mask_difficult_scores(is_match, protocol, difficult)
        return {**summarize_scores("vqa_exact_match", scores, per_question), "protocol": protocol}
