import io
import shutil
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

from kbvqa_hf.data.manifest import open_split, read_manifest
from kbvqa_hf.utils.images import load_image
from tests.data import fakes
from tests.release.helpers import SECRET, build_dataset, encode_image_with_metadata, run_release, update_json

RELEASE_DIRECTORY = Path("outputs/release/datasets/me/things")


def read_all_contents(repository):
    """Return the text of every file. Parquet files are decompressed, and include their schema's metadata."""
    contents = []
    for name, data in repository.files.items():
        if name.endswith(".parquet"):
            table = pq.read_table(io.BytesIO(data))
            contents += [repr(table.to_pylist()), repr(table.schema.metadata)]
        else:
            contents.append(data.decode())
    return "\n".join(contents)


def test_dataset_release_includes_images_only_on_request(fake_hub, dataset):
    assert run_release("--dataset", dataset, "--dataset", f"more={dataset}") == 0
    repository = fake_hub.repos["dataset", "me/things"]
    assert repository.private
    assert ("dataset", "me/more") in fake_hub.repos
    assert not any(name.startswith("data/") for name in repository.files)
    assert "PNG" not in read_all_contents(repository)
    configs = DatasetCard(repository.files["README.md"].decode()).data.configs
    assert [(config["config_name"], config["default"]) for config in configs] == [("text", True)]

    assert run_release("--dataset", f"all={dataset}", "--with-photos", "--public") == 0
    assert not fake_hub.repos["dataset", "me/all"].private
    assert datasets.load_dataset("me/all")["train"][0]["image"].size == (48, 32)


def test_released_dataset_is_still_a_built_dataset(dataset):
    assert run_release("--dataset", dataset, "--dry-run") == 0
    expected_rows = [row | {"photo_name": Path(row["photo_name"]).name} for row in open_split(dataset)]
    assert list(open_split(RELEASE_DIRECTORY)) == expected_rows


@pytest.mark.parametrize("benchmark", ["okvqa", "aokvqa"])
def test_dataset_release_keeps_every_benchmark_column(benchmark, tmp_path):
    dataset = build_dataset(benchmark, tmp_path / "things", source=fakes.save_benchmarks(tmp_path))
    assert run_release("--dataset", dataset, "--dry-run") == 0
    assert list(open_split(RELEASE_DIRECTORY)) == list(open_split(dataset))


def test_dataset_release_keeps_the_rows_of_the_sample():
    sample = Path(__file__).parents[2] / "dataset_scripts" / "sample"
    assert run_release("--dataset", f"things={sample}", "--dry-run") == 0
    assert list(open_split(RELEASE_DIRECTORY)) == list(open_split(sample))


def test_dataset_release_includes_extra_columns_only_on_request(fake_hub, tmp_path, capsys):
    table = fakes.save_questions(tmp_path, 2, email="ada@example.org", caption="private note", difficulty="hard")
    dataset = build_dataset(table, tmp_path / "things")
    assert run_release("--dataset", dataset, "--with-photos", "--column", "difficulty") == 0
    assert "Columns left out: email, input_caption." in capsys.readouterr().out
    contents = read_all_contents(fake_hub.repos["dataset", "me/things"])
    for private_text in ("ada@example.org", "email", "private note"):
        assert private_text not in contents
    for config in ("default", "text"):
        assert list(datasets.load_dataset("me/things", config)["train"]["difficulty"]) == ["hard", "hard"]


def test_dataset_release_has_no_local_paths(fake_hub, tmp_path, noise_images):
    for client, image in zip(("client_a", "client_b"), noise_images, strict=False):
        (tmp_path / "images" / client).mkdir(parents=True)
        image.save(tmp_path / "images" / client / "0.png")
    dataset = build_dataset(tmp_path / "images", tmp_path / "things", questions=["What is this?"])
    (tmp_path / "client_models" / "guide").mkdir(parents=True)
    settings = {"captioner": str(tmp_path / "my_vlm"), "guide": "client_models/guide", "detector": "../client/best.pt"}
    provenance = {"settings": settings, "revisions": dict.fromkeys(settings.values(), "abc")}
    update_json(dataset / "kbvqa.json", processor=provenance, about=f"Built from {tmp_path / 'images'}.")
    with (dataset / "README.md").open("a", encoding="utf-8") as card:
        card.write("\nGuided by client_models/guide.\n")
    assert run_release("--dataset", dataset, "--with-photos") == 0

    contents = read_all_contents(fake_hub.repos["dataset", "me/things"])
    for private_text in (tmp_path.name, "client"):
        assert private_text not in contents
    assert "`local:my_vlm` | Not stated" in contents
    assert not any("my_vlm" in request.path for request in fake_hub.requests)
    rows = datasets.load_dataset("me/things", "text")["train"]
    assert list(rows["photo_name"]) == ["0.png", "0.png"]
    assert len(set(rows["question_id"])) == 2


def test_dataset_release_strips_image_metadata_and_updates_the_hash(tmp_path):
    original = encode_image_with_metadata("JPEG")
    (tmp_path / "gps.jpg").write_bytes(original)
    table = fakes.save_csv(tmp_path / "questions.csv", [{"image": "gps.jpg", "question": "Where is this?"}])
    assert run_release("--dataset", build_dataset(table, tmp_path / "things"), "--with-photos", "--dry-run") == 0
    [row] = open_split(RELEASE_DIRECTORY, None, True)
    [text_row] = open_split(RELEASE_DIRECTORY)
    released_image = load_image(row["image"])
    assert SECRET.encode() not in row["image"]["bytes"]
    assert released_image.image.tobytes() == load_image(original).image.tobytes()
    assert row["photo_hash"] == text_row["photo_hash"] == released_image.hash
    assert datasets.load_dataset(str(RELEASE_DIRECTORY))["train"][0]["image"].size == (24, 40)


def test_dataset_release_keeps_edits_to_the_card(dataset, tmp_path):
    card = DatasetCard.load(dataset / "README.md")
    card.data.license = "cc0-1.0"
    card.data.configs.append({"config_name": "drafts", "data_files": "drafts/*.csv"})
    card.text += f"\nCollected in spring, in {tmp_path / 'images'}.\n"
    card.save(dataset / "README.md")
    assert run_release("--dataset", dataset, "--dry-run") == 0
    released_card = DatasetCard.load(RELEASE_DIRECTORY / "README.md")
    assert released_card.data.license == "cc0-1.0"
    assert [config["config_name"] for config in released_card.data.configs] == ["text"]
    assert "Collected in spring, in images." in released_card.text
    assert 'load_dataset("me/things")' in released_card.text
    assert "| `image` |" not in released_card.text

    assert run_release("--dataset", f"again={RELEASE_DIRECTORY}", "--dry-run") == 0
    assert DatasetCard.load(RELEASE_DIRECTORY.with_name("again") / "README.md").text.count("## Base models") == 1


def test_dataset_release_rejects_a_request_for_missing_images(dataset, capsys):
    assert run_release("--dataset", dataset, "--dry-run") == 0
    assert run_release("--dataset", RELEASE_DIRECTORY, "--with-photos") == 1
    assert "without its images. Rebuild it, or omit --with-photos" in capsys.readouterr().err


def test_dataset_release_rejects_damaged_shard(dataset, capsys):
    next(dataset.glob("text/*.parquet")).write_bytes(b"PAR1")
    assert run_release("--dataset", dataset) == 1
    assert "is damaged" in capsys.readouterr().err


def test_dataset_release_rejects_shard_with_missing_rows(dataset, tmp_path, capsys):
    smaller_dataset = build_dataset(tmp_path / "questions.csv", tmp_path / "smaller", limit=1)
    [name] = read_manifest(dataset)["splits"]["train"]["files"]["text"]
    shutil.copy(next(smaller_dataset.glob("text/*.parquet")), dataset / name)
    assert run_release("--dataset", dataset) == 1
    assert "1 train rows, not 3" in capsys.readouterr().err
