"""`kbvqa build`"""

import argparse
from pathlib import Path

from kbvqa_hf.cli.options import add_processor_options, load_processor
from kbvqa_hf.cli.questions import EXIT_ROWS_FAILED, add_question_options, get_run_kwargs, get_selection_kwargs
from kbvqa_hf.data.build import build_splits
from kbvqa_hf.data.sources import open_splits
from kbvqa_hf.utils.distributed import get_process_device, get_rank_and_world_size
from kbvqa_hf.utils.tables import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out", required=True, dest="output_directory", metavar="DIRECTORY", help="a new directory or a built dataset"
    )
    add_question_options(parser, "default: every split; for a table, the name of its split (default: train)")
    add("--text-only", action="store_true", help="embed no images: write only the text config")
    add("--about", type=Path, metavar="FILE", help="Markdown for the top of the card")
    add_processor_options(parser)


def run(args: argparse.Namespace) -> int:
    about = args.about and read_text(args.about)
    splits = open_splits(args.name, **get_selection_kwargs(args))
    processor = load_processor(args, device=get_process_device())  # Its models load on first use.
    summaries = build_splits(
        processor, splits, args.output_directory, with_images=not args.text_only, about=about, **get_run_kwargs(args)
    )
    if get_rank_and_world_size()[0] == 0:
        for split, summary in summaries.items():
            print(f"{args.output_directory}, {split}: {summary}")
    return EXIT_ROWS_FAILED if any(summary.errors for summary in summaries.values()) else 0
