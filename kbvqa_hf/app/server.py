"""Serving the page and the endpoint: on loopback by default, and without analytics."""

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from kbvqa_hf.app import DEFAULT_MAX_UPLOAD_MB, LOOPBACK_HOST
from kbvqa_hf.app.api import create_ask_route
from kbvqa_hf.app.page import Panels, build_page
from kbvqa_hf.app.uploads import UploadsOnlyMiddleware, create_preview_routes
from kbvqa_hf.app.work_queue import WorkQueue
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline
from kbvqa_hf.utils.templates import render_template

MAX_SESSIONS = 100
MAX_WAITING_EVENTS = 50


def launch_server(
    vqa: KBVQAPipeline,
    panels: Panels | None = None,
    host: str = LOOPBACK_HOST,
    port: int | None = None,
    max_upload_mb: float = DEFAULT_MAX_UPLOAD_MB,
) -> gr.Blocks:
    """Start the demo in a background thread.

    Args:
        vqa: The pipeline that answers.
        panels: The content of the tabs beside Ask.
        host: The address to listen on.
        port: The port. By default, the first free one from 7860.
        max_upload_mb: The maximum size of a file. A request may have twice that.

    Returns:
        The page. `local_url` is its URL, and `close()` stops the server.
    """
    max_upload_bytes, work_queue = int(max_upload_mb * 2**20), WorkQueue()
    routes = [create_ask_route(vqa, work_queue, max_upload_bytes), *create_preview_routes()]
    middleware = [Middleware(UploadsOnlyMiddleware, max_body_bytes=2 * max_upload_bytes)]
    if host in (LOOPBACK_HOST, "localhost"):  # Prevents DNS rebinding.
        middleware.append(Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_HOST, "localhost"]))
    page = build_page(vqa, work_queue, panels or {})
    page.queue(max_size=MAX_WAITING_EVENTS).launch(
        server_name=host,
        server_port=port,
        # These five are explicit, since an environment variable would otherwise decide each.
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=max_upload_bytes,
        state_session_capacity=MAX_SESSIONS,
        app_kwargs={"middleware": middleware, "routes": routes},
        footer_links=[],
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"]),
        css=render_template("app_style.css"),
        prevent_thread_lock=True,
        quiet=True,
    )
    return page
