import tracemalloc
from datetime import date, datetime

import pytest
from openpyxl import Workbook

from kbvqa_hf.utils import tables
from kbvqa_hf.utils.tables import read_table, read_visible_tables

EXPECTED_NAMES = ["image", "photo", "question", "answer", "answers", "category"]


@pytest.fixture
def workbook():
    return Workbook()


@pytest.fixture
def save(workbook, tmp_path):
    def save_workbook():
        workbook.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save_workbook


def fill_sheet(sheet, *rows, merged=()):
    for row in rows:
        sheet.append(row)
    for cell_range in merged:
        sheet.merge_cells(cell_range)
    return sheet


def get_cells(table):
    return [row.cells for row in table]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (742, "00000", "00742"),
        (4006381333931, None, "4006381333931"),
        (True, None, "TRUE"),
        (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (date(2024, 3, 5), "d mmm yyyy", "5 Mar 2024"),
        (datetime(2024, 3, 5), None, "2024-03-05"),
        (datetime(2024, 3, 5, 14, 30), None, "2024-03-05 14:30:00"),
    ],
)
def test_read_table_gives_cells_as_displayed(workbook, save, value, number_format, expected):
    sheet = fill_sheet(workbook.active, ["answer"], [value])
    if number_format:
        sheet["A2"].number_format = number_format
    assert get_cells(read_table(save())) == [{"answer": expected}]


def test_read_table_fills_merged_cells_but_not_titles_or_section_rows(workbook, save):
    rows = [["Rota"], ["keeper", "monday", "tuesday"], ["Mammals"], ["Okafor", "cat", "dog"], [None, "off"]]
    fill_sheet(workbook.active, *rows, merged=["A1:C1", "A3:C3", "A4:A5", "B5:C5"])
    assert get_cells(read_table(save())) == [
        {"keeper": "Mammals", "monday": None, "tuesday": None},
        {"keeper": "Okafor", "monday": "cat", "tuesday": "dog"},
        {"keeper": "Okafor", "monday": "off", "tuesday": "off"},
    ]


def test_read_table_lists_the_cells_under_an_expected_group_name(workbook, save):
    rows = [["Photo", "Question", "Answers"], [None, None, "Rater 1", "Rater 2"], ["a.jpg", "What?", "cat", "kitten"]]
    fill_sheet(workbook.active, *rows, ["b.jpg", "Why?", "fun"], merged=["A1:A2", "B1:B2", "C1:D1"])
    assert get_cells(read_table(save(), EXPECTED_NAMES)) == [
        {"Photo": "a.jpg", "Question": "What?", "Answers": ["cat", "kitten"]},
        {"Photo": "b.jpg", "Question": "Why?", "Answers": ["fun"]},
    ]


def test_read_table_applies_a_merged_group_name_to_its_columns_only(workbook, save):
    rows = [[None, "Price"], ["name", "net", "gross", "shelf"], ["vase", 10, 12, "4C"]]
    fill_sheet(workbook.active, *rows, merged=["B1:C1"])
    assert read_table(save()).columns == ("name", "Price net", "Price gross", "shelf")


@pytest.fixture
def filtered_path(workbook, save):
    rows = [["name", "cost", "margin", "shelf"], ["vase", 3, 9, "4C"], ["old", 2, 8, "1A"], ["kite", 1, 7, "9A"]]
    sheet = fill_sheet(workbook.active, *rows)
    sheet.column_dimensions.group("B", "C", hidden=True)
    sheet.row_dimensions[3].hidden = True
    sheet["D4"].number_format = ";;;"
    fill_sheet(workbook.create_sheet("Secret"), ["name", "code"], ["safe", 4711]).sheet_state = "hidden"
    return save()


def test_read_table_includes_hidden_rows_and_columns(filtered_path):
    with pytest.warns(UserWarning, match="1 hidden or filtered rows"):
        table = read_table(filtered_path)
    assert [list(cells.values()) for cells in get_cells(table)] == [
        ["vase", "3", "9", "4C"],
        ["old", "2", "8", "1A"],
        ["kite", "1", "7", "9A"],
    ]


def test_read_visible_tables_excludes_everything_hidden(filtered_path):
    [table] = read_visible_tables(filtered_path)
    assert get_cells(table) == [{"name": "vase", "shelf": "4C"}, {"name": "kite", "shelf": None}]


def test_read_visible_tables_shows_a_merged_cell_whose_first_row_is_hidden(workbook, save):
    sheet = fill_sheet(workbook.active, ["keeper", "animal"], ["Okafor", "cat"], [None, "dog"], merged=["A2:A3"])
    sheet.row_dimensions[2].hidden = True
    assert get_cells(read_visible_tables(save())[0]) == [{"keeper": "Okafor", "animal": "dog"}]


def test_read_table_selects_the_data_sheet_over_a_legend(workbook, save):
    fill_sheet(workbook.active, ["Category", "Meaning"], ["food", "dishes"])
    fill_sheet(workbook.create_sheet("Data"), ["image", "question", "answer"], ["a.jpg", "What?", "cat"])
    assert read_table(save(), EXPECTED_NAMES).name == "Data"
    assert [table.name for table in read_visible_tables(save())] == ["Sheet", "Data"]


def test_read_table_selects_between_similar_sheets_only_by_required_columns(workbook, save):
    fill_sheet(workbook.active, ["question", "answer", "category"], ["What?", "cat", "pets"])
    fill_sheet(workbook.create_sheet("Data"), ["Photo", "question"], ["a.jpg", "What?"])
    assert read_table(save(), EXPECTED_NAMES, required=[["image", "photo"], ["question"]]).name == "Data"
    with pytest.raises(ValueError, match="each of the sheets Sheet, Data"):
        read_table(save(), EXPECTED_NAMES)


def test_formula_without_a_saved_result_is_reported(workbook, save):
    fill_sheet(workbook.active, ["question", "answer"], ["Sum?", "=1+1"])
    with pytest.raises(ValueError, match="row 2: a formula has no saved result"):
        read_table(save(), EXPECTED_NAMES)
    messages = []
    read_visible_tables(save(), messages.append)
    assert "row 2: a formula has no saved result" in messages[0]


def test_read_table_does_not_pad_rows_to_a_styled_last_column(workbook, save):
    sheet = fill_sheet(workbook.active, ["question", "answer"], *[["What?", "cat"]] * 200)
    for line in range(1, 202):
        sheet[f"XFD{line}"].number_format = "0%"
    path = save()
    read_table(path)  # Imports are not measured.
    tracemalloc.start()
    table = read_table(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.columns == ("question", "answer")
    assert peak_bytes < 200 * 16_384  # Padding takes 8 bytes a cell.


def test_read_table_names_a_damaged_workbook(workbook, save):
    fill_sheet(workbook.active, *([f"row {index}"] for index in range(500)))
    path = save()
    data = path.read_bytes()
    start = data.index(b"sheet1.xml") + 200
    path.write_bytes(data[:start] + bytes(100) + data[start + 100 :])
    with pytest.raises(ValueError, match=r"book\.xlsx is not an Excel workbook"):
        read_table(path)


def test_read_table_limits_the_unpacked_size(workbook, save, monkeypatch):
    fill_sheet(workbook.active, ["text"], *[["a" * 30_000]] * 10)
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(ValueError, match="when unpacked"):
        read_table(save())
