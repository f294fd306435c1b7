import json

import pytest

from kbvqa_hf.cli.main import main
from tests.data.fakes import read_files, save_questions


@pytest.fixture
def describe(tmp_path):
    def run(count, *flags, **columns):
        table = save_questions(tmp_path, count, **columns)
        return main(["describe", str(table), "--plots", str(tmp_path / "plots"), *flags])

    return run


def test_describe_prints_figures_and_plots_names_as_text(describe, tmp_path, capsys):
    assert describe(4, "--json", category="$5 <b>$") == 0
    assert json.loads(capsys.readouterr().out)["figures"]["questions"] == 4
    assert "$5 &lt;b&gt;$" in (tmp_path / "plots/categories.svg").read_text(encoding="utf-8")
    assert describe(4, category="$5 <b>$") == 0
    assert capsys.readouterr().out.split()[:4] == ["Questions", "4", "Images", "4"]


def test_describe_replaces_plots_only_for_superset(describe, tmp_path, capsys):
    assert describe(2) == 0
    assert describe(3) == 0
    files = read_files(tmp_path / "plots")
    assert describe(2) == 1
    assert "1 of the 3 questions behind question_words.svg" in capsys.readouterr().err
    assert read_files(tmp_path / "plots") == files
    assert describe(2, "--overwrite") == 0


def test_describe_keeps_unrelated_and_edited_files(describe, tmp_path, capsys):
    assert describe(2) == 0
    for name in ("question_words.svg", "answers.svg"):
        (tmp_path / "plots" / name).write_bytes(b"mine")
    files = read_files(tmp_path / "plots")
    assert describe(2, answers="kite") == 1
    error = capsys.readouterr().err
    assert "the edits to question_words.svg; answers.svg, which this command did not write" in error
    assert "--overwrite" in error
    assert read_files(tmp_path / "plots") == files


def test_describe_with_overwrite_removes_stale_plots(describe, tmp_path):
    assert describe(2, answers="kite") == 0
    assert describe(2) == 1
    assert describe(2, "--overwrite") == 0
    assert [path.name for path in (tmp_path / "plots").glob("*.svg")] == ["question_words.svg"]
