"""Variants compared on the same questions, as Markdown, JSON and a plot."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from kbvqa_hf.data.output_files import OutputFiles
from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.evaluation import plots
from kbvqa_hf.evaluation.intervals import Interval, compute_mean_interval, compute_paired_difference
from kbvqa_hf.evaluation.summary import METRIC_TITLES
from kbvqa_hf.experiments.ablation.config import VARIANT_AXIS, Comparison, QuestionSource, Variant
from kbvqa_hf.utils.files import guard_overwrite
from kbvqa_hf.utils.text_tables import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRICS = ("vqa_score", "exact_match", "multiple_choice")
SUFFIXES = (".json", ".md", ".svg")


@dataclass(frozen=True)
class VariantResult:
    """One variant on one source."""

    source: QuestionSource
    references_name: str
    predictions_name: str
    scores: Mapping[str, Mapping[str, float]]
    """For each metric, the scores by `question_id`."""
    seconds: float | None
    """The mean time from a question's stored context to its answers."""
    failed_count: int
    row_keys: Sequence[RowKey] = field(default=(), repr=False)
    """The rows that did not fail."""
    protocol: str = "standard"


@dataclass(frozen=True)
class PooledMetric:
    question_count: int
    score: Interval
    difference: Interval | None
    """The paired difference from the baseline."""
    by_source: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        def serialize(interval: Interval) -> dict[str, float]:
            return {"mean": interval.mean, "low": interval.low, "high": interval.high}

        return {
            "questions": self.question_count,
            "score": serialize(self.score),
            "difference": self.difference and serialize(self.difference),
            "by_source": self.by_source,
        }


@dataclass(frozen=True)
class ResultRow:
    variant: Variant
    metrics: dict[str, PooledMetric]
    results: Sequence[VariantResult]

    @property
    def seconds(self) -> float | None:
        """The mean of the results' seconds, weighted by their numbers of questions."""
        seconds = [result.seconds for result in self.results if result.seconds is not None]
        weights = [max(map(len, result.scores.values())) for result in self.results]
        return fmean(seconds, weights) if len(seconds) == len(weights) else None


@dataclass(frozen=True)
class ResultTable:
    comparison: Comparison
    protocol: str
    rows: list[ResultRow]
    notes: list[str]


def compare_variants(comparison: Comparison, results: Mapping[Variant, Sequence[VariantResult]]) -> ResultTable:
    """Pool the sources, and compare the variants on the questions that all of them have."""
    variants, baseline = comparison.variants, comparison.baseline
    source_names = _get_source_names([result.source for result in results[baseline]])
    metrics: dict[Variant, dict[str, PooledMetric]] = {variant: {} for variant in variants}
    notes = []
    for metric in METRICS:
        scores = {
            variant: {
                (source_name, question_id): score
                for source_name, result in zip(source_names, results[variant], strict=True)
                for question_id, score in result.scores.get(metric, {}).items()
            }
            for variant in variants
        }
        shared_keys = [key for key in scores[baseline] if all(key in scores[variant] for variant in variants)]
        if not shared_keys:
            continue
        if not metrics[baseline] and (excluded_count := len(set().union(*scores.values())) - len(shared_keys)):
            notes.append(f"Questions excluded because a variant could not process their image: {excluded_count:,}.")
        baseline_values = [scores[baseline][key] for key in shared_keys]
        for variant in variants:
            values = [scores[variant][key] for key in shared_keys]
            groups = {name: [scores[variant][key] for key in shared_keys if key[0] == name] for name in source_names}
            metrics[variant][metric] = PooledMetric(
                len(shared_keys),
                compute_mean_interval(values),
                None if variant is baseline else compute_paired_difference(values, baseline_values),
                {name: fmean(group) for name, group in groups.items() if group},
            )
    for variant in variants:
        if failed_count := sum(result.failed_count for result in results[variant]):
            notes.append(f"Rows that failed under {variant.name}, and count as wrong: {failed_count:,}.")
    rows = [ResultRow(variant, metrics[variant], results[variant]) for variant in variants]
    protocol = ", ".join(dict.fromkeys(result.protocol for result in results[baseline]))
    return ResultTable(comparison, protocol, rows, notes)


def guard_table(comparison: Comparison, directory: Path, row_keys: Sequence[RowKey], overwrite: bool) -> None:
    """Raise an OverwriteError if the table of `comparison` on `row_keys` would lose part of the existing one."""
    name = comparison.name
    output_files = OutputFiles(directory, name)
    losses = output_files.find_losses([name + suffix for suffix in SUFFIXES], row_keys)
    if f"{name}.json" in output_files.list_unedited_files():
        variant_names = {variant.name for variant in comparison.variants}
        stored_rows = json.loads((directory / f"{name}.json").read_bytes())["rows"]
        losses += [f"its row {row['name']!r}" for row in stored_rows if row["name"] not in variant_names]
    guard_overwrite(directory / f"{name}.md", losses, overwrite)


def write_table(table: ResultTable, directory: Path, overwrite: bool) -> None:
    name = table.comparison.name
    keys_by_row = (Counter(key for result in row.results for key in result.row_keys) for row in table.rows)
    row_keys = list(reduce(and_, keys_by_row).elements())
    guard_table(table.comparison, directory, row_keys, overwrite)
    contents = {
        f"{name}.json": (json.dumps(serialize_table(table), indent=2, default=str) + "\n").encode(),
        f"{name}.md": f"{format_markdown(table)}\n\n![The scores]({name}.svg)\n".encode(),
        f"{name}.svg": plots.render_svg(plot_table(table)),
    }
    OutputFiles(directory, name).write(contents, row_keys)


def format_markdown(table: ResultTable) -> str:
    titled_rows = list(map(_format_cells, table.rows))
    header = [title for title, _ in titled_rows[0]]
    grid = format_table([header, *([cell for _, cell in row] for row in titled_rows)], "markdown")
    counts = [
        f"{METRIC_TITLES[name]} on {metric.question_count:,} questions"
        for name, metric in table.rows[0].metrics.items()
        if name != "exact_match"
    ]
    caption = (
        f"{'; '.join(counts)}. Protocol: {table.protocol}. In percent, with 95% intervals; differences are paired."
    )
    return "\n\n".join([f"## {table.comparison.name}", caption, grid, *table.notes])


def serialize_table(table: ResultTable) -> dict[str, Any]:
    """Return the content of `NAME.json`. Scores are from 0 to 1, as in the metrics."""
    rows = [
        {
            "name": row.variant.name,
            "labels": row.variant.labels,
            "settings": {
                name: value.to_dict() if isinstance(value, QuestionSource) else value
                for name, value in row.variant.settings.items()
            },
            **{name: metric.to_dict() for name, metric in row.metrics.items()},
            "seconds_a_question": row.seconds,
            "files": [
                {"predictions": result.predictions_name, "references": result.references_name}
                for result in row.results
            ],
        }
        for row in table.rows
    ]
    return {"protocol": table.protocol, "baseline": table.comparison.baseline.name, "rows": rows, "notes": table.notes}


def plot_table(table: ResultTable) -> Figure:
    """Return a line plot for a sweep of one numeric setting, and otherwise a bar for each row."""
    metric = next(iter(table.rows[0].metrics))
    scores = {row.variant.name: row.metrics[metric].score for row in table.rows}
    axis, *other_axes = table.rows[0].variant.labels
    if other_axes or axis == VARIANT_AXIS or not all(name.replace(".", "", 1).isdecimal() for name in scores):
        return plots.plot_intervals(scores, METRIC_TITLES[metric])
    names = sorted(scores, key=float)
    positions = list(map(float, names))
    figure = plots.plot_trend(positions, [scores[name] for name in names], axis, METRIC_TITLES[metric])
    figure.axes[0].set_xticks(positions, names)
    return figure


def _format_cells(row: ResultRow) -> list[tuple[str, str]]:
    """Return each cell of `row` with the title of its column."""
    cells = list(row.variant.labels.items())
    for index, (name, metric) in enumerate(row.metrics.items()):
        if name == "exact_match":
            continue
        difference = metric.difference.format_percent(signed=True) if metric.difference else "baseline"
        cells += [(METRIC_TITLES[name], metric.score.format_percent()), ("Difference", difference)]
        if index == 0 and len(metric.by_source) > 1:
            cells += [(source_name, f"{100 * mean:.2f}") for source_name, mean in metric.by_source.items()]
    return [*cells, ("Seconds", "" if row.seconds is None else f"{row.seconds:.3f}")]


def _get_source_names(sources: Sequence[QuestionSource]) -> list[str]:
    """Return the sources' base names or, if those collide, their full names with config and split."""
    base_names = [source.path.name for source in sources]
    if len(set(base_names)) == len(base_names):
        return base_names
    return [" ".join(filter(None, [source.name, source.config, source.split])) for source in sources]
