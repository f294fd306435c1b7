import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from kbvqa_hf.retrieval.loaders import load_documents

HEADER = ["Item", "Retail price", "Trade price"]


def draw_text(text, left=20, top=60, size=10):
    """Return the operators that draw the lines of `text`."""
    lines = enumerate(text.splitlines())
    return "".join(f"BT /F1 {size} Tf {left} {400 - top - 12 * index} Td ({line}) Tj ET\n" for index, line in lines)


def draw_table(rows, ruled, top=60):
    content = ""
    for row in rows:
        height = 6 + 12 * max(cell.count("\n") + 1 for cell in row)
        for index, cell in enumerate(row):
            content += draw_text(cell, 24 + 100 * index, top + 12)
            if ruled:
                content += f"{20 + 100 * index} {400 - top - height} 100 {height} re S\n"
        top += height
    return content


@pytest.fixture
def load(tmp_path):
    def create_dictionary(**entries):
        return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})

    def load_pages(*contents, password=None, on_skip=pytest.fail):
        writer = pypdf.PdfWriter()
        names = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
        font = create_dictionary(**{key: NameObject(name) for key, name in names.items()})
        for content in contents:
            page, stream = writer.add_blank_page(400, 400), DecodedStreamObject()
            page[NameObject("/Resources")] = create_dictionary(Font=create_dictionary(F1=font))
            stream.set_data(content.encode())
            page.replace_contents(stream)
        if password is not None:
            writer.encrypt(
                password, "owner", permissions_flag=pypdf.constants.UserAccessPermissions(0), algorithm="AES-256"
            )
        writer.write(tmp_path / "file.pdf")
        return load_documents(tmp_path / "file.pdf", on_skip=on_skip)

    return load_pages


def get_texts(passages):
    return [passage.text for passage in passages]


def test_pdf_restores_hyphenated_words_and_keeps_compounds(load):
    content = draw_text("Every new um-\nbrella and gluten-\nfree cake has the code VS-\n2117.")
    assert get_texts(load(content)) == ["Every new umbrella and gluten-free cake has the code VS-2117."]


def test_pdf_reads_text_columns_in_sequence_under_their_heading(load):
    left_column = draw_text("The cat is\nfed by\nDr Okafor.", top=90)
    right_column = draw_text("The dog is\nfed by\nMs Chen.", left=200, top=90)
    assert get_texts(load(draw_text("Pets", size=16) + left_column + right_column)) == [
        "Pets: The cat is fed by Dr Okafor.",
        "Pets: The dog is fed by Ms Chen.",
    ]


def test_pdf_numbered_list_is_not_a_table(load):
    content = draw_table([["1.", "Wash it"], ["2.", "Dry it"], ["3.", "Eat it"]], ruled=False)
    assert get_texts(load(content)) == ["1. Wash it", "2. Dry it", "3. Eat it"]


@pytest.mark.parametrize("ruled", [False, True])
def test_pdf_table_puts_each_cell_under_its_header(load, ruled):
    passages = load(draw_table([HEADER, ["large\nblue vase", "12", "8 when\nin stock"], ["kite", "", "15"]], ruled))
    assert [(passage.location, passage.fields) for passage in passages] == [
        ("page 1, row 1", {"Item": "large blue vase", "Retail price": "12", "Trade price": "8 when in stock"}),
        ("page 1, row 2", {"Item": "kite", "Retail price": "", "Trade price": "15"}),
    ]


@pytest.mark.parametrize("ruled", [False, True])
@pytest.mark.parametrize("repeated_header", [[], [HEADER]])
def test_pdf_table_continues_on_the_next_page(load, ruled, repeated_header):
    first_page = draw_table([HEADER, ["vase", "12", "8"]], ruled) + draw_text("Acme Ltd", top=390)
    second_page = draw_table([*repeated_header, ["kite", "4", "3"], ["cup", "2", "1"]], ruled)
    rows = [passage for passage in load(first_page, second_page) if passage.fields]
    assert [row.fields["Item"] for row in rows] == ["vase", "kite", "cup"]
    assert rows[2].location == "page 2, row 2"


def test_pdf_row_continues_on_the_next_page(load):
    first_page = draw_table([HEADER, ["vase", "12", "8 when"]], ruled=False)
    second_page = draw_text("in stock", left=224, top=50) + draw_table([["kite", "4", "3"], ["cup", "2", "1"]], False)
    assert [row.fields["Trade price"] for row in load(first_page, second_page)] == ["8 when in stock", "3", "1"]


def test_pdf_with_only_permission_restrictions_is_read(load):
    assert get_texts(load(draw_text("Kites fly."), password="")) == ["Kites fly."]


def test_pdf_with_a_password_is_an_error(load):
    with pytest.raises(ValueError, match=r"file\.pdf: it needs a password"):
        load(draw_text("Hidden."), password="word")


def test_pdf_reports_pages_without_text(load):
    messages = []
    [passage] = load("", draw_text("Kites are in aisle 4."), on_skip=messages.append)
    assert (passage.location, passage.text) == ("page 2", "Kites are in aisle 4.")
    assert messages[0].endswith("file.pdf has no readable text on page 1.")
    with pytest.raises(ValueError, match="run OCR"):
        load("")
