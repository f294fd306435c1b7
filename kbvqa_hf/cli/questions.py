"""The arguments that select questions, shared by `build`, `predict`, `calibrate`, `ablate` and `describe`."""

import argparse
from typing import Any

from kbvqa_hf.data.batch_runner import BATCH_SIZE

EXIT_ROWS_FAILED = 3
"""The exit status when the output is written but some rows failed. After status 1, nothing was written."""
SOURCE_HELP = (
    "okvqa, aokvqa, a table, a built dataset, a Hub dataset id, or a Parquet, save_to_disk or image directory"
)


def add_source_options(parser: argparse.ArgumentParser, split_help: str) -> None:
    add = parser.add_argument
    add("--source", metavar="DIRECTORY", help="the official files of okvqa or aokvqa (default: download them)")
    add("--config", metavar="NAME", help="the config of a Hub dataset")
    add("--split", metavar="NAME", help=split_help)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image-directory", metavar="DIRECTORY", help="where to search for the images (default: beside the table)")
    add("--limit", type=int, metavar="N", help="use the first N rows of each split, not counting skipped ones")
    add("--skip-missing", action="store_true", help="skip the rows whose image is missing")
    add("--overwrite", action="store_true", help="replace existing output even if that loses data")
    add("--batch-size", type=int, default=BATCH_SIZE, metavar="N", help="rows run and saved together (%(default)s)")
    add("--quiet", action="store_true", help="show no progress")


def add_question_options(
    parser: argparse.ArgumentParser, split_help: str = "default: the only split, or else validation"
) -> None:
    parser.add_argument("name", metavar="QUESTIONS", help=SOURCE_HELP)
    parser.add_argument(
        "--question", action="append", default=[], dest="questions", metavar="TEXT",
        help="ask this about each image of a directory; may be repeated",
    )  # fmt: skip
    add_source_options(parser, split_help)
    add_run_options(parser)


def add_search_column_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--search-column", metavar="NAME", help="a column of text for retrieval (default: search_text)"
    )


def get_selection_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `open_questions`."""
    names = ("source", "config", "split", "image_directory", "questions", "limit", "skip_missing")
    return {name: getattr(args, name) for name in names}


def get_run_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that `build`, `predict` and `calibrate` share."""
    return {"overwrite": args.overwrite, "batch_size": args.batch_size, "progress": not args.quiet}
