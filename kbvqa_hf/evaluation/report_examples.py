"""A sample of correct and wrong answers for the report, each with its image and evidence."""

import io
import json
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbvqa_hf.data.image_files import parse_image_path, search_image_files
from kbvqa_hf.data.source_types import BuiltSource, TableSource
from kbvqa_hf.evaluation.keys import normalize_id
from kbvqa_hf.evaluation.references import References
from kbvqa_hf.evaluation.scoring import EvaluationResult, ScoredAnswer
from kbvqa_hf.utils.images import ImageLoadError, load_image

EXAMPLE_COUNT = 12
THUMBNAIL_SIZE = 480
STORED_EVIDENCE = {"caption": "caption", "objects": "objects", "photo_text": "text", "candidates": "candidates"}
"""The evidence key of each column of a built dataset."""


@dataclass(frozen=True)
class Example:
    question_id: str
    question: str
    answer: str | None
    references: str
    score: float
    confidence: float | None
    evidence: dict[str, str]
    thumbnail: bytes | None
    """A JPEG file."""


def sample_examples(result: EvaluationResult, image_directory: Path | None) -> tuple[list[Example], list[Example]]:
    """Return seeded samples of the answers that scored and of those that did not, preferring those with an image."""
    image_paths = _find_image_files(result.references, image_directory)
    answers = random.Random(0).sample(result.answers, len(result.answers))
    answers.sort(key=lambda answer: answer.reference.question_id not in image_paths)
    correct_answers = [answer for answer in answers if answer.score > 0][:EXAMPLE_COUNT]
    wrong_answers = [answer for answer in answers if answer.score == 0][:EXAMPLE_COUNT]
    question_ids = {answer.reference.question_id for answer in (*correct_answers, *wrong_answers)}
    stored_rows = dict(_read_stored_rows(result.references, question_ids))

    def create_example(answer: ScoredAnswer) -> Example:
        reference, prediction = answer.reference, answer.prediction
        is_choice = result.primary_metric == "multiple_choice"
        stored_row = stored_rows.get(reference.question_id, {})
        stored_evidence = {key: stored_row.get(column) for column, key in STORED_EVIDENCE.items()}
        evidence = {"choices": reference.choices, **(_parse_evidence(prediction.evidence) or stored_evidence)}
        counts = Counter([reference.correct_choice] if is_choice else reference.answers).most_common()
        image = (stored_row.get("image") or {}).get("bytes") or image_paths.get(reference.question_id)
        return Example(
            reference.question_id,
            question=reference.question or prediction.question,
            answer=prediction.choice if is_choice else prediction.answer,
            references=", ".join(f"{text} ({count})" if count > 1 else str(text) for text, count in counts)
            or "(none)",
            score=answer.score,
            confidence=prediction.score,
            evidence={key: text for key, value in evidence.items() if (text := _format_evidence(value))},
            thumbnail=_create_thumbnail(image) if image else None,
        )

    return list(map(create_example, correct_answers)), list(map(create_example, wrong_answers))


def _find_image_files(references: References, image_directory: Path | None) -> dict[str, Path]:
    """Return the local image files by `question_id`. A URL is never fetched."""
    source = references.source
    names = {key: name for key, row in references.by_id.items() if row.image and (name := parse_image_path(row.image))}
    if isinstance(source, TableSource) and not image_directory:
        return {key: path for key, name in names.items() if (path := source.base_directory / name).is_file()}
    directory = image_directory or source.path
    matches = search_image_files(directory, names.values()) if directory else {}
    return {key: matches[name][0] for key, name in names.items() if len(matches.get(name, ())) == 1}


def _read_stored_rows(references: References, question_ids: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the embedded image and, for a built dataset, the stored evidence of each of `question_ids`."""
    source, split = references.source, references.split
    rows: Iterator[dict[str, Any]]
    if isinstance(source, BuiltSource):
        try:
            built_split = source.open_split(split, with_images=True)
        except ValueError, FileNotFoundError:  # It was built or copied without its images.
            built_split = source.open_split(split)
        rows = built_split.rows(["question_id", "image", *STORED_EVIDENCE])
    elif all(references.by_id[question_id].image for question_id in question_ids):
        return
    else:
        rows = (
            {"question_id": row.values["question_id"], "image": row.image}
            for row in source.read_rows(split, required=("answers",))
            if isinstance(row.image, Mapping)
        )
    for row in rows:
        if (question_id := normalize_id(row["question_id"])) in question_ids:
            yield question_id, row


def _parse_evidence(evidence: object) -> Mapping[str, object]:
    if isinstance(evidence, str):  # A CSV file holds it as JSON.
        with suppress(ValueError):
            evidence = json.loads(evidence)
    if isinstance(evidence, Mapping):
        return evidence
    return {"evidence": evidence} if evidence else {}


def _format_evidence(value: object) -> str:
    """Return evidence of any shape as text. A detected object becomes "kite (score 0.91)"."""
    if value is None or value == {}:
        return ""
    if isinstance(value, Mapping):
        (_, first_value), *other_items = value.items()
        details = [f"{key} {text}" for key, item in other_items if key != "box" and (text := _format_evidence(item))]
        return _format_evidence(first_value) + (f" ({', '.join(details)})" if details else "")
    if isinstance(value, list):
        separator = "\n" if value and isinstance(value[0], Mapping | list) else "; "
        return separator.join(map(_format_evidence, value))
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _create_thumbnail(source: Path | bytes) -> bytes | None:
    try:
        image = load_image(source).image
    except ImageLoadError:
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return file.getvalue()
