import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from kbvqa_hf.utils import tables
from kbvqa_hf.utils.tables import escape_cell, read_table, read_visible_tables, unescape_cell

ROWS = [{"part": "007", "note": "red, café"}, {"part": "NA", "note": None}]


def read_cells(path, **options):
    return [row.cells for row in read_table(path, **options)]


def write_file(tmp_path, text, name="table.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        'part,note\n007,"red, café"\nNA,\n',
        "part;note\r\n007;red, café\r\nNA;\r\n",
        "part\tnote\r007\tred, café\rNA",
        "sep=|\npart|note\n007|red, café\nNA|\n",
        'Stock,,\n\npart, note,\n007, "red, café",\n,,\npart, note,\nNA,,\n\n',
    ],
)
def test_read_table_accepts_csv_dialects_and_encodings(tmp_path, text, encoding):
    assert read_cells(write_file(tmp_path, text, "table.CSV", encoding)) == ROWS


def test_read_table_gives_the_same_rows_for_every_format(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    write_file(tmp_path, "\n\n".join(map(json.dumps, ROWS)), "t.jsonl")
    write_file(tmp_path, json.dumps(ROWS, indent=1), "t.json")
    workbook = Workbook()
    workbook.active.append(["Notes on the next sheet"])
    sheet = workbook.create_sheet()
    for row in (["Stock", "May"], [], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)):
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert [read_cells(path, expected=["Part"]) for path in tmp_path.iterdir()] == [ROWS] * 4


def test_read_table_numbers_rows_as_an_editor_does(tmp_path):
    table = read_table(write_file(tmp_path, 'Title\na,b\n1,"two\nlines"\n\n3,4\n'))
    assert [row.line for row in table] == [3, 6]


def test_read_table_does_not_split_one_column_at_a_comma(tmp_path):
    path = write_file(tmp_path, "fact\nred, then green\nblue\n")
    assert read_cells(path) == [{"fact": "red, then green"}, {"fact": "blue"}]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Exported:,2024-03-05,\nname,shelf,price\nvase,4C,12\n", "name|shelf|price"),
        ("Owner:,Alice\nShop:,North\nname,keeper\ncat,Okafor\n", "name|keeper"),
        ("Report,2024-03-05\nname,price\nvase,12\n", "name|price"),
        ("Acme,Stock list\n\nname,price\nvase,12\n", "name|price"),
        ("Zoo,May,\nanimal,keeper,pen\ncat,Okafor,north\n", "animal|keeper|pen"),
        ("Zoo,May\nanimal,2023,2024\ncat,1,2\n", "animal|2023|2024"),
        ("Details,,Values,\nname,shelf,price,due\nvase,4C,12,May\n", "name|shelf|price|due"),
        (
            "Item,,Supplier,\nname,code,name,phone\nvase,V1,Acme,555\n",
            "Item name|Item code|Supplier name|Supplier phone",
        ),
        ("name,price,\n,net,gross\nvase,10,12\n", "name|price net|price gross"),
        ("name,price,unit,weight,unit\nvase,12,EUR,2,kg\n", "name|price|unit|weight|unit (2)"),
        ("name,price,weight\n,$,(kg)\nvase,12,2\n", "name|price ($)|weight (kg)"),
        # In these, the first row is the header.
        (",keeper,pen\ncat,Okafor,north\ndog,Chen,south\n", "column_1|keeper|pen"),
        ("name,keeper,\ncat,Okafor,ill\ndog,Chen,\nowl,Osei,\n", "name|keeper|column_3"),
        ("name,price\nvase,n/a\nkite,12\ncup,3\n", "name|price"),
        ("Name:,Price:\nvase,12\n", "Name:|Price:"),
        ("size,1,2\nvase,yes,no\nkite,no,no\n", "size|1|2"),
        ("name,shelf,price\n,4C,12\nkite,9A,8\n", "name|shelf|price"),
    ],
)
def test_read_table_finds_the_header_without_expected_names(tmp_path, text, columns):
    assert "|".join(read_table(write_file(tmp_path, text)).columns) == columns


def test_read_table_accepts_a_cell_over_the_default_csv_limit(tmp_path):
    path = write_file(tmp_path, f"index\timage\n1\t{'A' * 200_000}\n", "t.tsv")
    assert read_cells(path) == [{"index": "1", "image": "A" * 200_000}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('1\t"Stop" is in which language?\n', ['"Stop" is in which language?']),
        ('1\t"Stop\n2\tIs it 12"\n', ['"Stop', 'Is it 12"']),
        ('1\t"""Stop"" is red"\n', ['"Stop" is red']),
        ('1\t"two\nlines"\n', ["two\nlines"]),
    ],
)
def test_read_table_accepts_quoted_and_unquoted_tsv(tmp_path, text, expected):
    path = write_file(tmp_path, f"id\tquestion\n{text}", "t.tsv")
    assert [cells["question"] for cells in read_cells(path, expected=["question"])] == expected


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [{"data": ROWS}, {"count": 2, "licenses": [{"url": "x"}], "result": {"items": ROWS}}, {"part": ROWS}],
)
def test_read_table_unwraps_json_records(tmp_path, document, indent):
    path = write_file(tmp_path, json.dumps(document, indent=indent), "t.json")
    assert read_cells(path, expected=["part"]) == ROWS


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_read_table_keeps_one_record_that_has_a_list_of_objects(tmp_path, name):
    record = {"question": "What?", "answers": [{"answer": "cat"}]}
    path = write_file(tmp_path, json.dumps(record), name)
    assert read_cells(path, expected=["question", "answers", "answer"]) == [record]


@pytest.mark.parametrize(
    "document",
    [
        {"data": ROWS},
        {"part": ["007", "NA"], "note": ["red, café", None]},
        {"part": {"0": "007", "1": "NA"}, "note": {"0": "red, café", "1": None}},
    ],
)
def test_read_visible_tables_accepts_json_layouts(tmp_path, document):
    [table] = read_visible_tables(write_file(tmp_path, json.dumps(document), "t.json"))
    assert [row.cells for row in table] == ROWS


def test_read_visible_tables_reads_json_records_by_key(tmp_path):
    [table] = read_visible_tables(write_file(tmp_path, '{"cat": {"pen": 4}, "dog": {"pen": 5}}', "t.json"))
    assert [row.cells for row in table] == [{"key": "cat", "pen": 4}, {"key": "dog", "pen": 5}]


def test_read_visible_tables_reads_every_json_list_and_reports_other_keys(tmp_path):
    path = write_file(tmp_path, json.dumps({"version": 2, "new": ROWS, "old": ROWS}), "t.json")
    messages = []
    assert [table.name for table in read_visible_tables(path, messages.append)] == ["new", "old"]
    assert messages == [f"{path}: skipped the keys that hold no list of records: version."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a,b\n1,2\n1,2,3\n", "row 3: it has more cells"),
        ("t.csv", 'a,b\n1,2\n1,"open\n3,4\n', "row 3.*quotation mark"),
        ("t.tsv", 'a\tb\n1\t"truncated\nhere', "row 2.*quotation mark"),
        ("t.csv", "a,a\n1,2\n", "two columns are named 'a'"),
        ("t.csv", "a,b\n1,é\n", "line 2.*UTF-8"),
        ("t.csv", "\n", "empty"),
        ("t.json", "\n", "empty"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "row 2"),
        ("t.jsonl", '{"a": 1}\n{"a": 2},\n', "row 2"),
        ("t.json", '{"data": [\n{"a": 1}\n', "not valid JSON.*line 3"),
        ("t.json", '{"x": [{"a": 1}], "y": [{"a": 2}]}', "each of x, y"),
        ("t.xlsx", "a,b", "not an Excel workbook"),
        ("t.parquet", "a,b", "not a whole Parquet file"),
        ("t.ods", "a,b", r"\.xlsx"),
    ],
)
def test_read_table_errors_name_the_file_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_cells(write_file(tmp_path, text, name, "cp1252"), expected=["a"])


def test_read_table_rejects_a_file_over_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 3)
    with pytest.raises(ValueError, match="Parquet"):
        read_table(write_file(tmp_path, "a,b\n"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("'=+-@ \t\r\n\",5a"))
def test_escape_cell_prevents_formulas_and_is_reversible(text):
    assert not escape_cell(text).lstrip().startswith(("=", "+", "-", "@"))
    assert unescape_cell(escape_cell(text)) == text


def test_read_table_unescapes_csv_cells(tmp_path):
    with (tmp_path / "t.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["a", "b"], [escape_cell("-5"), escape_cell("'tis")]])
    assert read_cells(tmp_path / "t.csv") == [{"a": "-5", "b": "'tis"}]
