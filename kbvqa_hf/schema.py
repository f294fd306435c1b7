"""The values that travel from an image to the reader, and their dataset columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from kbvqa_hf.utils.images import DecodedImage


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    box: tuple[float, ...]
    """x1, y1, x2, y2, in pixels of the EXIF-transposed image at its full size."""


@dataclass(frozen=True)
class Scene:
    """The features that depend on the image alone."""

    caption: str = ""
    objects: tuple[DetectedObject, ...] = ()
    """In descending order of score."""
    text: tuple[str, ...] = ()
    """The OCR lines, in reading order."""


@dataclass(frozen=True)
class Candidate:
    answer: str
    logprob: float


@dataclass(frozen=True)
class QuestionFeatures:
    """The features that depend on the image and the question."""

    candidates: tuple[Candidate, ...] = ()
    """In descending order of log-probability. They never depend on the choices."""
    choices: tuple[Candidate, ...] = ()
    """The scored choices, in their original order."""
    guided_captions: tuple[str, ...] = ()
    image_embedding: tuple[float, ...] = ()
    latent_embedding: tuple[float, ...] = ()
    """The captioner's hidden state at the start of its answer."""


@dataclass(frozen=True)
class Context:
    """A question with everything that the vision models extracted for it: one row of a built dataset."""

    question: str
    scene: Scene = Scene()
    question_features: QuestionFeatures = QuestionFeatures()
    image_hash: str = ""

    def to_row(self) -> dict[str, Any]:
        """Return the context under the column names of a built dataset."""
        scene, features = self.scene, self.question_features
        return {
            "question": self.question,
            "photo_hash": self.image_hash,
            "caption": scene.caption,
            "objects": [{"label": item.label, "score": item.score, "box": list(item.box)} for item in scene.objects],
            "photo_text": list(scene.text),
            "guided_captions": list(features.guided_captions),
            "candidates": [{"answer": item.answer, "logprob": item.logprob} for item in features.candidates],
            "weighed_choices": [{"answer": item.answer, "logprob": item.logprob} for item in features.choices],
            "photo_vector": list(features.image_embedding),
            "latent_vector": list(features.latent_embedding),
        }

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Context:
        """Read the columns that `to_row` writes. A missing column counts as empty."""

        def get_list(name: str) -> tuple[Any, ...]:
            return () if row.get(name) is None else tuple(row[name])

        def get_candidates(name: str) -> tuple[Candidate, ...]:
            return tuple(Candidate(item["answer"], item["logprob"]) for item in get_list(name))

        objects = tuple(
            DetectedObject(item["label"], item["score"], tuple(item["box"])) for item in get_list("objects")
        )
        features = QuestionFeatures(
            candidates=get_candidates("candidates"),
            choices=get_candidates("weighed_choices"),
            guided_captions=get_list("guided_captions"),
            image_embedding=get_list("photo_vector"),
            latent_embedding=get_list("latent_vector"),
        )
        scene = Scene(row.get("caption") or "", objects, get_list("photo_text"))
        return cls(row["question"], scene, features, row.get("photo_hash") or "")


def has_precomputed_context(row: Mapping[str, Any]) -> bool:
    """Return whether `row` comes from a built dataset. A user's own `caption` column is not enough."""
    return "photo_hash" in row or {"caption", "objects", "candidates"} <= row.keys()


@dataclass(frozen=True)
class Shot:
    """A few-shot example."""

    context: Context
    answer: str


type ImageSource = Path | str | bytes | DecodedImage
"""A reference image that `load_image` opens: an absolute path, a URL or data URI, a file's bytes, or pixels."""


@dataclass(frozen=True)
class Passage:
    """A retrievable unit of the user's documents: a paragraph, a list item, or a table row."""

    text: str
    source: str
    """The file name, or the index in a list or dataset."""
    location: str = ""
    """The position in the file: "page 3", "row 14", "line 20"."""
    score: float = 0.0
    """The retrieval score."""
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)
    """For a table row, every cell as displayed, by header and without image columns. "" is an empty cell."""
    headings: tuple[str, ...] = ()
    """The section headings above the passage, outermost first."""
    images: tuple[ImageSource, ...] = field(default=(), repr=False, compare=False)
    """The reference images of the passage's row or section."""

    def to_dict(self) -> dict[str, Any]:
        """Return the passage as evidence reports it."""
        return {"text": self.text, "source": self.source, "place": self.location, "score": self.score}

    def to_citation(self) -> Citation:
        return Citation(text=self.text, source=self.source, place=self.location, fields=dict(self.fields))


class Citation(TypedDict):
    """The passage or table row that supports an answer."""

    text: str
    source: str
    place: str
    fields: dict[str, str]
    """A row's cells by header. Empty for prose."""
