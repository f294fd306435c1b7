import json
from statistics import fmean
from typing import Any, ClassVar

from datasets import Value

from kbvqa_hf.metrics.columns import require_list
from kbvqa_hf.metrics.infoseek_protocol import (
    compute_infoseek_score,
    group_by_split,
    parse_infoseek_reference,
    score_infoseek_answer,
)
from kbvqa_hf.metrics.validated import ValidatedMetric
from kbvqa_hf.utils.errors import prefix_errors


class Infoseek(ValidatedMetric):  # `evaluate` would name a class `InfoSeek` "info_seek".
    """InfoSeek's score: the harmonic mean of the accuracies on unseen questions and on unseen entities."""

    columns: ClassVar[dict[str, Any]] = {"predictions": Value("string"), "references": Value("string")}
    abstention = None

    def _parse_references(self, references: Any, stemmed: bool) -> list[str]:
        """Return the rows as JSON text, because `answer_eval` mixes types that Arrow cannot store in one column."""
        rows = []
        for index, row in enumerate(require_list("references", references)):
            with prefix_errors(f"references[{index}]"):
                reference = parse_infoseek_reference(row)
            answer_eval = reference.answers or {"range": reference.numeric_range}
            fields = {"data_split": reference.split, "question_type": reference.question_type}
            rows.append(json.dumps(fields | {"answer_eval": answer_eval}))
        return rows

    def _score(
        self, predictions: list[str | None], references: list[str], per_question: bool = False
    ) -> dict[str, Any]:
        """
        Args:
            predictions: For each question, a string, None for an abstention, or the pipeline's output.
            references: Rows of InfoSeek's annotations: dicts with `answer_eval`, `data_split` and, optionally,
                `question_type`.
            per_question: Whether to also return each question's score.

        Returns:
            `infoseek`, and the accuracy of each split (`unseen_entity`) and of each question type in a split
            (`unseen_entity_time`). All are from 0 to 1.
        """
        if not predictions:
            raise ValueError("There is no question to score.")
        rows = [parse_infoseek_reference(json.loads(row)) for row in references]
        scores = list(map(score_infoseek_answer, predictions, rows))
        groups = group_by_split(scores, rows)
        result: dict[str, Any] = {"infoseek": compute_infoseek_score(groups)}
        for score, row in zip(scores, rows, strict=True):
            if row.question_type:
                groups.setdefault(f"{row.split}_{row.question_type}", []).append(score)
        result |= {name: fmean(groups[name]) for name in sorted(groups)}
        return result | ({"per_question": scores} if per_question else {})
