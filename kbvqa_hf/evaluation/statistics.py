"""A dataset's statistics as text and plots."""

import textwrap
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from kbvqa_hf.data.output_files import OutputFiles
from kbvqa_hf.data.statistics import Statistics, compute_statistics
from kbvqa_hf.evaluation.plots import PRIMARY_COLOR, create_axes, get_figure, render_svg
from kbvqa_hf.utils.files import guard_overwrite
from kbvqa_hf.utils.text_tables import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "LABELS",
    "TITLES",
    "Statistics",
    "compute_statistics",
    "format_statistics",
    "plot_statistics",
    "save_plots",
]

MAX_RANKED_VALUES = 15
MAX_LABEL_LENGTH = 47
LABELS = {
    "questions": "Questions",
    "photos": "Images",
    "distinct_questions": "Distinct questions",
    "words_per_question": "Words per question",
    "answered": "Questions with answers",
    "distinct_answers": "Distinct answers",
    "words_per_answer": "Words per answer",
    "unanimous": "Unanimous, unnormalized",
    "unanimous_stemmed": "Unanimous, stemmed",
    "unanimous_official": "Unanimous in the official stems",
    "words_per_caption": "Words per caption",
    "objects_per_question": "Objects per question",
    "candidates_per_question": "Candidates per question",
    "answer_proposed": "Questions with an answer among the candidates",
}
"""The label of each key of `Statistics.figures`."""
TITLES = {
    "splits": "Split",
    "categories": "Category",
    "question_words": "Question word",
    "answers": "Most frequent answer",
    "objects": "Detected object",
}
"""The title of each key of `Statistics.counts`."""


def format_statistics(statistics: Statistics) -> str:
    """Return the figures and the most frequent values of each ranking as text tables."""
    figures = statistics.figures.items()
    tables = [[(LABELS[name], f"{value:,}" if isinstance(value, int) else f"{value:.1f}") for name, value in figures]]
    for name, counts in statistics.counts.items():
        top_counts = islice(counts.items(), MAX_RANKED_VALUES)
        rows = [(label[:MAX_LABEL_LENGTH], f"{count:,}") for label, count in top_counts]
        tables.append([(TITLES[name], "Questions"), *rows])
    return "\n\n".join(map(format_table, tables))


def plot_statistics(statistics: Statistics) -> dict[str, Figure]:
    """Return a bar chart for each ranking except that of the splits."""
    figures = {}
    for name, counts in statistics.counts.items():
        if name == "splits":
            continue
        top_counts = dict(islice(counts.items(), MAX_RANKED_VALUES))
        positions = range(len(top_counts))
        axes = create_axes("Questions", TITLES[name], height=1.1 + 0.36 * len(top_counts))
        bars = axes.barh(positions, list(top_counts.values()), color=PRIMARY_COLOR, alpha=0.75)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        labels = [textwrap.fill(label, 26, max_lines=2, placeholder="...") for label in top_counts]
        axes.set_yticks(positions, labels, parse_math=False)
        axes.set(ylim=(len(top_counts) - 0.4, -0.6), xlim=(0, 1.12 * max(top_counts.values())))
        axes.locator_params(axis="x", integer=True)
        figures[name] = get_figure(axes)
    return figures


def save_plots(statistics: Statistics, directory: Path, overwrite: bool = False) -> list[Path]:
    """Write the charts of `plot_statistics` to `directory` as SVG files, and return their paths.

    Raises:
        OverwriteError: If an unrelated or edited file, or the plot of other questions, would be replaced and
            `overwrite` is False.
    """
    output_files = OutputFiles(directory, "describe")
    contents = {f"{name}.svg": render_svg(figure) for name, figure in plot_statistics(statistics).items()}
    guard_overwrite(directory, output_files.find_losses(contents, statistics.row_keys), overwrite)
    output_files.write(contents, statistics.row_keys)
    return [directory / name for name in contents]
