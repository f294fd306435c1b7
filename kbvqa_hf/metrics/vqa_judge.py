from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from datasets import Value

from kbvqa_hf.endpoint import Endpoint
from kbvqa_hf.metrics.judge import Judge, validate_judge_inputs
from kbvqa_hf.metrics.validated import ValidatedMetric


class VQAJudge(ValidatedMetric):
    """VQA accuracy by a language model, which rates whether an answer means the same as the references."""

    columns: ClassVar[dict[str, Any]] = {**ValidatedMetric.columns, "questions": Value("string")}

    def _validate_columns(self, **columns: Any) -> None:
        validate_judge_inputs(**columns)

    def compute(self, **arguments: Any) -> dict[str, Any] | None:
        """Judge the questions given here, and those added before."""
        if not arguments.get("model"):
            raise ValueError(
                "vqa_judge needs `model=`: a Hub id or directory or, with `url=`, a model on that server."
            )
        return super().compute(**arguments)

    def _score(
        self,
        predictions: list[str],
        references: list[list[str]],
        questions: list[str],
        model: str | Endpoint,
        url: str | None = None,
        cache: str | Path | bool = True,
        per_question: bool = False,
    ) -> dict[str, Any]:
        """
        Args:
            predictions: One answer for each question.
            references: A list of answers for each question, repeats included.
            questions: The questions.
            model: A language model's Hub id or directory; with `url`, its name on that server; or an `Endpoint`.
            url: The base URL of an OpenAI-compatible server.
            cache: The SQLite file that stores the ratings. True for the default one, False for none.
            per_question: Also return each question's score, which is None where the reply is unparsable.
        Returns:
            `vqa_judge` and `vqa_judge_exact_match`, from 0 to 1, over the parsed ratings (None if there is none),
            and `unreadable`, the number of unparsable replies.
        """
        scores = Judge(model, url, cache).score_answers(predictions, references, questions)
        rated_scores = [score for score in scores if score is not None]
        return {
            "vqa_judge": fmean(rated_scores) if rated_scores else None,
            "vqa_judge_exact_match": fmean(score > 0 for score in rated_scores) if rated_scores else None,
            "unreadable": len(scores) - len(rated_scores),
            **({"per_question": scores} if per_question else {}),
        }
