"""A build and a prediction with fake models, as a process that a test can kill or launch with accelerate."""

import os
import signal
import sys
from pathlib import Path

from kbvqa_hf.data.build import build
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.utils.distributed import get_rank_and_world_size
from tests.data.fakes import Pipeline, Processor


def build_and_predict(table, output_directory, before_batch=None):
    processor = Processor(before_batch=before_batch)
    summary = build(processor, table, output_directory / "built", batch_size=2, progress=False)
    predict(Pipeline(), table, output_directory / "answers.csv", batch_size=2, progress=False)
    return summary, processor


def kill_in_third_batch(finished_count, questions):
    if finished_count == 2:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


if __name__ == "__main__":
    table, output_directory = map(Path, sys.argv[1:3])
    _, processor = build_and_predict(table, output_directory, kill_in_third_batch if "--kill" in sys.argv else None)
    rank, _ = get_rank_and_world_size()
    (table.parent / f"process{rank}.txt").write_text(str(len(processor.batches)), encoding="utf-8")
