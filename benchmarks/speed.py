"""kbvqa-hf beside transformers' pipeline on the captioner alone: time, score, peak memory and start-up.

python benchmarks/speed.py                                              32 questions on scikit-image's samples
python benchmarks/speed.py DIRECTORY --question "What is this for?"     your own images
python benchmarks/speed.py okvqa aokvqa --source FILES --skip-missing --limit 16

Each system has its own process. They take turns on each batch, so that a change in the machine's speed affects both,
and no image is cached when a timer starts.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from itertools import batched, cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import psutil
from PIL import Image

from kbvqa_hf.configuration import KBVQAConfig
from kbvqa_hf.data.question_tables import read_questions
from kbvqa_hf.data.questions import read_question_image
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.metrics.protocols import compute_vqa_scores
from kbvqa_hf.utils.text_tables import format_table

BATCH_SIZE = 16
SYSTEMS = ("stock", "medium", "low", "high")
SAMPLE_IMAGES = (
    "astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png", "coins.png",
    "grass.png", "gravel.png", "horse.png", "hubble_deep_field.jpg", "moon.png", "motorcycle_left.png", "page.png",
    "retina.jpg", "rocket.jpg",
)  # fmt: skip
FIRST_ANSWER_CODE = {
    "stock": f"from peers import StockPipeline; StockPipeline({KBVQAConfig.captioner!r})([row])",
    "ours": "from kbvqa_hf import pipeline; pipeline('kb-vqa')(row, effort=sys.argv[2])",
}


@cache
def load_system(is_stock):
    if is_stock:
        from peers import StockPipeline

        return StockPipeline(KBVQAConfig.captioner)
    from kbvqa_hf import pipeline

    return pipeline("kb-vqa", progress=False)


def time_batch(system, rows, clears_cache=True):
    """Return the answers and the seconds. Runs in a worker."""
    model = load_system(system == "stock")
    if system != "stock" and clears_cache:
        model.clear_cache()
    start = time.perf_counter()
    answers = model(rows) if system == "stock" else [results[0]["answer"] for results in model(rows, effort=system)]
    return answers, time.perf_counter() - start


@contextmanager
def watch_memory(process_id, peaks, name):
    """Raise `peaks[name]` to the process's largest resident size during the block, in GB."""
    is_done = threading.Event()

    def poll():
        process = psutil.Process(process_id)
        while not is_done.wait(0.05):
            peaks[name] = max(peaks.get(name, 0), process.memory_info().rss / 1e9)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def compare_throughput(rows, single_count):
    inputs = [{"image": row["image"], "question": row["question"]} for row in rows]
    answers, seconds, peaks = defaultdict(list), defaultdict(float), {}
    with ExitStack() as stack:
        stock_worker, our_worker = (
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(2)
        )

        def run(system, mode, batch, clears_cache=True):
            worker = stock_worker if system == "stock" else our_worker
            with watch_memory(worker.submit(os.getpid).result(), peaks, (system, mode)):
                batch_answers, batch_seconds = worker.submit(time_batch, system, list(batch), clears_cache).result()
            answers[system, mode] += batch_answers
            seconds[system, mode] += batch_seconds

        for system in ("stock", "high"):
            run(system, "warm-up", inputs[-1:])
        for batch in batched(inputs, BATCH_SIZE, strict=False):
            for system in SYSTEMS:
                run(system, "batches", batch)
        for row, next_row in zip(inputs[:single_count], cycle(inputs[1:] or inputs), strict=False):
            for system in ("stock", "low", "medium"):
                run(system, "singly", [row])
            run("medium", "second question", [row | {"question": next_row["question"]}], clears_cache=False)

    table = [["System", "Mode", "Questions", "Seconds each", "Times as fast", "VQA score", "Peak GB"]]
    for (system, mode), run_answers in answers.items():
        if mode == "warm-up":
            continue
        pairs = [
            (answer or "", row["answers"])
            for answer, row in zip(run_answers, rows, strict=False)
            if row.get("answers")
        ]
        score = (
            f"{100 * mean(compute_vqa_scores(*zip(*pairs, strict=True))):.1f}" if pairs and mode == "batches" else ""
        )
        ratio = seconds["stock", "batches" if mode == "batches" else "singly"] / seconds[system, mode]
        figures = [f"{value:.2f}" for value in (seconds[system, mode] / len(run_answers), ratio)]
        table.append([system, mode, str(len(run_answers)), *figures, score, f"{peaks.get((system, mode), 0):.1f}"])
    print(format_table(table), end="\n\n", flush=True)


def time_first_answer(system, row, effort="", **environment):
    """Return the seconds from starting Python to the first answer, and the peak memory in GB."""
    setup = "import sys, time; row = {'image': sys.stdin.buffer.read(), 'question': sys.argv[1]}"
    command = [sys.executable, "-c", f"{setup}; {FIRST_ANSWER_CODE[system]}; print(flush=True); time.sleep(1)"]
    pipes, peaks = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, {}
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, row["question"], effort], cwd=Path(__file__).parent, env=os.environ | environment, **pipes
    ) as child:
        with watch_memory(child.pid, peaks, "peak"):
            child.stdin.write(row["image"])
            child.stdin.close()
            child.stdout.readline()
        seconds = time.perf_counter() - start
    if child.returncode:
        raise RuntimeError(f"The start-up run of {system} failed.")
    return seconds, peaks["peak"]


def compare_startup(row):
    runs = {"stock": time_first_answer("stock", row)}
    with tempfile.TemporaryDirectory() as empty_cache:
        runs["first run, compiling, with the reader"] = time_first_answer(
            "ours", row, "high", HF_ASSETS_CACHE=empty_cache
        )
    runs["later start, without the reader"] = time_first_answer("ours", row, "low")
    runs["later start, with the reader"] = time_first_answer("ours", row, "high")
    runs["stock"] = min(runs["stock"], time_first_answer("stock", row))
    table = [
        [name, f"{seconds:.1f}", f"{seconds / runs['stock'][0]:.2f}", f"{peak:.1f}"]
        for name, (seconds, peak) in runs.items()
    ]
    print(format_table([["To the first answer", "Seconds", "Times as long", "Peak GB"], *table]))


def read_rows(args):
    """Return the rows of all sources, interleaved."""
    if not args.questions:
        questions = [
            row.values["question"]
            for row in read_questions(Path(__file__).parents[1] / "dataset_scripts" / "sample_questions.csv")
        ]
        rows = []
        for name, question in islice(zip(cycle(SAMPLE_IMAGES), cycle(questions)), args.limit):
            Image.open(files("skimage") / "data" / name).convert("RGB").save(file := io.BytesIO(), "JPEG")
            rows.append({"image": file.getvalue(), "question": question})
        return rows
    options = {"source": args.source, "limit": args.limit, "skip_missing": args.skip_missing, "split": args.split}
    sources = [open_questions(name, questions=args.question, with_images=True, **options) for name in args.questions]
    indexed = [
        (index, row.values | {"image": read_question_image(row)})
        for source in sources
        for index, row in enumerate(source)
    ]
    return [row for _, row in sorted(indexed, key=lambda pair: pair[0])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("questions", nargs="*", help="okvqa, aokvqa, tables, or a directory of images with --question")
    add("--question", action="append", default=[], help="ask this of each image of a directory")
    add("--source", help="the benchmarks' official files")
    add("--split")
    add("--skip-missing", action="store_true")
    add("--limit", type=int, default=32, help="questions from each source (%(default)s)")
    add("--few", type=int, default=32, help="how many of them are also asked singly (%(default)s)")
    add("--only", choices=["throughput", "startup"])
    args = parser.parse_args()
    rows = read_rows(args)
    if args.only != "startup":
        compare_throughput(rows, args.few)
    if args.only != "throughput":
        compare_startup(rows[0])


if __name__ == "__main__":
    main()
