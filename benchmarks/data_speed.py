"""The figures of docs/datasets.md.

python benchmarks/data_speed.py reading --source DIRECTORY    read and validate all of OK-VQA's questions
python benchmarks/data_speed.py memory                        the peak memory of a build, at 200 and 2,000 rows
python benchmarks/data_speed.py build --source DIRECTORY      a build against the processor alone (real models)
"""

import argparse
import json
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from kbvqa_hf.data.batch_runner import BATCH_SIZE
from kbvqa_hf.data.benchmarks import BENCHMARKS, read_benchmark
from kbvqa_hf.data.build import build
from kbvqa_hf.data.coco import find_images
from kbvqa_hf.data.questions import Questions, extract_model_inputs, read_question_image
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.schema import Candidate, Context, QuestionFeatures, Scene


class StubProcessor:
    """Returns contexts of realistic size at no cost, so that only the build's own memory and time are measured."""

    def clear_cache(self) -> None:
        pass

    def provenance(self) -> dict:
        return {}

    def describe(self, images: list, questions: list, choices: list) -> list[Context]:
        embeddings = np.random.default_rng(0).random((len(images), 2, 960), np.float32).tolist()
        candidates = (Candidate("answer", -1 / 3),) * 10
        return [
            Context(question, Scene("word " * 30), QuestionFeatures(candidates, (), (), *pair), image.hash)
            for image, question, pair in zip(images, questions, embeddings, strict=True)
        ]


def measure_reading(source: Path) -> None:
    start, cpu_start, count = time.perf_counter(), time.process_time(), 0
    for split in BENCHMARKS["okvqa"].files:
        rows = read_benchmark("okvqa", source, split)
        find_images(source, [row["image"] for row in rows])
        count += len(list(map(extract_model_inputs, rows)))
    print(f"{count:,} questions: {time.perf_counter() - start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)")


def build_synthetic_rows(count: int) -> str:
    with TemporaryDirectory() as name:
        directory, random = Path(name), np.random.default_rng(0)
        rows = [{"image": f"{index}.jpg", "question": f"What is {index}?"} for index in range(count)]
        for row in rows:  # About the size of COCO's images: 640 x 480 pixels, 180 kB.
            Image.fromarray(random.integers(0, 256, (480, 640, 3), np.uint8)).save(directory / row["image"])
        (directory / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
        cpu_start = time.process_time()
        build(StubProcessor(), directory / "rows.json", directory / "built", progress=False)
        cpu_seconds = time.process_time() - cpu_start
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{count:,} rows: peak {peak_mb:.0f} MB, {1000 * cpu_seconds / count:.1f} ms of CPU per row"


def measure_memory() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        print(*executor.map(build_synthetic_rows, (200, 2000)), sep="\n")


def measure_build_overhead(source: Path, row_count: int) -> None:
    """Time `describe` and `build` on the same rows. Each has its own processor, so they share no cache."""
    from kbvqa_hf import KBVQAProcessor

    def run_describe(processor: KBVQAProcessor, questions: Questions) -> None:
        for batch in batched(questions, BATCH_SIZE, strict=False):
            processor.describe(list(map(read_question_image, batch)), [row.values["question"] for row in batch])

    def run_build(processor: KBVQAProcessor, questions: Questions) -> None:
        with TemporaryDirectory() as directory:
            build(processor, questions, directory, progress=False)

    questions = open_questions("okvqa", source=source, limit=row_count, skip_missing=True)
    warmup_questions = open_questions("okvqa", source=source, split="train", limit=2, skip_missing=True)
    seconds = []
    for run in (run_describe, run_build):
        processor = KBVQAProcessor()
        run_describe(processor, warmup_questions)
        start = time.perf_counter()
        run(processor, questions)
        seconds.append((time.perf_counter() - start) / len(questions))
    print(f"Seconds per row: processor {seconds[0]:.3f}, build {seconds[1]:.3f} ({seconds[1] / seconds[0] - 1:+.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["reading", "memory", "build"])
    parser.add_argument("--source", type=Path, help="the directory of the official files")
    parser.add_argument("--rows", type=int, default=64, help="the number of rows for build")
    args = parser.parse_args()
    if args.figure == "memory":
        measure_memory()
    elif args.source is None:
        parser.error(f"{args.figure} needs --source")
    elif args.figure == "reading":
        measure_reading(args.source)
    else:
        measure_build_overhead(args.source, args.rows)
