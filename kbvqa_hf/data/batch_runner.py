"""Resumable runs: fixed batches, stored as they finish and distributed among processes.

A batch is stored under a digest of the settings and of its questions and images, so a rerun reuses exactly the
results that are still valid.
"""

import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from kbvqa_hf.data.batch_store import BatchStore
from kbvqa_hf.data.questions import (
    Question,
    Questions,
    extract_model_inputs,
    get_stored_image_hash,
    read_question_image,
)
from kbvqa_hf.utils.distributed import all_gather_json, get_rank_and_world_size
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.images import load_image

logger = logging.getLogger(__name__)

type ModelInputs = dict[str, Any]
"""`question`, `choices`, `image` if the row uses one, and whatever `get_extra_inputs` adds."""

BATCH_SIZE = 16
LOADER_THREADS = 4
PREFETCH_ROWS = 8
"""The rows that are loaded ahead of the current batch."""
LARGE_FILE_BYTES = 4 * 2**20
"""A larger image file is not kept in memory after it is decoded."""
HUGE_FILE_BYTES = 32 * 2**20
"""Larger image files are loaded one at a time."""
MAX_INITIAL_FAILURES = 4
"""If the models reject this many rows before they accept one, the error is not the rows' and the run stops."""


@dataclass(frozen=True)
class RowResult:
    question: Question
    output: Any
    """What `process_batch` returned for the row, or None if there is an `error`."""
    error: str = ""
    image_hash: str = ""
    image_bytes: bytes | None = None
    """The image file, if this process read it and it is small."""


@dataclass
class RunSummary:
    """The outcome of `build` or `predict`. Only the main process counts."""

    rows: int = 0
    reused: int = 0
    """The number of rows that an earlier run had finished."""
    errors: list[str] = field(default_factory=list)
    """A message for each row that failed, starting with its location."""

    def __str__(self) -> str:
        notes = []
        if self.reused:
            notes.append(f"{self.reused:,} from an earlier run")
        if self.errors:
            notes.append(f"{len(self.errors):,} failed")
        total = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        return f"{total} ({', '.join(notes)})" if notes else total


@dataclass
class _LoadedRow:
    question: Question
    inputs: ModelInputs = field(default_factory=dict)
    error: str = ""
    image_hash: str = ""
    image_bytes: bytes | None = None


class _BatchReport(TypedDict):
    """What the processes exchange about a batch."""

    key: str | None
    """None if the batch must not be stored."""
    outputs: list[Any] | None
    """One for each row without an error, or None if the store has them under `key`."""
    errors: list[str]
    image_hashes: list[str]


@dataclass
class BatchRunner:
    """Applies `process_batch` to `questions`. The main process calls `iter_results`, and the others `run_worker`."""

    questions: Questions
    process_batch: Callable[[list[ModelInputs]], list[Any]]
    """Returns JSON for each row. A ValueError is attributed to a row; any other error stops the run."""
    settings: dict[str, Any]
    """Everything besides the inputs that determines the results."""
    batch_size: int = BATCH_SIZE
    get_extra_inputs: Callable[[Question], ModelInputs] = lambda question: {}
    progress: bool = True
    summary: RunSummary = field(default_factory=RunSummary, init=False)
    _has_succeeded: bool = field(default=False, init=False)
    _failure_count: int = field(default=0, init=False)
    _huge_file_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def __post_init__(self) -> None:
        validate_batch_size(self.batch_size)

    def compute_batch_key(self, batch: Sequence[ModelInputs]) -> str:
        """Return the key of `batch` in the store. `image` is a `DecodedImage` or its hash."""
        rows = [row | {"image": getattr(row.get("image"), "hash", row.get("image"))} for row in batch]
        return f"{compute_digest(self.settings)}-{compute_digest(rows)}"

    def run_worker(self) -> RunSummary:
        for _ in self._iter_reports(stored_keys=[]):
            pass
        return self.summary

    def iter_results(self, store: BatchStore) -> Generator[RowResult]:
        """Yield the result of every question, in order."""
        stored_keys = store.list_keys()
        settings_digest = compute_digest(self.settings)
        if any(not key.startswith(settings_digest) for key in stored_keys):
            logger.warning("An unfinished run had other settings or models. Its results are not used.")
        title = " ".join(filter(None, [self.questions.name, self.questions.split]))
        progress_bar = tqdm(desc=title, total=len(self.questions), unit="row", smoothing=0, disable=not self.progress)
        with progress_bar, logging_redirect_tqdm():
            for batch, report in self._iter_reports(stored_keys):
                outputs = report["outputs"]
                if outputs is None:
                    outputs = store.read_batch(str(report["key"]))
                    self.summary.reused += len(outputs)
                    if not progress_bar.disable:  # Reused rows must not count toward the rate.
                        progress_bar.initial += len(batch)
                elif report["key"]:
                    store.write_batch(report["key"], outputs)
                remaining_outputs = iter(outputs)
                for row, error, image_hash in zip(batch, report["errors"], report["image_hashes"], strict=True):
                    self.summary.rows += 1
                    if error:
                        self.record_error(row.question, error)
                    output = None if error else next(remaining_outputs)
                    yield RowResult(row.question, output, error, image_hash, row.image_bytes)
                progress_bar.update(len(batch))
        if self.summary.rows != len(self.questions):
            raise ValueError(f"{self.questions.name} changed during the run. Run the same command again.")
        if len(self.summary.errors) == self.summary.rows:
            raise ValueError(f"Every row failed, so nothing was written. First, {self.summary.errors[0]}")

    def record_error(self, question: Question, error: str) -> None:
        self.summary.errors.append(f"{question.location}: {error}")
        logger.warning(f"{self.questions.name}, {self.summary.errors[-1]}")

    def _iter_reports(self, stored_keys: list[str]) -> Iterator[tuple[list[_LoadedRow], _BatchReport]]:
        """Yield each batch with its report. In each step every process runs one batch, and then all gather."""
        rank, world_size = get_rank_and_world_size()
        plans = all_gather_json([compute_digest([self.settings, self.questions.digest, self.batch_size]), stored_keys])
        if len({digest for digest, _ in plans}) > 1:
            raise ValueError("The processes have different questions, settings or models. Give each the same.")
        reusable_keys = set(plans[0][1])

        def load_local_row(indexed_question: tuple[int, Question]) -> _LoadedRow:
            index, question = indexed_question
            return self._load_row(question) if index // self.batch_size % world_size == rank else _LoadedRow(question)

        with ThreadPoolExecutor(LOADER_THREADS) as executor:
            buffer_size = PREFETCH_ROWS + (world_size - 1) * self.batch_size
            rows = executor.map(load_local_row, enumerate(self.questions), buffersize=buffer_size)
            while any(batches := [list(islice(rows, self.batch_size)) for _ in range(world_size)]):
                reports = all_gather_json(self._run_batch(batches[rank], reusable_keys))
                for row in batches[rank]:  # Frees the decoded images before the next batch is loaded.
                    row.inputs = {}
                yield from zip(batches, reports, strict=True)

    def _load_row(self, question: Question) -> _LoadedRow:
        if question.error:
            return _LoadedRow(question, error=question.error)
        try:
            inputs = extract_model_inputs(question.values) | self.get_extra_inputs(question)
            if not question.uses_image:
                return _LoadedRow(question, inputs, image_hash=get_stored_image_hash(question))
            path = question.image
            is_huge = isinstance(path, Path) and path.is_file() and path.stat().st_size > HUGE_FILE_BYTES
            with self._huge_file_lock if is_huge else nullcontext():
                data = read_question_image(question)
                image = load_image({"bytes": data, "path": question.values.get("photo_name")})
                retained_bytes = data if len(data) <= LARGE_FILE_BYTES else None
                del data
            return _LoadedRow(question, inputs | {"image": image}, image_hash=image.hash, image_bytes=retained_bytes)
        except ValueError as error:
            return _LoadedRow(question, error=str(error))

    def _run_batch(self, rows: list[_LoadedRow], reusable_keys: set[str]) -> _BatchReport:
        batch = [row.inputs for row in rows if not row.error]
        key = self.compute_batch_key(batch) if batch else None
        outputs: list[Any] | None = []
        if key in reusable_keys:
            outputs = None
        elif batch:
            try:
                outputs = self.process_batch(batch)
                self._has_succeeded = True
            except ValueError:
                key, outputs = None, self._retry_rows_individually(rows)  # Not stored, so that a rerun retries it.
        errors, image_hashes = [row.error for row in rows], [row.image_hash for row in rows]
        return {"key": key, "outputs": outputs, "errors": errors, "image_hashes": image_hashes}

    def _retry_rows_individually(self, rows: list[_LoadedRow]) -> list[Any]:
        """Return the outputs of the rows that succeed alone, and set `error` on the others."""
        outputs, errors = [], []
        for row in rows:
            try:
                if not row.error:
                    outputs += self.process_batch([row.inputs])
            except ValueError as error:
                errors.append(error)
                row.error = str(error) or repr(error)
        self._has_succeeded |= bool(outputs)
        self._failure_count += len(errors)
        if errors and not self._has_succeeded and self._failure_count >= MAX_INITIAL_FAILURES:
            raise errors[0]
        return outputs


def validate_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError(f"`batch_size=` must be at least 1, not {batch_size}.")
