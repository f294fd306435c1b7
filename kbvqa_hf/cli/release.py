"""`kbvqa release`"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from kbvqa_hf.metrics import METRICS
from kbvqa_hf.release.dataset import build_dataset_repository, read_column_names
from kbvqa_hf.release.dry_run import write_repositories
from kbvqa_hf.release.hub import PAID_PLAN_MESSAGE, push_repositories
from kbvqa_hf.release.model import build_model_repository
from kbvqa_hf.release.repository import Repository, validate_unique_paths
from kbvqa_hf.release.spaces import PACKAGE_DIRECTORY, build_demo_repository, build_metric_repository
from kbvqa_hf.utils.validated_dataclass import reject_unknown_names

DEFAULT_OUTPUT_DIRECTORY = Path("outputs", "release")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("namespace", metavar="NAMESPACE", help="your user or organization on the Hub")
    add = parser.add_argument_group("contents").add_argument
    add(
        "--model", type=parse_named_directory, metavar="[NAME=]DIRECTORY",
        help="a checkpoint (default NAME: the directory's)",
    )  # fmt: skip
    add(
        "--dataset", type=parse_named_directory, metavar="[NAME=]DIRECTORY", action="append", default=[],
        dest="datasets", help="a built dataset, with its standard columns and without its images; may be repeated",
    )  # fmt: skip
    add(
        "--with-photos", action="store_true", dest="include_images",
        help="include the datasets' images, without their metadata, if you may share them",
    )  # fmt: skip
    add(
        "--column", metavar="NAME", action="append", default=[], dest="extra_columns",
        help="include a column of your own from the datasets; may be repeated",
    )  # fmt: skip
    add("--metrics", action="store_true", help="a Space for each metric")
    add("--demo", action="store_true", help="the web demo, as a Space; needs a paid Hub plan")
    add(
        "--all", action="store_true",
        help="the metrics, the demo if your plan allows it, and the shipped checkpoint unless --model is given",
    )  # fmt: skip
    add = parser.add_argument_group("destination").add_argument
    add("--dry-run", action="store_true", help="write local directories, and push nothing")
    add(
        "--out", type=Path, metavar="DIRECTORY", dest="output_directory",
        help=f"for --dry-run (default: {DEFAULT_OUTPUT_DIRECTORY.as_posix()})",
    )  # fmt: skip
    add("--overwrite", action="store_true", help="for --dry-run: replace edited files, or a release of other inputs")
    add("--public", action="store_true", help="repositories are private without this")
    add("--replace", action="store_true", help="replace the files of repositories that exist on the Hub")


def parse_named_directory(text: str) -> tuple[str, Path]:
    name, directory = "", text
    if "=" in text and not Path(text).is_dir():
        name, _, directory = text.partition("=")
    path = Path(directory).expanduser()
    return name or path.resolve().name, path


def run(args: argparse.Namespace) -> int:
    validate_arguments(args)
    with TemporaryDirectory(prefix="kbvqa-release-") as staging_directory:
        repositories = build_repositories(args, Path(staging_directory))
        validate_unique_paths(repositories)
        for repository in repositories:
            print(repository, *repository.notes, sep="\n  ")
        if args.dry_run:
            output_directory = (args.output_directory or DEFAULT_OUTPUT_DIRECTORY).expanduser()
            for directory in write_repositories(repositories, output_directory, args.overwrite):
                print(f"Wrote {directory}")
            return 0
        for repository, url in push_repositories(repositories, args.public, args.replace):
            if url:
                print(f"Pushed {url} ({'public' if args.public else 'private'})", flush=True)
            else:
                print(f"Skipped {repository.path}: {PAID_PLAN_MESSAGE}.")
    return 0


def validate_arguments(args: argparse.Namespace) -> None:
    if not (args.model or args.datasets or args.metrics or args.demo or args.all):
        raise ValueError("Say what to release: --model, --dataset, --metrics, --demo or --all.")
    if args.output_directory and not args.dry_run:
        raise ValueError("--out is where --dry-run writes. Add --dry-run, or omit --out to push.")
    if args.overwrite and not args.dry_run:
        raise ValueError("--overwrite applies to --dry-run. To replace a repository on the Hub, pass --replace.")
    if "/" in args.namespace:
        raise ValueError(
            f"NAMESPACE is a user or organization, not {args.namespace!r}. Name a repository as NAME=DIRECTORY."
        )
    columns = [name for _, directory in args.datasets for name in read_column_names(directory)]
    reject_unknown_names(args.extra_columns, columns, "dataset column")


def build_repositories(args: argparse.Namespace, staging_directory: Path) -> list[Repository]:
    namespace, repositories = args.namespace, []
    if args.model or args.all:
        name, directory = args.model or ("kbvqa", PACKAGE_DIRECTORY / "checkpoint")
        repositories.append(build_model_repository(directory, f"{namespace}/{name}"))
    for name, directory in args.datasets:
        repository = build_dataset_repository(
            directory,
            f"{namespace}/{name}",
            Path(mkdtemp(dir=staging_directory)),
            include_images=args.include_images,
            extra_columns=args.extra_columns,
        )
        repositories.append(repository)
    if args.metrics or args.all:
        repositories += [build_metric_repository(name, namespace) for name in METRICS]
    if args.demo or args.all:
        model_id = repositories[0].repo_id if args.model else None
        repositories.append(build_demo_repository(f"{namespace}/kbvqa-demo", model_id, optional=not args.demo))
    return repositories
