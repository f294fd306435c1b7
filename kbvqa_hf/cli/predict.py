"""`kbvqa predict`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.cli.options import add_pipeline_options, get_setting_overrides, load_pipeline
from kbvqa_hf.cli.questions import (
    EXIT_ROWS_FAILED,
    add_question_options,
    add_search_column_option,
    get_selection_kwargs,
)
from kbvqa_hf.data.prediction_files import WRITERS
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.experiments.predict import predict, validate_prediction_request
from kbvqa_hf.utils.distributed import get_process_device, get_rank_and_world_size

if TYPE_CHECKING:
    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline

CONTEXT_SETTINGS = ("caption_max_tokens", "candidates", "guided_captions", "ocr")
"""The vision settings, other than model ids, that decide which stored columns are used."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, type=Path, dest="output_path", metavar="FILE", help=".jsonl, .csv, or .json to submit")
    add_question_options(parser)
    add("--format", choices=list(WRITERS), help="default: by the suffix of --out")
    add("--evidence", action="store_true", help="add the caption, objects, passages and prompt")
    add_search_column_option(parser)
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    questions = open_questions(args.name, **get_selection_kwargs(args))
    output_path = args.output_path.expanduser()
    options = {
        name: getattr(args, name) for name in ("format", "evidence", "search_column", "overwrite", "batch_size")
    }
    validate_prediction_request(questions, output_path, **options)
    vqa = load_pipeline(args, device=get_process_device())
    if built_settings := (questions.processor_provenance or {}).get("settings"):
        vqa = _apply_built_settings(vqa, built_settings, args)
    summary = predict(vqa, questions, output_path, progress=not args.quiet, **options)
    if get_rank_and_world_size()[0] == 0:
        print(f"{args.output_path}: {summary}")
    return EXIT_ROWS_FAILED if summary.errors else 0


def _apply_built_settings(
    vqa: KBVQAPipeline, built_settings: dict[str, Any], args: argparse.Namespace
) -> KBVQAPipeline:
    """Return `vqa` with a built dataset's settings as the defaults, as `ablate` does."""
    from kbvqa_hf.processing.stored_settings import CALIBRATED_SETTINGS, load_stored_settings

    if vqa.reader.accepts_images:  # It computes its own context.
        return vqa
    processor_settings = load_stored_settings(args.processor) if args.processor else None
    specified_names = {*get_setting_overrides(args), *(processor_settings or ())}
    changes = {name: built_settings[name] for name in CONTEXT_SETTINGS if name not in specified_names}
    settings = vqa.processor.settings
    has_other_captioner = any(
        built_settings[name] != getattr(settings, name) for name in built_settings.keys() & set(CALIBRATED_SETTINGS)
    )
    if has_other_captioner and "calibration" not in specified_names:
        changes["calibration"] = {}  # The checkpoint's does not hold for the stored candidates.
    return vqa.replace(**changes)
