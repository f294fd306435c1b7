"""An ablation's output directory, and the time that each build and prediction file in it took."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kbvqa_hf.data.batch_runner import BATCH_SIZE, RunSummary, validate_batch_size
from kbvqa_hf.utils.files import write_atomic

TIMINGS_NAME = "seconds_a_question.json"
"""This file also marks a directory as an ablation's."""


@dataclass
class AblationDirectory:
    path: Path
    batch_size: int = BATCH_SIZE
    progress: bool = True
    overwrite: bool = False
    failed_row_count: int = field(default=0, init=False)

    def validate(self) -> None:
        validate_batch_size(self.batch_size)
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file, and an ablation needs a directory.")
        is_unrelated = not (self.path / TIMINGS_NAME).is_file() and not self.overwrite
        if is_unrelated and (existing_path := next(self.path.glob("[!.]*"), None)):
            raise FileExistsError(
                f"{self.path} holds {existing_path.name}, and no ablation. Choose an empty directory, or pass "
                "`overwrite=True` to write among its files."
            )

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / TIMINGS_NAME).is_file():
            write_atomic(self.path / TIMINGS_NAME, b"{}\n")

    def run_timed(self, output_path: Path, run: Callable[..., RunSummary]) -> None:
        """Call `build` or `predict`, and record its seconds per row. Reused rows do not count."""
        start = time.perf_counter()
        summary = run(batch_size=self.batch_size, progress=self.progress)
        self.failed_row_count += len(summary.errors)
        if (computed_count := summary.rows - summary.reused - len(summary.errors)) > 0:
            timings = self._read_timings()
            timings[self.get_relative_name(output_path)] = (time.perf_counter() - start) / computed_count
            write_atomic(self.path / TIMINGS_NAME, (json.dumps(timings, indent=2) + "\n").encode())

    def get_seconds_per_row(self, output_path: Path) -> float | None:
        return self._read_timings().get(self.get_relative_name(output_path))

    def get_relative_name(self, output_path: Path) -> str:
        return output_path.relative_to(self.path).as_posix()

    def log(self, message: str) -> None:
        if self.progress:
            print(message, file=sys.stderr)

    def _read_timings(self) -> dict[str, float]:
        return json.loads((self.path / TIMINGS_NAME).read_bytes())
