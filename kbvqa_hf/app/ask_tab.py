"""The tab in which users ask: its controls, and their event handlers."""

from collections.abc import AsyncIterator
from typing import Any
from uuid import uuid4

import gradio as gr

from kbvqa_hf.app import views
from kbvqa_hf.app.handler import (
    COMPONENT_LABELS,
    EXAMPLE_CATALOG,
    NO_DOCUMENTS,
    UPLOADED_DOCUMENTS,
    QuestionHandler,
    Submission,
)
from kbvqa_hf.app.samples import CATALOG_SAMPLES, get_general_samples
from kbvqa_hf.app.session import SessionState
from kbvqa_hf.app.uploads import UPLOAD_TTL_SECONDS, Upload
from kbvqa_hf.app.work_queue import JobError, WorkQueue
from kbvqa_hf.modeling.routing import EFFORTS
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline
from kbvqa_hf.utils.templates import render_template

EXPIRY_CHECK_SECONDS = 60
EVENT_OPTIONS: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",
    "preprocess": False,  # Gradio would decode the image itself, and say only "Error" of a damaged one.
    "concurrency_limit": None,  # `WorkQueue` orders the work, after the handler has shown its progress.
}

type FileData = dict[str, Any]


class AskTab:
    """Adds the controls to the current `gr.Blocks`.

    A question's event carries its own image and settings, so later changes to the controls cannot affect it.
    """

    def __init__(self, vqa: KBVQAPipeline, work_queue: WorkQueue) -> None:
        self.vqa, self.work_queue, self.handler = vqa, work_queue, QuestionHandler(vqa)
        self.session = gr.State(
            SessionState(), time_to_live=UPLOAD_TTL_SECONDS, delete_callback=SessionState.remove_documents
        )
        with gr.Row():
            with gr.Column(scale=2):
                self._add_inputs()
                self._add_settings()
                self._add_samples()
            with gr.Column(scale=3):
                placeholder = views.render_message("Each answer appears here, with its source and evidence.")
                self.answers = gr.HTML(placeholder, js_on_load=render_template("app_scroll.js"), elem_id="answers")
        self._connect_events()

    def _add_inputs(self) -> None:
        self.image = gr.Image(label="Image", sources=["upload", "clipboard"], height=220, buttons=[], elem_id="image")
        self.image_error = gr.HTML(visible=False, elem_id="image-error")
        self.question = gr.Textbox(label="Question", max_lines=1, elem_id="question")
        # What decides an answer is never in the collapsed panel.
        self.choices = gr.Textbox(label="Choices", placeholder="Optional, one on each line", lines=2)
        sources = self.handler.document_sources
        self.document_source = gr.Radio(sources, value=sources[0], label="Documents")
        with gr.Column(visible=False) as self.upload_panel:
            label = "Add documents and their reference images"
            self.files = gr.File(label=label, file_count="multiple", height=140, elem_id="files")
            self.documents = gr.HTML(views.render_documents(SessionState()), elem_id="documents")
            self.remove_button = gr.Button("Remove uploads", size="sm")
        self.ask_button = gr.Button("Ask", variant="primary", elem_id="ask")

    def _add_settings(self) -> None:
        names, options = self.handler.components, self.vqa.options
        with gr.Accordion("Settings", open=False):
            labeled_names = [(COMPONENT_LABELS[name], name) for name in names]
            self.components = gr.CheckboxGroup(labeled_names, value=names, label="Components", visible=bool(names))
            self.effort = gr.Radio(list(EFFORTS), value=options.effort, label="Effort")
            self.explain = gr.Checkbox(options.explain, label="Explain the answer")

    def _add_samples(self) -> None:
        groups = [
            ("Samples: general knowledge", get_general_samples(), NO_DOCUMENTS),
            ("Samples: the example catalog", CATALOG_SAMPLES, EXAMPLE_CATALOG),
        ]
        for label, questions, source in groups:
            if source in self.handler.document_sources:
                gr.Examples(
                    [[str(path), question, "", source] for path, question in questions.items()],
                    [self.image, self.question, self.choices, self.document_source],
                    label=label,
                    example_labels=list(questions.values()),
                    cache_examples=False,
                    api_visibility="private",
                )

    def _connect_events(self) -> None:
        # The browser reads the inputs in order and waits for an upload in progress, so the uploads come last.
        settings = [self.choices, self.document_source, self.components, self.effort, self.explain]
        gr.on(
            [self.ask_button.click, self.question.submit],
            self.on_question,
            [self.session, self.question, *settings, self.image, self.files],
            [self.session, self.answers, self.documents],
            trigger_mode="multiple",  # By default, Gradio drops a click while the previous one is pending.
            **EVENT_OPTIONS,
        )
        self.files.upload(
            self.on_document_upload,
            [self.session, self.files],
            [self.session, self.files, self.documents],
            trigger_mode="multiple",
            **EVENT_OPTIONS,
        )
        self.remove_button.click(self.on_document_removal, self.session, self.documents, **EVENT_OPTIONS)
        self.document_source.change(on_source_change, self.document_source, self.upload_panel, **EVENT_OPTIONS)
        self.image.change(on_image_change, self.image, self.image_error, **EVENT_OPTIONS)
        timer = gr.Timer(EXPIRY_CHECK_SECONDS)
        timer.tick(on_expiry_check, [self.session, self.image], [self.documents, self.image], **EVENT_OPTIONS)

    async def on_question(
        self,
        session: SessionState,
        question: str | None,
        choices: str | None,
        document_source: str,
        components: list[str],
        effort: str,
        explain: bool,
        image: FileData | None,
        files: list[FileData] | None,
    ) -> AsyncIterator[tuple[SessionState, str, object]]:
        submission = Submission(
            Upload.from_file_data(image) if image else None,
            question or "",
            tuple(line.strip() for line in (choices or "").splitlines() if line.strip()),
            document_source,
            tuple(name for name in self.handler.components if name not in components),
            effort,
            explain,
        )
        card_id = uuid4().hex

        def render_answer() -> str:
            if files:  # Ask was pressed during their upload, whose own event may come later.
                session.add_documents(list(map(Upload.from_file_data, files)), self.vqa)
            return views.render_card(card_id, submission, self.handler.answer_question(submission, session.documents))

        session.set_card(card_id, views.render_card(card_id, submission))
        yield session, session.join_cards(), gr.skip()
        try:
            html = await self.work_queue.run_job(render_answer)
        except JobError as error:
            html = views.render_card(card_id, submission, error=str(error))
        session.set_card(card_id, html)
        yield session, session.join_cards(), views.render_documents(session)

    async def on_document_upload(
        self, session: SessionState, files: list[FileData] | None
    ) -> AsyncIterator[tuple[SessionState, object, str]]:
        """Index `files`. The file input is emptied, so that the page lists only what the server holds."""
        session.pending_upload_count += 1
        yield session, None, views.render_documents(session)
        uploads = list(map(Upload.from_file_data, files or ()))
        try:
            await self.work_queue.run_job(session.add_documents, uploads, self.vqa)
        except JobError as error:
            session.document_error = f"The files were not added. {error}"
        session.pending_upload_count -= 1
        yield session, gr.skip(), views.render_documents(session)

    async def on_document_removal(self, session: SessionState) -> str:
        try:
            await self.work_queue.run_job(session.remove_documents)  # A waiting question may still need them.
        except JobError as error:
            session.document_error = f"The files were not removed. {error}"
        return views.render_documents(session)


def on_source_change(document_source: str) -> gr.Column:
    return gr.Column(visible=document_source == UPLOADED_DOCUMENTS)


def on_image_change(image: FileData | None) -> dict[str, Any]:
    """Report an unreadable image at once."""
    try:
        if image:
            Upload.from_file_data(image).load_image()
    except ValueError as error:
        return gr.update(value=views.render_message(str(error), is_error=True), visible=True)
    return gr.update(value="", visible=False)


def on_expiry_check(session: SessionState, image: FileData | None) -> tuple[str, object]:
    """Remove from the page the uploads that the server has deleted."""
    is_expired = image and not Upload.from_file_data(image).path.is_file()
    return views.render_documents(session), None if is_expired else gr.skip()
