"""Fitting the calibration of `score` on labeled questions, and cross-validating the fit."""

import json
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.utils import PROCESSOR_NAME

from kbvqa_hf.configuration import SETTING_NAMES
from kbvqa_hf.data.batch_runner import BATCH_SIZE
from kbvqa_hf.data.output_files import OutputFiles
from kbvqa_hf.data.prediction_files import read_answered_keys
from kbvqa_hf.data.questions import Questions, get_stored_image_hash
from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.evaluation import plots
from kbvqa_hf.evaluation.references import parse_reference
from kbvqa_hf.evaluation.scoring import select_vqa_protocol
from kbvqa_hf.experiments.predict import predict, validate_search_column
from kbvqa_hf.metrics.protocols import compute_vqa_scores
from kbvqa_hf.modeling.calibration import HIGH_EFFORT_KEYS, fit_coefficients, predict_probability
from kbvqa_hf.processing.stored_settings import load_stored_settings
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.files import guard_overwrite
from kbvqa_hf.utils.imports import import_optional

if TYPE_CHECKING:
    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline

FOLD_COUNT = 5
MIN_LABELED_QUESTIONS = 20
WORK_DIRECTORY = ".calibrating"
VISION_ROUTE = "vision"
PLOTS = {"calibration.svg": plots.plot_calibration, "coverage.svg": plots.plot_coverage}
OUTPUT_NAMES = (PROCESSOR_NAME, *PLOTS)

type Coefficients = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Sample:
    route: str
    features: Sequence[float]
    """The `signals` of the answer's evidence."""
    target: float
    """The answer's accuracy, from 0 to 1."""
    fold: int
    """The same for all questions about one image."""
    is_multiple_choice: bool = False


@dataclass(frozen=True)
class CalibrationResult:
    coefficients: Coefficients
    samples: Sequence[Sample]
    initial_scores: Sequence[float]
    cross_fitted_scores: Sequence[float]
    """Each sample's score under a fit that excluded its fold."""

    def select_scores(self, multiple_choice: bool) -> tuple[list[float], list[float], list[float]]:
        """Return the initial scores, cross-fitted scores and targets of the direct or the multiple-choice answers."""
        indices = [index for index, sample in enumerate(self.samples) if sample.is_multiple_choice == multiple_choice]
        return (
            [self.initial_scores[index] for index in indices],
            [self.cross_fitted_scores[index] for index in indices],
            [self.samples[index].target for index in indices],
        )

    def __str__(self) -> str:
        lines = []
        for name, multiple_choice in (("direct answers", False), ("choices", True)):
            *score_lists, targets = self.select_scores(multiple_choice)
            if targets:
                before, after = (plots.compute_calibration_error(scores, targets) for scores in score_lists)
                lines.append(
                    f"{len(targets):,} {name}: calibration error {before:.3f} before, {after:.3f} cross-fitted"
                )
        return "\n".join(lines)


def calibrate(
    vqa: KBVQAPipeline,
    sources: Sequence[Questions],
    output_directory: str | Path,
    *,
    search_column: str | None = None,
    overwrite: bool = False,
    batch_size: int = BATCH_SIZE,
    progress: bool = True,
) -> CalibrationResult:
    """Fit the calibration of `vqa`, and write its settings with the fit and two plots.

    Args:
        vqa: The pipeline, with the options that it will answer with.
        sources: Labeled questions from `open_questions`. They are pooled.
        output_directory: Any directory, such as the checkpoint's own.
        search_column: As for `predict`.
        overwrite: Whether to replace other settings, unrelated plots, or a fit on questions that this run lacks.
        batch_size: As for `predict`.
        progress: Whether to show a progress bar.

    Raises:
        OverwriteError: If existing data would be lost and `overwrite` is False. Nothing is changed.
        ValueError: If there are too few labeled questions, or the reader gives no scores.
    """
    directory = Path(output_directory).expanduser()
    settings = json.loads(vqa.processor.to_json_string()) | {"calibrated_for": vqa.processor.calibrated_for}
    validate_calibration_inputs(sources, directory, settings, search_column=search_column, overwrite=overwrite)
    if not vqa.returns_scores:
        raise ValueError("This reader gives no probabilities, so its answers have no score to calibrate.")

    def collect_samples(name: str, **changes: Any) -> tuple[list[Sample], list[RowKey]]:
        samples: list[Sample] = []
        row_keys = []
        for index, questions in enumerate(sources):
            path = directory / WORK_DIRECTORY / f"{name}-{index}.jsonl"
            predict(
                vqa.replace(min_score=None, explain=False, **changes),
                questions,
                path,
                evidence=True,
                search_column=search_column,
                overwrite=True,
                batch_size=batch_size,
                progress=progress,
            )
            samples += read_samples(questions, path)
            row_keys += read_answered_keys(path)
        return samples, row_keys

    samples, row_keys = collect_samples("answers")
    vision_only_samples: list[Sample] = []
    if any(sample.route == VISION_ROUTE for sample in samples):
        # Only confident answers take this route, except at low effort, where its scores must also hold.
        vision_only_samples, _ = collect_samples("vision-only", effort="low", knowledge=None)
    coefficients = vqa.get_calibration()
    if vqa.options.effort == "high":
        samples = [replace(sample, route=HIGH_EFFORT_KEYS.get(sample.route, sample.route)) for sample in samples]
        coefficients = {key: coefficients[route] for route, key in HIGH_EFFORT_KEYS.items()} | coefficients
    result = cross_fit(samples, coefficients, vision_only_samples)
    guard_overwrite(directory, _find_losses(directory, settings, row_keys), overwrite)
    _, scores, targets = result.select_scores(all(sample.is_multiple_choice for sample in samples))
    contents = {name: plots.render_svg(plot(scores, targets)) for name, plot in PLOTS.items()}
    contents[PROCESSOR_NAME] = vqa.processor.replace(calibration=result.coefficients).to_json_string().encode()
    OutputFiles(directory, "calibrate").write(contents, row_keys)
    shutil.rmtree(directory / WORK_DIRECTORY)
    return result


def validate_calibration_inputs(
    sources: Sequence[Questions],
    output_directory: Path,
    settings: Mapping[str, Any],
    *,
    search_column: str | None = None,
    overwrite: bool = False,
) -> None:
    """Raise the errors of `calibrate` that need no model. `settings` are those of the pipeline that are known."""
    import_optional("matplotlib", "plots")
    labeled_count = 0
    for questions in sources:
        validate_search_column(questions, search_column)
        for question in questions:
            with prefix_errors(f"{questions.name}, {question.location}"):
                reference = parse_reference(question.values)
            labeled_count += bool(reference.answers or reference.correct_choice)
    if labeled_count < MIN_LABELED_QUESTIONS:
        raise ValueError(
            f"Calibration requires at least {MIN_LABELED_QUESTIONS} questions with `answers` (200 recommended), "
            f"but there are {labeled_count}."
        )
    has_record = OutputFiles(output_directory, "calibrate").record_path.exists()
    row_keys = [key for questions in sources for key in questions.row_keys] if has_record else []
    guard_overwrite(output_directory, _find_losses(output_directory, settings, row_keys), overwrite)


def _find_losses(directory: Path, settings: Mapping[str, Any], row_keys: Sequence[RowKey]) -> list[str]:
    output_files = OutputFiles(directory, "calibrate")
    stored_settings = load_stored_settings(str(directory)) if (directory / PROCESSOR_NAME).exists() else None
    if stored_settings is None:
        return output_files.find_losses(OUTPUT_NAMES, row_keys)
    # A checkpoint's own file may be replaced, if that changes nothing except to add a calibration.
    has_calibration = bool(stored_settings.pop("calibration", None))
    losses = output_files.find_losses(OUTPUT_NAMES, row_keys, replaceable_names=[PROCESSOR_NAME])
    if has_calibration and PROCESSOR_NAME not in output_files.list_unedited_files():
        losses.append(f"the calibration in {PROCESSOR_NAME}, which was fitted on unknown questions")
    stored_reader, reader = stored_settings.get("calibrated_for"), settings.get("calibrated_for")
    if has_calibration and stored_reader and reader and stored_reader != reader:
        losses.append(f"another reader's calibration in {PROCESSOR_NAME}")
    for name in sorted(stored_settings.keys() & settings.keys() & SETTING_NAMES):
        if stored_settings[name] != settings[name]:
            losses.append(f"the setting {name} = {stored_settings[name]!r}")
    return losses


def read_samples(questions: Questions, predictions_path: Path) -> Iterator[Sample]:
    """Yield a sample for each labeled answer in the JSONL file that `predict` wrote for `questions`."""
    reference_counts = [len(parse_reference(question.values).answers) for question in questions]
    protocol = select_vqa_protocol(bool(questions.benchmark), reference_counts)
    with predictions_path.open(encoding="utf-8") as lines:
        for question, row in zip(questions, map(json.loads, lines), strict=True):
            reference = parse_reference(question.values)
            group = question.values.get("photo_name") or get_stored_image_hash(question) or reference.question_id
            fold = zlib.crc32(str(group).encode()) % FOLD_COUNT
            if reference.answers and row["answer"] is not None and (evidence := row["evidence"])["signals"]:
                (target,) = compute_vqa_scores([row["answer"]], [reference.answers], protocol)
                yield Sample(evidence["route"], evidence["signals"], target, fold)
            choice = row.get("multiple_choice")
            if reference.correct_choice and choice and (evidence := row["multiple_choice_evidence"])["signals"]:
                target = float(choice == reference.correct_choice)
                yield Sample(evidence["route"], evidence["signals"], target, fold, is_multiple_choice=True)


def cross_fit(
    samples: Sequence[Sample], initial_coefficients: Coefficients, vision_only_samples: Sequence[Sample] = ()
) -> CalibrationResult:
    """Fit each route that `samples` take, on all of them and without each fold.

    Args:
        samples: The labeled answers.
        initial_coefficients: The prior of each route. A route without one starts at zero.
        vision_only_samples: The same questions, answered by the vision model alone. They fit that route, if given.
    """
    if not samples:
        raise ValueError("No labeled question got an answer with a score.")
    samples_by_route = defaultdict(list)
    for sample in samples:
        samples_by_route[sample.route].append(sample)
    if vision_samples := [sample for sample in vision_only_samples if sample.route == VISION_ROUTE]:
        samples_by_route[VISION_ROUTE] = vision_samples
    priors = {route: (0.0,) * (1 + len(first.features)) for route, (first, *_) in samples_by_route.items()}
    priors |= {route: tuple(values) for route, values in initial_coefficients.items()}

    def fit_routes(excluded_fold: int | None) -> Coefficients:
        coefficients = dict(priors)
        for route, route_samples in samples_by_route.items():
            if included := [sample for sample in route_samples if sample.fold != excluded_fold]:
                features, targets = [sample.features for sample in included], [sample.target for sample in included]
                coefficients[route] = fit_coefficients(features, targets, priors[route])
        return coefficients

    coefficients_by_fold = [fit_routes(fold) for fold in range(FOLD_COUNT)]
    return CalibrationResult(
        fit_routes(None),
        samples,
        [predict_probability(priors[sample.route], sample.features) for sample in samples],
        [predict_probability(coefficients_by_fold[sample.fold][sample.route], sample.features) for sample in samples],
    )
