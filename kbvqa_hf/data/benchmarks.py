"""The official files of OK-VQA and A-OKVQA, extracted or in their archives, as rows."""

import json
import re
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

AOKVQA_ARCHIVE = "aokvqa_v1p0.tar.gz"


@dataclass(frozen=True)
class Benchmark:
    title: str
    files: dict[str, tuple[str, ...]]
    """The official file names of each split."""
    base_url: str
    """The URL of the directory that holds the archives."""
    to_rows: Callable[..., list[dict[str, Any]]]
    """Converts the parsed contents of a split's files."""


def _parse_okvqa(questions: dict[str, Any], annotations: dict[str, Any]) -> list[dict[str, Any]]:
    subset, categories = questions["data_subtype"], annotations["question_types"]
    annotation_by_id = {annotation["question_id"]: annotation for annotation in annotations["annotations"]}
    rows = []
    for question in questions["questions"]:
        annotation = annotation_by_id[question["question_id"]]
        rows.append(
            {
                "question_id": question["question_id"],
                "image_id": question["image_id"],
                "image": f"{subset}/COCO_{subset}_{question['image_id']:012d}.jpg",
                "question": question["question"],
                "answers": [answer["raw_answer"] for answer in annotation["answers"]],
                "stemmed_answers": [answer["answer"] for answer in annotation["answers"]],
                "category": categories[annotation["question_type"]],
            }
        )
    return rows


def _parse_aokvqa(questions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "question_id": question["question_id"],
            "image_id": question["image_id"],
            "image": f"{question['split']}2017/{question['image_id']:012d}.jpg",
            "question": question["question"],
            "answers": question.get("direct_answers"),
            "choices": question["choices"],
            "correct_choice_idx": question.get("correct_choice_idx"),
            "rationales": question.get("rationales"),
            "difficult_direct_answer": question["difficult_direct_answer"],
        }
        for question in questions
    ]


BENCHMARKS = {
    "okvqa": Benchmark(
        "OK-VQA",
        {
            split: (f"OpenEnded_mscoco_{subset}_questions.json", f"mscoco_{subset}_annotations.json")
            for split, subset in (("train", "train2014"), ("validation", "val2014"))
        },
        "https://okvqa.allenai.org/static/data/",
        _parse_okvqa,
    ),
    "aokvqa": Benchmark(
        "A-OKVQA",
        {
            split: (f"aokvqa_v1p0_{subset}.json",)
            for split, subset in (("train", "train"), ("validation", "val"), ("test", "test"))
        },
        "https://prior-datasets.s3.us-east-2.amazonaws.com/aokvqa/",
        _parse_aokvqa,
    ),
}


def normalize_split_name(split: str) -> str:
    """Return the name that `datasets` uses for `split`.

    >>> normalize_split_name("val")
    'validation'
    """
    if not re.fullmatch(r"[A-Za-z0-9_]+", split) or split.lower() == "all":
        raise ValueError(f'{split!r} is not a valid split name. Use letters, digits and underscores, and not "all".')
    return "validation" if split.lower() in ("val", "valid") else split.lower()


def get_split_files(name: str, split: str) -> tuple[str, ...]:
    benchmark = BENCHMARKS[name]
    if normalize_split_name(split) not in benchmark.files:
        raise ValueError(f"{benchmark.title} has no split {split!r}. It has: {', '.join(benchmark.files)}.")
    return benchmark.files[normalize_split_name(split)]


def get_archive_name(file_name: str) -> str:
    return AOKVQA_ARCHIVE if file_name.startswith("aokvqa") else f"{file_name}.zip"


def find_path(directory: Path, name: str) -> Path | None:
    """Return the file or directory called `name`, at most two levels below `directory`."""
    return next((path for depth in range(3) for path in sorted(directory.glob("*/" * depth + name))), None)


def has_split(name: str, source: str | Path, split: str) -> bool:
    """Return whether the directory `source` holds the official files of `split` of the benchmark `name`."""
    return all(_find_official_file(Path(source), file_name) for file_name in get_split_files(name, split))


def read_benchmark(name: str, source: str | Path, split: str = "validation") -> list[dict[str, Any]]:
    """Read one split of a benchmark from its official files. No image is needed.

    Args:
        name: "okvqa" or "aokvqa".
        source: The directory of the files, which is searched two levels deep. They may still be in their archives.
        split: "train", "validation" or, for A-OKVQA, "test".

    Returns:
        The rows in official order, with `question_id`, `image_id`, `question`, `answers` and the benchmark's other
        fields. `image` is the path within COCO.

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If there is no such split, or a file is corrupt.
    """
    directory = Path(source)
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory. Pass the one that holds the official files.")
    file_names = get_split_files(name, split)
    contents = [_read_official_file(directory, file_name) for file_name in file_names]
    try:
        return BENCHMARKS[name].to_rows(*contents)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{' and '.join(file_names)} in {directory}: not the official layout ({error!r}). Download them again."
        ) from None


def identify_file(path: str | Path) -> tuple[str, str] | None:
    """Return the benchmark and split of an official file, by its name. A-OKVQA's archive counts as `validation`."""
    for name, benchmark in BENCHMARKS.items():
        for split in sorted(benchmark.files, key=lambda split: split != "validation"):
            if any(
                Path(path).name in (file_name, get_archive_name(file_name)) for file_name in benchmark.files[split]
            ):
                return name, split
    return None


def _find_official_file(directory: Path, file_name: str) -> Path | None:
    return find_path(directory, file_name) or find_path(directory, get_archive_name(file_name))


def _read_official_file(directory: Path, file_name: str) -> Any:
    path = _find_official_file(directory, file_name)
    if path is None:
        raise FileNotFoundError(f"{directory} holds neither {file_name} nor {get_archive_name(file_name)}.")
    try:
        return json.loads(path.read_bytes() if path.suffix == ".json" else _read_archive_member(path, file_name))
    except (ValueError, EOFError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise ValueError(f"{path} is corrupt or incomplete ({error}). Delete it and download it again.") from None


def _read_archive_member(path: Path, file_name: str) -> bytes:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for member_name in zip_archive.namelist():
                if PurePosixPath(member_name).name == file_name:
                    return zip_archive.read(member_name)
    else:
        with tarfile.open(path) as tar_archive:
            for member in tar_archive:
                if PurePosixPath(member.name).name == file_name and (file := tar_archive.extractfile(member)):
                    return file.read()
    raise ValueError(f"it does not contain {file_name}")
