"""The default models' architectures on a GPU, with random weights, beside the stock pipeline at its best batch size.

python benchmarks/gpu_speed.py

Only the configs, tokenizers and processors are downloaded. Random models never stop by themselves and are never
confident, so both systems are limited to `ANSWER_TOKENS`, and the default effort runs the reader on every question.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from peers import StockPipeline
from PIL import Image

from kbvqa_hf import KBVQAConfig, pipeline
from kbvqa_hf.modeling.loading import SHIPPED_CHECKPOINT
from kbvqa_hf.processing.stored_settings import load_stored_settings
from kbvqa_hf.utils.text_tables import format_table
from kbvqa_hf.vision import vlm

ANSWER_TOKENS = 4
MODEL_CLASSES = {
    "captioner": (transformers.AutoModelForImageTextToText, transformers.AutoProcessor),
    "reader": (transformers.AutoModelForCausalLM, transformers.AutoTokenizer),
    "detector": (transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor),
}


def save_random_models(directory):
    for role, (model_class, processor_class) in MODEL_CLASSES.items():
        model_id = getattr(KBVQAConfig, role)
        with torch.device("cuda"):
            model = model_class.from_config(transformers.AutoConfig.from_pretrained(model_id), dtype=torch.bfloat16)
        model.save_pretrained(directory / role)
        processor_class.from_pretrained(model_id).save_pretrained(directory / role)
    return {role: str(directory / role) for role in MODEL_CLASSES}


def create_rows(count):
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        image = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize((640, 480))
        image.save(file := io.BytesIO(), "JPEG")
        rows.append({"image": file.getvalue(), "question": f"Which country is the dish on plate {index} from?"})
    return rows


def measure_milliseconds(answer, rows):
    """Return the best of three runs, for each question."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        answer(rows)
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds) / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limit", type=int, default=128, help="the number of questions (%(default)s)")
    parser.add_argument("--ocr", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    rows, vlm.MAX_ANSWER_TOKENS = create_rows(args.limit), ANSWER_TOKENS
    with tempfile.TemporaryDirectory() as directory:
        models = save_random_models(Path(directory))
        settings = (
            load_stored_settings(str(SHIPPED_CHECKPOINT))
            | models
            | {"ocr": args.ocr, "max_answer_tokens": ANSWER_TOKENS}
        )
        settings.pop("calibrated_for", None)
        stock, vqa = (
            StockPipeline(models["captioner"], ANSWER_TOKENS),
            pipeline("kb-vqa", models["reader"], **settings),
        )
        timings = {}
        for size in (1, 16, 32, 64, 128):

            def run_stock(rows, size=size):
                return [stock(rows[start : start + size]) for start in range(0, len(rows), size)]

            timings["stock", size] = measure_milliseconds(run_stock, rows[: 16 * size])
        for effort in ("low", "medium"):
            for size in (1, 16, 32):

                def run_ours(rows, effort=effort, size=size):
                    vqa.clear_cache()
                    return vqa(rows, effort=effort, batch_size=size, progress=False)

                timings[effort, size] = measure_milliseconds(run_ours, rows[: 16 * size])
    best = min(milliseconds for (system, _), milliseconds in timings.items() if system == "stock")
    table = [[system, str(size), f"{value:.1f}", f"{best / value:.2f}"] for (system, size), value in timings.items()]
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", sep=", ")
    print(format_table([["System", "Batch size", "Milliseconds each", "Times as fast as the best stock"], *table]))


if __name__ == "__main__":
    main()
