"""`kbvqa ask`: answer one question about one image."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kbvqa_hf.cli.options import add_pipeline_options, load_pipeline
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.utils.validation import validate_choices, validate_question


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", help="a path or URL")
    parser.add_argument("question")
    parser.add_argument("--choices", nargs="+", metavar="CHOICE", help="the only possible answers")
    parser.add_argument("--top-k", type=int, default=1, metavar="N", help="the maximum number of answers")
    parser.add_argument("--search-text", metavar="TEXT", help="the item's name or identifier in --knowledge")
    parser.add_argument("--evidence", action="store_true", help="print the scene, the candidates and the passages")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    # Validated first, so that a typo is reported before torch loads.
    row = {
        "image": load_image(args.image),
        "question": validate_question(args.question),
        "search_text": args.search_text,
    }
    choices = args.choices and validate_choices(args.choices)
    answers = load_pipeline(args)(row, choices=choices, top_k=args.top_k, return_evidence=args.evidence)
    print(json.dumps(answers) if args.json else "\n".join(format_answer_lines(answers)))
    return 0


def format_answer_lines(answers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a line for each answer, then the best answer's citation, explanation and evidence."""
    best = answers[0]
    yield from (_format_scored(answer["answer"], answer["score"]) for answer in answers)
    if best.get("citation"):
        yield f"  citation: {_format_passage(best['citation'])}"
    elif "citation" in best and best["answer"] is not None:
        yield "  citation: none, so this is the models' own knowledge"
    if best.get("explanation"):
        yield f"  explanation: {best['explanation']}"
    if evidence := best.get("evidence"):
        sections = {
            "caption": " ".join([evidence["caption"], *evidence["guided_captions"]]),
            "objects": ", ".join(dict.fromkeys(item["label"] for item in evidence["objects"])),
            "text": " | ".join(evidence["text"]),
            "entities": ", ".join(_format_scored(item["name"], item["score"]) for item in evidence["entities"]),
            "candidates": ", ".join(_format_scored(item["answer"], item["score"]) for item in evidence["candidates"]),
            "reader": "" if evidence["prompt"] else "skipped",
        }
        yield from (f"  {name}: {text}" for name, text in sections.items() if text.strip())
        yield from (f"  passage: {_format_passage(passage)}" for passage in evidence["passages"])


def _format_scored(text: str | None, score: float | None) -> str:
    text = "(no answer)" if text is None else text
    return text if score is None else f"{text} ({score:.2f})"


def _format_passage(passage: Mapping[str, Any]) -> str:
    return f"{passage['text']} [{', '.join(filter(None, (passage['source'], passage['place'])))}]"
