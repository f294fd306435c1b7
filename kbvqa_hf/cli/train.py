"""`kbvqa train`"""

import argparse
from pathlib import Path

from kbvqa_hf.cli.options import parse_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", type=Path, metavar="RECIPE", help="a TOML file, as in modeling/")
    parser.add_argument(
        "--data", required=True, nargs="+", action="extend", metavar="DATASET",
        help="built datasets, as directories or Hub ids; no image of a split other than train is trained on",
    )  # fmt: skip
    parser.add_argument(
        "--out", type=Path, metavar="DIRECTORY", help="the checkpoint's directory; a run resumes there"
    )
    parser.add_argument(
        "--source", metavar="DIRECTORY",
        help="the benchmarks' official files, for text_rows, --captions and the evaluation images to exclude",
    )  # fmt: skip
    parser.add_argument(
        "--captions", nargs="+", action="extend", default=[], metavar="FILE",
        help="JSON files that map the ids of train questions in --source to captions",
    )  # fmt: skip
    parser.add_argument("--model", metavar="ID", help="the causal language model to fine-tune")
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantize the frozen weights; 4 is QLoRA")
    parser.add_argument(
        "--set", action="append", default=[], type=parse_setting, metavar="NAME=VALUE", dest="settings",
        help="any setting of the recipe or the processor, such as epochs=3; may be repeated",
    )  # fmt: skip
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint or a different run in --out")
    parser.add_argument("--cpu", action="store_true", help="do not use a GPU")
    parser.add_argument("--dry-run", action="store_true", help="count rows, tokens and memory without loading weights")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def run(args: argparse.Namespace) -> int:
    if not args.out and not args.dry_run:
        raise ValueError("Pass --out, the checkpoint's directory, or --dry-run.")
    from kbvqa_hf.experiments.train import prepare, train
    from kbvqa_hf.modeling.training.card import summarize_record
    from kbvqa_hf.modeling.training.outputs import guard_checkpoint_directory
    from kbvqa_hf.modeling.training.recipe import Recipe
    from kbvqa_hf.utils.distributed import get_rank_and_world_size

    overrides = dict(args.settings) | {name: value for name in ("model", "bits") if (value := getattr(args, name))}
    recipe = (Recipe.from_file(args.recipe) if args.recipe else Recipe()).with_overrides(**overrides)
    if args.out:
        guard_checkpoint_directory(args.out.expanduser(), args.overwrite)
    prepared = prepare(recipe, args.data, args.source, args.cpu, args.captions)
    if get_rank_and_world_size()[0] == 0:
        print(prepared, flush=True)
    if not args.dry_run and (record := train(prepared, args.out, progress=not args.quiet, overwrite=args.overwrite)):
        print(f"{args.out}: {summarize_record(record)}")
    return 0
