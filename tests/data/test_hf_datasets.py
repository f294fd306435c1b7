import json
import shutil
import subprocess
import sys
from os import environ

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Image

from kbvqa_hf.data.build import build
from kbvqa_hf.data.manifest import open_split, read_manifest
from kbvqa_hf.data.questions import read_question_image
from kbvqa_hf.data.sources import open_questions, resolve_built_dataset
from kbvqa_hf.data.statistics import compute_statistics
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.utils.tables import read_table
from tests.data.fakes import Pipeline, Processor, save_csv, save_image, save_jsonl, save_questions

pytest_plugins = ["tests.fake_hub"]

QUESTIONS = ["What is a", "What is b", "What is c"]


@pytest.fixture
def image_paths(tmp_path):
    return [save_image(tmp_path / "originals" / f"{index}.png", index) for index in range(3)]


@pytest.fixture
def dataset(image_paths):
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in image_paths]
    return Dataset.from_dict({"image": images, "question": QUESTIONS, "answer": ["a", "x", "c"]}).cast_column(
        "image", Image()
    )


@pytest.fixture
def parquet_directory(tmp_path, dataset):
    directory = tmp_path / "parquet"
    dataset.select([0]).to_parquet(directory / "data/train-00000-of-00001.parquet")
    dataset.select([0, 1]).to_parquet(directory / "data/val-00000-of-00002.parquet")
    dataset.select([2]).to_parquet(directory / "data/val-00001-of-00002.parquet")
    return directory


@pytest.fixture
def built_directory(tmp_path):
    table = save_questions(tmp_path, 2, answers="kite")
    for split in ("train", "validation"):
        build(Processor(), open_questions(table, split=split), tmp_path / "built", progress=False)
    return tmp_path / "built"


def assert_has_rows(questions, image_paths):
    rows = [(row.values["question"], read_question_image(row)) for row in questions]
    assert rows == [(question, path.read_bytes()) for question, path in zip(QUESTIONS, image_paths, strict=True)]


def get_downloaded_files(fake_hub):
    return {
        request.path.split("/", 6)[-1]
        for request in fake_hub.requests
        if request.method == "GET" and request.path.endswith(".parquet")
    }


@pytest.mark.parametrize(
    "convert",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.with_format("numpy"),
        lambda dataset: dataset.select([2, 1, 0]).sort("question"),
        lambda dataset: dataset.rename_column("image", "jpg"),
        lambda dataset: dataset.to_iterable_dataset(),
        lambda dataset: dataset.to_iterable_dataset().map(lambda row: {"extra": 1}),
        lambda dataset: DatasetDict(train=dataset.select([0]), validation=dataset),
    ],
    ids=["plain", "formatted", "indexed", "renamed", "iterable", "mapped", "dict"],
)
def test_dataset_object_gives_original_image_files(dataset, image_paths, convert):
    assert_has_rows(open_questions(convert(dataset)), image_paths)


@pytest.mark.parametrize("is_cast", [False, True])
def test_dataset_object_may_hold_paths(image_paths, is_cast):
    dataset = Dataset.from_dict({"image": list(map(str, image_paths)), "question": QUESTIONS})
    assert_has_rows(open_questions(dataset.cast_column("image", Image()) if is_cast else dataset), image_paths)


def test_class_labels_are_read_as_names(dataset):
    dataset = dataset.remove_columns("answer").add_column(
        "answer", [1, 0, -1], feature=ClassLabel(names=["no", "yes"])
    )
    assert [row.values["answers"] for row in open_questions(dataset)] == [["yes"], ["no"], None]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda dataset: dataset.with_transform(dict), "has a transform"),
        (lambda dataset: dataset.remove_columns("question"), "no 'question' column"),
        (lambda dataset: DatasetDict(train=dataset, test=dataset), "`split=` with one of: train, test"),
        (lambda dataset: dataset.to_list(), "not a list"),
    ],
)
def test_open_questions_rejects_unusable_dataset(dataset, convert, message):
    with pytest.raises(ValueError, match=message):
        open_questions(convert(dataset))


def test_build_and_predict_accept_dataset_object(tmp_path, dataset):
    build(Processor(), DatasetDict(train=dataset.select([0]), val=dataset), tmp_path / "built", progress=False)
    assert {name: split["rows"] for name, split in read_manifest(tmp_path / "built")["splits"].items()} == {
        "train": 1,
        "validation": 3,
    }
    predict(Pipeline(), dataset, tmp_path / "out.csv", progress=False)
    rows = [
        (row.cells["image"], row.cells["input_answer"], row.cells["answer"])
        for row in read_table(tmp_path / "out.csv")
    ]
    assert rows == [("0.png", "a", "a"), ("1.png", "x", "b"), ("2.png", "c", "c")]


def test_build_keeps_split_name_of_dataset_object(tmp_path, parquet_directory):
    dataset = datasets.load_dataset(str(parquet_directory), split="val[:2]", cache_dir=tmp_path / "cache")
    build(Processor(), dataset, tmp_path / "built", progress=False)
    assert list(read_manifest(tmp_path / "built")["splits"]) == ["validation"]


@pytest.mark.parametrize("config", ["default", "text"])
def test_loaded_built_dataset_keeps_its_contexts(tmp_path, built_directory, config):
    paths = open_split(built_directory, "train", with_images=config == "default").files
    dataset = Dataset.from_parquet(list(map(str, paths)), cache_dir=str(tmp_path / "cache"))
    predict(vqa := Pipeline(), dataset, tmp_path / "out.jsonl", progress=False)
    assert vqa.processor.batches == []
    assert [row.cells["answer"] for row in read_table(tmp_path / "out.jsonl")] == ["thing0", "thing1"]


@pytest.mark.parametrize("has_splits", [False, True])
def test_save_to_disk_directory_opens(tmp_path, dataset, image_paths, has_splits):
    saved = DatasetDict(train=dataset.select([0]), validation=dataset) if has_splits else dataset
    saved.save_to_disk(tmp_path / "saved")
    assert_has_rows(open_questions(tmp_path / "saved"), image_paths)


def test_parquet_directory_opens_by_split(parquet_directory, image_paths):
    assert_has_rows(open_questions(parquet_directory), image_paths)
    assert compute_statistics(parquet_directory).counts["splits"] == {"validation": 3, "train": 1}


def test_parquet_directory_without_splits_takes_any_split_name(tmp_path, dataset):
    dataset.to_parquet(tmp_path / "flat/part-0.parquet")
    assert open_questions(tmp_path / "flat", split="test").split == "test"


def test_parquet_directory_is_reread_after_rewrite(parquet_directory, dataset):
    assert len(open_questions(parquet_directory, split="train")) == 1
    dataset.to_parquet(parquet_directory / "data/train-00000-of-00001.parquet")
    assert len(open_questions(parquet_directory, split="train")) == 3


def test_imagefolder_keeps_csv_cells_as_text(image_paths):
    answers = ["007", "None", "1.50"]
    rows = [
        {"file_name": path.name, "question": question, "answer": answer}
        for path, question, answer in zip(image_paths, QUESTIONS, answers, strict=True)
    ]
    questions = open_questions(save_csv(image_paths[0].with_name("metadata.csv"), rows).parent)
    assert_has_rows(questions, image_paths)
    assert [row.values["answers"] for row in questions] == [[answer] for answer in answers]


@pytest.fixture
def imagefolder(tmp_path):
    for subdirectory, indices in {"train": [0], "test/a": [0, 1], "test/b": [2]}.items():
        directory = tmp_path / "imagefolder" / subdirectory
        paths = [save_image(directory / f"{index}.png", index) for index in indices]
        rows = [{"file_name": path.name, "question": QUESTIONS[int(path.stem)]} for path in paths]
        save_jsonl(directory / "metadata.jsonl", rows)
    return tmp_path / "imagefolder"


def test_imagefolder_opens_by_split(imagefolder, image_paths):
    assert_has_rows(open_questions(imagefolder, split="test"), image_paths)


def test_hub_dataset_downloads_only_requested_split(fake_hub, parquet_directory, image_paths):
    fake_hub.add_dataset("me/questions", parquet_directory, private=True)
    assert_has_rows(open_questions("me/questions", split="val"), image_paths)
    assert get_downloaded_files(fake_hub) == {"data/val-00000-of-00002.parquet", "data/val-00001-of-00002.parquet"}
    assert len(open_questions("me/questions", split="train")) == 1


@pytest.mark.parametrize("is_local", [False, True])
def test_config_selects_files(fake_hub, parquet_directory, is_local):
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": pattern}]}
        for name, pattern in (("small", "data/train-*"), ("large", "data/val-*"))
    ]
    (parquet_directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n", encoding="utf-8")
    fake_hub.add_dataset("them/questions", parquet_directory)
    name = parquet_directory if is_local else "them/questions"
    assert [len(open_questions(name, config=config)) for config in ("small", "large")] == [1, 3]
    with pytest.raises(ValueError, match=r"small.*large"):
        open_questions(name)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_hub_imagefolder_opens(fake_hub, tmp_path, imagefolder, image_paths, is_zipped):
    if is_zipped:
        shutil.make_archive(imagefolder / "test", "zip", imagefolder / "test")
        shutil.make_archive(imagefolder / "train", "zip", imagefolder / "train")
        for split in ("train", "test"):
            shutil.rmtree(imagefolder / split)
    fake_hub.add_dataset("them/images", imagefolder)
    assert_has_rows(open_questions("them/images", split="test"), image_paths)


def test_built_dataset_on_hub_counts_as_built(fake_hub, built_directory):
    fake_hub.add_dataset("me/built", built_directory)
    questions, local_questions = open_questions("me/built"), open_questions(built_directory)
    assert list(questions) == list(local_questions)
    assert questions.processor_provenance == Processor().provenance()
    assert get_downloaded_files(fake_hub) == set(
        read_manifest(built_directory)["splits"]["validation"]["files"]["text"]
    )
    assert list(questions.with_images()) == list(local_questions.with_images())
    assert len(list(resolve_built_dataset("me/built").open_split("train"))) == 2


def test_unknown_hub_id_is_reported_as_missing(fake_hub):
    with pytest.raises(FileNotFoundError, match="does not exist locally or as a dataset on the Hub"):
        open_questions("them/absent")


def test_missing_table_is_not_looked_up_on_hub(fake_hub):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_questions("data/absent.csv")
    assert fake_hub.requests == []


def test_hub_datasets_reopen_offline(fake_hub, tmp_path, parquet_directory, built_directory):
    from huggingface_hub import constants

    names = {"me/questions": parquet_directory, "me/built": built_directory}
    for name, directory in names.items():
        fake_hub.add_dataset(name, directory)
        open_questions(name)
    fake_hub.requests.clear()
    caches = {"HF_HUB_CACHE": str(constants.HF_HUB_CACHE), "HF_DATASETS_CACHE": str(datasets.config.HF_DATASETS_CACHE)}
    environment = environ | fake_hub.get_environment(tmp_path / "home") | caches | {"HF_HUB_OFFLINE": "1"}
    code = f"from kbvqa_hf.data.sources import open_questions; print([len(open_questions(n)) for n in {list(names)}])"
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.stdout == "[3, 2]\n", process.stderr
    assert fake_hub.requests == []
