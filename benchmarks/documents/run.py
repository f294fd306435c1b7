"""Measure the figures of docs/retrieval.md.

    python benchmarks/documents/run.py grocery OUTPUT_DIRECTORY --data DATA_DIRECTORY [--without-images]
    python benchmarks/documents/run.py encyclopedic OUTPUT_DIRECTORY --data DATA_DIRECTORY
    python benchmarks/documents/run.py answers OUTPUT_DIRECTORY --coco COCO_DIRECTORY    the invented town
    python benchmarks/documents/run.py fields OUTPUT_DIRECTORY                           other columns and wordings
    python benchmarks/documents/run.py unrelated OUTPUT_DIRECTORY --built DATASET... --knowledge PATH
    python benchmarks/documents/run.py search OUTPUT_DIRECTORY                           100,000 entities

The models' outputs are cached in OUTPUT_DIRECTORY, so a run resumes. Each run also writes its answers there.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import tasks
from caching import cache_model_outputs

from kbvqa_hf import DocumentRetriever
from kbvqa_hf.cli.options import add_pipeline_options, load_pipeline
from kbvqa_hf.data.manifest import open_split
from kbvqa_hf.evaluation.intervals import compute_mean_interval, compute_paired_difference
from kbvqa_hf.evaluation.plots import compute_calibration_error
from kbvqa_hf.metrics.protocols import compute_vqa_scores
from kbvqa_hf.pipelines.batching import attach_image
from kbvqa_hf.retrieval.identification import Query
from kbvqa_hf.retrieval.image_index import ImageIndex
from kbvqa_hf.schema import Scene
from kbvqa_hf.utils.images import load_image

SEARCH_SIZES = (1_000, 10_000, 100_000)
SEARCH_COUNT = 50


def answer_rows(vqa, rows, path=None):
    """Return each row with its best answer as `result`, and the name of the best entity as `entity`."""
    results = []
    for row in rows:
        inputs = {name: row[name] for name in ("image", "question", "search_text", "photo_hash") if name in row}
        request = vqa.preprocess(inputs)
        # The pipeline's own steps, since `return_evidence` would run the captioner and the detector on every image.
        [output] = vqa.forward([attach_image(request, True)], **get_forward_options(vqa))
        entities, prompts = output.retrieval.entities, output.answers.prompts
        details = {
            "entity": entities[0].entity.name if entities else None,
            "entity_score": entities[0].score if entities else None,
            "route": output.answers.route,
            "prompt": prompts[0].text if prompts else None,
        }
        results.append(row | details | {"result": vqa.postprocess(output)[0]})
    if path:
        path.write_text("".join(json.dumps(row) + "\n" for row in results), encoding="utf-8")
    return results


def get_forward_options(vqa):
    return {"effort": vqa.options.effort, "require_citation": vqa.options.require_citation}


def is_correct(row, references, protocol="strict"):
    """Return whether the answer is cited and matches a reference."""
    result = row["result"]
    return bool(
        references and result["citation"] and compute_vqa_scores([result["answer"]], [references], protocol)[0]
    )


def format_rate(values):
    values = list(map(float, values))
    return f"{compute_mean_interval(values).format_percent()} of {len(values)}" if values else "none"


def iter_splits(rows):
    for split in dict.fromkeys(row["split"] for row in rows):
        print(f"{split}:")
        yield [row for row in rows if row["split"] == split]


def report_citations(rows):
    """Print the recall of stated facts, and the precision and calibration of citations."""
    cited = [row for row in rows if row["result"]["citation"]]
    print(f"  stated facts correct: {format_rate(row['correct'] for row in rows if row['is_stated'])}")
    print(f"  cited answers correct: {format_rate(row['correct'] for row in cited)}")
    if cited:
        scores, targets = [row["result"]["score"] for row in cited], [float(row["correct"]) for row in cited]
        print(f"  calibration error of cited answers: {compute_calibration_error(scores, targets):.3f}")
        print(f"  cited without the reader: {sum(row['prompt'] is None for row in cited)} of {len(cited)}")


def count_outcomes(rows):
    def get_outcome(result):
        if result["answer"] is None:
            return "abstained"
        return "cited" if result["citation"] else "uncited"

    return dict(Counter(get_outcome(row["result"]) for row in rows))


def select_half(rows, args):
    return [row for row in rows if args.half in (None, row["split"])][:: args.step]


def run_grocery(vqa, args):
    catalog, questions = tasks.load_grocery(args.data)
    if args.without_images:
        catalog = [{name: cell for name, cell in row.items() if name != "image"} for row in catalog]
    path = args.output_directory / f"grocery{'_without_images' if args.without_images else ''}.jsonl"
    results = answer_rows(vqa.replace(knowledge=catalog), select_half(questions, args), path)
    for row in results:
        row |= {"is_stated": row["case"] == "stated", "correct": is_correct(row, list(filter(None, [row["answer"]])))}
    for rows in iter_splits(results):
        report_citations(rows)
        listed = [row for row in rows if row["case"] in ("stated", "empty_cell")]
        print(f"  best entity correct: {format_rate(row['entity'] == row['product'] for row in listed)}")
        for case in sorted({row["case"] for row in rows}):
            print(f"  {case}: {count_outcomes(row for row in rows if row['case'] == case)}")


def run_encyclopedic(vqa, args):
    path, questions = tasks.load_encyclopedic(args.data)
    results = answer_rows(
        vqa.replace(knowledge=path), select_half(questions, args), args.output_directory / "encyclopedic.jsonl"
    )
    for row in results:
        # The benchmark has one reference and no aliases, so "Egretta" counts for "genus Egretta".
        overlaps = row["result"]["citation"] and tasks.has_same_core(row["result"]["answer"], row["answer"])
        row |= {"is_stated": True, "correct": bool(overlaps) or is_correct(row, [row["answer"]])}
    for rows in iter_splits(results):
        report_citations(rows)
        print(f"  cited and exactly correct: {format_rate(is_correct(row, [row['answer']]) for row in rows)}")


def run_town(vqa, args):
    directory, questions = tasks.load_town(args.output_directory / "town", args.coco or args.data / "coco")
    results = answer_rows(
        vqa.replace(knowledge=directory), select_half(questions, args), args.output_directory / "town.jsonl"
    )
    for row in results:
        row |= {"is_stated": row["documented"] == "yes", "correct": is_correct(row, row["answers"], "standard")}
    for rows in iter_splits(results):
        report_citations(rows)
        print(
            f"  best entity correct: {format_rate(row['entity'] == row['item'] for row in rows if row['is_stated'])}"
        )
        print(f"  absent facts: {count_outcomes(row for row in rows if not row['is_stated'])}")


def run_fields(vqa, args):
    results = []
    for table in select_half(tasks.load_tables(), args):
        knowledge = list(tasks.write_as_prose(table).values()) if args.prose else [table["row"]]
        questions = [row for row in table["questions"] if not (args.prose and row["header"] == table["name"])]
        for row in answer_rows(vqa.replace(knowledge=knowledge, require_citation=True), questions):
            result, cell = row["result"], table["row"].get(row["header"])
            is_cited = bool(cell and result["citation"])
            results.append(
                row | {"is_stated": bool(cell), "correct": is_cited and tasks.is_from_cell(result["answer"], cell)}
            )
    (args.output_directory / "fields.jsonl").write_text("".join(json.dumps(row) + "\n" for row in results), "utf-8")
    for rows in iter_splits(results):
        report_citations(rows)
        absent = [bool(row["result"]["citation"]) for row in rows if not row["is_stated"]]
        print(f"  absent fields cited: {format_rate(absent)}")


def run_unrelated(vqa, args):
    """Only the questions that the documents answer or abstain on can differ, so only they are answered twice."""
    if not args.built or not args.knowledge:
        raise SystemExit("`unrelated` needs --built and --knowledge.")
    answerer, plain = vqa.vqa_model.document_answerer, vqa.replace(knowledge=None)
    scores, baseline_scores = [], []
    rows = (row for directory in args.built for row in open_split(directory, with_images=True))
    for row in islice(rows, None, None, args.step):
        [(_, answers)] = answerer.answer([attach_image(vqa.preprocess(row), True)], require_citation=False)
        score = baseline_score = 0.0
        if answers is not None:
            answer, baseline = answers.ranking[0].answer if answers.ranking else None, plain(row)[0]["answer"]
            score, baseline_score = compute_vqa_scores([answer, baseline], [row["answers"]] * 2)
            print(f"  {row['question']} {baseline} ({baseline_score:.2f}) -> {answer} ({score:.2f})", flush=True)
        scores.append(score)
        baseline_scores.append(baseline_score)
    difference = compute_paired_difference(scores, baseline_scores)
    print(f"{len(scores)} questions: {difference.format_percent(signed=True)} points")


def run_search(vqa, args):
    """Time the identification of an encoded image. The embeddings are random, since their values cost no time."""
    generator, image = np.random.default_rng(0), load_image(np.zeros((64, 64, 3), np.uint8))
    for size in SEARCH_SIZES:
        rows = [
            {"name": f"item {index} blue", "sku": f"SK-{index:06}", "shelf": f"A{index % 50}"} for index in range(size)
        ]
        search = vqa.replace(knowledge=DocumentRetriever(rows)).vqa_model.document_answerer.search
        width = len(search.matcher.embed_image(image))
        embeddings = generator.standard_normal((size, width), np.float32) / np.float32(width**0.5)
        [question_embedding] = search.models.text_encoder.embed(["Which shelf is this on?"])
        for label, images in (("with reference images", embeddings), ("names alone", embeddings[:0])):
            index = ImageIndex(images, [min(len(images), 1)] * size, embeddings, embeddings, *embeddings[:2])
            search.index.get_image_index = lambda _, index=index: index
            query, seconds = Query("Which shelf is this on?", "", image, lambda _: Scene(text=("BLUE", "item 77"))), []
            for _ in range(SEARCH_COUNT + 1):
                start = time.perf_counter()
                search.matcher.match_entities(query, search.selector.compute_relevances(question_embedding)[1], False)
                seconds.append(time.perf_counter() - start)
            print(f"{size:,} entities, {label}: median {1000 * statistics.median(seconds[1:]):.1f} ms")


def main():
    figures = {
        "grocery": run_grocery,
        "encyclopedic": run_encyclopedic,
        "answers": run_town,
        "fields": run_fields,
        "unrelated": run_unrelated,
        "search": run_search,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--data", type=Path, default=Path(), help="the directory that holds grocery/ and encyclopedic/"
    )
    parser.add_argument(
        "--coco", type=Path, help="the directory that holds val2014/ and val2017/ (default: DATA/coco)"
    )
    parser.add_argument("--built", type=Path, nargs="+", help="built datasets with images, for `unrelated`")
    parser.add_argument("--half", choices=tasks.SPLITS)
    parser.add_argument("--step", type=int, default=1, metavar="N", help="use every Nth question")
    parser.add_argument("--without-images", action="store_true", help="drop the grocery catalog's reference images")
    parser.add_argument("--prose", action="store_true", help="write the tables of `fields` as sentences")
    add_pipeline_options(parser)
    args = parser.parse_args()
    options = {"require_citation": args.require_citation}
    args.require_citation = False  # The documents are added later.
    vqa = load_pipeline(args)
    if args.figure != "search":
        cache_model_outputs(vqa, args.output_directory / "outputs.sqlite")
    figures[args.figure](vqa.replace(**options), args)


if __name__ == "__main__":
    main()
