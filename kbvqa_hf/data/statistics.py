"""Counting the questions, answers and contexts of a data source."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kbvqa_hf.data.questions import Question, get_stored_image_hash
from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.data.sources import SourceLike, resolve_source
from kbvqa_hf.normalization import canonicalize_answer, stem_answer
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.images import compute_image_hash

QUESTION_WORD = re.compile(r"\b(what|which|where|why|how|who|when)(?:s|m|se)?\b")
COUNTED_COLUMNS = (
    "question", "answers", "stemmed_answers", "category", "photo_hash", "caption", "objects", "candidates",
)  # fmt: skip
RANKINGS = ("splits", "categories", "question_words", "answers", "objects")
CONTEXT_MEANS = ("words_per_caption", "objects_per_question", "candidates_per_question")


@dataclass(frozen=True)
class Statistics:
    figures: dict[str, float]
    """The totals and means that apply to the source."""
    counts: dict[str, dict[str, int]]
    """For those of `RANKINGS` that apply, the number of questions with each value, in descending order."""
    row_keys: list[RowKey] = field(default_factory=list, repr=False, compare=False)

    def to_dict(self) -> dict[str, object]:
        return {"figures": self.figures, "counts": self.counts}


def compute_statistics(
    name: SourceLike, source: str | Path | None = None, split: str | None = None, config: str | None = None
) -> Statistics:
    """Count the questions, images, words and answers of a data source. No image file is needed.

    Args:
        name: Anything that `open_questions` accepts, except a directory of images.
        source: For "okvqa" and "aokvqa", the directory of the official files. By default they are downloaded.
        split: By default, all splits are counted together.
        config: The config of a Hub dataset.

    Raises:
        ValueError: If the source has no questions, or a malformed row.
    """
    data_source = resolve_source(name, source=source, config=config)
    totals: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = {ranking: Counter() for ranking in RANKINGS}
    distinct_questions, distinct_answers, row_keys = set(), set(), []
    for split_name in data_source.select_splits(split):
        for row in data_source.read_rows(split_name, columns=COUNTED_COLUMNS):
            if row.error:
                raise ValueError(f"{data_source.name}, {row.location}: {row.error}")
            question = row.values["question"] or ""
            answers = [canonicalize_answer(answer) for answer in row.values.get("answers") or ()]
            context = None if row.context is None else Context.from_row(row.context | {"question": question})
            distinct_questions.add(question)
            distinct_answers.update(answers)
            row_keys.append(RowKey.from_inputs(question, None, _identify_image(row)))
            totals.update(_count_row(row, answers, context))
            question_word = QUESTION_WORD.search(question.lower())
            values: dict[str, Iterable[str | None]] = {
                "splits": [split_name],
                "categories": [row.values.get("category")],
                "question_words": [question_word[1] if question_word else "other"],
                "answers": [answer for answer, _ in Counter(answers).most_common(1)],
                "objects": dict.fromkeys(item.label for item in context.scene.objects) if context else [],
            }
            for ranking in RANKINGS:
                counts[ranking].update(filter(None, values[ranking]))
    if not (question_count := len(row_keys)):
        raise ValueError(f"{data_source.name} has no questions.")
    figures = {
        "questions": question_count,
        "photos": len({key.image_hash for key in row_keys} - {""}),
        "distinct_questions": len(distinct_questions),
        "words_per_question": totals["question_words"] / question_count,
    }
    if totals["answered"]:
        figures |= {"answered": totals["answered"], "distinct_answers": len(distinct_answers)}
        figures["words_per_answer"] = totals["answer_words"] / totals["answers"]
    figures |= {key: totals[key] for key in ("unanimous", "unanimous_stemmed", "unanimous_official") if key in totals}
    figures |= {key: totals[key] / question_count for key in CONTEXT_MEANS if key in totals}
    if "answer_proposed" in totals:
        figures["answer_proposed"] = totals["answer_proposed"]
    return Statistics(
        figures, {key: dict(counter.most_common()) for key, counter in counts.items() if counter}, row_keys
    )


def _identify_image(row: Question) -> str:
    """Return the hash of an embedded or built image, or else a digest of its name; "" for a row without one."""
    if row.context is not None:
        return get_stored_image_hash(row)
    if isinstance(row.image, Mapping):
        return compute_image_hash(row.image["bytes"])
    return compute_digest(row.image) if row.image else ""


def _count_row(row: Question, canonical_answers: list[str], context: Context | None) -> dict[str, int]:
    answers = row.values.get("answers") or []
    totals = {
        "question_words": len((row.values["question"] or "").split()),
        "answered": int(bool(answers)),
        "answers": len(answers),
        "answer_words": sum(len(answer.split()) for answer in answers),
    }
    if len(answers) > 1:
        totals["unanimous"] = int(len(set(answers)) == 1)
        totals["unanimous_stemmed"] = int(len(set(map(stem_answer, set(answers)))) == 1)
    if isinstance(stemmed_answers := row.values.get("stemmed_answers"), list):
        totals["unanimous_official"] = int(len(set(stemmed_answers)) == 1)
    if context:
        candidates = context.question_features.candidates
        totals["words_per_caption"] = len(context.scene.caption.split())
        totals["objects_per_question"] = len(context.scene.objects)
        totals["candidates_per_question"] = len(candidates)
        if answers:
            is_proposed = any(canonicalize_answer(candidate.answer) in canonical_answers for candidate in candidates)
            totals["answer_proposed"] = int(is_proposed)
    return totals
