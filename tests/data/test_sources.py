import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kbvqa_hf.data.questions import read_question_image
from kbvqa_hf.data.sources import open_questions, open_splits, resolve_source
from tests.data.fakes import (
    IMAGE_DIRECTORY,
    get_image_name,
    pack_annotations,
    save_benchmarks,
    save_csv,
    save_image,
    save_questions,
)


def get_ids(questions):
    return [row.values["question_id"] for row in questions]


def open_image_names(directory, names, column="image", **options):
    table = save_csv(directory / "t.csv", [{column: name, "question": "Why?"} for name in names])
    return list(open_questions(table, **options))


@pytest.mark.parametrize("name", ["okvqa", "aokvqa"])
def test_benchmark_archives_equal_extracted_files(tmp_path, name):
    extracted = save_benchmarks(tmp_path / "extracted", 2)
    packed = pack_annotations(extracted, tmp_path / "packed")
    for directory in (extracted / "coco").iterdir():
        shutil.make_archive(packed / directory.name, "zip", extracted / "coco", directory.name)
    extracted_rows, packed_rows = (
        [(row.values, read_question_image(row)) for row in open_questions(name, source=source, split="val")]
        for source in (extracted, packed)
    )
    assert len(packed_rows) == 2
    assert packed_rows == extracted_rows


def test_benchmark_rejects_missing_images_unless_skipped(tmp_path):
    source = save_benchmarks(tmp_path)
    (source / "coco/val2017/000000000041.jpg").unlink()
    shutil.rmtree(source / "coco/test2017")
    with pytest.raises(FileNotFoundError, match=r"1 of the 5 .*000041\.jpg.*skip_missing=True"):
        open_questions("aokvqa", source=source)
    assert len(open_questions("aokvqa", source=source, limit=1)) == 1
    assert get_ids(open_questions("aokvqa", source=source, skip_missing=True, limit=3)) == ["q40", "q42", "q43"]
    splits = open_splits("aokvqa", source=source, skip_missing=True)
    assert [questions.split for questions in splits] == ["train", "validation"]


def test_official_file_resolves_to_its_benchmark_and_split(tmp_path):
    source = save_benchmarks(tmp_path, 2)
    questions = open_questions(source / "aokvqa_v1p0_train.json")
    assert (questions.benchmark, questions.split) == ("aokvqa", "train")
    assert list(questions) == list(open_questions("aokvqa", source=source, split="train"))


def test_directory_of_official_files_resolves_to_its_only_benchmark(tmp_path):
    source = save_benchmarks(tmp_path, 1)
    with pytest.raises(ValueError, match="both OK-VQA and A-OKVQA"):
        resolve_source(source)
    for path in source.glob("aokvqa*"):
        path.unlink()
    assert resolve_source(source).benchmark == "okvqa"


def test_read_rows_needs_no_images_or_questions(tmp_path):
    table = save_csv(tmp_path / "t.csv", [{"image": "absent.png", "answers": "a|b"}])
    (row,) = resolve_source(table).read_rows(required=["answers"])
    assert (row.image, row.values["answers"]) == ("absent.png", ["a", "b"])


@pytest.mark.parametrize("cell", [get_image_name(0), get_image_name(0).replace("/", "\\"), f"./{get_image_name(0)}"])
def test_table_paths_are_relative_to_the_table(tmp_path, cell):
    (row,) = open_questions(save_questions(tmp_path, 1, image=cell))
    assert row.image == tmp_path / get_image_name(0)
    assert row.values["photo_name"] == get_image_name(0)


def test_image_name_omits_absolute_directory_and_url_signature(tmp_path):
    cells = [
        str(tmp_path / get_image_name(0)),
        "https://example.invalid/a/1.png?signature=secret",
        r"C:\Users\a\2.png",
    ]
    questions = open_questions(save_questions(tmp_path, 3, image=cells))
    assert [row.values["photo_name"] for row in questions] == ["0.png", "1.png", "2.png"]


def test_parquet_table_may_embed_images(tmp_path):
    data = save_image(tmp_path / "a.png", 1).read_bytes()
    pq.write_table(
        pa.table({"image": [{"bytes": data, "path": "b.png"}], "question": ["Why?"]}), tmp_path / "t.parquet"
    )
    (row,) = open_questions(tmp_path / "t.parquet")
    assert read_question_image(row) == data
    assert row.values["photo_name"] == "b.png"


def test_malformed_line_is_one_failed_row(tmp_path):
    save_image(tmp_path / "a.png", 1)
    line = json.dumps({"image": "a.png", "question": "Why?"})
    (tmp_path / "t.jsonl").write_text(f"{line}\n{line[:9]}\n{line}", encoding="utf-8")
    assert [bool(row.error) for row in open_questions(tmp_path / "t.jsonl")] == [False, True, False]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"foto": "a.png", "question": "Why?"}], "no 'image' column. Its columns are: foto, question"),
        ([{"image": "a.png", "question": "Why?", "qid": "7"}] * 2, "rows 2 and 3 have the same question_id"),
        ([{"image": "elsewhere/a.png", "question": "Why?"}], "None of the images.*image_directory="),
    ],
)
def test_open_questions_rejects_malformed_table(tmp_path, rows, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_questions(save_csv(tmp_path / "t.csv", rows))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "."}, "`source=` is only for"),
        ({"config": "en"}, "no configs"),
        ({"questions": ["Why?"]}, "has its own questions"),
        ({"limit": 0}, "`limit=` must be at least 1"),
        ({"image_directory": "absent"}, "absent is not one"),
    ],
)
def test_open_questions_rejects_inapplicable_argument(tmp_path, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_questions(save_questions(tmp_path, 1), **options)


def test_image_directory_source_asks_each_question_and_skips_hidden_files(tmp_path, caplog):
    for name in ("b.JPG", "trip/a.png", "._b.JPG", ".thumbnails/c.png"):
        save_image(tmp_path / name, 1)
    (tmp_path / "Thumbs.db").touch()
    questions = open_questions(tmp_path, questions=["Why?", "Where?"])
    assert get_ids(questions) == ["b.JPG#1", "b.JPG#2", "trip/a.png#1", "trip/a.png#2"]
    assert caplog.text == ""
    with pytest.raises(ValueError, match="`questions=`"):
        open_questions(tmp_path)


def test_image_directory_source_recognizes_images_by_content_and_reports_other_files(tmp_path, caplog):
    for name in ("a.jpe", "b", "c.jpg_large", "d.dat"):
        save_image(tmp_path / name, 1, "JPEG")
    (tmp_path / "notes.txt").write_bytes(b"BMW and P1 are not images")
    (tmp_path / "unmounted").symlink_to(tmp_path / "absent")
    assert get_ids(open_questions(tmp_path, questions=["Why?"])) == ["a.jpe", "b", "c.jpg_large", "d.dat"]
    assert "2 files that are not in a supported image format, such as notes.txt, unmounted" in caplog.text


def test_image_directory_source_follows_symlinks_without_cycles(tmp_path):
    root = tmp_path / "root"
    for path in (root / "z/a.png", tmp_path / "external/b.png", tmp_path / "sibling.png"):
        save_image(path, 1)
    links = {"linked": "external", "alias": "root/z", "z/root": "root", "parent": "", "loop": "root/loop"}
    for name, target in links.items():
        (root / name).symlink_to(tmp_path / target)
    assert get_ids(open_questions(root, questions=["Why?"])) == ["linked/b.png", "z/a.png"]


@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("a.png", "a.png"),
        ("a.png", "x/y/a.png"),
        ("oven_1", "04/oven_1.JPEG"),
        ("v1.2", "x/v1.2.png"),
        ("y/a", "x/y/a.png"),
        ("images/x/a.png", "x/a.png"),
        ("/another/machine/a.png", "a.png"),
    ],
)
def test_image_directory_finds_image(tmp_path, name, file_name):
    path = save_image(tmp_path / "images" / file_name, 1)
    path.with_suffix(".json").write_bytes(b"{}")
    (row,) = open_image_names(tmp_path, [name], image_directory=tmp_path / "images")
    assert (row.image, row.error) == (path, "")


def test_image_directory_uses_image_id_without_image_column(tmp_path):
    path = save_image(tmp_path / "images/x/42.png", 1)
    (row,) = open_image_names(tmp_path, ["42"], column="image_id", image_directory=tmp_path / "images")
    assert row.image == path


def test_image_directory_reports_ambiguous_name(tmp_path):
    for name in ("cats/1.png", "dogs/1.png"):
        save_image(tmp_path / "images" / name, 1)
    (row,) = open_image_names(tmp_path, ["1.png"], image_directory=tmp_path / "images")
    assert "matches both" in row.error


def test_image_directory_does_not_substitute_image_of_another_directory(tmp_path):
    for name in ("dogs/1.png", "1.png"):
        save_image(tmp_path / IMAGE_DIRECTORY / name, 1)
    rows = open_image_names(tmp_path, ["cats/1.png", "dogs/1.png"], image_directory=tmp_path / IMAGE_DIRECTORY)
    assert [row.is_image_missing for row in rows] == [True, False]
