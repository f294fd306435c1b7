"""An evaluation result as a self-contained HTML page without scripts."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kbvqa_hf.evaluation import plots
from kbvqa_hf.evaluation.predictions import Prediction
from kbvqa_hf.evaluation.report_examples import sample_examples
from kbvqa_hf.evaluation.scoring import EvaluationResult
from kbvqa_hf.evaluation.summary import METRIC_TITLES, build_tables, describe_settings
from kbvqa_hf.utils.files import compute_digest, guard_overwrite, write_atomic
from kbvqa_hf.utils.templates import render_template

MAX_PLOTTED_CATEGORIES = 30
SIGNATURE_PREFIX = b"\n<!-- kbvqa score "


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    svg: bytes | None = None


def write_report(
    result: EvaluationResult, path: str | Path, image_directory: Path | None = None, overwrite: bool = False
) -> None:
    """Write the HTML report of `result`.

    Args:
        result: The result of `score_predictions`.
        path: The output file.
        image_directory: The directory of the references' images, if they are not beside the references.
        overwrite: Whether to replace a file other than an unedited report on the same prediction file.

    Raises:
        ValueError: If `path` does not end in .html.
        OverwriteError: If `path` has other content and `overwrite` is False.
    """
    path = Path(path).expanduser()
    validate_report_path(path, result.predictions_path, result.references.name, overwrite)
    page = render_report(result, image_directory).encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, _sign_page(page, result.predictions_path, result.references.name))


def validate_report_path(path: Path, predictions_path: Path, references_name: str, overwrite: bool) -> None:
    """Raise the errors of `write_report`, so that a caller can do so before scoring."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so {path} must end in .html.")
    if path.exists() and (content := path.read_bytes()):
        is_same_report = content == _sign_page(
            content.rpartition(SIGNATURE_PREFIX)[0], predictions_path, references_name
        )
        loss = f"its content, which is not an unedited report on {predictions_path.name} and {references_name}"
        guard_overwrite(path, [] if is_same_report else [loss], overwrite)


def _sign_page(page: bytes, predictions_path: Path, references_name: str) -> bytes:
    """Append a digest of the page and its inputs' paths, by which a later run recognizes its own output."""
    inputs = [Path(path).expanduser().resolve() for path in (predictions_path, references_name)]
    return page + SIGNATURE_PREFIX + f"{compute_digest([page, *inputs])} -->\n".encode()


def render_report(result: EvaluationResult, image_directory: Path | None = None) -> str:
    """Return the HTML report of `result`. The arguments are those of `write_report`."""
    if image_directory and not image_directory.is_dir():
        raise FileNotFoundError(f"`image_directory={image_directory}` is not a directory.")
    correct_examples, wrong_examples = sample_examples(result, image_directory)
    return render_template(
        "score_report.html",
        name=result.predictions_path.name,
        settings=describe_settings([result]),
        notes=result.notes,
        tables=build_tables(result),
        panels=list(_iter_panels(result)),
        groups={"Correct answers": correct_examples, "Wrong answers": wrong_examples},
        encode_base64=lambda data: b64encode(data).decode(),
    )


def _iter_panels(result: EvaluationResult) -> Iterator[Panel]:
    label = "Accuracy" if result.primary_metric == "infoseek" else METRIC_TITLES[result.primary_metric]
    if result.categories:
        largest = sorted(result.categories.items(), key=lambda item: -item[1].question_count)[:MAX_PLOTTED_CATEGORIES]
        intervals = {name: summary.score for name, summary in sorted(largest, key=lambda item: -item[1].score.mean)}
        caption = f"The {MAX_PLOTTED_CATEGORIES} largest." if len(intervals) < len(result.categories) else ""
        yield Panel("Score by category", caption, plots.render_svg(plots.plot_intervals(intervals, label)))

    title = "Score against prompt length"
    token_counts, scores = _pair_with_scores(result, lambda prediction: prediction.prompt_tokens)
    if scores:
        caption = f"{len(scores):,} answers, in bins of about equal size."
        yield Panel(title, caption, plots.render_svg(plots.plot_prompt_length(token_counts, scores, label)))
    else:
        yield Panel(title, "Needs the prompt_tokens column that kbvqa predict writes.")

    # `score` is the confidence of the direct answer, so it does not apply to a choice or to a null answer.
    confidences, scores = _pair_with_scores(result, lambda row: None if row.answer is None else row.score)
    if result.primary_metric != "multiple_choice" and scores and 0 <= min(confidences) <= max(confidences) <= 1:
        error = plots.compute_calibration_error(confidences, scores)
        caption = f"{len(scores):,} answers. Expected calibration error: {100 * error:.1f} points."
        yield Panel("Calibration", caption, plots.render_svg(plots.plot_calibration(confidences, scores, label)))
    else:
        yield Panel("Calibration", "Needs a score column, from 0 to 1, as kbvqa predict writes.")


def _pair_with_scores(
    result: EvaluationResult, get_value: Callable[[Prediction], float | None]
) -> tuple[list[float], list[float]]:
    """Return the values of the predictions that have one, and those predictions' scores."""
    pairs = [(value, answer.score) for answer in result.answers if (value := get_value(answer.prediction)) is not None]
    return [value for value, _ in pairs], [score for _, score in pairs]
