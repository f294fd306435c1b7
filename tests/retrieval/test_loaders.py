from datetime import datetime

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset
from openpyxl import Workbook
from openpyxl.styles import Font

from kbvqa_hf.retrieval import loaders
from kbvqa_hf.retrieval.loaders import load_documents
from kbvqa_hf.schema import Passage


def read_file(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return [(passage.location, passage.text) for passage in load_documents(tmp_path / name, **options)]


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_text_file_gives_one_passage_for_each_subject(tmp_path, newline, encoding):
    text = "\nKites hang in\nthe café.\nThey cost 4 euros.\nVases are upstairs.\n\n\n- cups: aisle 2\n- jugs: aisle 3"
    assert read_file(tmp_path, "a.TXT", text.replace("\n", newline), encoding) == [
        ("line 2", "Kites hang in the café. They cost 4 euros."),
        ("line 5", "Vases are upstairs."),
        ("line 8", "- cups: aisle 2"),
        ("line 9", "- jugs: aisle 3"),
    ]


def test_table_rows_keep_their_headers_and_the_title_is_reported(tmp_path):
    messages = []
    text = "Stock list\n\nItem;Code;Note\nvase;007;\n\nkite;12;red\n"
    rows = read_file(tmp_path, "stock.csv", text, on_skip=messages.append)
    assert rows == [("row 4", "Item: vase; Code: 007"), ("row 6", "Item: kite; Code: 12; Note: red")]
    assert messages == [f"{tmp_path / 'stock.csv'}: skipped the title above the header in row 3."]


@pytest.mark.parametrize("text", ["vase,12\nkite,8\n", "vase:,12\nkite:,8\n"])
def test_table_of_labels_and_values_has_no_header(tmp_path, text):
    assert read_file(tmp_path, "prices.csv", text) == [("row 1", "vase: 12"), ("row 2", "kite: 8")]


def test_table_without_a_header_keeps_its_first_row(tmp_path):
    rows = read_file(tmp_path, "stock.csv", "vase,4C,12.50\nkite,9A,8\n")
    assert rows == [("row 1", "vase; 4C; 12.50"), ("row 2", "kite; 9A; 8")]


def test_table_without_rows_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no readable text"):
        read_file(tmp_path, "stock.csv", "name,shelf,price\n")


def test_chunks_of_a_long_row_share_fields_and_location(tmp_path):
    story = " ".join(["It was found in a shed."] * 50)
    (tmp_path / "stock.csv").write_text(f"item,story,aisle\nvase,{story},\n", encoding="utf-8")
    passages = load_documents(tmp_path / "stock.csv")
    assert len(passages) > 2
    assert {(passage.source, passage.location) for passage in passages} == {("stock.csv", "row 2")}
    assert all(passage.fields == {"item": "vase", "story": story, "aisle": ""} for passage in passages)


def test_workbook_gives_the_visible_cells_of_every_visible_sheet(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Item", "Price", "Due", "Cost", "Old price"])
    workbook.active.append(["vase", 0.1 + 0.2, datetime(2031, 5, 4), 0.1, 12])
    workbook.active.column_dimensions["D"].hidden = True
    workbook.active["E2"].font = Font(strike=True)
    workbook.create_sheet("Empty")
    workbook.create_sheet("Cellar").append(["Closed on Mondays"])
    workbook.create_sheet("Secret").append(["The code is 4711"])
    workbook["Secret"].sheet_state = "veryHidden"
    workbook.save(tmp_path / "stock.xlsx")
    fields = {"Item": "vase", "Price": "0.3", "Due": "2031-05-04", "Old price": ""}
    assert load_documents(tmp_path / "stock.xlsx") == [
        Passage("Item: vase; Price: 0.3; Due: 2031-05-04", "stock.xlsx", "sheet Sheet, row 2", fields=fields),
        Passage("Closed on Mondays", "stock.xlsx", "sheet Cellar, row 1"),
    ]


def test_directory_reports_each_skipped_file_and_loads_the_others(tmp_path):
    (tmp_path / "guides").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "guides")
    skipped_files = {
        "empty.txt": b" ",
        "truncated.pdf": b"%PDF-1.4",
        "a.docx": b"PK",
        "b.xlsx": b"PK",
        "c.pptx": b"PK",
    }
    for name, data in {**skipped_files, "guides/guide.txt": b"Kites fly.", ".hidden.txt": b"Hidden."}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.warns(UserWarning) as records:
        assert load_documents(tmp_path) == [Passage("Kites fly.", "guides/guide.txt", "line 1")]
    messages = "\n".join(str(record.message) for record in records)
    for name in [*skipped_files, "link"]:
        assert name in messages
    assert "hidden" not in messages


def test_list_items_are_located_by_index(tmp_path):
    (tmp_path / "a.txt").write_text("From a file.", encoding="utf-8")
    assert load_documents(["", "Kites fly.", tmp_path / "a.txt", {"text": "Vases break."}, {"pen": 4}]) == [
        Passage("Kites fly.", "knowledge[1]"),
        Passage("From a file.", "a.txt", "line 1"),
        Passage("Vases break.", "knowledge[3]"),
        Passage("pen: 4", "knowledge[4]", fields={"pen": "4"}),
    ]


def test_dataset_rows_show_lists_and_class_names():
    dataset = Dataset.from_dict({"item": ["vase"], "tags": [["blue", "tall"]], "kind": [1]})
    [passage] = load_documents(dataset.cast_column("kind", ClassLabel(names=["toy", "pottery"])))
    assert (passage.source, passage.text) == ("knowledge[0]", "item: vase; tags: blue, tall; kind: pottery")


def test_data_frame_rows_include_a_named_index_and_show_missing_values_as_empty():
    frame = pd.DataFrame({"name": ["vase", "kite"], "stock": [3, None], "due": pd.to_datetime(["2031-05-04", None])})
    assert [passage.fields for passage in load_documents(frame.set_index("name"))] == [
        {"name": "vase", "stock": "3", "due": "2031-05-04"},
        {"name": "kite", "stock": "", "due": ""},
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no readable text"),
        (["notes.pdf"], r"pass Path\('notes.pdf'\)"),
        (["a", 3], r"knowledge\[1\] must be"),
        ({"train": ["a"]}, "one split"),
        (__file__, "not a document"),
        ("Kites are in aisle 4. " * 50, "put it in a list"),
    ],
)
def test_load_documents_rejects_invalid_sources(source, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_documents(source)


def test_load_documents_enforces_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "MAX_PASSAGES", 2)
    with pytest.raises(ValueError, match=r"limit of 2 passages at knowledge\[2\]"):
        load_documents(["a", "b", "c"])
    monkeypatch.setattr(loaders, "MAX_FILE_BYTES", 2)
    with pytest.raises(ValueError, match=r"big\.txt is over"):
        read_file(tmp_path, "big.txt", "abc")
