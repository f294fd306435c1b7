"""Reading the rows that a run trains and evaluates on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from kbvqa_hf.data.benchmarks import BENCHMARKS
from kbvqa_hf.data.source_types import BenchmarkSource, BuiltSource, DataSource
from kbvqa_hf.data.sources import resolve_source
from kbvqa_hf.modeling.training.examples import CONTEXT_COLUMNS, Row
from kbvqa_hf.schema import has_precomputed_context
from kbvqa_hf.utils.files import compute_digest

type TrainingData = str | Path | Iterable[Row] | Mapping[str, Iterable[Row]]
"""A built dataset: a path or Hub id that `resolve_source` accepts, a `Dataset`, a `DatasetDict`, or its rows."""

COLUMNS = [
    *CONTEXT_COLUMNS, "question_id", "image_id", "answers", "candidates", "choices", "correct_choice_idx",
    "difficult_direct_answer", "rationales",
]  # fmt: skip
"""The columns that training reads. Images and embeddings are skipped."""
NOT_BUILT_MESSAGE = "Training reads the captions and objects of a built dataset. `kbvqa build` creates one."


@dataclass(frozen=True)
class DataSplit:
    dataset_name: str
    """A name for the model card, without a local path."""
    name: str
    rows: list[Row]
    digest: str
    benchmark: str | None = None
    vision_settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the rows were built with, if the dataset records them."""

    def describe(self) -> dict[str, Any]:
        """Return the split's entry in `training.json`."""
        return {"name": self.dataset_name, "rows": len(self.rows), "digest": self.digest}


def read_splits(data: TrainingData, default_split: str = "train") -> list[DataSplit]:
    """Read every split of `data`. Plain rows and a single `Dataset` are named `default_split`.

    Raises:
        ValueError: If `data` is not a built dataset.
    """
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        source = resolve_source(path if path.exists() else data)  # A directory named "okvqa" is not the benchmark.
        if isinstance(source, BenchmarkSource):
            raise ValueError(f"{data}: {NOT_BUILT_MESSAGE}")
        return [read_source_split(source, name, default_split) for name in source.select_splits()]
    if isinstance(data, Mapping):
        return [split for name, rows in data.items() for split in read_splits(rows, name)]
    if isinstance(data, Dataset | IterableDataset) and data.column_names:  # This avoids decoding each image.
        data = data.with_format(None).select_columns([name for name in COLUMNS if name in data.column_names])
    rows: list[Row] = list(data)  # type: ignore[arg-type]
    if not all(isinstance(row, Mapping) and has_precomputed_context(row) for row in rows):
        raise ValueError(NOT_BUILT_MESSAGE)
    return [DataSplit("Unnamed dataset", default_split, rows, compute_digest(rows)[:12])]


def read_source_split(source: DataSource, name: str | None, default_split: str) -> DataSplit:
    rows: list[Row] = []
    for question in source.read_rows(name, columns=COLUMNS):
        if question.error or question.context is None:
            raise ValueError(f"{source.name}, {question.location}: {question.error or NOT_BUILT_MESSAGE}")
        values = question.values | question.context
        rows.append({column: values[column] for column in COLUMNS if column in values})
    digest = source.open_split(name).digest if isinstance(source, BuiltSource) else compute_digest(rows)[:12]
    title = BENCHMARKS[source.benchmark].title if source.benchmark else source.name
    settings = (source.processor_provenance or {}).get("settings", {})
    return DataSplit(title, name or default_split, rows, digest, source.benchmark, settings)


def read_evaluation_rows(data: TrainingData) -> list[Row]:
    """Return the rows of the only split of `data`, or else of its validation split."""
    splits = read_splits(data, "validation")
    for split in splits:
        if len(splits) == 1 or split.name == "validation":
            return split.rows
    raise ValueError(f"The evaluation data has no validation split. Pass one of: {', '.join(s.name for s in splits)}.")


def get_train_splits(splits: Iterable[DataSplit]) -> list[DataSplit]:
    """Return the distinct train splits, or raise a ValueError if there is none."""
    splits = list(splits)
    train_splits = {split.digest: split for split in splits if split.name == "train"}
    if not train_splits:
        names = ", ".join(dict.fromkeys(split.dataset_name for split in splits))
        raise ValueError(f"There is no train split in {names}. `kbvqa build --split train` creates one.")
    return list(train_splits.values())


def get_vision_settings(split: DataSplit) -> dict[str, Any]:
    """Return the split's settings that shape the prompt. The number of candidates does not."""
    return {name: value for name, value in split.vision_settings.items() if name != "candidates"}
