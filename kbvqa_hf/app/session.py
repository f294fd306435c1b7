"""What the server keeps for one browser tab."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kbvqa_hf.app.documents import UploadedDocuments
from kbvqa_hf.app.uploads import Upload
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline

MAX_CARDS = 20


@dataclass
class SessionState:
    documents: UploadedDocuments | None = None
    document_error: str | None = None
    """Why the last upload was rejected."""
    pending_upload_count: int = 0
    cards: dict[str, str] = field(default_factory=dict)
    """The HTML of each question and its answer by id, oldest first."""

    def add_documents(self, uploads: Sequence[Upload], vqa: KBVQAPipeline) -> None:
        """Index `uploads` together with the earlier ones, which stay in use if this raises."""
        documents = UploadedDocuments([*(self.documents.uploads if self.documents else ()), *uploads], vqa)
        self.remove_documents()
        self.documents = documents

    def remove_documents(self) -> None:
        if self.documents:
            self.documents.delete_files()
        self.documents = self.document_error = None

    def set_card(self, card_id: str, html: str) -> None:
        self.cards[card_id] = html
        if len(self.cards) > MAX_CARDS:
            del self.cards[next(iter(self.cards))]

    def join_cards(self) -> str:
        """Return the HTML of all cards, newest first."""
        return "".join(reversed(self.cards.values()))
