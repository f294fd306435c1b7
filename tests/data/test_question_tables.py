import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kbvqa_hf.data.question_tables import parse_list_cell, parse_question_rows, read_questions
from kbvqa_hf.utils.tables import Table, TableRow


def parse_rows(*records, required=()):
    rows = [TableRow(line, cells) for line, cells in enumerate(records, 1)]
    return list(parse_question_rows(Table(Path("table"), tuple(records[0]), lambda: iter(rows)), required))


def encode_image(image_format):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, image_format)
    return file.getvalue()


def test_parse_question_rows_resolves_aliases_and_keeps_other_columns():
    (row,) = parse_rows({"Question ID": "007", "PHOTO": "a.png", "Query": "Why?", "answer_1": "x", "Shelf": "B"})
    assert row.values == {"question_id": "007", "image": "a.png", "question": "Why?", "answers": ["x"], "Shelf": "B"}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"answer": "cat", "answer 2": "kitten", "answer 3": None}, ["cat", "kitten"]),
        ({"answer": "cat", "answer.1": "kitten"}, ["cat", "kitten"]),
        ({"Reference 1": "cat", "Reference 2": "kitten"}, ["cat", "kitten"]),
        ({"answers": "cat|kitten", "answer_1": "cat", "answer_2": "kitten"}, ["cat", "kitten"]),
    ],
)
def test_parse_question_rows_collects_numbered_answer_columns(cells, expected):
    assert parse_rows(cells)[0].values["answers"] == expected


def test_parse_question_rows_rejects_two_spellings_of_a_column():
    with pytest.raises(ValueError, match="both 'Answer' and 'answer'"):
        parse_rows({"Answer": "cat", "answer": "dog"})


@pytest.mark.parametrize(
    "cell",
    [
        "a, b|3",
        "a, b; 3",
        '["a, b", 3]',
        "['a, b', '3']",
        "['a, b' '3']",
        "a, b\n3",
        ["a, b", 3.0, None],
        [{"answer": "a, b"}, {"answer": 3}],
        {"answer": ["a, b", "3"], "answer_id": [1, 2]},
        '{"answer": ["a, b", "3"]}',
        "[{'answer': 'a, b', 'answer_id': 1}\n {'answer': '3', 'answer_id': 2}]",
    ],
)
def test_list_cell_is_parsed_in_every_notation(cell):
    assert parse_list_cell(cell) == ["a, b", "3"]


@pytest.mark.parametrize(
    "items", [["child's", "child"], ["man", "man's"], ["5' 11\"", "x' 'y", "a\\b"], ["long answer"] * 20, [1, -2, 3]]
)
def test_list_cell_printed_by_numpy_keeps_its_items(items):
    assert parse_list_cell(str(np.array(items, dtype=object))) == list(map(str, items))


@pytest.mark.parametrize("cell", ["[cat, dog]", "{'answer': array(['a', 'b'], dtype=object)}"])
def test_malformed_list_cell_is_a_row_error(cell):
    assert "is not a list" in parse_rows({"answers": cell})[0].error


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"A": "None", "B": "two", "C": None, "answer": "A"}, (["None"], 0)),
        ({"A": "B", "B": "A", "answer": "A"}, (["B"], 0)),
        ({"A": "red", "B": "blue", "answer": "blue"}, (["blue"], None)),
        ({"options": "red|blue", "answer": "(B)"}, (["blue"], 1)),
        ({"options": "O|A|B", "answer": "A"}, (["A"], None)),
    ],
)
def test_letter_answer_becomes_the_text_of_its_choice(cells, expected):
    values = parse_rows(cells)[0].values
    assert (values["answers"], values.get("correct_choice_idx")) == expected


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_base64_image_cell_is_decoded(image_format):
    data = encode_image(image_format)
    (row,) = parse_rows({"image": base64.b64encode(data).decode()})
    assert row.values["image"] == row.cells["image"] == {"bytes": data, "path": None}


def test_image_cell_may_refer_to_the_index_of_another_row():
    data = encode_image("PNG")
    rows = parse_rows({"index": "1", "image": "2"}, {"index": "2", "image": base64.b64encode(data).decode()})
    assert rows[0].values["image"]["bytes"] == data


def test_file_name_without_suffix_is_not_base64():
    assert parse_rows({"image": "ab12" * 16})[0].values["image"] == "ab12" * 16


def test_truncated_base64_image_is_a_row_error():
    assert "truncated" in parse_rows({"image": base64.b64encode(encode_image("JPEG")).decode()[:101]})[0].error


ANSWER_DICTS = [{"answer": "red", "answer_id": 1}, {"answer": "pink", "answer_id": 2}]
VQAV2_FILES = {
    "v2_OpenEnded_mscoco_val2014_questions.json": {
        "data_subtype": "val2014",
        "questions": [{"question_id": 11, "image_id": 42, "question": "Color?"}],
    },
    "v2_mscoco_val2014_annotations.json": {
        "data_subtype": "val2014",
        "annotations": [
            {"question_id": 12, "image_id": 7, "answer_type": "other", "answers": ANSWER_DICTS[:1]},
            {"question_id": 11, "image_id": 42, "answer_type": "other", "answers": ANSWER_DICTS},
        ],
    },
}
INFOSEEK_FILES = {
    "infoseek_val.jsonl": {
        "data_id": "val_0",
        "image_id": "oven_1",
        "question": "Color?",
        "answer": ["red", "pink"],
        "answer_eval": ["red"],
    },
    "infoseek_val_qtype.jsonl": {"data_id": "val_0", "question_type": "String"},
}
TEXTVQA_ROW = {"question_id": 11, "image_id": "0a1b", "question": "Color?", "answers": ["red", "pink"]}
VIZWIZ_ROW = {"image": "VizWiz_val_1.jpg", "question": "Color?", "answers": ANSWER_DICTS, "answer_type": "other"}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return [directory / name for name in files]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VQAV2_FILES, ("11", "COCO_val2014_000000000042.jpg", "other")),
        ({"TextVQA_0.5.1_val.json": {"data": [TEXTVQA_ROW | {"set_name": "val"}]}}, ("11", "0a1b.jpg", None)),
        ({"val.json": [VIZWIZ_ROW]}, ("1", "VizWiz_val_1.jpg", "other")),
        (INFOSEEK_FILES, ("val_0", "oven_1", "String")),
        ({"a.tsv": "index\timage_path\tquestion\tanswer\n11\ta.jpg\tColor?\t['red', 'pink']"}, ("11", "a.jpg", None)),
    ],
    ids=["VQAv2", "TextVQA", "VizWiz", "InfoSeek", "VLMEvalKit"],
)
def test_read_questions_maps_official_formats(tmp_path, files, expected):
    (row,) = read_questions(write_files(tmp_path, files)[0])
    assert (row.values["question"], row.values["answers"]) == ("Color?", ["red", "pink"])
    assert (row.values["question_id"], row.values["image"], row.values.get("category")) == expected


def test_read_questions_maps_llava_questions(tmp_path):
    (path,) = write_files(tmp_path, {"q.jsonl": {"question_id": 1, "image": "a.jpg", "text": "Color?"}})
    assert next(read_questions(path)).values["question"] == "Color?"


def test_read_questions_names_vqav2_test_dev_images_by_the_test_split(tmp_path):
    questions = [{"question_id": 1, "image_id": 2, "question": "Why?"}]
    (path,) = write_files(tmp_path, {"q.json": {"data_subtype": "test-dev2015", "questions": questions}})
    assert next(read_questions(path)).values["image"] == "COCO_test2015_000000000002.jpg"


def test_read_questions_reports_a_row_that_the_companion_file_lacks(tmp_path):
    rows = list(read_questions(write_files(tmp_path, VQAV2_FILES)[1]))
    assert "questions.json has no row with question_id 12" in rows[0].error
    assert rows[1].values["question"] == "Color?"


def test_read_questions_stores_infoseek_references_as_json(tmp_path):
    assert next(read_questions(write_files(tmp_path, INFOSEEK_FILES)[0])).values["answer_eval"] == '["red"]'


def test_format_does_not_replace_an_existing_image_column():
    (row,) = parse_rows(TEXTVQA_ROW | {"set_name": "val", "image_path": "train_images/0a1b.png"})
    assert row.values["image"] == "train_images/0a1b.png"
