"""Fake models whose results depend on the whole batch, as those of real ones do, and input files to run them on."""

import csv
import json
import shutil
import tarfile
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from PIL import Image

from kbvqa_hf.schema import Candidate, Context, DetectedObject, QuestionFeatures, Scene

IMAGE_DIRECTORY = "photos"


@dataclass
class Processor:
    model: str = "small"
    before_batch: object = None
    """Called with the number of finished batches and the questions, so that a test can raise or kill."""
    batches: list = field(default_factory=list)
    cached_logprobs: dict = field(default_factory=dict)
    """The first result for each image, which the real processor also caches."""

    def clear_cache(self):
        self.cached_logprobs.clear()

    def provenance(self):
        return {"captioner": {"id": self.model, "revision": "abc123"}}

    def describe(self, images, questions, choices):
        if self.before_batch:
            self.before_batch(len(self.batches), questions)
        self.batches.append(list(questions))
        batch_logprob = -len("".join(questions)) / 7
        contexts = []
        for image, question, row_choices in zip(images, questions, choices, strict=True):
            caption = f"{self.model} {image.image.getpixel((0, 0))}"
            scene = Scene(caption, (DetectedObject("kite", 0.1, (0.1, 0, 4, 1 / 3)),))
            logprob = self.cached_logprobs.setdefault(image.hash, batch_logprob)
            features = QuestionFeatures(
                candidates=(Candidate(question.split()[-1], logprob),),
                choices=tuple(Candidate(choice, -len(choice) / 3) for choice in row_choices or ()),
                image_embedding=(float(np.float32(0.1)), 2.0),
            )
            contexts.append(Context(question, scene, features, image.hash))
        return contexts


@dataclass
class Pipeline:
    """Answers with the question's last word, or with the shortest choice."""

    processor: Processor = field(default_factory=Processor)
    calls: list = field(default_factory=list)
    shot_vectors: str | None = None
    knowledge: str | None = None
    explain: bool = False
    requires_images: bool = False

    @property
    def uses_images(self):
        return self.requires_images or self.knowledge is not None

    @property
    def options(self):
        return SimpleNamespace(explain=self.explain)

    def clear_cache(self):
        self.processor.clear_cache()

    def provenance(self):
        return {
            "reader": "echo",
            "processor": self.processor.provenance(),
            "settings": {"shot_vectors": self.shot_vectors},
            "knowledge": self.knowledge,
        }

    def __call__(self, rows, choices, return_evidence=False, return_prompt_tokens=False, **options):
        self.calls.append((rows, choices))
        if "image" in rows[0]:
            columns = ([row.get(name) for row in rows] for name in ("image", "question", "choices"))
            contexts = self.processor.describe(*columns)
        else:
            contexts = [Context.from_row(row) for row in rows]
        results = []
        for context in contexts:
            candidates = context.question_features.choices if choices else context.question_features.candidates
            best = max(candidates, key=lambda candidate: candidate.logprob)
            result = {"answer": best.answer, "score": 1 / (1 - best.logprob)}
            if return_evidence:
                result["evidence"] = {"caption": context.scene.caption}
            if return_prompt_tokens:
                result["prompt_tokens"] = 12
            if self.knowledge:
                result["citation"] = {"text": best.answer, "source": self.knowledge}
            if self.explain:
                result["explanation"] = f"It is {best.answer}."
            results.append([result])
        return results


def save_image(path, shade, format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (48, 32), (shade % 256, 90, 200)).save(path, format)
    return path


def get_image_name(index):
    """Return the `image` cell of a row of `save_questions`."""
    return f"{IMAGE_DIRECTORY}/{index}.png"


def read_files(directory):
    """Return the content of every file below `directory`, except those of unfinished runs."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path: (directory / path).read_bytes() for path in paths if "unfinished" not in str(path.parent)}


def save_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def save_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def save_questions(directory, count, name="questions.csv", **columns):
    """Write a table of `count` rows, each with its own image. A column is a list, or one value for all rows."""
    rows = []
    for index in range(count):
        save_image(directory / get_image_name(index), index)
        row = {"image": get_image_name(index), "question": f"What is thing{index}"}
        rows.append(row | {key: value[index] if isinstance(value, list) else value for key, value in columns.items()})
    return save_csv(directory / name, rows)


def save_benchmarks(directory, count=5):
    """Write synthetic questions in the layout of the official files, with all their images."""
    files = {}
    for first_id, subset in ((10, "train2014"), (20, "val2014")):
        ids = range(first_id, first_id + count)
        files[f"OpenEnded_mscoco_{subset}_questions.json"] = {
            "data_subtype": subset,
            "questions": [{"image_id": i, "question_id": i * 10 + 5, "question": f"Is {i} racing"} for i in ids],
        }
        answers = [{"raw_answer": "racing", "answer": "race"}] * 10
        files[f"mscoco_{subset}_annotations.json"] = {
            "question_types": {"four": "Sports and Recreation"},
            "annotations": [{"question_id": i * 10 + 5, "question_type": "four", "answers": answers} for i in ids],
        }
        for i in ids:
            save_image(directory / "coco" / subset / f"COCO_{subset}_{i:012d}.jpg", i)
    inputs = {"question": "Where is it indoors", "choices": ["harbour", "zoo"], "difficult_direct_answer": False}
    labels = {"direct_answers": ["zoo"] * 10, "correct_choice_idx": 1, "rationales": ["There are cages."]}
    for first_id, subset in ((30, "train"), (40, "val"), (50, "test")):
        ids = range(first_id, first_id + count)
        files[f"aokvqa_v1p0_{subset}.json"] = [
            {"split": subset, "image_id": i, "question_id": f"q{i}"} | inputs | ({} if subset == "test" else labels)
            for i in ids
        ]
        for i in ids:
            save_image(directory / "coco" / f"{subset}2017" / f"{i:012d}.jpg", i)
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content), encoding="utf-8")
    return directory


def pack_annotations(source, directory):
    """Write the archives that the benchmarks' sites publish."""
    directory.mkdir(exist_ok=True)
    for path in source.glob("*mscoco*.json"):
        shutil.make_archive(directory / path.name, "zip", source, path.name)
    with tarfile.open(directory / "aokvqa_v1p0.tar.gz", "w:gz") as archive:
        for path in source.glob("aokvqa*.json"):
            archive.add(path, path.name)
    return directory
