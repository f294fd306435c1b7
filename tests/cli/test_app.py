import sys

import pytest

from kbvqa_hf.cli import app
from kbvqa_hf.cli.main import main


@pytest.fixture(autouse=True)
def forbid_loading(monkeypatch):
    monkeypatch.setattr(app, "load_pipeline", lambda args: pytest.fail("The models were loaded."))


def test_app_names_the_extra_when_gradio_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["app"]) == 1
    assert 'pip install ".[app]"' in capsys.readouterr().err


def test_app_reports_a_wrong_path_before_loading_models(tmp_path, capsys):
    pytest.importorskip("gradio")
    assert main(["app", "--dataset", str(tmp_path)]) == 1
    assert "is not a built dataset" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["0", "nan", "inf"])
def test_app_rejects_an_invalid_upload_limit(size, capsys):
    assert main(["app", "--max-upload", size]) == 1
    assert "--max-upload must be a size above 0" in capsys.readouterr().err
