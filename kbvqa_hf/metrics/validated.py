"""The base class of the metrics. `evaluate` itself validates only the first row, and casts a later 7 to "7"."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from inspect import getdoc, signature
from statistics import fmean
from typing import Any, ClassVar

import evaluate
from datasets import Features, List, Value

from kbvqa_hf.metrics.columns import parse_predictions, parse_references, validate_columns
from kbvqa_hf.metrics.protocols import get_protocol

OPTIONS = frozenset({"protocol", "stem", "difficult", "per_question", "questions", "model", "url", "cache"})
"""The options of all metrics. `evaluate.combine` passes every keyword to every metric, so each accepts them all."""
STEM_SEPARATOR = "\0"
"""Joins the two forms of an OK-VQA answer dict in a stored batch, since `protocol` is not known until `compute`."""


class ValidatedMetric(evaluate.Metric, ABC):
    columns: ClassVar[dict[str, Any]] = {"predictions": Value("string"), "references": List(Value("string"))}
    abstention: ClassVar[str | None] = ""
    """The prediction that `_score` gets for an abstention. None is for metrics under which "" can be correct."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.keep_in_memory = self.num_process == 1  # On disk, two instances would wait for one lock file.

    @abstractmethod
    def _score(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the result for the parsed columns and the options in its signature. Its docstring is the usage."""

    def _parse_references(self, references: Any, stemmed: bool) -> list[Any]:
        """Return `references` in the type that `columns` declares."""
        return parse_references(references, stemmed)

    def _validate_columns(self, **columns: Any) -> None:
        """Validate the parsed columns."""
        validate_columns(**columns)

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=getdoc(self),
            citation="",
            inputs_description=getdoc(self._score),
            features=Features(self.columns),
            license="Apache-2.0",
        )

    def _enforce_nested_string_type(self, schema: object, obj: object) -> None:
        """Skip `evaluate`'s type check, which rejects an abstention in the first row."""

    def add(self, *, prediction: Any = None, reference: Any = None, **other_columns: Any) -> None:
        """Add one question."""
        row = {"predictions": prediction, "references": reference, **other_columns}  # `combine` uses the plurals.
        self.add_batch(**{name: [value] for name, value in row.items()})

    def add_batch(self, **columns: Any) -> None:
        """Add a batch of questions. If a row is invalid, nothing is added."""
        if columns.keys() != self.columns.keys():
            raise ValueError(f"{self.name} takes {', '.join(self.columns)}, but got {', '.join(columns)}.")
        batch = self._parse_columns(columns, stemmed=False)
        stemmed_rows = self._parse_references(columns["references"], stemmed=True)
        batch["references"] = [
            row if row == stemmed_row else list(map(STEM_SEPARATOR.join, zip(row, stemmed_row, strict=True)))
            for row, stemmed_row in zip(batch["references"], stemmed_rows, strict=True)
        ]
        super().add_batch(**{name: list(column) for name, column in batch.items()})

    def compute(self, **arguments: Any) -> dict[str, Any] | None:
        """Score the questions in `arguments`, and those that were added before."""
        # `evaluate` discards the added batches even if the computation fails, so the options are validated first.
        if unknown_options := arguments.keys() - OPTIONS - self.columns.keys():
            parameters = ", ".join(signature(self._score).parameters)
            raise ValueError(f"{self.name} has no option {min(unknown_options)!r}. It takes {parameters}.")
        stemmed = self._uses_stemmed_references(arguments)
        if len(self) or self.num_process > 1:
            return super().compute(**arguments)
        if missing_columns := [name for name in self.columns if name not in arguments]:
            raise ValueError(f"{self.name} needs {' and '.join(missing_columns)}. Pass them, or call add_batch first.")
        # Storing the rows and reading them back would take longer than scoring them.
        return self._call_score(arguments | self._parse_columns(arguments, stemmed))

    def _compute(self, **arguments: Any) -> dict[str, Any]:
        """Score the stored batches."""
        form_index = -1 if self._uses_stemmed_references(arguments) else 0
        arguments["references"] = [
            row if isinstance(row, str) else [answer.split(STEM_SEPARATOR)[form_index] for answer in row]
            for row in arguments["references"]
        ]
        return self._call_score(arguments)

    def _uses_stemmed_references(self, arguments: Mapping[str, Any]) -> bool:
        protocol = get_protocol(arguments.get("protocol", "standard"))
        has_option = "stem" in signature(self._score).parameters
        return has_option and (protocol.expects_stemmed_references or bool(arguments.get("stem")))

    def _parse_columns(self, arguments: Mapping[str, Any], stemmed: bool) -> dict[str, Any]:
        columns = {name: arguments[name] for name in self.columns}
        answers = parse_predictions(columns["predictions"])
        columns["predictions"] = [self.abstention if answer is None else answer for answer in answers]
        columns["references"] = self._parse_references(columns["references"], stemmed)
        self._validate_columns(**columns)
        return columns

    def _call_score(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parameters = signature(self._score).parameters
        return self._score(**{name: value for name, value in arguments.items() if name in parameters})


def summarize_scores(name: str, scores: Sequence[float | None], per_question: bool) -> dict[str, Any]:
    """Return the mean of the `scores` that are not None under the key `name`, and optionally all `scores`."""
    included_scores = [score for score in scores if score is not None]
    if not included_scores:
        raise ValueError("There is no question to score.")
    return {name: fmean(included_scores), **({"per_question": list(scores)} if per_question else {})}


def mask_difficult_scores(
    scores: Sequence[float], protocol: str, difficult: Sequence[bool] | None
) -> Sequence[float | None]:
    """Return `scores` with None for each `difficult` question, if `protocol` excludes those."""
    if difficult is None or not get_protocol(protocol).omits_difficult:
        return scores
    validate_columns(predictions=scores, difficult=difficult)
    for index, flag in enumerate(difficult):
        if flag not in (True, False):
            raise ValueError(f"difficult[{index}] is {flag!r:.80}. Expected True or False.")
    return [None if flag else score for score, flag in zip(scores, difficult, strict=True)]
