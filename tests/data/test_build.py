import errno
import json
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

from kbvqa_hf.data import batch_runner, shards
from kbvqa_hf.data.build import build, build_splits
from kbvqa_hf.data.manifest import open_split, read_manifest
from kbvqa_hf.data.sources import open_questions, open_splits
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.files import OverwriteError
from kbvqa_hf.utils.images import load_image
from tests.data.fakes import (
    IMAGE_DIRECTORY,
    Processor,
    get_image_name,
    read_files,
    save_benchmarks,
    save_image,
    save_jsonl,
    save_questions,
)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "built"


@pytest.fixture
def load_output(tmp_path, output, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda *args, **kwargs: datasets.load_dataset(str(output), *args, cache_dir=tmp_path / "cache", **kwargs)


@pytest.fixture
def two_splits(tmp_path, output):
    """A table whose three rows are built as both `train` and `test`."""
    table = save_questions(tmp_path, 3)
    for split in ("train", "test"):
        run_build(table, output, split=split)
    return table


def run_build(table, output, processor=None, split=None, limit=None, skip_missing=False, **options):
    questions = open_questions(table, split=split, limit=limit, skip_missing=skip_missing)
    return build(processor or Processor(), questions, output, batch_size=2, progress=False, **options)


def assert_rejected_before_work(table, output, message, model="small", **options):
    files, processor = read_files(output), Processor(model)
    with pytest.raises(OverwriteError, match=message):
        run_build(table, output, processor, **options)
    assert processor.batches == []
    assert read_files(output) == files


def test_build_writes_benchmark_with_typed_features(tmp_path, output, load_output):
    source = save_benchmarks(tmp_path / "source")
    build_splits(Processor(), open_splits("aokvqa", source=source), output, progress=False)
    dataset = load_output()
    assert list(dataset) == ["train", "validation", "test"]
    row = dataset["validation"][0]
    assert (row["question_id"], row["image_id"], row["image"].size) == ("q40", 40, (48, 32))
    assert row["answers"] == ["zoo"] * 10
    assert row["choices"] == ["harbour", "zoo"]
    assert row["rationales"] == ["There are cages."]
    assert dataset["test"][0]["answers"] is None
    assert dataset["test"].features["rationales"] == datasets.List(datasets.Value("string"))
    streamed_row = next(iter(load_output("text", split="validation", streaming=True)))
    assert streamed_row == {name: value for name, value in row.items() if name != "image"}


@pytest.mark.parametrize("large_file_bytes", [0, 10**6])
def test_build_stores_context_and_image_exactly(tmp_path, output, monkeypatch, large_file_bytes):
    monkeypatch.setattr(batch_runner, "LARGE_FILE_BYTES", large_file_bytes)
    run_build(save_questions(tmp_path, 1, choices="a|bcd"), output)
    (row,) = open_split(output, with_images=True)
    path = tmp_path / get_image_name(0)
    assert [Context.from_row(row)] == Processor().describe([load_image(path)], ["What is thing0"], [["a", "bcd"]])
    assert row["image"]["bytes"] == path.read_bytes()


def test_build_keeps_other_columns_and_prefixes_reserved_names(tmp_path, output):
    save_image(tmp_path / "a.png", 1)
    rows = [{"image": "a.png", "question": "Why", "caption": "mine", "kg": 2.5, "mixed": mixed} for mixed in (1, "x")]
    run_build(save_jsonl(tmp_path / "t.jsonl", rows), output)
    values = [(row["input_caption"], row["kg"], row["mixed"], row["caption"][:5]) for row in open_split(output)]
    assert values == [("mine", 2.5, "1", "small"), ("mine", 2.5, "x", "small")]


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [(None, 1, pa.int64()), (1, 2.5, pa.float64()), (1, "x", pa.string()), ([], ["x"], pa.list_(pa.string()))],
)
def test_infer_schema_widens_types_across_chunks(first, last, expected):
    rows = [{"column": first}] * shards.ROW_GROUP_ROWS + [{"column": last}]
    assert shards.infer_schema(rows).field("column").type == expected


def test_build_invalidates_datasets_cache(tmp_path, output, load_output):
    table = save_questions(tmp_path, 3)
    run_build(table, output)
    assert load_output("text")["train"][0]["caption"].startswith("small")
    run_build(table, output, Processor(model="large"))
    assert all(row["caption"].startswith("large") for row in load_output("text")["train"])
    assert len(list(output.rglob("*.parquet"))) == 2


def test_build_adds_split_with_other_columns(tmp_path, output, load_output):
    run_build(save_questions(tmp_path, 3, answers="a|b"), output)
    run_build(save_questions(tmp_path, 2, "more.csv", shelf="B2"), output, split="test")
    dataset = load_output()
    assert (dataset["train"][0]["answers"], dataset["train"][0]["shelf"]) == (["a", "b"], None)
    assert (dataset["test"][0]["answers"], dataset["test"][0]["shelf"]) == (None, "B2")


def test_build_recomputes_only_new_and_changed_batches(tmp_path, output):
    table = save_questions(tmp_path, 6)
    run_build(table, output, limit=4)
    save_image(tmp_path / get_image_name(0), 77)
    summary = run_build(table, output, processor := Processor(), overwrite=True)
    assert [batch[0] for batch in processor.batches] == ["What is thing0", "What is thing4"]
    assert str(summary) == "6 rows (2 from an earlier run)"
    run_build(table, tmp_path / "fresh")
    assert read_files(output) == read_files(tmp_path / "fresh")


def test_build_keeps_old_rows_and_finished_batches_when_disk_is_full(tmp_path, output, monkeypatch):
    table = save_questions(tmp_path, 7)
    run_build(table, output, Processor(model="old"))
    old_rows = list(open_split(output))

    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "ROW_GROUP_ROWS", 4)
        patch.setattr(pq.ParquetWriter, "write_table", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            run_build(table, output)
    assert list(open_split(output)) == old_rows
    assert run_build(table, output).reused == 4
    run_build(table, tmp_path / "fresh")
    assert read_files(output) == read_files(tmp_path / "fresh")


def test_build_reports_and_omits_failed_rows(tmp_path, output):
    table = save_questions(tmp_path, 6)
    (tmp_path / get_image_name(1)).write_bytes(b"not an image")
    assert [error[:5] for error in run_build(table, output).errors] == ["row 3"]
    assert [row["question_id"] for row in open_split(output)] == ["1", "3", "4", "5", "6"]
    save_image(tmp_path / get_image_name(1), 1)
    assert run_build(table, output).reused == 4
    assert len(open_split(output)) == 6


def test_text_config_opens_without_data_directory(tmp_path, output, load_output):
    run_build(save_questions(tmp_path, 2), output)
    shutil.rmtree(output / "data")
    assert len(load_output("text")["train"]) == 2
    assert len(list(open_split(output))) == 2


def test_build_without_images_writes_only_text_config(tmp_path, output, load_output):
    run_build(save_questions(tmp_path, 2), output, with_images=False)
    assert "image" not in load_output()["train"].features
    assert not (output / "data").exists()
    with pytest.raises(ValueError, match="without its images"):
        open_split(output, with_images=True)


def test_build_shards_large_splits_in_order(tmp_path, output, load_output, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_ROWS", 2)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    run_build(save_questions(tmp_path, 5), output)
    assert len(open_split(output).files) == 3
    assert list(load_output()["train"]["question_id"]) == ["1", "2", "3", "4", "5"]


def test_build_reads_images_of_built_dataset(tmp_path, output):
    table = save_questions(tmp_path, 3, shelf="B2")
    run_build(table, tmp_path / "first")
    run_build(tmp_path / "first", output, Processor(model="large"))
    run_build(table, tmp_path / "fresh", Processor(model="large"))
    assert list(open_split(output, with_images=True)) == list(open_split(tmp_path / "fresh", with_images=True))


def test_build_restores_images_of_text_only_dataset_from_image_directory(tmp_path, output):
    table = save_questions(tmp_path, 2)
    run_build(table, output, with_images=False)
    build(processor := Processor(), open_questions(output, image_directory=tmp_path), output, batch_size=2)
    assert processor.batches == []
    run_build(table, tmp_path / "fresh")
    assert read_files(output) == read_files(tmp_path / "fresh")


def test_read_manifest_rejects_later_format(tmp_path):
    (tmp_path / "kbvqa.json").write_bytes(b'{"format": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        open_split(tmp_path)


def test_build_keeps_index_of_blank_choice_without_scoring_it(tmp_path, output):
    run_build(save_questions(tmp_path, 1, choices="n||e|", correct_choice_idx=2), output)
    (row,) = open_split(output)
    assert row["choices"][row["correct_choice_idx"]] == "e"
    assert [choice["answer"] for choice in row["weighed_choices"]] == ["n", "e"]


@pytest.mark.parametrize("cell", ["~no-such-user.jpg", "x" * 5000, "a\0.png", IMAGE_DIRECTORY, ""])
def test_build_treats_invalid_path_as_one_failed_row(tmp_path, output, cell):
    summary = run_build(save_questions(tmp_path, 2, image=[cell, get_image_name(1)]), output)
    assert len(summary.errors) == 1
    assert len(open_split(output)) == 1


def test_build_in_place_with_new_settings_keeps_every_split_and_image(tmp_path, output, two_splits):
    build(Processor("large"), output, output, batch_size=2, progress=False)
    for split in ("train", "test"):
        run_build(two_splits, tmp_path / "fresh", Processor("large"), split=split)
    assert read_files(output) == read_files(tmp_path / "fresh")


def test_build_commits_no_split_if_a_later_one_fails(tmp_path, output):
    def fail_in_second_split(finished_count, questions):
        if finished_count == 2:
            raise MemoryError

    for split in ("train", "test"):
        run_build(save_questions(tmp_path, 3, question=f"Is it {split}"), output, split=split)
    files = read_files(output)
    with pytest.raises(MemoryError):
        build(Processor("large", fail_in_second_split), output, output, batch_size=2, progress=False)
    assert read_files(output) == files
    assert build(Processor("large"), output, output, batch_size=2, progress=False).reused == 3


def test_build_in_place_rejects_dropping_embedded_images(output, two_splits):
    files = read_files(output)
    with pytest.raises(OverwriteError, match="3 embedded images of the train split"):
        build(Processor(), output, output, with_images=False, progress=False)
    assert read_files(output) == files
    build(Processor(), output, output, with_images=False, overwrite=True, progress=False)
    assert not list(output.glob("data/*"))
    assert list(read_manifest(output)["splits"]) == ["train", "test"]


@pytest.mark.parametrize(
    ("change", "message"), [({"model": "large"}, "large"), ({"with_images": False}, "images = True")]
)
def test_build_rejects_settings_that_differ_from_other_splits(output, two_splits, change, message):
    assert_rejected_before_work(
        two_splits, output, rf"train split \(3 rows\).*{message}", split="validation", **change
    )


def test_build_with_overwrite_drops_splits_of_other_settings(output, two_splits):
    run_build(two_splits, output, Processor("large"), split="train", overwrite=True)
    assert list(read_manifest(output)["splits"]) == ["train"]
    assert open_split(output).settings == Processor("large").provenance()


def test_build_rejects_smaller_limit(output, two_splits):
    assert_rejected_before_work(two_splits, output, "1 of the 3 rows of the train split", limit=2)
    run_build(two_splits, output, limit=2, overwrite=True)
    assert (len(open_split(output, "train")), len(open_split(output, "test"))) == (2, 3)


@pytest.mark.parametrize("skip_missing", [False, True])
def test_build_rejects_rerun_with_missing_images(tmp_path, output, two_splits, skip_missing):
    (tmp_path / get_image_name(1)).unlink()
    assert_rejected_before_work(two_splits, output, "1 of the 3 rows", skip_missing=skip_missing)


def test_build_rejects_unrelated_table_with_same_ids_questions_and_file_names(tmp_path, output, two_splits):
    table = save_questions(tmp_path / "other", 3)
    for index in range(3):
        save_image(table.parent / get_image_name(index), 100 + index)
    assert_rejected_before_work(table, output, "3 of the 3 rows")


def test_build_rejects_dropping_a_column(tmp_path, output):
    run_build(save_questions(tmp_path, 2, answers="kite"), output)
    assert_rejected_before_work(save_questions(tmp_path, 2), output, "the columns answers")


def test_build_rejects_rows_that_fail_during_the_run(output, two_splits):
    def reject_one_question(finished_count, questions):
        if "What is thing1" in questions:
            raise ValueError("too long")

    files = read_files(output)
    with pytest.raises(OverwriteError, match="1 of the 3 rows"):
        build(Processor("large", reject_one_question), output, output, progress=False)
    assert read_files(output) == files


def test_build_accepts_reordered_superset_with_new_columns(tmp_path, output, two_splits):
    order = [3, 2, 1, 0]
    columns = {"image": list(map(get_image_name, order)), "question": [f"What is thing{index}" for index in order]}
    run_build(save_questions(tmp_path, 4, choices="a|b", **columns), output)
    assert len(open_split(output, "train")) == 4


@pytest.mark.parametrize("file_name", ["README.md", "notes.txt"])
def test_build_rejects_directory_of_unrelated_files(tmp_path, output, file_name):
    output.mkdir()
    (output / file_name).write_bytes(b"mine")
    with pytest.raises(FileExistsError, match=file_name):
        run_build(save_questions(tmp_path, 1), output)
    assert [path.name for path in output.iterdir()] == [file_name]


def test_card_records_credit_license_and_revisions(tmp_path, output):
    questions = open_questions("okvqa", source=save_benchmarks(tmp_path / "source"))
    build(Processor(model="```\n<b>"), questions, output, about="# Mine {{ 1 }}", progress=False)
    card = DatasetCard.load(output / "README.md")
    assert card.data.license == "cc-by-4.0"
    for text in ("# Mine {{ 1 }}", "Marino", "Flickr", "abc123", "| validation | 5 |"):
        assert text in card.text
    assert json.loads(card.text.split("```json\n")[1].split("\n```")[0])["processor"]["captioner"]["id"] == "```\n<b>"
    assert str(tmp_path) not in str(card)


def test_card_keeps_edits_and_updates_generated_parts(tmp_path, output, load_output):
    table = save_questions(tmp_path, 3)
    run_build(table, output, about="# First")
    card = DatasetCard.load(output / "README.md")
    card.data.license = "mit"
    card.text = card.text.replace("Unique within", "Our SKU, unique within") + "\n## Citation\n\nCite us.\n"
    card.save(output / "README.md")
    run_build(table, output, split="test", about="# Second")
    card = DatasetCard.load(output / "README.md")
    assert card.data.license == "mit"
    for text in ("Cite us.", "Our SKU", "# Second", "| train | 3 |\n| test | 3 |"):
        assert text in card.text
    assert "# First" not in card.text
    assert list(load_output()) == ["train", "test"]


def test_card_keeps_and_reports_edited_generated_part(tmp_path, output, caplog):
    table = save_questions(tmp_path, 3)
    run_build(table, output)
    path = output / "README.md"
    path.write_bytes(path.read_bytes().replace(b"| train | 3 |", b"| train | three, from May |"))
    run_build(table, output, split="test")
    assert b"three, from May" in path.read_bytes()
    assert "The splits text" in caplog.text
