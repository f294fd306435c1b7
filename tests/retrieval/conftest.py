import pytest

from tests.retrieval.fakes import use_fake_models


@pytest.fixture
def load_counts(monkeypatch, tmp_path):
    return use_fake_models(monkeypatch, tmp_path / "assets")
