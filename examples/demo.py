"""A tour of kbvqa-hf: the pipeline, a catalog, a built dataset and a metric. Accepts `kbvqa ask`'s model options."""

import argparse
from importlib.resources import files
from pathlib import Path

import datasets
import evaluate

import kbvqa_hf
from kbvqa_hf.app.samples import CATALOG_PATH, CATALOG_SAMPLES
from kbvqa_hf.cli.ask import format_answer_lines
from kbvqa_hf.cli.options import add_pipeline_options, load_pipeline
from kbvqa_hf.utils.imports import import_optional

SAMPLE_DATASET = Path(__file__).resolve().parent.parent / "dataset_scripts" / "sample"


def print_answers(image_name: str, question: str, answers: list[dict]) -> None:
    print(f"{image_name}: {question}", *format_answer_lines(answers), sep="\n  ", end="\n\n")


def print_catalog_answers(vqa: kbvqa_hf.KBVQAPipeline) -> None:
    shop = vqa.replace(knowledge=CATALOG_PATH)
    for image_path, question in CATALOG_SAMPLES.items():
        print_answers(image_path.name, question, shop(image_path, question))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_pipeline_options(parser)
    args = parser.parse_args()
    image_directory = files(import_optional("skimage", "demo")) / "data"
    datasets.disable_progress_bars()
    rows = datasets.load_dataset(str(SAMPLE_DATASET), split="validation")

    print('1. pipeline("kb-vqa"), on the sample images of scikit-image. The first run downloads the models.\n')
    vqa = load_pipeline(args)
    inputs = [{"image": str(image_directory / row["photo_name"]), "question": row["question"]} for row in rows]
    results = vqa(inputs, return_evidence=True)
    for row, answers in zip(rows, results, strict=True):
        print_answers(row["photo_name"], row["question"], answers)

    print('2. knowledge="catalog.csv": fictional products, recognized by their reference images.')
    print("   The catalog has no supplier for the coffee, and no row for the last product.\n")
    print_catalog_answers(vqa)

    print('3. load_dataset("dataset_scripts/sample"): the questions of step 1, with precomputed contexts.\n')
    print(rows)
    for column in ("question", "answers", "caption"):
        print(f"  {column}: {rows[0][column]}")

    print('\n4. evaluate.load(metric_path("vqa_score")), on the answers of step 1.\n')
    metric = evaluate.load(kbvqa_hf.metric_path("vqa_score"))
    print(metric.compute(predictions=[answers[0]["answer"] or "" for answers in results], references=rows["answers"]))


if __name__ == "__main__":
    main()
