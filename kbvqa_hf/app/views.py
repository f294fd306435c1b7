"""The page's panels as HTML. The templates escape all text from users, models and documents."""

from base64 import b64encode
from dataclasses import replace

from kbvqa_hf.app.handler import COMPONENT_LABELS, NO_DOCUMENTS, Reply, Submission
from kbvqa_hf.app.session import SessionState
from kbvqa_hf.app.thumbnails import encode_jpeg, shrink_image
from kbvqa_hf.evaluation.plots import render_svg
from kbvqa_hf.evaluation.statistics import LABELS, TITLES, Statistics, plot_statistics
from kbvqa_hf.utils.templates import render_template
from kbvqa_hf.vision.drawing import draw_boxes

MAX_FIGURE_SIDE = 440
MAX_REFERENCE_SIDE = 320


def render_message(text: str, is_error: bool = False) -> str:
    return render_template("app_message.html", text=text, is_error=is_error)


def render_card(card_id: str, submission: Submission, reply: Reply | None = None, error: str | None = None) -> str:
    """Return a question with its `reply` or its `error`. With neither, it is shown as in progress."""
    image_uri = reference_uri = None
    if reply:
        # Boxes are drawn after the reduction, so that their labels stay legible.
        reduced_image = replace(reply.image, image=shrink_image(reply.image.image, MAX_FIGURE_SIDE))
        image_uri = _create_data_uri(encode_jpeg(draw_boxes(reduced_image, reply.answer), MAX_FIGURE_SIDE), "jpeg")
    if reply and reply.reference_image:
        reference_uri = _create_data_uri(encode_jpeg(reply.reference_image, MAX_REFERENCE_SIDE), "jpeg")
    return render_template(
        "app_card.html",
        card_id=card_id,
        submission=submission,
        uses_documents=submission.document_source != NO_DOCUMENTS,
        disabled_labels=[COMPONENT_LABELS[name] for name in submission.disabled_components],
        reply=reply,
        error=error,
        image_uri=image_uri,
        reference_uri=reference_uri,
    )


def render_documents(session: SessionState) -> str:
    if session.pending_upload_count:
        return render_message("Indexing...")
    return render_template("app_documents.html", documents=session.documents, error=session.document_error)


def render_statistics(statistics: Statistics) -> str:
    figures = {
        LABELS[name]: f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
        for name, value in statistics.figures.items()
    }
    plots = {
        TITLES[name]: _create_data_uri(render_svg(figure), "svg+xml")
        for name, figure in plot_statistics(statistics).items()
    }
    return render_template("app_statistics.html", figures=figures, plots=plots)


def render_report_frame(report_html: str) -> str:
    """Return what `kbvqa score --report` writes, in a sandboxed frame."""
    return render_template("app_report.html", report_html=report_html)


def _create_data_uri(data: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{b64encode(data).decode()}"
