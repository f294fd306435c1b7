"""The whole page in a browser, as `kbvqa app` starts it on tiny default models."""

import argparse
import json

import httpx2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from examples.app_picture import ask_question, upload_image
from kbvqa_hf import draw_boxes
from kbvqa_hf.cli import app
from tests import default_models
from tests.app.helpers import MARKUP, decode_data_uri, save_image
from tests.data.fakes import save_questions


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("app")
    table = save_questions(directory, 3, answers=["kite", MARKUP, "cat"], category="Things")
    rows = [{"question_id": index, "answer": answer} for index, answer in enumerate(["kite", "dog", MARKUP], 1)]
    (directory / "run.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    parser = argparse.ArgumentParser()
    app.add_arguments(parser)
    flags = ["--dataset", table, "--run", directory / "run.jsonl", table, "--effort", "high", "--no-ocr"]
    settings = ["--set", "caption_max_tokens=6", "--set", "candidates=4"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        default_models.use_tiny_models(monkeypatch, default_models.fill_cache(directory / "hub"))
        page = app.start_demo(parser.parse_args([*map(str, flags), *settings]))
        yield page
        page.close()


def test_page_shows_evidence_and_applies_settings(tab, tmp_path):
    upload_image(tab, save_image(tmp_path, "red"))
    first_card = ask_question(tab, MARKUP)
    assert first_card.locator(".kb-question").text_content() == MARKUP
    expect(first_card).to_contain_text("score 0.")
    expect(first_card).to_contain_text("Caption:")
    assert first_card.locator(".kb-bars i").count() > 1
    expect(first_card.locator(".kb-explanation")).to_have_count(0)

    tab.get_by_role("button", name="Settings").click()
    tab.get_by_label("Caption", exact=True).uncheck()
    tab.get_by_label("Explain the answer").check()
    second_card = ask_question(tab, MARKUP)
    first_prompt, second_prompt = (card.locator("pre").text_content() for card in (first_card, second_card))
    assert len(second_prompt) < len(first_prompt)
    expect(second_card.locator(".kb-disabled")).to_have_text("Switched off: Caption")
    expect(second_card.locator(".kb-explanation")).to_be_visible()
    assert tab.evaluate("window.ran") is None

    tab.locator("#question").get_by_role("textbox").fill(" ")
    tab.locator("#question").get_by_role("textbox").press("Enter")
    expect(tab.locator(".kb-error")).to_have_text("The question is empty")
    expect(tab.locator(".kb-answer")).to_have_count(2)


def test_page_labels_overlapping_boxes_with_draw_boxes(server, tab, tmp_path):
    path = save_image(tmp_path, "white")
    fields = {"question": "What is this?", "return_evidence": "true"}
    answers = httpx2.post(f"{server.local_url}api/ask", data=fields, files={"image": path.read_bytes()}, timeout=60)
    assert len(answers.json()[0]["evidence"]["objects"]) == 2
    upload_image(tab, path)
    figure = decode_data_uri(ask_question(tab, "What is this?").locator(".kb-query img").get_attribute("src"))

    def count_differing_pixels(image):
        return (np.abs(np.asarray(figure.convert("L"), int) - np.asarray(image.convert("L"))) > 64).sum()

    assert count_differing_pixels(draw_boxes(path, answers.json())) == 0
    assert count_differing_pixels(Image.open(path)) > 1000


def test_catalog_sample_selects_the_example_catalog(tab):
    tab.get_by_text("Who supplies this?").click()
    expect(tab.get_by_label("Example catalog", exact=True)).to_be_checked()
    card = ask_question(tab, "What is the price of the Zestrel Lemon Soda?")  # Tiny models match only by name.
    expect(card.locator(".kb-query")).to_have_text("soda.jpg")
    expect(card.locator(".kb-bars").first).to_contain_text("Zestrel Lemon Soda")


def test_page_shows_statistics_and_results(tab):
    tab.get_by_role("tab", name="Datasets").click()
    expect(tab.locator(".kb-figures")).to_contain_text("Questions3")
    expect(tab.get_by_alt_text("Question word")).to_be_visible()
    tab.get_by_role("tab", name="Results").click()
    report = tab.frame_locator(".kb-report")
    expect(report.locator("table").first).to_contain_text("33.33")
    assert MARKUP in report.locator("dd b").all_text_contents()
