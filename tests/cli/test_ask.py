import json
import re

import pytest

from kbvqa_hf import __version__
from kbvqa_hf.cli.main import main
from kbvqa_hf.modeling import loading
from tests.mock_server import MockServer, error_reply
from tests.retrieval.fakes import use_fake_models


@pytest.fixture
def image_path(noise_images, tmp_path):
    noise_images[0].save(tmp_path / "image.png")
    return str(tmp_path / "image.png")


@pytest.fixture
def ask(image_path, tiny_flags, tiny_reader, capsys):
    def run(*flags, image=image_path, question="Why?", status=0):
        capsys.readouterr()
        assert main(["ask", image, question, *tiny_flags, "--model", tiny_reader, *flags]) == status
        return capsys.readouterr()

    return run


def test_ask_prints_the_pipeline_result_as_json(ask, vqa, image_path):
    expected = vqa(image_path, "Why?", top_k=2, effort="high")
    printed = json.loads(ask("--json", "--top-k", "2", "--effort", "high").out)
    assert printed == [answer | {"score": pytest.approx(answer["score"], rel=1e-3)} for answer in expected]


def test_ask_prints_the_score_and_requested_evidence(ask):
    assert re.fullmatch(r"(red|the cat) \(\d\.\d\d\)\n", ask("--choices", "red", "the cat").out)
    printed = ask("--evidence", "--effort", "low").out
    assert all(f"\n  {section}: " in printed for section in ("caption", "candidates", "reader"))
    assert ask("--min-score", "1").out.startswith("(no answer)")


def test_ask_prints_the_citation_or_that_there_is_none(ask, tmp_path, monkeypatch):
    use_fake_models(monkeypatch, tmp_path)
    (tmp_path / "catalog.csv").write_text("name,shelf\nAnjou,4C\n", encoding="utf-8")
    flags = ["--knowledge", str(tmp_path / "catalog.csv"), "--search-text", "Anjou"]
    answer_line, citation_line = ask(*flags, question="Which shelf?").out.splitlines()
    assert answer_line.startswith("4C (")
    assert citation_line == "  citation: name: Anjou; shelf: 4C [catalog.csv, row 2]"
    assert "citation: none" in ask(*flags).out
    assert ask(*flags, "--require-citation").out == "(no answer)\n"


def test_ask_prints_the_explanation(ask):
    with MockServer("It barks.") as server:
        assert "\n  explanation: It barks.\n" in ask("--url", server.url, "--model", "big", "--explain").out


def test_set_flag_overrides_settings(ask):
    (best,) = json.loads(ask("--json", "--evidence", "--set", "answering=generate", "--set", "instruction=Hi.").out)
    assert best["evidence"]["route"] == "generated"
    assert best["evidence"]["prompt"].startswith("Hi.")


def test_url_flag_loads_no_local_reader_and_reads_the_key_from_the_environment(ask, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", None)
    monkeypatch.setenv("KBVQA_API_KEY", "sk-made-up")
    with MockServer("dog", error_reply(401, "Bad key sk-made-up")) as server:
        flags = ["--url", server.url, "--model", "big", "--effort", "high"]
        assert ask(*flags).out == "dog\n"
        assert "sk-made-up" not in ask(*flags, status=1).err
        assert "--bits" in ask(*flags, "--bits", "4", status=1).err
        assert "--url" in ask("--model", server.url, status=1).err
    request = server.requests[1]
    assert request.body["model"] == "big"
    assert request.headers["Authorization"] == "Bearer sk-made-up"


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ([], {"image": "absent.jpg"}, "absent.jpg"),
        ([], {"question": " "}, "question is empty"),
        (["--set", "candidate=3"], {}, "Did you mean `candidates`"),
        (["--require-citation"], {}, "Pass --knowledge too"),
    ],
)
def test_ask_reports_an_error_in_one_line_before_loading_weights(ask, monkeypatch, flags, arguments, message):
    monkeypatch.setattr(loading, "load_weights", None)
    printed = ask(*flags, **arguments, status=1)
    (line,) = printed.err.splitlines()
    assert line.startswith("kbvqa ask: error: ")
    assert message in line
    assert not printed.out


def test_ctrl_c_prints_no_traceback(ask, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(loading, "load_weights", interrupt)
    assert ask(status=130).err == "kbvqa ask: interrupted\n"


@pytest.mark.parametrize(("argv", "status", "text"), [(["ask"], 2, "--help"), (["--version"], 0, __version__)])
def test_main_prints_usage_errors_and_the_version_in_one_line(capsys, argv, status, text):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert stop.value.code == status
    assert text in line
