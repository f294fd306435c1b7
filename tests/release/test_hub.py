import pytest
from huggingface_hub import HfApi

from kbvqa_hf.metrics import METRICS
from tests.release.helpers import run_release


def test_push_replaces_repository_only_on_request_and_keeps_its_visibility(fake_hub, dataset, capsys):
    assert run_release("--dataset", dataset, "--with-photos") == 0
    repository = fake_hub.repos["dataset", "me/things"]
    first_commit, first_files = repository.commit, repository.files
    assert run_release("--dataset", f"new={dataset}", "--dataset", dataset) == 1
    assert "--replace" in capsys.readouterr().err
    assert run_release("--dataset", dataset, "--replace", "--public") == 1
    repository.private = False
    assert run_release("--dataset", dataset, "--replace") == 1
    assert "me/things is public. Pass --public" in capsys.readouterr().err
    assert repository.commit == first_commit
    assert len(fake_hub.repos) == 1

    assert run_release("--dataset", dataset, "--replace", "--public") == 0
    assert repository.files.keys() == {name for name in first_files if not name.startswith("data/")}


@pytest.mark.parametrize("already_exists", [False, True])
def test_push_uploads_nothing_to_repository_that_became_public(fake_hub, dataset, already_exists, monkeypatch):
    if already_exists:
        HfApi().create_repo("me/second", repo_type="dataset", private=True)
    create_commit = HfApi.create_commit

    def publish_second_and_commit(*args, **kwargs):
        fake_hub.repos["dataset", "me/second"].private = False
        return create_commit(*args, **kwargs)

    monkeypatch.setattr(HfApi, "create_commit", publish_second_and_commit)
    assert run_release("--dataset", dataset, "--dataset", f"second={dataset}", "--replace") == 1
    assert list(fake_hub.repos["dataset", "me/second"].files) == [".gitattributes"]


def test_push_validates_every_card_first(fake_hub, dataset, capsys):
    fake_hub.invalid_card_text = "me/second"
    assert run_release("--dataset", dataset, "--dataset", f"second={dataset}") == 1
    assert "refuses the card of datasets/me/second" in capsys.readouterr().err
    assert fake_hub.repos == {}


def test_push_requires_login(dataset, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    assert run_release("--dataset", dataset) == 1
    assert "hf auth login" in capsys.readouterr().err


def test_push_all_skips_only_the_demo_on_a_free_account(fake_hub, capsys):
    assert run_release("--all") == 0
    assert "Skipped spaces/me/kbvqa-demo: the Hub requires a paid plan" in capsys.readouterr().out
    assert {repo_id for _, repo_id in fake_hub.repos} == {f"me/{name}" for name in ("kbvqa", *METRICS)}
    assert all("README.md" in repository.files for repository in fake_hub.repos.values())


def test_push_creates_nothing_if_requested_demo_needs_a_paid_plan(fake_hub, dataset, capsys):
    assert run_release("--dataset", dataset, "--demo") == 1
    assert "paid plan" in capsys.readouterr().err
    assert fake_hub.repos == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to release"),
        (["--dataset", "things", "--out", "directory"], "Add --dry-run"),
        (["--dataset", "things", "--overwrite"], "pass --replace"),
        (["--dataset", "things", "--dataset", "things"], "Give one another name"),
        (["--dataset", "things", "--column", "answerz"], "no dataset column `answerz`"),
        (["--dataset", "a b=things"], "me/a b"),
        (["--dataset", "."], "not a built data"),
    ],
)
def test_invalid_arguments_send_no_request(fake_hub, dataset, arguments, message, capsys):
    assert run_release(*arguments) == 1
    assert message in capsys.readouterr().err
    assert fake_hub.requests == []
