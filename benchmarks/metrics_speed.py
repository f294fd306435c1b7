"""CPU seconds that `vqa_score` takes through `evaluate`, after import and with nothing cached.

python benchmarks/metrics_speed.py DATA_DIRECTORY

DATA_DIRECTORY holds okvqa/ and published/, as for published_scores.py.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from kbvqa_hf import metric_path
from kbvqa_hf.data.benchmarks import read_benchmark
from kbvqa_hf.metrics.protocols import PROTOCOLS


def measure_cpu_seconds(data_directory: Path, protocol: str, sizes: list[int], distinct: bool) -> list[float]:
    import evaluate

    metric = evaluate.load(metric_path("vqa_score"))
    rows = read_benchmark("okvqa", data_directory / "okvqa")
    published = json.loads((data_directory / "published" / "okvqa_val_xenos_llama2_mcan.json").read_bytes())
    answers = {row["question_id"]: row["answer"] for row in published}
    seconds = []
    for size in sizes:
        sample = [rows[index % len(rows)] for index in range(size)]
        predictions, references = [answers[row["question_id"]] for row in sample], [row["answers"] for row in sample]
        if distinct:
            suffixes = [f" {size + index // len(rows)}" for index in range(size)]
            predictions = [answer + suffix for answer, suffix in zip(predictions, suffixes, strict=True)]
            references = [
                [answer + suffix for answer in row] for row, suffix in zip(references, suffixes, strict=True)
            ]
        start = time.process_time()
        metric.compute(predictions=predictions, references=references, protocol=protocol)
        seconds.append(time.process_time() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5_046, 50_000, 500_000], help="question counts")
    parser.add_argument("--protocols", nargs="+", default=list(PROTOCOLS), choices=PROTOCOLS)
    parser.add_argument("--distinct", action="store_true", help="number each repeat's answers, so that none is cached")
    args = parser.parse_args()
    print(f"{'Questions':<10}", *(f"{size:>9,}" for size in args.sizes))
    for protocol in args.protocols:
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:  # No protocol inherits another's caches.
            seconds = executor.submit(
                measure_cpu_seconds, args.data_directory, protocol, args.sizes, args.distinct
            ).result()
        print(f"{protocol:<10}", *(f"{value:>9.2f}" for value in seconds), flush=True)


if __name__ == "__main__":
    main()
