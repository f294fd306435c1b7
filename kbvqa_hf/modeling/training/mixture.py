"""The data mixture: the train rows of built datasets, minus evaluation images, plus the recipe's extra rows."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from kbvqa_hf.modeling.training.captions import attach_captions, read_captions
from kbvqa_hf.modeling.training.decontamination import collect_image_keys, find_evaluation_images, read_official_splits
from kbvqa_hf.modeling.training.examples import (
    Row,
    TrainingExample,
    create_choice_example,
    create_example,
    get_image_keys,
)
from kbvqa_hf.modeling.training.reading_examples import (
    create_entity_example,
    create_ocr_example,
    create_rationale_example,
)
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.splits import DataSplit, TrainingData, get_train_splits, read_splits
from kbvqa_hf.modeling.training.synthetic import create_document_example, create_unrelated_example, find_main_object
from kbvqa_hf.utils.files import compute_file_digest

logger = logging.getLogger(__name__)

MIXTURE_KEYS = (
    "held_out",
    "photo_rows",
    "text_rows",
    "choice_rows",
    "document_rows",
    "unrelated_rows",
    "caption_rows",
    "entity_rows",
    "ocr_rows",
    "rationale_rows",
    "object_fraction",
)
"""The recipe's keys that select rows."""


@dataclass(frozen=True)
class DataMixture:
    train_examples: list[TrainingExample]
    eval_examples: list[TrainingExample]
    dropped: Counter[str]
    """The number of dropped rows, by reason."""
    train_splits: list[DataSplit]
    sources: list[dict[str, Any]]
    """The `name`, `rows` and `digest` of each train split and captions file."""


def build_mixture(
    recipe: Recipe,
    data: Sequence[TrainingData],
    source: str | Path | None = None,
    captions: Sequence[str | Path] = (),
) -> DataMixture:
    """Sample the examples that `recipe` specifies.

    Args:
        recipe: The number of rows of each kind, and the seed.
        data: Built datasets. No image of a split other than "train" is trained on.
        source: The directory of the benchmarks' official files.
        captions: JSON files that map the ids of train questions in `source` to captions.

    Raises:
        ValueError: If `data` has no train split, or the recipe's rows need a `source` or `captions` that is missing.
        ConnectionError: If OK-VQA's validation images are unknown and cannot be downloaded.
    """
    if recipe.caption_rows and not captions:
        raise ValueError("`caption_rows` need a captions file. Pass `captions=`, or set `caption_rows` to 0.")
    uses_official_rows = bool(recipe.text_rows or recipe.rationale_rows or captions)
    if uses_official_rows and source is None:
        raise ValueError("`text_rows`, `rationale_rows` and `captions=` need the official files. Pass `source=`.")
    splits = [split for dataset in data for split in read_splits(dataset)]
    train_splits, official_splits = get_train_splits(splits), read_official_splits(source)
    rows = [row for split in train_splits for row in split.rows]
    built_ids = {(split.benchmark, row.get("question_id")) for split in train_splits for row in split.rows}
    official_rows = [
        row
        for split in official_splits
        if split.name == "train" and uses_official_rows
        for row in split.rows
        if row["answers"] and (split.benchmark, row["question_id"]) not in built_ids
    ]
    evaluation_images = find_evaluation_images(recipe, [*rows, *official_rows], splits, official_splits)
    dropped: Counter[str] = Counter()

    def keep_usable_rows(rows: Sequence[Row]) -> list[Row]:
        clean_rows = exclude_images(rows, evaluation_images)
        labeled_rows = [row for row in clean_rows if create_example(row).answers]
        dropped.update(
            {"evaluation photo": len(rows) - len(clean_rows), "no answer": len(clean_rows) - len(labeled_rows)}
        )
        return labeled_rows

    def sample_rows[T](key: str, population: Sequence[T], count: int) -> list[T]:
        """Seed each kind separately, so that changing one count leaves the other kinds' rows unchanged."""
        if count > len(population):
            logger.warning(f"`{key}` is {count:,}, but only {len(population):,} rows are available.")
        return Random(f"{recipe.seed} {key}").sample(population, len(population))[:count]

    rows = keep_usable_rows(rows)
    held_out_count = round(recipe.held_out * min(recipe.photo_rows or len(rows), len(rows)))
    held_out_images = collect_image_keys(sample_rows("held_out", rows, held_out_count))
    eval_rows = [row for row in rows if not held_out_images.isdisjoint(get_image_keys(row))]
    rows = exclude_images(rows, held_out_images)
    official_rows = keep_usable_rows(exclude_images(official_rows, held_out_images))

    sources, captioned_rows = [split.describe() for split in train_splits], dict[Any, Row]()
    train_ids = {str(row["question_id"]) for split in official_splits if split.name == "train" for row in split.rows}
    for path in (Path(name).expanduser() for name in captions):
        captions_by_id = read_captions(path)
        if train_ids.isdisjoint(captions_by_id):
            raise ValueError(f"No key of {path} is the id of a train question in `source={source}`.")
        new_rows = attach_captions(official_rows, captions_by_id, recipe)
        captioned_rows = {row["question_id"]: row for row in new_rows} | captioned_rows  # The first file wins.
        sources.append({"name": path.name, "rows": len(new_rows), "digest": compute_file_digest([path])})
    caption_count = len(captioned_rows) if recipe.caption_rows is None else recipe.caption_rows
    caption_rows = sample_rows("caption_rows", list(captioned_rows.values()), caption_count)
    caption_ids = {row["question_id"] for row in caption_rows}
    text_rows = [row for row in official_rows if row["question_id"] not in caption_ids]

    image_examples, random = list(map(create_example, rows)), Random(recipe.seed)
    choice_examples = [create_choice_example(row) for row in (*rows, *caption_rows) if row.get("answers")]
    object_examples = [example for example in image_examples if find_main_object(example.context.scene)]
    # An image can be used many times, since its documents differ each time.
    object_examples *= math.ceil(recipe.document_rows / max(len(object_examples), 1))
    sampled_examples = sample_rows("photo_rows", image_examples, recipe.photo_rows or len(rows))
    object_count = round(recipe.object_fraction * len(sampled_examples))
    train_examples = [
        *(replace(example, shows_objects=index < object_count) for index, example in enumerate(sampled_examples)),
        *(create_example(row, "caption") for row in caption_rows),
        *(create_example(row, "text") for row in sample_rows("text_rows", text_rows, recipe.text_rows)),
        *sample_rows("choice_rows", [example for example in choice_examples if example.answers], recipe.choice_rows),
    ]
    for example in sample_rows("document_rows", object_examples, recipe.document_rows):
        train_examples.append(create_document_example(example.context, random))
    for example in sample_rows("unrelated_rows", image_examples, recipe.unrelated_rows):
        train_examples.append(create_unrelated_example(example.context, random))
    train_examples += [create_entity_example(random) for _ in range(recipe.entity_rows)]
    train_examples += [create_ocr_example(random) for _ in range(recipe.ocr_rows)]
    rationale_rows = Random(f"{recipe.seed} rationale_rows").sample(text_rows, len(text_rows))
    rationale_examples = filter(None, (create_rationale_example(row, random) for row in rationale_rows))
    train_examples += islice(rationale_examples, recipe.rationale_rows)
    return DataMixture(train_examples, list(map(create_example, eval_rows)), +dropped, train_splits, sources)


def exclude_images(rows: Sequence[Row], image_keys: set[str]) -> list[Row]:
    return [row for row in rows if image_keys.isdisjoint(get_image_keys(row))]
