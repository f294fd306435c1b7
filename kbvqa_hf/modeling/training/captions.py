"""External captions files, which give an image context to train questions that are in no built dataset."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from random import Random

from kbvqa_hf.modeling.training.examples import Row
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.normalization import canonicalize_answer, compute_porter_stem
from kbvqa_hf.utils.errors import prefix_errors

WORD = re.compile(r"\w+")
SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+")


def read_captions(path: Path) -> dict[str, str]:
    """Read a JSON object that maps each question id to a caption, or to a list of captions, which are joined.

    Raises:
        ValueError: If the file has another layout.
    """
    with prefix_errors(path):
        entries = json.loads(path.read_bytes())
        if not isinstance(entries, dict):
            raise ValueError('A captions file is a JSON object such as {"QUESTION_ID": "A dog on a sofa."}.')
        captions = {}
        for question_id, value in entries.items():
            texts = value if isinstance(value, list) else [value]
            if not all(isinstance(text, str) for text in texts):
                raise ValueError(f"The caption of {question_id!r} must be text, not {value!r:.60}.")
            captions[question_id] = " ".join(texts).strip()
    return captions


def truncate_caption(caption: str, max_words: int) -> str:
    """Return the leading sentences that fit in `max_words`, and at least the first. 0 keeps all.

    >>> truncate_caption("A dog runs. It is brown. The sky is blue.", 7)
    'A dog runs. It is brown.'
    """
    sentences = SENTENCE_BOUNDARY.split(caption)
    word_counts = accumulate(len(sentence.split()) for sentence in sentences)
    count = sum(not max_words or word_count <= max_words for word_count in word_counts)
    return " ".join(sentences[: max(count, 1)])


def mask_answers(caption: str, answers: Sequence[str]) -> str:
    """Return `caption` without any mention of `answers`. Words are compared by their stems.

    >>> mask_answers("Two men in braided hats, holding hot dogs.", ["2", "braid", "a hot dog"])
    'men in hats, holding.'
    """

    def get_stems(text: str) -> list[str]:
        return [compute_porter_stem(canonicalize_answer(word)) for word in WORD.findall(text)]

    words, stems = list(WORD.finditer(caption)), get_stems(caption)
    masked_indices: set[int] = set()
    for answer in set(answers):
        answer_stems = get_stems(canonicalize_answer(answer))
        for start in range(len(stems)):
            if stems[start : start + len(answer_stems)] == answer_stems:
                masked_indices.update(range(start, start + len(answer_stems)))
    for index in sorted(masked_indices, reverse=True):
        caption = caption[: words[index].start()].rstrip() + caption[words[index].end() :]
    return caption.strip()


def attach_captions(rows: Sequence[Row], captions: Mapping[str, str], recipe: Recipe) -> list[Row]:
    """Return the rows that have a caption, with it, after applying `recipe.answer_captions`."""
    captioned_rows = [
        {**row, "caption": truncate_caption(caption, recipe.caption_max_words)}
        for row in rows
        if (caption := captions.get(str(row["question_id"])))
    ]
    if recipe.answer_captions == "keep":
        return list(captioned_rows)
    clean_rows: list[Row] = []
    revealing_rows: list[Row] = []
    for row in captioned_rows:
        is_clean = mask_answers(row["caption"], row["answers"]) == row["caption"]
        (clean_rows if is_clean else revealing_rows).append(row)
    Random(f"{recipe.seed} answer_captions").shuffle(revealing_rows)
    allowed_count = round(recipe.answer_caption_fraction * len(captioned_rows))
    excess_rows = revealing_rows[allowed_count:] if recipe.answer_captions == "mask" else []
    masked_rows = [{**row, "caption": mask_answers(row["caption"], row["answers"])} for row in excess_rows]
    return [*clean_rows, *revealing_rows[:allowed_count], *masked_rows]
