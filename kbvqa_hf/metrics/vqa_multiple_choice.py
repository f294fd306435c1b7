from typing import Any, ClassVar

from datasets import Value

from kbvqa_hf.metrics.columns import require_list, validate_texts
from kbvqa_hf.metrics.protocols import compute_choice_scores
from kbvqa_hf.metrics.validated import ValidatedMetric, summarize_scores


class VQAMultipleChoice(ValidatedMetric):
    """Multiple-choice accuracy, with choices compared as text."""

    columns: ClassVar[dict[str, Any]] = {"predictions": Value("string"), "references": Value("string")}

    def _parse_references(self, references: Any, stemmed: bool) -> list[str]:
        validate_texts("references", require_list("references", references))
        return list(references)

    def _score(self, predictions: list[str], references: list[str], per_question: bool = False) -> dict[str, Any]:
        """
        Args:
            predictions: The text of each predicted choice, None for an abstention, or the pipeline's output.
            references: The text of each correct choice: `choices[correct_choice_idx]`.
            per_question: Whether to also return each question's score.

        Returns:
            `vqa_multiple_choice`, from 0 to 1.
        """
        return summarize_scores("vqa_multiple_choice", compute_choice_scores(predictions, references), per_question)
