"""Batch inference: answering many questions, and writing the answers beside them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.data.batch_runner import BATCH_SIZE, BatchRunner, ModelInputs, RowResult, RunSummary, validate_batch_size
from kbvqa_hf.data.batch_store import open_batch_store
from kbvqa_hf.data.image_files import get_image_name
from kbvqa_hf.data.prediction_files import (
    TABLE_FORMATS,
    find_prediction_losses,
    publish_predictions,
    resolve_format,
    write_predictions,
)
from kbvqa_hf.data.questions import Question, Questions, prefix_reserved_columns
from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.data.sources import SourceLike, open_questions
from kbvqa_hf.utils.distributed import get_rank_and_world_size
from kbvqa_hf.utils.files import guard_overwrite
from kbvqa_hf.utils.tables import normalize_column_name

if TYPE_CHECKING:
    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline

SEARCH_COLUMN = "search_text"


def predict(
    vqa: KBVQAPipeline,
    questions: Questions | SourceLike,
    output_path: str | Path,
    *,
    format: str | None = None,
    evidence: bool = False,
    search_column: str | None = None,
    overwrite: bool = False,
    batch_size: int = BATCH_SIZE,
    progress: bool = True,
) -> RunSummary:
    """Write a row for every question, and the models and settings to `<output_path>.run.json`. A run resumes.

    Args:
        vqa: The pipeline.
        questions: The result of `open_questions`, or anything that it accepts, such as a path, Hub id or `Dataset`.
        output_path: The file to write.
        format: "jsonl", "csv", or the submission format "okvqa" or "aokvqa". By default, the suffix decides.
        evidence: Whether to add the `evidence` column.
        search_column: The column of extra text for retrieval. By default `search_text`, if there is one.
        overwrite: Whether to replace a file that is unrelated, was edited, or answers rows that this run does not.
        batch_size: The number of rows that are processed and saved together.
        progress: Whether to show a progress bar.

    Returns:
        The row counts, and a message for each row that failed.

    Raises:
        OverwriteError: If existing answers would be lost and `overwrite` is False. Nothing is changed.
        ValueError: If the questions or arguments are invalid, or every row fails.
    """
    path = Path(output_path).expanduser()
    if not isinstance(questions, Questions):
        questions = open_questions(questions)
    format = validate_prediction_request(
        questions, path, format=format, evidence=evidence, search_column=search_column, overwrite=overwrite
    )
    if vqa.uses_images:
        questions = questions.with_images(required=vqa.requires_images)
    provenance = vqa.provenance()
    is_enabled = {
        "citation": provenance["knowledge"] is not None,
        "explanation": vqa.options.explain,
        "evidence": evidence,
    }
    detail_keys = [key for key, enabled in is_enabled.items() if enabled]
    settings = {"pipeline": provenance, "evidence": evidence, "search_column": search_column}
    # Few-shot selection excludes examples by `image_id`, and may compare a column of embeddings.
    input_columns = ("image_id", provenance["settings"]["shot_vectors"])
    runner = BatchRunner(
        questions,
        partial(_answer_batch, vqa, detail_keys),
        settings,
        batch_size,
        partial(_get_extra_inputs, input_columns, search_column or SEARCH_COLUMN),
        progress,
    )
    if get_rank_and_world_size()[0] > 0:
        return runner.run_worker()
    answered_keys: list[RowKey] = []

    def iter_rows(results: Iterator[RowResult]) -> Iterator[dict[str, Any]]:
        for result in results:
            if not result.error:
                answered_keys.append(result.question.get_key(result.image_hash))
            yield _create_row(result, detail_keys)

    with open_batch_store(path.with_name(f".{path.name}.unfinished"), path) as store:
        staged_path = store.staging_directory / path.name
        with closing(runner.iter_results(store)) as results:
            write_predictions(iter_rows(results), format, staged_path)
        guard_overwrite(path, find_prediction_losses(path, questions, answered_keys), overwrite)
        record = {
            "questions": questions.name,
            "split": questions.split,
            "benchmark": questions.benchmark,
            "described_by": questions.processor_provenance,
            "format": format,
            "rows": runner.summary.rows,
            "errors": runner.summary.errors,
            "batch_size": batch_size,
            **settings,
            "row_keys": [key.serialize() for key in answered_keys],
        }
        publish_predictions(staged_path, path, record)
        if not runner.summary.errors:  # Otherwise a rerun reuses the batches.
            store.clear()
    return runner.summary


def validate_prediction_request(
    questions: Questions,
    output_path: Path,
    *,
    format: str | None = None,
    evidence: bool = False,
    search_column: str | None = None,
    overwrite: bool = False,
    batch_size: int = BATCH_SIZE,
) -> str:
    """Raise the errors of `predict` that need no model, and return the output format."""
    validate_batch_size(batch_size)
    format = resolve_format(output_path, format, questions.benchmark)
    if evidence and format not in TABLE_FORMATS:
        raise ValueError(f"The {format} submission format has no field for `evidence=True`. Write .jsonl or .csv.")
    validate_search_column(questions, search_column)
    if get_rank_and_world_size()[0] == 0 and (not overwrite or output_path.is_dir()):
        guard_overwrite(output_path, find_prediction_losses(output_path, questions), overwrite)
    return format


def validate_search_column(questions: Questions, search_column: str | None) -> None:
    columns = _get_input_columns(next(iter(questions)))
    if search_column is not None and normalize_column_name(search_column) not in map(normalize_column_name, columns):
        raise ValueError(f"`search_column={search_column!r}` is not among the columns: {', '.join(columns)}.")


def _answer_batch(vqa: KBVQAPipeline, detail_keys: Sequence[str], batch: list[ModelInputs]) -> list[dict[str, Any]]:
    """Return each row's direct answer, which never sees the choices, and its multiple-choice answer if it has any."""
    vqa.clear_cache()  # A batch's results must not depend on the batches before it.
    options = {"batch_size": len(batch), "top_k": 1, "progress": False, "return_evidence": "evidence" in detail_keys}
    direct_inputs = [{name: value for name, value in row.items() if name != "choices"} for row in batch]
    outputs = [
        {key: best.get(key) for key in ("answer", "score", "prompt_tokens", *detail_keys)}
        for best, *_ in vqa(direct_inputs, choices=False, return_prompt_tokens=True, **options)
    ]
    if choice_indices := [index for index, row in enumerate(batch) if row["choices"]]:
        choice_predictions = vqa([batch[index] for index in choice_indices], choices=True, **options)
        for index, (best, *_) in zip(choice_indices, choice_predictions, strict=True):
            outputs[index]["multiple_choice"] = best["answer"]
            outputs[index] |= {f"multiple_choice_{key}": best.get(key) for key in ("score", *detail_keys)}
    return outputs


def _get_input_columns(question: Question) -> dict[str, Any]:
    return question.values if question.cells is None else question.cells


def _get_extra_inputs(input_columns: Sequence[str | None], search_column: str, question: Question) -> ModelInputs:
    """Return only the columns that the pipeline uses, so that no reference answer can reach it."""
    inputs = {name: value for name, value in question.values.items() if name in input_columns}
    for name, cell in _get_input_columns(question).items():
        if cell is not None and normalize_column_name(name) == normalize_column_name(search_column):
            inputs[SEARCH_COLUMN] = str(cell)
    return inputs | (question.context or {})


def _create_row(result: RowResult, detail_keys: Sequence[str]) -> dict[str, Any]:
    question = result.question
    columns = ["answer", "score", "prompt_tokens", "error", *detail_keys]
    if "choices" in question.values:
        columns[2:2] = ["multiple_choice", "multiple_choice_score"]
        columns += [f"multiple_choice_{key}" for key in detail_keys]
    inputs = {
        name: _replace_embedded_files(cell)
        for name, cell in _get_input_columns(question).items()
        if normalize_column_name(name) != "questionid"
    }
    outputs = (result.output or {}) | {"error": result.error or None}
    return (
        {"question_id": question.values["question_id"]}
        | prefix_reserved_columns(inputs, [*columns, "multiple_choice"])
        | {name: outputs.get(name) for name in columns}
    )


def _replace_embedded_files(cell: object) -> object:
    """Return `cell` with the bytes of each embedded file replaced by its name, if it has one."""
    if isinstance(cell, list):
        return list(map(_replace_embedded_files, cell))
    if isinstance(cell, Mapping) and "bytes" in cell:
        return get_image_name(cell)
    return None if isinstance(cell, bytes) else cell
