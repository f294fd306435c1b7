"""`kbvqa calibrate`"""

import argparse
from pathlib import Path

from kbvqa_hf.cli.options import add_pipeline_options, get_setting_overrides, load_pipeline
from kbvqa_hf.cli.questions import add_question_options, add_search_column_option, get_run_kwargs, get_selection_kwargs
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.experiments.calibrate import calibrate, validate_calibration_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, type=Path, dest="output_directory", metavar="DIRECTORY",
        help="a new directory, or the checkpoint's",
    )  # fmt: skip
    add_question_options(parser)
    parser.add_argument(
        "more_names", nargs="*", metavar="MORE", help="more sources of labeled questions, to be pooled"
    )
    add_search_column_option(parser)
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    sources = [open_questions(name, **get_selection_kwargs(args)) for name in (args.name, *args.more_names)]
    directory, search_column = args.output_directory.expanduser(), args.search_column
    validate_calibration_inputs(
        sources, directory, get_setting_overrides(args), search_column=search_column, overwrite=args.overwrite
    )
    print(calibrate(load_pipeline(args), sources, directory, search_column=search_column, **get_run_kwargs(args)))
    print(f"Use it with --processor {args.output_directory}. The plots are there too.")
    return 0
