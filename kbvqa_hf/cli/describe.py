"""`kbvqa describe`"""

import argparse
import json
import sys
from pathlib import Path

from kbvqa_hf.cli.questions import SOURCE_HELP, add_source_options
from kbvqa_hf.data.statistics import compute_statistics
from kbvqa_hf.evaluation.statistics import format_statistics, save_plots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="QUESTIONS", help=SOURCE_HELP)
    add_source_options(parser, "default: all splits together")
    add("--plots", type=Path, metavar="DIRECTORY", help="also write plots there, as SVG files")
    add("--overwrite", action="store_true", help="replace existing plots even if that loses data")
    add("--json", action="store_true", help="print JSON, with every count in full")


def run(args: argparse.Namespace) -> int:
    statistics = compute_statistics(args.name, args.source, args.split, args.config)
    print(json.dumps(statistics.to_dict(), indent=2) if args.json else format_statistics(statistics))
    if args.plots:
        paths = save_plots(statistics, args.plots.expanduser(), args.overwrite)
        print(f"Wrote {len(paths)} plots to {args.plots}", file=sys.stderr)
    return 0
