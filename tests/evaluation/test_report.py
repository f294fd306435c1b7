import json
import re
from base64 import b64decode, b64encode
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from kbvqa_hf.data.build import build
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.evaluation.report import render_report, write_report
from kbvqa_hf.evaluation.scoring import score_predictions
from kbvqa_hf.utils.files import OverwriteError
from tests.data.fakes import Processor, save_csv, save_questions

MARKUP = "<script>alert(1)</script> {{ 7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def get_images(self, kind):
        return [b64decode(source.split(",")[1]) for source in self.sources if source.startswith(f"data:image/{kind}")]


@pytest.fixture
def table(tmp_path):
    return save_questions(tmp_path, 4, answer="cat", category=["<b>$\\x$", "猫", "猫", "猫"])


def save_predictions(directory, **columns):
    answers = enumerate(["cat", "cat", MARKUP, ""], 1)
    return save_csv(
        directory / "p.csv", [{"question_id": key, "answer": answer, **columns} for key, answer in answers]
    )


def test_report_embeds_plots_images_and_evidence_and_escapes_text(tmp_path, table):
    evidence = json.dumps({"caption": MARKUP, "objects": [{"label": "kite", "score": 0.912, "box": [1, 2, 3, 4]}]})
    result = score_predictions(save_predictions(tmp_path, score=0.9, prompt_tokens=80, evidence=evidence), table)
    write_report(result, tmp_path / "new" / "report.html")
    page = Page((tmp_path / "new" / "report.html").read_text(encoding="utf-8"))
    assert (len(page.get_images("svg")), len(page.get_images("jpeg")), len(page.sources)) == (3, 4, 7)
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 5
    assert "kite (score 0.91)" in page.text
    assert "calibration error: 40.0 points" in page.text
    assert {"<b>$\\x$", "猫"} <= set(ElementTree.fromstring(page.get_images("svg")[0]).itertext())


def test_report_takes_images_and_evidence_from_a_built_dataset(tmp_path, table):
    build(Processor(), open_questions(table), tmp_path / "built", progress=False)
    page = Page(render_report(score_predictions(save_predictions(tmp_path), tmp_path / "built")))
    assert len(page.get_images("jpeg")) == len(re.findall(r"small \(\d", page.text)) == 4
    assert "Needs the prompt_tokens column" in page.text


def test_report_omits_remote_and_damaged_images(tmp_path, monkeypatch):
    connections = []
    monkeypatch.setattr("socket.socket.connect", lambda self, address: connections.append(address))
    images = ["http://localhost/cat.jpg", "questions.csv", "gone.jpg", ""]
    table = save_questions(tmp_path, 4, answer="cat", image=images)
    page = Page(render_report(score_predictions(save_predictions(tmp_path), table)))
    assert (page.sources, connections) == ([], [])
    assert "What is thing0" in page.text


def test_write_report_rejects_a_path_that_is_not_html(tmp_path, table):
    predictions = save_predictions(tmp_path)
    with pytest.raises(ValueError, match=r"\.html"):
        write_report(score_predictions(predictions, table), predictions)


def test_report_finds_images_by_name_in_the_image_directory(tmp_path):
    table = save_questions(tmp_path, 4, answer="cat", image=["0", "1", "2.png", "missing"])
    page = Page(render_report(score_predictions(save_predictions(tmp_path), table), tmp_path))
    assert len(page.get_images("jpeg")) == 3


def test_report_shows_images_that_are_embedded_in_a_table(tmp_path, table):
    image = b64encode(next(tmp_path.glob("*/0.png")).read_bytes()).decode()
    table = save_questions(tmp_path, 4, answer="cat", image=image)
    assert len(Page(render_report(score_predictions(save_predictions(tmp_path), table))).get_images("jpeg")) == 4


def test_write_report_replaces_its_own_report_on_the_same_files(tmp_path, table):
    predictions, path = save_predictions(tmp_path), tmp_path / "report.html"
    write_report(score_predictions(predictions, table), path)
    write_report(score_predictions(predictions, table, "lenient"), path)
    assert "lenient" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("existing", ["unrelated page", "edited report", "report on other predictions"])
def test_write_report_replaces_other_content_only_with_overwrite(tmp_path, table, existing):
    predictions, path = save_predictions(tmp_path), tmp_path / "report.html"
    write_report(score_predictions(predictions, table), path)
    if existing == "unrelated page":
        path.write_bytes(b"<h1>Home</h1>")
    elif existing == "edited report":
        path.write_bytes(path.read_bytes().replace(b"<h1>", b"<p>My notes</p><h1>"))
    else:
        predictions = predictions.rename(tmp_path / "other.csv")
    content, result = path.read_bytes(), score_predictions(predictions, table)
    with pytest.raises(OverwriteError, match="overwrite=True"):
        write_report(result, path)
    assert path.read_bytes() == content
    write_report(result, path, overwrite=True)
    assert path.read_bytes() != content
