"""The pipeline's calling conventions, reduced to one: a sequence of rows."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from io import IOBase
from typing import Any, Literal

from PIL import Image

from kbvqa_hf.modeling.model import Request
from kbvqa_hf.processing.lettered_options import parse_lettered_options
from kbvqa_hf.schema import Context, has_precomputed_context
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.utils.validation import is_blank, validate_choices, validate_question

USAGE = 'Call vqa(image, question), or vqa({"image": image, "question": question}), or pass a list of such dicts.'


@dataclass(frozen=True)
class Inputs:
    rows: Iterable[Any]
    kind: Literal["single", "list", "stream"]
    row_count: int | None


def parse_inputs(image: Any, question: Any) -> Inputs:
    """Return the rows of a call. Lists of images and of questions give every combination, question by question."""
    if image is None:
        raise ValueError(f"There is no image. {USAGE}")
    has_several_questions = isinstance(question, Iterable) and not isinstance(question, (str, bytes))
    questions = list(question) if has_several_questions else [question]
    if is_single_input(image):
        rows = [create_row(image, text) for text in questions]
        return Inputs(rows, "list" if has_several_questions else "single", len(rows))
    if isinstance(image, Iterator) and len(questions) > 1:
        raise ValueError(
            "An iterator of images can be read only once. Pass a list, or yield a dict for each question."
        )
    items = disable_image_decoding(image)
    lazy_rows = (create_row(item, text) for text in questions for item in items)
    row_count = len(items) * len(questions) if isinstance(items, Sized) else None
    if isinstance(image, (list, tuple)) or hasattr(image, "ndim"):
        return Inputs(list(lazy_rows), "list", row_count)
    return Inputs(lazy_rows, "stream", row_count)


def parse_request(row: Any, choices: Sequence[str] | bool | None) -> Request:
    """Validate one row. `choices` is the call's option."""
    if not isinstance(row, Mapping):
        raise ValueError(f"The image comes without a question. {USAGE}")
    is_precomputed = has_precomputed_context(row)
    for key in ("question",) if is_precomputed else ("image", "question"):
        if row.get(key) is None:
            raise ValueError(f'There is no "{key}" among {list(row)}. {USAGE}')
    # A benchmark's direct answer must not see the choices, so those of a labeled or built row are used on request.
    is_benchmark_row = is_precomputed or bool({"answers", "direct_answers"} & row.keys())
    if choices is True or (choices is None and not is_benchmark_row):
        row_choices = row.get("choices")
        is_empty = row_choices is None or (isinstance(row_choices, Collection) and all(map(is_blank, row_choices)))
        if choices and is_empty:
            raise ValueError('choices=True uses each row\'s "choices", and this one has none.')
        choices = None if is_empty else row_choices
    options = () if choices is None or choices is False else validate_choices(choices)
    question = validate_question(row["question"])
    letters: tuple[str, ...] = ()
    if not options and (lettered := parse_lettered_options(question)):
        question, options, letters = lettered.question, validate_choices(lettered.choices), lettered.letters
    context = replace(Context.from_row(row), question=question) if is_precomputed else None
    if context and options and row.get("image") is not None and not _has_scored_choices(context, options):
        context = None
    return Request(question, options, row, context, letters=letters)


def _has_scored_choices(context: Context, choices: tuple[str, ...]) -> bool:
    features = context.question_features
    return not features.candidates or tuple(choice.answer for choice in features.choices) == choices


def is_single_input(value: Any) -> bool:
    if hasattr(value, "splits") or (isinstance(value, Mapping) and hasattr(value, "with_format")):
        raise ValueError(f"Pass one split of the dataset: one of {list(value)}.")
    if isinstance(value, (str, bytes, bytearray, memoryview, os.PathLike, Mapping, IOBase, Image.Image, DecodedImage)):
        return True
    if hasattr(value, "ndim"):  # Neither a stack of images nor a column of paths.
        return value.ndim < 4 and not (value.ndim == 1 and getattr(value.dtype, "kind", "") in ("O", "U"))
    return not isinstance(value, Iterable) and not hasattr(value, "__getitem__")


def create_row(item: Any, question: Any) -> Any:
    if question is None:
        return item
    if not isinstance(item, Mapping) or "image" not in item:
        return {"image": item, "question": question}
    if has_precomputed_context(item) and question != item.get("question"):  # Its candidates answer another question.
        return {"image": item["image"], "question": question}
    return {**item, "question": question}


def is_missing_file(source: Any) -> bool:
    if not isinstance(source, (str, os.PathLike)) or re.match(r"https?://|data:", str(source), re.IGNORECASE):
        return False
    return not os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111 (pathlib raises on a very long name)


def disable_image_decoding(rows: Any) -> Any:
    """Return a Dataset that gives its images as bytes, for `load_image`. Precomputed rows then decode none."""
    features = getattr(rows, "features", None)
    feature: Any = features.get("image") if isinstance(features, Mapping) else None
    has_transform = getattr(rows, "format", {}).get("type") == "custom"
    if type(feature).__name__ != "Image" or has_transform:
        return rows
    return rows.cast_column("image", type(feature)(decode=False))
