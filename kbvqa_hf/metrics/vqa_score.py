from typing import Any

from kbvqa_hf.metrics.protocols import compute_vqa_scores
from kbvqa_hf.metrics.validated import ValidatedMetric, mask_difficult_scores, summarize_scores


class VQAScore(ValidatedMetric):
    """VQA accuracy: an answer gets the full score if three of its question's references match it."""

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
            predictions: For each question, a string, None for an abstention, or the pipeline's output.
            references: For each question, a list of strings or of VQA answer dicts, repeats included.
            protocol: "standard", "strict", "lmms-eval", "official", "aokvqa", "squad" or "lenient".
            stem: Whether to stem the predictions, for OK-VQA's stemmed references.
            difficult: A-OKVQA's `difficult_direct_answer` column. The "aokvqa" protocol excludes those questions.
            per_question: Whether to also return each question's score.

        Returns:
            `vqa_score`, from 0 to 1, and `protocol`.
        """
        all_scores = compute_vqa_scores(predictions, references, protocol, stem)
        scores = mask_difficult_scores(all_scores, protocol, difficult)
        return {**summarize_scores("vqa_score", scores, per_question), "protocol": protocol}
