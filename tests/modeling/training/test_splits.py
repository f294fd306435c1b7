import datasets
import pytest

from kbvqa_hf.modeling.training.examples import create_example
from kbvqa_hf.modeling.training.splits import read_splits
from tests.data.fakes import save_csv

pytest_plugins = ["tests.fake_hub"]


def read_examples(data):
    return {split.name: list(map(create_example, split.rows)) for split in read_splits(data)}


@pytest.fixture
def dataset(built):
    return datasets.load_dataset(str(built.aokvqa), "text")


def test_read_splits_reads_a_dataset_dict(built, dataset):
    assert read_examples(dataset) == read_examples(built.aokvqa)


def test_read_splits_reads_a_save_to_disk_directory(built, dataset, tmp_path):
    dataset.save_to_disk(tmp_path / "saved")
    assert read_examples(tmp_path / "saved") == read_examples(built.aokvqa)


def test_read_splits_reads_a_parquet_file_as_the_train_split(built, dataset, tmp_path):
    dataset["train"].to_parquet(tmp_path / "rows.parquet")
    assert read_examples(tmp_path / "rows.parquet") == {"train": read_examples(built.aokvqa)["train"]}


def test_read_splits_reads_a_hub_id(built, fake_hub):
    fake_hub.add_dataset("them/aokvqa", built.aokvqa)
    assert read_splits("them/aokvqa") == read_splits(built.aokvqa)


def test_read_splits_prefers_a_directory_to_the_benchmark_of_its_name(built, monkeypatch):
    monkeypatch.chdir(built.okvqa.parent)
    assert read_splits("okvqa") == read_splits(built.okvqa)


def test_read_splits_rejects_a_benchmark_that_is_not_built():
    with pytest.raises(ValueError, match=r"okvqa: .*kbvqa build"):
        read_splits("okvqa")


def test_read_splits_rejects_a_question_table(tmp_path):
    table = save_csv(tmp_path / "questions.csv", [{"image": "cat.jpg", "question": "Why?", "answers": "red"}])
    with pytest.raises(ValueError, match=r"questions\.csv, row 2: .*kbvqa build"):
        read_splits(table)
