"""`kbvqa ablate`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.cli.options import add_pipeline_options, get_setting_overrides, load_pipeline
from kbvqa_hf.cli.questions import EXIT_ROWS_FAILED, SOURCE_HELP, add_run_options, add_source_options, get_run_kwargs
from kbvqa_hf.experiments.ablation.config import SELECTION_KEYS, read_ablation
from kbvqa_hf.experiments.ablation.directory import AblationDirectory
from kbvqa_hf.metrics.protocols import PROTOCOLS

if TYPE_CHECKING:
    from kbvqa_hf.experiments.ablation.variants import ReaderConfig
    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline


def _get_default_pipeline_options() -> dict[str, Any]:
    add_pipeline_options(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([]))


SHARED_SETTINGS = sorted(_get_default_pipeline_options().keys() - {"settings", "device", "dtype"})
"""The flags that become settings of every variant."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a YAML file of variants and grids; the options below override its entries")
    add(
        "--out", required=True, type=Path, dest="output_directory", metavar="DIRECTORY",
        help="a new directory, or an earlier run's to resume it",
    )  # fmt: skip
    add("--table", action="append", default=[], dest="tables", metavar="NAME", help="run only this; may be repeated")
    add("--questions", nargs="+", metavar="QUESTIONS", help=f"{SOURCE_HELP}; several are pooled")
    add_source_options(parser, "default: the only split, or else validation")
    add_run_options(parser)
    add("--protocol", choices=PROTOCOLS, help="how answers are matched (default: as in kbvqa score)")
    add_pipeline_options(parser)
    parser.set_defaults(**dict.fromkeys([*SHARED_SETTINGS, *SELECTION_KEYS]))  # None leaves the file's value.


def run(args: argparse.Namespace) -> int:
    def get_passed_values(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    settings = get_passed_values(*SHARED_SETTINGS) | get_setting_overrides(args)
    ablation = read_ablation(args.file, settings, **get_passed_values("questions", "protocol", *SELECTION_KEYS))
    # These import torch, which is slow, so a malformed file is reported first.
    from kbvqa_hf.experiments.ablation.results import format_markdown
    from kbvqa_hf.experiments.ablation.run import ablate

    def load_reader(reader: ReaderConfig) -> KBVQAPipeline:
        """Return a pipeline with default settings, which each variant then replaces."""
        options = _get_default_pipeline_options() | get_passed_values("device", "dtype")
        options |= {"model": reader.model, "url": reader.url, "send_images": reader.send_images}
        return load_pipeline(argparse.Namespace(**options | {"settings": [("reader_bits", reader.bits)]}))

    directory = AblationDirectory(args.output_directory.expanduser(), **get_run_kwargs(args))
    for table in ablate(ablation, directory, load_reader, args.tables, args.device, args.dtype):
        print(format_markdown(table), end="\n\n", flush=True)
    directory.log(f"The tables and plots are in {args.output_directory}")
    return EXIT_ROWS_FAILED if directory.failed_row_count else 0
