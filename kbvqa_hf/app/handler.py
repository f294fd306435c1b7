"""Answering the page's questions. Every user's pipeline shares the same loaded models."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from kbvqa_hf.app.documents import UploadedDocuments
from kbvqa_hf.app.samples import CATALOG_PATH
from kbvqa_hf.app.uploads import Upload
from kbvqa_hf.pipelines.kbvqa import Answer, KBVQAPipeline
from kbvqa_hf.utils.images import DecodedImage

COMPONENT_LABELS = {
    "caption": "Caption",
    "guided_captions": "Guided captions",
    "objects": "Objects",
    "text": "Text in the image",
    "candidates": "Vision model's answers",
}
# The document sources, by their labels in the page.
NO_DOCUMENTS = "None"
SERVER_DOCUMENTS = "This server's"
EXAMPLE_CATALOG = "Example catalog"
UPLOADED_DOCUMENTS = "Your uploads"

MIN_MATCH_SCORE = 0.5
"""An abstention shows the best entity only if it is more probably right than wrong."""


@dataclass(frozen=True)
class Submission:
    """The page's controls at the moment that a question was asked."""

    image: Upload | None
    question: str
    choices: tuple[str, ...]
    document_source: str
    disabled_components: tuple[str, ...]
    effort: str
    explain: bool


@dataclass(frozen=True)
class Reply:
    image: DecodedImage
    answer: Answer
    """The best answer, with its evidence."""
    entity: Mapping[str, Any] | None
    """The item of `evidence["entities"]` that a cited answer or an abstention is about."""
    reference_image: Image.Image | None


class QuestionHandler:
    """Applies a submission's settings to `vqa`, for that question only.

    Attributes:
        components: The keys of `COMPONENT_LABELS` that `vqa` uses.
        document_sources: The sources that a user may select. The first is the default.
    """

    def __init__(self, vqa: KBVQAPipeline) -> None:
        self.vqa, self._settings = vqa, vqa.processor.settings
        self.components: list[str] = list(self._settings.get_enabled_fields())
        if self._settings.get_candidate_count():
            self.components.append("candidates")
        if not vqa.provenance()["knowledge"]:
            self.document_sources = [NO_DOCUMENTS, EXAMPLE_CATALOG, UPLOADED_DOCUMENTS]
        elif vqa.options.require_citation:
            self.document_sources = [SERVER_DOCUMENTS, UPLOADED_DOCUMENTS]
        else:
            self.document_sources = [SERVER_DOCUMENTS, NO_DOCUMENTS, UPLOADED_DOCUMENTS]

    def answer_question(self, submission: Submission, documents: UploadedDocuments | None = None) -> Reply:
        """Answer `submission`. `documents` are those that its user has uploaded.

        Raises:
            ValueError: If the image or the selected documents are missing, or an input is invalid.
        """
        if submission.image is None:
            raise ValueError("Add an image first.")
        image = submission.image.load_image()
        vqa = self._select_pipeline(submission.document_source, documents)
        if disabled := submission.disabled_components:
            vqa = vqa.replace(
                show=[name for name in self._settings.show if name not in disabled],
                answering="generate" if "candidates" in disabled else self._settings.answering,
            )
        [answer] = vqa(
            image,
            submission.question,
            choices=submission.choices or None,
            effort=submission.effort,
            explain=submission.explain,
            return_evidence=True,
            top_k=1,
        )
        entity = _find_matched_entity(answer)
        item = answer.get("citation") or entity
        return Reply(image, answer, entity, vqa.get_reference_image(item) if item else None)

    def _select_pipeline(self, source: str, documents: UploadedDocuments | None) -> KBVQAPipeline:
        if source not in self.document_sources:
            raise ValueError(f"Select the documents to search: {', '.join(self.document_sources)}.")
        if source == self.document_sources[0]:
            return self.vqa
        if source == UPLOADED_DOCUMENTS:
            if documents is None or documents.vqa is None:
                raise ValueError("You have no readable uploads, or they have expired. Upload your documents.")
            return documents.vqa
        return self._catalog_vqa if source == EXAMPLE_CATALOG else self._general_vqa

    @cached_property
    def _catalog_vqa(self) -> KBVQAPipeline:
        return self.vqa.replace(knowledge=CATALOG_PATH)

    @cached_property
    def _general_vqa(self) -> KBVQAPipeline:
        return self.vqa.replace(knowledge=None)


def _find_matched_entity(answer: Answer) -> Mapping[str, Any] | None:
    """Return the recognized entity. A guess from the models' own knowledge has none, so that it looks unsourced."""
    entities = answer["evidence"]["entities"]
    if not entities or answer["evidence"]["route"] != "documents":
        return None
    best = entities[0]
    if citation := answer.get("citation"):
        return best if (best["source"], best["place"]) == (citation["source"], citation["place"]) else None
    return best if best["score"] >= MIN_MATCH_SCORE else None
