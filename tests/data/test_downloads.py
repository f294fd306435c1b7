import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from kbvqa_hf.data import coco, downloads
from kbvqa_hf.data.benchmarks import AOKVQA_ARCHIVE, BENCHMARKS
from kbvqa_hf.data.sources import open_questions
from tests.data.fakes import pack_annotations, save_benchmarks


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, byte_range = self.server, self.headers["Range"]
        server.requests.append((self.path, byte_range))
        server.credentials.append(self.headers["Authorization"])
        path = server.directory / self.path.lstrip("/")
        if server.error_statuses:
            return self.send_error(server.error_statuses.pop())
        if not path.is_file():
            return self.send_error(404)
        data = path.read_bytes()
        start = int(byte_range.removeprefix("bytes=").rstrip("-")) if byte_range and server.supports_ranges else 0
        if start >= len(data):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        self.wfile.write(data[start : server.disconnect_at])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FileHandler)
    server.directory = pack_annotations(save_benchmarks(tmp_path / "site"), tmp_path / "site")
    server.requests, server.credentials, server.error_statuses = [], [], []
    server.supports_ranges, server.disconnect_at = True, None
    base_url = f"http://127.0.0.1:{server.server_port}/"
    for name, benchmark in BENCHMARKS.items():
        monkeypatch.setitem(BENCHMARKS, name, replace(benchmark, base_url=base_url))
    monkeypatch.setattr(coco, "BASE_URL", f"{base_url}coco/")
    monkeypatch.setattr(downloads, "get_download_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_open_questions_downloads_only_selected_images_once(server, monkeypatch):
    rows = list(open_questions("okvqa", limit=2))
    assert sorted(path for path, _ in server.requests) == [
        "/OpenEnded_mscoco_val2014_questions.json.zip",
        "/coco/val2014/COCO_val2014_000000000020.jpg",
        "/coco/val2014/COCO_val2014_000000000021.jpg",
        "/mscoco_val2014_annotations.json.zip",
    ]
    assert rows[1].image.read_bytes() == (server.directory / "coco" / rows[1].values["photo_name"]).read_bytes()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(open_questions("okvqa", limit=2)) == rows
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        open_questions("okvqa", limit=3)
    assert len(server.requests) == 4


def test_open_questions_downloads_no_image_with_image_directory(server):
    assert len(open_questions("aokvqa", image_directory=server.directory / "coco/val2017")) == 5
    assert [path for path, _ in server.requests] == [f"/{AOKVQA_ARCHIVE}"]


def test_download_sends_no_hub_token(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_fake_token_for_tests")
    open_questions("aokvqa", limit=1)
    assert server.credentials == [None, None]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_disconnect(server, tmp_path, monkeypatch, supports_ranges):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10)
    server.disconnect_at = 40
    with pytest.raises(ConnectionError, match="same command again"):
        open_questions("aokvqa", limit=1)
    server.disconnect_at, server.supports_ranges, server.requests = None, supports_ranges, []
    open_questions("aokvqa", limit=1)
    assert server.requests[0] == (f"/{AOKVQA_ARCHIVE}", "bytes=40-")
    assert (tmp_path / "cache" / AOKVQA_ARCHIVE).read_bytes() == (server.directory / AOKVQA_ARCHIVE).read_bytes()


def test_download_restarts_when_partial_file_is_too_long(server, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"{AOKVQA_ARCHIVE}.part").write_bytes(bytes(10**5))
    assert len(open_questions("aokvqa", limit=1)) == 1


def test_download_retries_server_errors(server):
    server.error_statuses = [503, 500]
    assert len(open_questions("aokvqa", limit=1)) == 1


def test_download_treats_404_as_missing_image(server):
    (server.directory / "coco/val2017/000000000040.jpg").unlink()
    with pytest.raises(FileNotFoundError, match="skip_missing=True"):
        open_questions("aokvqa", limit=2)
    questions = open_questions("aokvqa", limit=2, skip_missing=True)
    assert [row.values["question_id"] for row in questions] == ["q41", "q42"]


def test_download_discards_login_page(server, tmp_path):
    (server.directory / AOKVQA_ARCHIVE).write_bytes(b"\n<!DOCTYPE html><title>Log in</title>")
    with pytest.raises(ConnectionError, match="web page"):
        open_questions("aokvqa")
    assert not (tmp_path / "cache" / AOKVQA_ARCHIVE).exists()
