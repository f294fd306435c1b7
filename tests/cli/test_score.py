import json
import subprocess
import sys
from pathlib import Path

import pytest

from kbvqa_hf.cli.main import main

COMMAND = ["score", "mine.csv", "--references", "truth.csv"]
COMPARISON = ["score", "mine.csv", "best_1.csv", "--references", "truth.csv", "--against", "worst.csv"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("truth.csv").write_text("question_id,answers,category\n1,cat,Pets\n2,oaks,Plants\n", encoding="utf-8")
    Path("mine.csv").write_text("question_id,answer\n1,cat\n2,oak\n", encoding="utf-8")
    Path("other.csv").write_text("question_id,answer\n1,dog\n", encoding="utf-8")
    Path("best_1.csv").write_text("answer\ncat\noaks\n", encoding="utf-8")
    Path("worst.csv").write_text("question_id,answer\n1,dog\n2,elm\n", encoding="utf-8")


def read_output(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_score_prints_the_settings_and_the_difference(capsys):
    assert main([*COMMAND, "--against", "other.csv", "--subset", "--report", "report.html"]) == 0
    output = read_output(capsys)
    settings = ("field answers", "Paired by question_id", "Protocol strict", "Questions 1 of 2")
    for expected in (*settings, "Exact match 1 100.00", "Pets 1", "+100.00"):
        assert expected in output
    assert Path("report.html").is_file()


def test_score_states_that_rows_are_paired_by_position(capsys):
    main(["score", "best_1.csv", "--references", "truth.csv"])
    assert "Paired by position" in read_output(capsys)


def test_score_prints_json(capsys):
    main([*COMMAND, "--json", "--protocol", "lenient", "--against", "worst.csv"])
    result = json.loads(capsys.readouterr().out)
    assert (result["protocol"], result["vqa_score"]["mean"]) == ("lenient", 1)
    assert result["vqa_score"].keys() == {"mean", "low", "high", "questions", "other", "difference"}
    assert result["categories"]["Pets"]["questions"] == 1


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("text", "best_1.csv 100.00 (29.02 to 100.00) +100.00 (+100.00 to +100.00) 100.00 worst.csv 0.00"),
        ("markdown", "| Plants | 1 | 0.00 | 100.00 | 0.00 |"),
        ("latex", r"best\_1.csv & 100.00 (29.02 to 100.00) & +100.00 (+100.00 to +100.00) & 100.00 \\"),
    ],
)
def test_score_compares_several_files_in_one_table(capsys, style, expected):
    assert main([*COMPARISON, "--format", style]) == 0
    output = read_output(capsys)
    assert expected in output
    assert "best_1.csv: position" in output


def test_score_prints_a_json_list_for_several_files(capsys):
    main([*COMPARISON, "--json"])
    means = {result["predictions"]: result["vqa_score"]["mean"] for result in json.loads(capsys.readouterr().out)}
    assert means == {"mine.csv": 0.5, "best_1.csv": 1, "worst.csv": 0}


def test_score_tells_files_of_the_same_name_apart(capsys):
    Path("new").mkdir()
    Path("best_1.csv").rename("new/mine.csv")
    main(["score", "mine.csv", "new/mine.csv", "--references", "truth.csv"])
    assert "new/mine.csv 100.00" in read_output(capsys)


def test_score_prints_one_error_line_and_no_score_for_a_mismatch(capsys):
    assert main([*COMMAND, "--against", "other.csv"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert "Pass --subset to" in output.err


def test_score_keeps_an_unrelated_file_unless_overwrite_is_passed(capsys):
    Path("index.html").write_text("My site", encoding="utf-8")
    assert main([*COMMAND, "--report", "index.html"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert Path("index.html").read_text(encoding="utf-8") == "My site"
    assert main([*COMMAND, "--report", "index.html", "--overwrite"]) == 0
    assert "Scores of mine.csv" in Path("index.html").read_text(encoding="utf-8")


def test_score_imports_no_model_library():
    script = f"""
import sys
from kbvqa_hf.cli.main import main
main({COMMAND})
print(sys.modules.keys() & {{"torch", "transformers", "datasets", "evaluate"}})"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "50.00" in output
    assert output.endswith("set()\n")
