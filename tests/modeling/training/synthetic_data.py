"""Rows and built datasets to train on, created without a vision model."""

from types import SimpleNamespace

from kbvqa_hf.data.build import build
from kbvqa_hf.data.sources import open_splits
from kbvqa_hf.schema import Candidate, Context, DetectedObject, QuestionFeatures, Scene
from tests.data.fakes import Processor, save_benchmarks, save_image

CANDIDATES = (Candidate("Red", -0.1), Candidate("blue", -1.0), Candidate("green", -2.0), Candidate("the dog", -3.0))


def described_rows(count=8):
    return [
        Context(
            f"What colour is this {'red ' * (index % 3)}dog?",
            Scene(f"the dog {index}", (DetectedObject("dog", 0.9, (0, 0, 5, 5)),)),
            QuestionFeatures(CANDIDATES),
            image_hash=f"image{index}",
        ).to_row()
        | {"answers": ["red"] * 5 + ["green blue"] * 3 + ["Red.", f"cat {index}"]}
        for index in range(count)
    ]


def save_built_benchmarks(directory):
    """Save the official files of two synthetic benchmarks with 10 questions per split, and build the first 8."""
    source = save_benchmarks(directory / "source", 10)
    for path in source.glob("coco/*/*.jpg"):  # Adjacent shades can give the same JPEG file.
        save_image(path, 4 * int(path.stem[-2:]))
    for name in ("okvqa", "aokvqa"):
        for questions in open_splits(name, source=source, limit=8):
            build(Processor(), questions, directory / name, with_images=False, progress=False)
    return SimpleNamespace(source=source, okvqa=directory / "okvqa", aokvqa=directory / "aokvqa")
