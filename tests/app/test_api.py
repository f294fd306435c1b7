import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx2
import pytest

from kbvqa_hf.app import work_queue
from tests.app.helpers import SHELF_QUESTION, TIMEOUT_SECONDS, save_image
from tests.fake_hub import FakeHub

DOCS_PATH = Path(__file__).parents[2] / "docs" / "app.md"


@pytest.fixture
def image_path(tmp_path):
    return save_image(tmp_path, "red", "cat.jpg")


@pytest.fixture
def post(server, image_path):
    def post(image=None, **fields):
        files = {"image": ("cat.jpg", image_path.read_bytes() if image is None else image)}
        return httpx2.post(f"{server.local_url}api/ask", data=fields, files=files, timeout=TIMEOUT_SECONDS)

    return post


@pytest.mark.skipif(not shutil.which("curl"), reason="requires curl")
def test_documented_curl_command_returns_the_pipeline_output(server, catalog_vqa, image_path):
    [command] = re.findall(r"(?m)^curl .+$", DOCS_PATH.read_text(encoding="utf-8"))
    *arguments, url = shlex.split(command)
    arguments += ["--noproxy", "*", server.local_url + url.removeprefix("http://127.0.0.1:7860/")]
    output = subprocess.run(arguments, cwd=image_path.parent, capture_output=True, check=True).stdout
    [question] = [item.removeprefix("question=") for item in arguments if item.startswith("question=")]
    assert json.loads(output) == catalog_vqa(image_path, question)


def test_endpoint_returns_a_citation_and_evidence(post, catalog_vqa, image_path):
    answers = post(question=SHELF_QUESTION, return_evidence="true", explain="true").json()
    assert answers[0]["citation"]["fields"]["shelf"] == "4C"
    assert answers == catalog_vqa(image_path, SHELF_QUESTION, return_evidence=True, explain=True)


def test_endpoint_returns_an_abstention_as_null(post):
    response = post(question="Who is the supplier?", search_text="Kaiser")
    assert response.status_code == 200
    assert response.json() == [{"answer": None, "score": None, "citation": None}]


def test_endpoint_takes_repeated_choices(post):
    assert post(question="Why is it ripe?", choices=["sun", "rain"]).json()[0]["answer"] == "rain"


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({}, 400, "`question`: Field required"),
        ({"question": ["Why?", "How?"]}, 400, "`question` is given 2 times"),
        ({"question": "Why?", "knowledge": "notes.txt"}, 400, "`knowledge`: Extra inputs"),
        ({"question": "Why?", "top_k": "many"}, 400, "`top_k`: Input should be a valid integer"),
        ({"question": "Why?", "effort": "extreme"}, 422, "effort"),
        ({"question": " "}, 422, "The question is empty"),
        ({"question": "a" * 4001}, 422, "over the limit of 4,000"),
        ({"question": "Why?", "image": b""}, 422, "Cannot read the image 'cat.jpg'"),
        ({"question": "Why?", "image": b"text"}, 422, "Cannot read the image 'cat.jpg'"),
        ({"question": "Why?", "image": bytes(2**20 + 1)}, 413, "`image` is over the limit of 1 MB"),
        ({"question": "Why?", "image": bytes(2**21)}, 413, "The request is over the limit of 2 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_endpoint_rejects_invalid_input(post, fields, status, message):
    response = post(**fields)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_endpoint_reads_no_path_or_url(server, image_path):
    url = f"{server.local_url}api/ask"
    with FakeHub() as other_server:
        for source in (str(image_path), f"{other_server.url}/cat.jpg"):
            fields = {"image": source, "question": "Why?"}
            for response in (httpx2.post(url, data=fields), httpx2.post(url, json=fields)):
                assert response.status_code == 400
                assert "must be one uploaded file" in response.json()["error"]
            for file in ((source, b""), ("cat.jpg", source.encode())):
                assert httpx2.post(url, data={"question": "Why?"}, files={"image": file}).status_code == 422
        assert other_server.requests == []


def test_endpoint_rejects_a_malformed_body(server):
    headers = {"Content-Type": "multipart/form-data; boundary=a"}
    response = httpx2.post(f"{server.local_url}api/ask", content=b"no parts", headers=headers)
    assert response.status_code == 400
    assert response.json()["error"]


def test_endpoint_logs_a_server_error_and_does_not_return_it(post, reader, monkeypatch, caplog):
    monkeypatch.setattr(reader, "error", RuntimeError("private detail"))
    response = post(question="Why is it ripe?")
    assert response.status_code == 500
    assert "private detail" not in response.text
    assert "private detail" in caplog.text


def test_endpoint_returns_429_when_the_queue_is_full(post, monkeypatch):
    monkeypatch.setattr(work_queue, "MAX_PENDING_JOBS", 0)
    assert post(question=SHELF_QUESTION).status_code == 429
