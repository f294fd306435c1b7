import httpx2
import pytest

from tests.app.helpers import save_image
from tests.fake_hub import FakeHub


def upload_file(server, name, data):
    [path] = httpx2.post(f"{server.local_url}gradio_api/upload", files={"files": (name, data)}).json()
    return path


def test_server_listens_on_loopback_without_analytics(server):
    assert server.server.config.host == "127.0.0.1"
    assert not server.analytics_enabled
    assert not server.share
    assert httpx2.get(server.local_url, headers={"Host": "another.test"}).status_code == 400


def test_server_reads_only_uploads(server, upload_directory, tmp_path):
    api_url, image_path = f"{server.local_url}gradio_api", save_image(tmp_path, "red")
    [event_index] = [index for index, event in server.fns.items() if event.name == "on_image_change"]

    def get_statuses(path):
        file = {"path": path, "meta": {"_type": "gradio.FileData"}}
        event = {"data": [file], "fn_index": event_index, "session_hash": "a"}
        responses = [httpx2.get(f"{api_url}/file{separator}{path}") for separator in "=/"]
        return [response.status_code for response in (httpx2.post(f"{api_url}/queue/join", json=event), *responses)]

    assert get_statuses(upload_file(server, "red.png", image_path.read_bytes())) == [200, 200, 200]
    assert get_statuses(str(image_path)) == [403, 403, 403]
    assert get_statuses(str(upload_directory / ".." / tmp_path.name / "red.png"))[0] == 403
    with FakeHub() as other_server:
        assert get_statuses(f"{other_server.url}/red.png") == [403, 403, 403]
        assert other_server.requests == []


def test_server_does_not_serve_uploaded_documents(server):
    path = upload_file(server, "notes.txt", b"A private note.")
    assert httpx2.get(f"{server.local_url}gradio_api/file={path}").status_code == 404


@pytest.mark.parametrize("sizes_mb", [[1.1], [0.9, 0.9, 0.3]])
def test_server_limits_upload_sizes(server, sizes_mb):
    files = [("files", ("a.txt", b"a" * int(size * 2**20))) for size in sizes_mb]
    assert httpx2.post(f"{server.local_url}gradio_api/upload", files=files).status_code == 413
