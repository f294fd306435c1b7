"""The flags that select models and settings, shared by the commands that run models."""

import argparse
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline
    from kbvqa_hf.processing.processor import KBVQAProcessor


def add_processor_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("vision models").add_argument
    add("--processor", metavar="DIRECTORY", help="settings to start from, such as processing/few_shot")
    add("--captioner", metavar="ID", help="a vision-language or image-to-text model, or 'none'")
    add("--detector", metavar="ID", help="an object detector, YOLO weights, or 'none'")
    add("--ocr", action=argparse.BooleanOptionalAction, help="read the text in the image")
    add(
        "--set", action="append", default=[], type=parse_setting, metavar="NAME=VALUE", dest="settings",
        help="any other setting, such as candidates=5; may be repeated",
    )  # fmt: skip
    add("--device", help="cpu, cuda, cuda:1 or mps (default: the accelerator if there is one)")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="auto is int8 on a CPU")


def add_pipeline_options(parser: argparse.ArgumentParser) -> None:
    add_processor_options(parser)
    add = parser.add_argument_group("reader").add_argument
    add(
        "--model",
        metavar="ID",
        help="a checkpoint, language model or vision-language model; with --url, its name there",
    )
    add("--url", help="an OpenAI-compatible server; its key is read from KBVQA_API_KEY")
    add("--send-images", action="store_true", help="send each image to that server, resized and without metadata")
    add("--bits", type=int, choices=[4, 8], help="quantize the reader with bitsandbytes")
    add("--knowledge", metavar="PATH", help="your documents or catalog: a file or a directory")
    add("--require-citation", action="store_true", help="answer only from --knowledge, or not at all")
    add("--examples", metavar="DIRECTORY", help="a built dataset from which few-shot examples are selected")
    add("--effort", choices=["low", "medium", "high"], default="medium", help="when the reader runs (default: medium)")
    add("--min-score", type=float, metavar="P", help="give no answer below this score")
    add("--explain", action="store_true", help="add a sentence that says why")


def parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, json.loads({"none": "null", "true": "true", "false": "false"}.get(value.lower(), value))
    except ValueError:
        return name, value


def get_setting_overrides(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: value for name in ("captioner", "detector", "ocr") if (value := getattr(args, name)) is not None}
    return dict(args.settings) | {
        name: None if str(value).lower() == "none" else value for name, value in flags.items()
    }


def load_processor(args: argparse.Namespace, device: torch.device | None = None) -> KBVQAProcessor:
    from kbvqa_hf.processing.processor import KBVQAProcessor

    kwargs = {"device": args.device or device, "dtype": args.dtype, **get_setting_overrides(args)}
    return KBVQAProcessor.from_pretrained(args.processor, **kwargs) if args.processor else KBVQAProcessor(**kwargs)


def load_pipeline(args: argparse.Namespace, device: torch.device | None = None) -> KBVQAPipeline:
    from kbvqa_hf.pipelines.factory import pipeline

    settings = get_setting_overrides(args) | ({"reader_bits": args.bits} if args.bits else {})
    if args.require_citation and not args.knowledge:
        raise ValueError("--require-citation needs documents to cite. Pass --knowledge too.")
    names = ("knowledge", "require_citation", "examples", "effort", "min_score", "explain")
    options = {name: getattr(args, name) for name in names}
    devices = {"device": args.device or device, "dtype": args.dtype}
    return pipeline(model=_create_reader(args), processor=args.processor, **devices, **options | settings)


def _create_reader(args: argparse.Namespace) -> Any:
    if not args.url:
        if str(args.model).startswith(("http://", "https://")):
            raise ValueError("A server's URL goes in --url, and the model's name on it in --model.")
        if args.send_images:
            raise ValueError("--send-images needs --url. A local vision-language model goes in --model.")
        return args.model
    if not args.model:
        raise ValueError("--url needs --model, the model's name on that server.")
    if args.bits:
        raise ValueError("--bits quantizes a local reader, so it cannot be combined with --url.")
    from kbvqa_hf.modeling.hosted import HostedReader

    return HostedReader(args.url, args.model, send_images=args.send_images)
