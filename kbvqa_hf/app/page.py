"""The demo's page and its tabs."""

from collections.abc import Mapping

import gradio as gr

from kbvqa_hf.app.ask_tab import AskTab
from kbvqa_hf.app.uploads import UPLOAD_TTL_SECONDS
from kbvqa_hf.app.work_queue import WorkQueue
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline

CLEANUP_INTERVAL_SECONDS = 300
INTRODUCTION = """\
# Knowledge-based VQA
Ask what an image alone cannot tell. Answers come from the models' knowledge, or from documents with a citation."""

type Panels = Mapping[str, Mapping[str, str]]
"""For each tab's title, the HTML of its panels by name."""


def build_page(vqa: KBVQAPipeline, work_queue: WorkQueue, panels: Panels) -> gr.Blocks:
    """Return a page with the Ask tab, and a tab for each title of `panels` that has any."""
    delete_cache = (CLEANUP_INTERVAL_SECONDS, UPLOAD_TTL_SECONDS)
    with gr.Blocks(title="Knowledge-based VQA", analytics_enabled=False, delete_cache=delete_cache) as page:
        gr.Markdown(INTRODUCTION)
        with gr.Tab("Ask"):
            AskTab(vqa, work_queue)
        for title, html_by_name in panels.items():
            if html_by_name:
                with gr.Tab(title):
                    _add_panel_selector(title, html_by_name)
    return page


def _add_panel_selector(title: str, html_by_name: Mapping[str, str]) -> None:
    """Users select among the panels that the owner named, and never enter a path."""
    first_name = next(iter(html_by_name))
    selector = gr.Radio(list(html_by_name), value=first_name, label=title, show_label=False)
    panel = gr.HTML(html_by_name[first_name])
    selector.change(lambda name: html_by_name[name], selector, panel, api_visibility="private")
