"""Scoring of prediction files against references."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, Any

from kbvqa_hf.data.prediction_files import read_record
from kbvqa_hf.data.sources import SourceLike
from kbvqa_hf.evaluation.aggregation import MetricSummary, summarize_categories, summarize_infoseek, summarize_mean
from kbvqa_hf.evaluation.alignment import Pairing, format_question_count, pair_predictions, select_questions
from kbvqa_hf.evaluation.predictions import Prediction, Predictions, read_predictions, resolve_choice
from kbvqa_hf.evaluation.references import Reference, References, read_references
from kbvqa_hf.metrics.infoseek_protocol import score_infoseek_answer
from kbvqa_hf.metrics.protocols import MATCHES_FOR_FULL_SCORE, PROTOCOLS, count_matches

if TYPE_CHECKING:
    from kbvqa_hf.metrics.judge import Judge

PROTOCOL_SUMMARIES = {name: protocol.summary for name, protocol in PROTOCOLS.items()} | {
    "infoseek": "exact match or numeric range; harmonic mean of the splits"
}
BENCHMARK_REFERENCE_COUNT = 10
"""The number of references that each question has in VQAv2, TextVQA, VizWiz, OK-VQA and A-OKVQA."""


@dataclass(frozen=True, slots=True)
class ScoredAnswer:
    reference: Reference
    prediction: Prediction
    score: float


@dataclass(frozen=True)
class EvaluationResult:
    predictions_path: Path
    prediction_field: str
    key_name: str
    """The columns by which the predictions were paired with the references, or "position"."""
    baseline_path: Path | None
    references: References
    reference_field: str
    protocol: str
    stem: bool
    question_count: int
    metrics: dict[str, MetricSummary]
    """The metrics that apply, under the keys of `summary.METRIC_TITLES`. The first is the primary metric."""
    categories: dict[str, MetricSummary]
    """The primary metric by category."""
    answers: list[ScoredAnswer]
    """Each question's score in the primary metric, then the unanswerable questions."""
    scores: dict[str, dict[str, float]]
    """For each of `metrics`, the scores by `question_id`."""
    notes: list[str]
    """What was excluded or counted as wrong."""

    @property
    def primary_metric(self) -> str:
        return next(iter(self.metrics))


@dataclass
class _Run:
    """One prediction file, with its scores so far."""

    pairing: Pairing
    predictions: dict[str, Prediction]
    is_stemmed: bool
    """Whether `kbvqa predict` stemmed the answers, as it does in OK-VQA's submission format."""
    scores: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.pairing.predictions.path


@dataclass(frozen=True)
class _Selection:
    """The questions that every run is scored on."""

    paired: list[Reference]
    direct: list[Reference]
    multiple_choice: list[Reference]
    unanswerable: list[Reference]


def score_predictions(
    predictions: str | Path, references: SourceLike, protocol: str | None = None, **options: Any
) -> EvaluationResult:
    """Score one prediction file. The arguments, `options` and errors are those of `compare_predictions`."""
    return compare_predictions([predictions], references, protocol, **options)[0]


def compare_predictions(
    predictions: Sequence[str | Path],
    references: SourceLike,
    protocol: str | None = None,
    *,
    split: str | None = None,
    config: str | None = None,
    against: str | Path | None = None,
    subset: bool = False,
    stem: bool = False,
    unanswerable: bool = False,
    judge: Judge | None = None,
) -> list[EvaluationResult]:
    """Score prediction files on the same questions, as `kbvqa score` does.

    Args:
        predictions: The prediction files.
        references: Any source of questions that has answers.
        protocol: A key of `PROTOCOL_SUMMARIES`. By default it is "infoseek" for InfoSeek, "standard" for the other
            benchmarks and "strict" for any other table.
        split: The split of `references`.
        config: The config of `references`, if it is a Hub dataset.
        against: A baseline prediction file, for paired differences.
        subset: Whether to score only the questions that have references and a prediction in every file.
        stem: Whether to stem the predictions and use OK-VQA's stemmed references.
        unanswerable: Whether the correct answer to a question without references is none. That is also assumed if a
            file has abstentions and `subset` is False.
        judge: A language model that also rates the answers.

    Returns:
        A result for each of `predictions`, then one for `against` if it is not among them.

    Raises:
        ValueError: If a file is malformed, or the predictions and the references do not cover the same questions.
    """
    if protocol is not None and protocol not in PROTOCOL_SUMMARIES:
        raise ValueError(f"There is no protocol {protocol!r}. Choose from {', '.join(PROTOCOL_SUMMARIES)}.")
    paths = list(dict.fromkeys(Path(path).expanduser() for path in (*predictions, against) if path))
    files = list(map(read_predictions, paths))
    source = read_references(references, split, config, {column for file in files for column in file.keys.cells})
    protocol = protocol or _select_default_protocol(source)
    runs = [_create_run(file, source) for file in files]
    selection = _select_questions(source, runs, protocol, subset, unanswerable)

    use_stems, stemming_notes = _plan_stemming(source, runs, selection.direct, protocol, stem)
    notes = [*_iter_selection_notes(source, selection, protocol, subset), *stemming_notes]
    has_abstentions = bool(selection.unanswerable) or any(run.pairing.predictions.has_abstentions for run in runs)
    stem_others = use_stems and (stem or any(run.is_stemmed for run in runs))
    for run in runs:
        if selection.direct:
            _score_direct_answers(run, selection.direct, protocol, use_stems, stem_others and not run.is_stemmed)
        if selection.multiple_choice:
            run.scores["multiple_choice"] = {
                row.question_id: float(run.predictions[row.question_id].choice == row.correct_choice)
                for row in selection.multiple_choice
            }
        if selection.direct and has_abstentions:
            _score_abstentions(run, selection.unanswerable)
        notes += _iter_run_notes(run, selection)
    if judge:
        notes.append(_score_with_judge(judge, runs, selection.direct))

    reference_field = source.stemmed_field if use_stems else source.answers_field
    if protocol == "infoseek":
        reference_field = "answer_eval"
    baseline = runs[paths.index(Path(against).expanduser())] if against else None
    results = []
    for run in runs:
        baseline_scores = baseline.scores if baseline and (baseline is not run or len(runs) == 1) else {}
        primary_metric, primary_scores = next(iter(run.scores.items()))
        answer_scores = primary_scores | run.scores.get("abstention_accuracy", {})
        results.append(
            EvaluationResult(
                predictions_path=run.path,
                prediction_field=_get_prediction_field(run, selection),
                key_name=run.pairing.key_name,
                baseline_path=baseline.path if baseline else None,
                references=source,
                reference_field=reference_field if selection.direct else "choices",
                protocol=protocol,
                stem=stem_others and not run.is_stemmed,
                question_count=len(set().union(*run.scores.values())),
                metrics={
                    name: summarize_infoseek(scores, baseline_scores.get(name), source)
                    if name == "infoseek"
                    else summarize_mean(scores, baseline_scores.get(name))
                    for name, scores in run.scores.items()
                },
                categories=summarize_categories(primary_scores, baseline_scores.get(primary_metric), source),
                answers=[
                    ScoredAnswer(source.by_id[question_id], run.predictions[question_id], score)
                    for question_id, score in answer_scores.items()
                ],
                scores=run.scores,
                notes=notes,
            )
        )
    return results


def _select_default_protocol(references: References) -> str:
    questions = references.by_id.values()
    if all(question.infoseek for question in questions):
        return "infoseek"
    return select_vqa_protocol(bool(references.source.benchmark), [len(question.answers) for question in questions])


def select_vqa_protocol(is_benchmark: bool, reference_counts: Sequence[int]) -> str:
    """Return the benchmarks' protocol for questions that are or resemble one, and "strict" for a user's own."""
    return "standard" if is_benchmark or median_high(reference_counts) >= BENCHMARK_REFERENCE_COUNT else "strict"


def _create_run(predictions: Predictions, references: References) -> _Run:
    path = predictions.path
    is_same_file = references.source.path is not None and path.samefile(references.source.path)
    if is_same_file and predictions.columns.get("answer") == references.answers_field:
        raise ValueError(f"{path}: the column {references.answers_field!r} would be scored against itself.")
    pairing = pair_predictions(references, predictions)
    resolved_predictions = {
        question_id: resolve_choice(prediction, references.by_id[question_id])
        for question_id, prediction in pairing.by_id.items()
    }
    return _Run(pairing, resolved_predictions, is_stemmed=(read_record(path) or {}).get("format") == "okvqa")


def _select_questions(
    references: References, runs: Sequence[_Run], protocol: str, subset: bool, unanswerable: bool
) -> _Selection:
    files = [run.pairing.predictions for run in runs]
    omits_difficult = protocol in PROTOCOLS and PROTOCOLS[protocol].omits_difficult
    paired = select_questions(
        references,
        [run.pairing for run in runs],
        subset=subset,
        unanswerable=unanswerable or (not subset and any(file.has_abstentions for file in files)),
        optional_difficult=omits_difficult and not all("multiple_choice" in file.columns for file in files),
    )
    has_answers = all("answer" in file.columns for file in files)
    if protocol == "infoseek":
        direct = [row for row in paired if row.is_labeled]
        if invalid_row := next((row for row in direct if not row.infoseek), None):
            raise ValueError(
                f"`protocol=infoseek` needs InfoSeek's answer_eval and data_split columns, which question "
                f"{invalid_row.question_id!r} of {references.name} lacks."
            )
    else:
        direct = [row for row in paired if row.answers and not (omits_difficult and row.difficult)]
    multiple_choice = [
        row
        for row in paired
        if row.correct_choice is not None and all(run.predictions[row.question_id].choice is not None for run in runs)
    ]
    if not (has_answers and direct):
        if not multiple_choice:
            raise ValueError(f"The predictions and {references.name} share no direct answers or choices to score.")
        return _Selection(paired, [], multiple_choice, [])
    return _Selection(paired, direct, multiple_choice, [row for row in paired if not row.is_labeled])


def _get_prediction_field(run: _Run, selection: _Selection) -> str:
    columns = run.pairing.predictions.columns
    return columns["answer" if selection.direct or "multiple_choice" not in columns else "multiple_choice"]


def _plan_stemming(
    references: References, runs: Sequence[_Run], questions: Sequence[Reference], protocol: str, stem: bool
) -> tuple[bool, list[str]]:
    """Return whether to use the stemmed references, and any note about that."""
    has_stems = bool(questions) and all(question.stemmed_answers for question in questions)
    if stem and not has_stems:
        raise ValueError(
            f"`stem=True` needs OK-VQA's stemmed references, which {references.name} lacks. Try `protocol=lenient`."
        )
    if stemmed_run := next((run for run in runs if run.is_stemmed), None):
        effect = (
            "so the stemmed references are used" if has_stems else "but the references are not, which costs points"
        )
        return has_stems, [f"{stemmed_run.path.name} was stemmed when it was written, {effect}."]
    if has_stems and not stem and protocol in PROTOCOLS and PROTOCOLS[protocol].expects_stemmed_references:
        return True, ['These references are stemmed, so "racing" does not match "race". --stem stems the predictions.']
    return stem, []


def _score_direct_answers(
    run: _Run, questions: Sequence[Reference], protocol: str, use_stems: bool, stem: bool
) -> None:
    answers = {question.question_id: run.predictions[question.question_id].answer for question in questions}
    if protocol == "infoseek":
        run.scores["infoseek"] = {
            question.question_id: score_infoseek_answer(answers[question.question_id], question.infoseek)
            for question in questions
            if question.infoseek
        }
        return
    references = [question.stemmed_answers if use_stems else question.answers for question in questions]
    match_counts = count_matches(list(answers.values()), references, protocol, stem)
    scores = map(PROTOCOLS[protocol].compute_score, match_counts, map(len, references), strict=True)
    run.scores["vqa_score"] = dict(zip(answers, scores, strict=True))
    run.scores["exact_match"] = dict(zip(answers, (float(count > 0) for count in match_counts), strict=True))


def _score_abstentions(run: _Run, unanswerable: Sequence[Reference]) -> None:
    """Add precision and coverage, also of the cited answers. Any answer to an `unanswerable` question is wrong."""
    unanswerable_ids = [question.question_id for question in unanswerable]
    scores = next(iter(run.scores.values())) | dict.fromkeys(unanswerable_ids, 0.0)
    answered_ids = [question_id for question_id in scores if run.predictions[question_id].is_answered]
    groups = {"": answered_ids}
    if "citation" in run.pairing.predictions.columns:
        groups["cited_"] = [question_id for question_id in answered_ids if run.predictions[question_id].is_cited]
    for prefix, question_ids in groups.items():
        if question_ids:
            run.scores[f"{prefix}precision"] = {question_id: scores[question_id] for question_id in question_ids}
        run.scores[f"{prefix}coverage"] = dict.fromkeys(scores, 0.0) | dict.fromkeys(question_ids, 1.0)
    if unanswerable_ids:
        predictions = {question_id: run.predictions[question_id] for question_id in unanswerable_ids}
        run.scores["abstention_accuracy"] = {
            question_id: float(not prediction.is_answered and not prediction.has_failed)
            for question_id, prediction in predictions.items()
        }


def _score_with_judge(judge: Judge, runs: Sequence[_Run], questions: Sequence[Reference]) -> str:
    """Add the judge's scores on the questions where every run's rating is parsable, and return a note."""
    texts = [question.question or runs[0].predictions[question.question_id].question for question in questions]
    if not questions or not all(texts):
        raise ValueError("The judge needs direct answers, and references that have each question's text.")
    question_ids = [question.question_id for question in questions]
    references = [question.answers for question in questions]
    scores_by_run = [
        judge.score_answers(
            [run.predictions[question_id].answer or "" for question_id in question_ids], references, texts
        )
        for run in runs
    ]
    indices = [index for index, scores in enumerate(zip(*scores_by_run, strict=True)) if None not in scores]
    for run, scores in zip(runs, scores_by_run, strict=True):
        if indices:
            run.scores["judge"] = {question_ids[index]: scores[index] or 0.0 for index in indices}
            run.scores["judge_exact_match"] = {question_ids[index]: float(bool(scores[index])) for index in indices}
    return f"Judged by {judge.model.name}. Excluded for an unparsable rating: {len(questions) - len(indices):,}."


def _iter_selection_notes(references: References, selection: _Selection, protocol: str, subset: bool) -> Iterator[str]:
    if subset:
        total = format_question_count(len(references.by_id))
        yield f"A subset, as requested: {len(selection.paired):,} of the references' {total}."
    if selection.unanswerable:
        yield (
            f"No references, so the correct answer is none: {format_question_count(len(selection.unanswerable))}. "
            "They count only toward precision, coverage and correct abstentions."
        )
    if protocol == "infoseek":
        if len(splits := {row.infoseek.split for row in selection.direct if row.infoseek}) == 1:
            yield f"All questions are in one split, so the score is the accuracy on {splits.pop()}."
        return
    if selection.direct and PROTOCOLS[protocol].omits_difficult:
        count = sum(row.difficult for row in (selection.paired if subset else references.by_id.values()))
        yield f"Excluded from the VQA score as difficult: {format_question_count(count)}."
    sizes = [len(row.answers) for row in selection.direct]
    if count := sum(PROTOCOLS[protocol].compute_score(size, size) < 1 for size in sizes):
        yield f"Too few references for a full score under {protocol}: {format_question_count(count)}. Use strict."
    are_distinct = all(len(set(row.answers)) == len(row.answers) for row in selection.direct)
    if are_distinct and max(sizes, default=0) >= MATCHES_FOR_FULL_SCORE:
        yield "With three or more references, one match scores a third. If they are alternatives, use exact match."


def _iter_run_notes(run: _Run, selection: _Selection) -> Iterator[str]:
    name = run.path.name
    if unscored_count := len(run.pairing.predictions.rows) - len(selection.paired):
        yield f"Predictions in {name} that are not scored: {unscored_count:,}."
    predictions = [run.predictions[row.question_id] for row in (*selection.direct, *selection.unanswerable)]
    if empty_predictions := [prediction for prediction in predictions if not prediction.is_answered]:
        failed_count = sum(prediction.has_failed for prediction in empty_predictions)
        failures = f" ({failed_count:,} failed)" if failed_count else ""
        yield f"Empty answers in {name}: {len(empty_predictions):,}{failures}."
    if count := sum(run.predictions[row.question_id].choice not in row.choices for row in selection.multiple_choice):
        yield f"Wrong in {name}, as the prediction is not one of the choices: {format_question_count(count)}."
