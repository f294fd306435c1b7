import pytest

from tests.evaluation.helpers import write_file


@pytest.fixture
def references(tmp_path, monkeypatch):
    """The name of a table of three questions, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    rows = "7,Who?,cat,Pets\n8,What?,oak|tree,Plants\n9,Where?,zoo,\n"
    return write_file("references.csv", f"question_id,question,answer,category\n{rows}")
