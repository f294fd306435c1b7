"""`kbvqa app`: start the web demo."""

import argparse
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from kbvqa_hf.app import DEFAULT_MAX_UPLOAD_MB, LOOPBACK_HOST
from kbvqa_hf.cli.options import add_pipeline_options, load_pipeline
from kbvqa_hf.evaluation.report import render_report
from kbvqa_hf.evaluation.scoring import score_predictions
from kbvqa_hf.evaluation.statistics import compute_statistics
from kbvqa_hf.utils.imports import import_optional

if TYPE_CHECKING:
    import gradio


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default=LOOPBACK_HOST, help="0.0.0.0 admits everyone on your network (default: this machine only)")
    add("--port", type=int, help="the port (default: the first free one from 7860)")
    add(
        "--max-upload", type=float, default=DEFAULT_MAX_UPLOAD_MB, dest="max_upload_mb", metavar="MB",
        help="the maximum size of an uploaded file (default: %(default)s)",
    )  # fmt: skip
    add(
        "--dataset", action="append", default=[], dest="datasets", metavar="SOURCE",
        help="show the statistics of a built dataset or a table; may be repeated",
    )  # fmt: skip
    add(
        "--run", action="append", default=[], dest="runs", nargs=2, metavar=("PREDICTIONS", "REFERENCES"),
        help="show the score report of these predictions; may be repeated",
    )  # fmt: skip
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    page = start_demo(args)
    print(f"Open {page.local_url} in your browser. Ctrl-C stops the server.", flush=True)
    page.block_thread()
    return 0


def start_demo(args: argparse.Namespace) -> gradio.Blocks:
    """Load the models, start the server in a background thread, and return its page."""
    if not 0 < args.max_upload_mb < math.inf:
        raise ValueError(f"--max-upload must be a size above 0, not {args.max_upload_mb:g}.")
    import_optional("gradio", "app")  # `--help` works without the extra.
    from kbvqa_hf.app.server import launch_server
    from kbvqa_hf.app.views import render_report_frame, render_statistics

    # Rendered first, so that a wrong path is reported before the models load.
    statistics = {source: render_statistics(compute_statistics(source)) for source in args.datasets}
    reports = {
        predictions: render_report_frame(render_report(score_predictions(predictions, references)))
        for predictions, references in args.runs
    }
    print("Loading the models...", file=sys.stderr)
    vqa = load_pipeline(args)
    # Models load on first use, which would otherwise delay the first user.
    vqa(Image.new("RGB", (64, 64)), "What is this?", effort="high", require_citation=False, return_evidence=True)
    panels = {"Datasets": _shorten_paths(statistics), "Results": _shorten_paths(reports)}
    return launch_server(vqa, panels, args.host, args.port, args.max_upload_mb)


def _shorten_paths(html_by_path: dict[str, str]) -> dict[str, str]:
    """Replace each path with its file name, unless two names are equal."""
    html_by_name = {Path(path).resolve().name: html for path, html in html_by_path.items()}
    return html_by_name if len(html_by_name) == len(html_by_path) else html_by_path
