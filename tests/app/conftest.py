from urllib.parse import urlsplit

import pytest

pytest.importorskip("gradio")
sync_api = pytest.importorskip("playwright.sync_api")

from examples.app_picture import CHROMIUM_PATH, launch_browser  # noqa: E402
from kbvqa_hf.app.server import launch_server  # noqa: E402
from tests.app.helpers import CATALOG, TIMEOUT_SECONDS, ControllableReader  # noqa: E402
from tests.retrieval.fakes import create_pipeline, use_fake_models  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def upload_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uploads")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GRADIO_TEMP_DIR", str(directory))
        yield directory


@pytest.fixture(scope="module")
def reader():
    return ControllableReader()


@pytest.fixture(scope="module")
def catalog_vqa(reader, tmp_path_factory):
    """A pipeline on `CATALOG` that matches images by color."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_fake_models(monkeypatch, tmp_path_factory.mktemp("assets"))
        yield create_pipeline(CATALOG, model=reader)


@pytest.fixture(scope="module")
def server(catalog_vqa):
    page = launch_server(catalog_vqa, max_upload_mb=1)
    yield page
    page.close()


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("requires Chromium on PATH")
    sync_api.expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with launch_browser() as browser, browser.new_context(reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        yield context


@pytest.fixture
def open_tab(server, browser):
    """Return a function that opens the page. The test fails if a tab requests anything from another host."""
    tabs, urls = [], []

    def open_tab(width=1200, height=900, fake_clock=False):
        tabs.append(tab := browser.new_page())
        tab.set_viewport_size({"width": width, "height": height})
        tab.on("request", lambda request: urls.append(request.url))
        if fake_clock:
            tab.clock.install()
        tab.goto(server.local_url)
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert {urlsplit(url).netloc for url in urls if url.startswith("http")} == {urlsplit(server.local_url).netloc}


@pytest.fixture
def tab(open_tab):
    return open_tab()
