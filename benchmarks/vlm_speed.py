"""The generic VLM path at low effort, beside transformers' `image-text-to-text` pipeline on the same inputs.

python benchmarks/vlm_speed.py                                  16 questions on scikit-image's samples
python benchmarks/vlm_speed.py okvqa aokvqa --source FILES --skip-missing --limit 16
python benchmarks/vlm_speed.py --model Qwen/Qwen3-VL-4B-Instruct

Both share one model and one processor, and take turns. Ours searches for ten candidates, and the stock pipeline
decodes one greedy answer. The second question on an image is the next row's. SmolVLM is forced onto the generic path.
"""

import argparse
import time
from collections import defaultdict
from itertools import pairwise

from peers import StockPipeline
from speed import read_rows

from kbvqa_hf import pipeline
from kbvqa_hf.utils.text_tables import format_table
from kbvqa_hf.vision.generic_vlm import GenericVLM


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("questions", nargs="*", help="okvqa, aokvqa or tables")
    add("--model", default="HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
    add("--source", help="the benchmarks' official files")
    add("--skip-missing", action="store_true")
    add("--limit", type=int, default=16, help="questions from each source (%(default)s)")
    add("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    parser.set_defaults(question=[], split=None)
    args = parser.parse_args()
    get_time = time.process_time if args.cpu_time else time.perf_counter
    rows = [{"image": row["image"], "question": row["question"]} for row in read_rows(args)]
    stock = StockPipeline(args.model)
    captioner = GenericVLM(stock.pipeline.model, stock.pipeline.processor)
    vqa = pipeline("kb-vqa", captioner=captioner, effort="low")
    systems = {"stock": stock, "ours": vqa}

    start = get_time()
    backend = captioner.decoder.backend
    print(f"Selecting {type(backend).__name__} took {get_time() - start:.1f} s, once.")
    for run in systems.values():
        run(rows[-1:])
    seconds = defaultdict(float)
    for row, next_row in pairwise([*rows, rows[0]]):
        vqa.clear_cache()
        for name, question in {"first": row["question"], "second": next_row["question"]}.items():
            for system, run in systems.items():
                start = get_time()
                run([row | {"question": question}])
                seconds[name, system] += (get_time() - start) / len(rows)

    table = [["Question on an image", "Stock, seconds", "Ours, seconds", "Times as long"]]
    for name in ("first", "second"):
        stock_seconds, our_seconds = seconds[name, "stock"], seconds[name, "ours"]
        table.append([name, *(f"{value:.2f}" for value in (stock_seconds, our_seconds, our_seconds / stock_seconds))])
    print(format_table(table))


if __name__ == "__main__":
    main()
