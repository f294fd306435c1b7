"""Finding the images that must not be trained on, because an evaluation split has them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kbvqa_hf.data.benchmarks import BENCHMARKS, has_split, read_benchmark
from kbvqa_hf.data.downloads import download_annotations
from kbvqa_hf.modeling.training.examples import Row, get_image_keys
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.splits import DataSplit

OKVQA_VALIDATION_SIZE = 5046


def read_official_splits(source: str | Path | None) -> list[DataSplit]:
    """Return the splits whose official files are in the directory `source`, if there is one.

    Raises:
        FileNotFoundError: If `source` has none.
    """
    if source is None:
        return []
    directory = Path(source).expanduser()
    splits = [
        DataSplit(benchmark.title, split, list(read_benchmark(name, directory, split)), "", name)
        for name, benchmark in BENCHMARKS.items()
        for split in benchmark.files
        if has_split(name, directory, split)
    ]
    if not splits:
        raise FileNotFoundError(f"`source={source}` holds none of OK-VQA's or A-OKVQA's official files.")
    return splits


def collect_image_keys(rows: Iterable[Row]) -> set[str]:
    return {key for row in rows for key in get_image_keys(row)}


def find_evaluation_images(
    recipe: Recipe, train_rows: Iterable[Row], splits: Sequence[DataSplit], official_splits: Sequence[DataSplit]
) -> set[str]:
    """Return the image keys of every split but "train".

    A-OKVQA's train split (COCO train2017) overlaps OK-VQA's validation split (COCO val2014), and no other pair does.
    So if `train_rows` has A-OKVQA questions and the splits lack any of OK-VQA's, its annotations are downloaded.

    Args:
        recipe: Without `decontaminate`, only `splits` count.
        train_rows: The rows that may be trained on.
        splits: The splits of the user's datasets.
        official_splits: The splits of the official files.

    Raises:
        ConnectionError: If that download is necessary and fails.
    """
    evaluation_splits = [split for split in splits if split.name != "train"]
    if not recipe.decontaminate:
        return collect_image_keys(row for split in evaluation_splits for row in split.rows)
    complete_splits = [*official_splits, *(split for split in splits if len(split.rows) == OKVQA_VALIDATION_SIZE)]
    has_okvqa = any((split.benchmark, split.name) == ("okvqa", "validation") for split in complete_splits)
    evaluation_splits += [split for split in official_splits if split.name != "train"]
    rows = [row for split in evaluation_splits for row in split.rows]
    if not has_okvqa and any(map(is_aokvqa_row, train_rows)):
        try:
            rows += read_benchmark("okvqa", download_annotations("okvqa", "validation"), "validation")
        except OSError as error:
            raise ConnectionError(
                "A-OKVQA's train split has images of OK-VQA's validation split, whose annotations are needed to drop "
                f"them and could not be downloaded ({error}). Pass `source=` with the directory of OK-VQA's official "
                "files. If the model will never be scored on OK-VQA, set `decontaminate` to false in the recipe."
            ) from error
    return collect_image_keys(rows)


def is_aokvqa_row(row: Row) -> bool:
    """Recognize A-OKVQA by a column of its own, since a `Dataset` or a list of rows does not name its benchmark."""
    return row.get("difficult_direct_answer") is not None and row.get("image_id") is not None
