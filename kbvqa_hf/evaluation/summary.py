"""Evaluation results as text, Markdown, LaTeX and JSON."""

import os
from collections.abc import Sequence

from kbvqa_hf.evaluation.aggregation import MetricSummary
from kbvqa_hf.evaluation.alignment import POSITION
from kbvqa_hf.evaluation.intervals import Interval
from kbvqa_hf.evaluation.scoring import PROTOCOL_SUMMARIES, EvaluationResult
from kbvqa_hf.utils.text_tables import TableStyle, format_table

METRIC_TITLES = {
    "vqa_score": "VQA score",
    "infoseek": "InfoSeek score",
    "exact_match": "Exact match",
    "multiple_choice": "Multiple choice",
    "precision": "Precision",
    "coverage": "Coverage",
    "cited_precision": "Cited precision",
    "cited_coverage": "Cited coverage",
    "abstention_accuracy": "Correct abstentions",
    "judge": "Judge's VQA score",
    "judge_exact_match": "Judge's exact match",
}

TableRows = list[list[str]]
"""A table whose first row is its header."""


def format_results(results: Sequence[EvaluationResult], style: TableStyle = "text") -> str:
    """Return the settings, tables and notes of `compare_predictions`' results, with a row for each file."""
    tables = [format_table(rows, style) for rows in _build_comparison_tables(results)]
    settings = describe_settings(results) | {"Scores": "percent, with 95% intervals in parentheses"}
    return _join_sections(settings, tables, results[0].notes, style)


def format_result(result: EvaluationResult, style: TableStyle = "text") -> str:
    """Return the settings, tables and notes of one file's result, with a row for each metric."""
    tables = [format_table(rows, style) for rows in build_tables(result)]
    return _join_sections(describe_settings([result]), tables, result.notes, style)


def _join_sections(settings: dict[str, str], tables: list[str], notes: list[str], style: TableStyle) -> str:
    if style == "markdown":
        rows = [["Setting", "Value"], *map(list, settings.items()), *(["Note", note] for note in notes)]
        return "\n\n".join([*tables, format_table(rows, style)])
    setting_lines = [f"{name:<12} {value}" for name, value in settings.items()]
    if style == "latex":
        comments = "\n".join(f"% {' '.join(line.split())}" for line in (*setting_lines, *notes))
        return "\n\n".join([comments, *tables])
    return "\n\n".join(filter(None, ["\n".join(setting_lines), *tables, "\n".join(notes)]))


def describe_settings(results: Sequence[EvaluationResult]) -> dict[str, str]:
    """Return what was scored against what, and how."""
    first, references = results[0], results[0].references
    settings = {}
    if len(results) == 1:
        stemming = ", stemmed" if first.stem else ""
        settings["Predictions"] = f"{first.predictions_path}, field {first.prediction_field}{stemming}"
    elif any(result.stem for result in results):
        settings["Predictions"] = "stemmed"
    if first.baseline_path:
        settings["Against"] = str(first.baseline_path)
    split = f", {references.split} split" if references.split else ""
    settings["References"] = f"{references.name}{split}, field {first.reference_field}"
    key_names = [
        f"{POSITION}, as the files share no key column" if result.key_name == POSITION else result.key_name
        for result in results
    ]
    if len(set(key_names)) > 1:
        key_names = [f"{name}: {key_name}" for name, key_name in zip(_name_runs(results), key_names, strict=True)]
    settings["Paired by"] = "; ".join(dict.fromkeys(key_names))
    settings["Protocol"] = f"{first.protocol} ({PROTOCOL_SUMMARIES[first.protocol]})"
    total = f" of {len(references.by_id):,}" if first.question_count < len(references.by_id) else ""
    settings["Questions"] = f"{first.question_count:,}{total}"
    return settings


def build_tables(result: EvaluationResult) -> list[TableRows]:
    """Return the table of one file's metrics and, if there are categories, their table."""
    header = ["Questions", "% (95% interval)"]
    if result.baseline_path:
        header += ["Against", "Difference (95% interval)"]

    def build_row(name: str, summary: MetricSummary) -> list[str]:
        cells = [name, f"{summary.question_count:,}", summary.score.format_percent()]
        if result.baseline_path:
            cells += [_format_mean(summary.baseline_score), _format_difference(summary.difference)]
        return cells

    tables = [[["", *header], *(build_row(METRIC_TITLES[name], summary) for name, summary in result.metrics.items())]]
    if result.categories:
        rows = [build_row(name, summary) for name, summary in result.categories.items()]
        tables.append([[_get_category_title(result), *header], *rows])
    return tables


def _build_comparison_tables(results: Sequence[EvaluationResult]) -> list[TableRows]:
    first, run_names = results[0], _name_runs(results)
    columns = {"Predictions": run_names}
    for metric, title in METRIC_TITLES.items():
        scores = [result.metrics[metric].score if metric in result.metrics else None for result in results]
        if metric == first.primary_metric:
            columns[title] = [result.metrics[metric].score.format_percent() for result in results]
            if first.baseline_path:
                columns["Difference"] = [_format_difference(result.metrics[metric].difference) for result in results]
        elif any(scores):
            columns[title] = list(map(_format_mean, scores))
    tables = [[list(columns), *map(list, zip(*columns.values(), strict=True))]]
    if first.categories:
        rows = [
            [name, f"{summary.question_count:,}", *(_format_mean(result.categories[name].score) for result in results)]
            for name, summary in first.categories.items()
        ]
        tables.append([[_get_category_title(first), "Questions", *run_names], *rows])
    return tables


def _name_runs(results: Sequence[EvaluationResult]) -> list[str]:
    """Return the files' names or, if two are equal, their paths below their common directory."""
    names = [result.predictions_path.name for result in results]
    if len(set(names)) == len(names):
        return names
    paths = [result.predictions_path.absolute() for result in results]
    common_directory = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common_directory).as_posix() for path in paths]


def _get_category_title(result: EvaluationResult) -> str:
    title = "Accuracy" if result.primary_metric == "infoseek" else METRIC_TITLES[result.primary_metric]
    return f"{title} by category"


def _format_mean(interval: Interval | None) -> str:
    return f"{100 * interval.mean:.2f}" if interval else "-"


def _format_difference(interval: Interval | None) -> str:
    return interval.format_percent(signed=True) if interval else "-"


def serialize_result(result: EvaluationResult) -> dict[str, object]:
    """Return `result` as `kbvqa score --json` prints it, with scores from 0 to 1."""
    return {
        "predictions": str(result.predictions_path),
        "paired_by": result.key_name,
        "protocol": result.protocol,
        "field": result.reference_field,
        "stem": result.stem,
        "questions": result.question_count,
        **{name: _serialize_summary(summary) for name, summary in result.metrics.items()},
        "categories": {name: _serialize_summary(summary) for name, summary in result.categories.items()},
        "notes": result.notes,
    }


def _serialize_summary(summary: MetricSummary) -> dict[str, object]:
    comparisons = {"other": summary.baseline_score, "difference": summary.difference}
    return {
        **_serialize_interval(summary.score),
        "questions": summary.question_count,
        **{name: _serialize_interval(interval) for name, interval in comparisons.items() if interval},
    }


def _serialize_interval(interval: Interval) -> dict[str, float]:
    return {"mean": interval.mean, "low": interval.low, "high": interval.high}
