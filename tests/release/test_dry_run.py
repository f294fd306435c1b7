from pathlib import Path

import pytest

from tests.release.helpers import build_dataset, run_release

RELEASE_DIRECTORY = Path("outputs/release/datasets/me/things")


def read_release():
    return {path: path.read_bytes() for path in RELEASE_DIRECTORY.rglob("*") if path.is_file()}


def test_dry_run_replaces_the_same_release_or_a_subset(dataset):
    for options in ([], [], ["--with-photos"]):
        assert run_release("--dataset", dataset, "--dry-run", *options) == 0
    assert list(RELEASE_DIRECTORY.glob("data/*.parquet"))


@pytest.mark.parametrize("name", ["README.md", "notes.txt"])
def test_dry_run_keeps_edited_or_added_file(dataset, name, capsys):
    assert run_release("--dataset", dataset, "--dry-run") == 0
    expected_files = read_release()
    (RELEASE_DIRECTORY / name).write_bytes(b"mine")
    assert run_release("--dataset", dataset, "--dry-run") == 1
    assert f"such as {name}. Choose another path, or pass --overwrite" in capsys.readouterr().err
    assert (RELEASE_DIRECTORY / name).read_bytes() == b"mine"
    assert run_release("--dataset", dataset, "--dry-run", "--overwrite") == 0
    assert read_release() == expected_files


def test_dry_run_keeps_release_of_other_inputs(dataset, tmp_path, capsys):
    assert run_release("--dataset", dataset, "--dry-run", "--with-photos") == 0
    expected_files = read_release()
    assert run_release("--dataset", dataset, "--dry-run") == 1
    assert "would lose the images" in capsys.readouterr().err
    smaller_dataset = build_dataset(tmp_path / "questions.csv", tmp_path / "smaller", limit=1)
    assert run_release("--dataset", f"things={smaller_dataset}", "--dry-run", "--with-photos") == 1
    assert "would lose the 3 train rows" in capsys.readouterr().err
    assert read_release() == expected_files


def test_dry_run_replaces_nothing_if_staging_fails(dataset, monkeypatch):
    assert run_release("--dataset", dataset, "--dry-run") == 0
    expected_files = read_release()
    copy_file = Path.copy

    def copy_until_disk_is_full(source, destination):
        if "second" in destination.parts:
            raise OSError("No space left on device")
        return copy_file(source, destination)

    monkeypatch.setattr(Path, "copy", copy_until_disk_is_full)
    assert run_release("--dataset", dataset, "--dataset", f"second={dataset}", "--dry-run", "--with-photos") == 1
    assert read_release() == expected_files
