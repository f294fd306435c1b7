"""Entry point. Each command is a module with `add_arguments(parser)` and `run(args) -> exit status`."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from kbvqa_hf import __version__

COMMANDS = {
    "ask": "Answer a question about an image.",
    "predict": "Answer the questions of a table, a dataset or a directory of images.",
    "score": "Score predictions against references.",
    "build": "Run the vision models once, and store their output as a dataset.",
    "describe": "Compute a dataset's statistics and plots.",
    "train": "Fine-tune a reader with LoRA or QLoRA.",
    "calibrate": "Fit the confidence score to labeled questions.",
    "ablate": "Compare settings on the same questions.",
    "release": "Validate and push the model, datasets, metrics and demo to the Hub.",
    "app": "Start the web demo.",
}


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy Windows console lacks most characters
    parser = OneLineParser(prog="kbvqa", description="Knowledge-based visual question answering.")
    parser.add_argument("--version", action="version", version=f"kbvqa-hf {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # importing every command would load torch for `score`
            command = import_module(f"kbvqa_hf.cli.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return int(command.run(args))
    except KeyboardInterrupt:
        print(f"kbvqa {args.command}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("KBVQA_DEBUG"):
            raise
        message = replace_parameters_with_flags(" ".join(str(error).split()), subparsers.choices[args.command])
        print(f"kbvqa {args.command}: error: {message or repr(error)}", file=sys.stderr)
        return 1


def replace_parameters_with_flags(message: str, parser: argparse.ArgumentParser) -> str:
    """Rewrite each `name=` or `name=value` of a library error as the flag whose `dest` is `name`."""
    actions = {action.dest: action for action in parser._actions if action.option_strings}

    def format_flag(match: re.Match[str]) -> str:
        if not (action := actions.get(match["name"])):
            return match[0]
        value = "" if action.nargs == 0 else match["value"].strip("'\"")
        return f"{action.option_strings[0]} {value}".rstrip()

    return re.sub(r"`(?P<name>\w+)=(?P<value>[^`]*)`", format_flag, message)
