"""`kbvqa score`"""

import argparse
import json
import sys
from pathlib import Path

from kbvqa_hf.evaluation.scoring import PROTOCOL_SUMMARIES, compare_predictions
from kbvqa_hf.evaluation.summary import format_result, format_results, serialize_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predictions", metavar="PREDICTIONS", nargs="+", type=Path, help="prediction files; several share one table")
    add("--references", metavar="SOURCE", required=True, help="official annotations, a dataset or a question table")
    add("--split", help="the split of the references (default: validation, or a dataset's only split)")
    add("--config", help="the config of the references, if they are a Hub dataset")
    add(
        "--protocol",
        choices=PROTOCOL_SUMMARIES,
        help="how answers are matched (default: infoseek for InfoSeek, standard for other benchmarks, else strict)",
    )
    add("--stem", action="store_true", help="stem the predictions, and use OK-VQA's stemmed references")
    add("--subset", action="store_true", help="score only the questions that every file has")
    add("--unanswerable", action="store_true", help="the correct answer to a question without references is none")
    add("--against", metavar="BASELINE", help="a baseline prediction file, for paired differences")
    add("--judge", metavar="MODEL", help="a language model that also rates the answers: a Hub id or a directory")
    add("--judge-url", metavar="URL", help="the OpenAI-compatible server that serves MODEL (key: KBVQA_API_KEY)")
    add("--report", metavar="FILE", type=Path, help="also write an HTML page with plots and examples")
    add("--image-directory", "--photos", metavar="DIRECTORY", type=Path, help="the references' images, for the report")
    add("--overwrite", action="store_true", help="replace the report's file even if it has other content")
    add("--format", choices=("text", "markdown", "latex", "json"), default="text", help="the output (default: text)")
    add("--json", dest="format", action="store_const", const="json", help="the same as --format json")


def run(args: argparse.Namespace) -> int:
    if args.judge_url and not args.judge:
        raise ValueError("--judge-url needs --judge, the model's name on that server.")
    if args.report:
        from kbvqa_hf.evaluation.report import validate_report_path, write_report

        if len(args.predictions) > 1:
            raise ValueError("--report takes one prediction file. Pass a second one as --against.")
        validate_report_path(args.report.expanduser(), args.predictions[0], args.references, args.overwrite)
    judge = None
    if args.judge:
        from kbvqa_hf.metrics.judge import Judge

        judge = Judge(args.judge, args.judge_url)
    results = compare_predictions(
        args.predictions,
        args.references,
        args.protocol,
        split=args.split,
        config=args.config,
        against=args.against,
        subset=args.subset,
        stem=args.stem,
        unanswerable=args.unanswerable,
        judge=judge,
    )
    is_comparison = len(args.predictions) > 1
    if args.format == "json":
        documents = list(map(serialize_result, results))
        print(json.dumps(documents if is_comparison else documents[0], indent=2))
    else:
        print(format_results(results, args.format) if is_comparison else format_result(results[0], args.format))
    if args.report:
        write_report(results[0], args.report, args.image_directory, args.overwrite)
        print(f"Wrote {args.report}", file=sys.stderr)
    return 0
