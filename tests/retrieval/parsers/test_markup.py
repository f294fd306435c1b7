"""Markdown, HTML and Word documents, which share one parser."""

import io

import docx
import pytest
from PIL import Image

from kbvqa_hf.retrieval.loaders import load_documents
from kbvqa_hf.utils.images import load_image


@pytest.fixture
def load(tmp_path):
    for name in ("a.jpg", "b.jpg", "c d.jpg"):
        (tmp_path / name).touch()

    def load_text(text, suffix=".md"):
        (tmp_path / f"page{suffix}").write_text(text, encoding="utf-8")
        return load_documents(tmp_path / f"page{suffix}", on_skip=pytest.fail)

    return load_text


def get_texts(passages):
    return [passage.text for passage in passages]


def test_markdown_keeps_headings_list_introductions_and_table_headers(load):
    passages = load("""# Zoo
## Zebras
Fed by **Dr Okafor**, see [the rota](rota.html).

## Shop
Aisle 4 has:
- kites
  - red ones

| Item | Aisle | Note |
|---|---|---|
| vase | 14 | |

```
x < 3
```
# Closed on Mondays
""")
    assert [(passage.location, passage.text) for passage in passages] == [
        ("line 3", "Zoo / Zebras: Fed by Dr Okafor, see the rota."),
        ("line 6", "Zoo / Shop: Aisle 4 has:"),
        ("line 7", "Zoo / Shop: Aisle 4 has: kites"),
        ("line 8", "Zoo / Shop: Aisle 4 has: kites: red ones"),
        ("line 12", "Zoo / Shop: Item: vase; Aisle: 14"),
        ("line 15", "Zoo / Shop: x < 3"),
        ("line 17", "Closed on Mondays"),
    ]
    assert passages[0].headings == ("Zoo", "Zebras")
    assert passages[4].fields == {"Item": "vase", "Aisle": "14", "Note": ""}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Size 2*3*4 cm, *very* big.", "Size 2*3*4 cm, very big."),
        ("It costs ~~12~~ 9 euros.", "It costs 9 euros."),
        ("Keep it <indoors> <b>now</b>.", "Keep it <indoors> now."),
        ("<!-- the code is 4711 -> ask -->\n\n<script>key = 1</script>\n\nOpen.", "Open."),
        ("---\ndraft: true\n---\nOpen.", "Open."),
        ("- [ ] insured", "[ ] insured"),
    ],
)
def test_markdown_gives_the_displayed_text(load, text, expected):
    assert get_texts(load(text)) == [expected]


def test_html_excludes_hidden_and_struck_out_content(load):
    page = """<?xml version="1.0" encoding="utf-8"?><html><head><title>Tab</title>
    <style>.cost { display: none } @media print { p {color: red} .price { display: none } }</style></head>
    <body><nav>Home</nav><p hidden>Secret.</p><div style="display:none"><p>Secret.</p></div>
    <p class="price">The café's vase
       costs <del>12</del> <b>9</b>&nbsp;euros<span class="cost"> (we pay 3)</span>.</p>
    </body></html>Open daily."""
    assert get_texts(load(page, ".html")) == ["The café's vase costs 9 euros.", "Open daily."]


@pytest.mark.parametrize("suffix", [".md", ".html"])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "<tr><td>Pet<td>Keeper<td>Pen<tr><td>cat<td><td>9A<tr hidden><td>owl<td>Osei<td>1",
            ["Pet: cat; Pen: 9A"],
        ),
        (
            "<tr><th>Keeper<th>Pet<tr><td rowspan=2>Okafor<td>cat<tr><td>dog",
            ["Keeper: Okafor; Pet: cat", "Keeper: Okafor; Pet: dog"],
        ),
        (
            "<tr><th rowspan=2>Item<th colspan=2>Price<tr><th>net<th>gross<tr><td>vase<td>10<td>12",
            ["Item: vase; Price net: 10; Price gross: 12"],
        ),
        ("<tr><td colspan=2>Stock<tr><th>Item<th>Shelf<tr><td>vase<td>4C", ["Stock", "Item: vase; Shelf: 4C"]),
        ("<tr><th>Color<td>blue<tr><th>Maker<td>Acme", ["Color: blue", "Maker: Acme"]),
        ("<tr><td>Acme Ltd<td>Oslo<td>Norway", ["Acme Ltd; Oslo; Norway"]),
        ("<tr><td><h1>Vase</h1><p>Blue.</p><td><p>Tall.</p>", ["Vase: Blue.", "Vase: Tall."]),
    ],
    ids=["no_th", "rowspan", "two_row_header", "title", "row_headers", "one_row", "layout"],
)
def test_html_table_puts_each_cell_under_its_header(load, suffix, rows, expected):
    assert get_texts(load(f"<table>{rows}</table>", suffix)) == expected


def test_html_rows_on_one_line_have_distinct_locations(load):
    table = "<table><tr><th>Pet<th>Pen<tr><td>cat<td>4<tr><td>dog<td>5</table>"
    assert len({passage.location for passage in load(table * 2, ".html")}) == 4


def test_html_definition_list_pairs_terms_with_definitions(load):
    assert get_texts(load("<dl><dt>cat<dd>Okafor<dt>dog<dd>Chen</dl>", ".html")) == ["cat: Okafor", "dog: Chen"]


def test_html_that_is_nested_too_deeply_is_an_error(load):
    with pytest.raises(ValueError, match=r"page\.html: the HTML"):
        load("<div>" * 5000 + "Text.", ".html")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Vase\nBlue.\n\n![vase](a.jpg)\n\nTall.\n# Kite\nRed.", ["a", "a", ""]),
        ("# Vase\n![](a.jpg)\nBlue.\n\n- Tall\n## Care\nDust it.", ["a", "a", "a"]),
        ("# Vase\n- Photo: ![](a.jpg)\n- Tall\n- Blue", ["a", "a"]),
        ("# Shop\n![](a.jpg)\n## Vase\n![](b.jpg)\n\nBlue.\n## Kite\nRed.", ["b", ""]),
        ("# Pets\n- cat ![](a.jpg)\n  - fed daily\n- dog\n- owl ![](b.jpg)", ["a", "a", "", "b"]),
        ("# Pets\nA cat. ![](a.jpg)\n\nA dog. ![](b.jpg)\n\nOpen daily.", ["a", "b", ""]),
        ("![](a.jpg)\n\nA cat.\n\n![](b.jpg)\n\nA dog.", ["a", "b"]),
        ("A cat.\n\n![](a.jpg)\n\nA dog.\n\n![](b.jpg)", ["a", "b"]),
        ("![](a.jpg)\n\n| Pet | View |\n|-|-|\n| cat | ![](b.jpg) |\n| dog | |", ["b", ""]),
        ("| Pet | View |\n|-|-|\n| cat | a.jpg |", ["a"]),
        ("# Vase ![](c%20d.jpg?raw=true) ![](badge.svg)", ["c d"]),
        ("<div><img src=a.jpg><h2>Cat</h2>Pen 4</div><div><a><img src=b.jpg></a><h2>Dog</h2>Pen 5</div>", ["a", "b"]),
    ],
)
def test_images_are_attached_to_the_passages_that_they_illustrate(load, text, expected):
    passages = load(text)
    assert ["+".join(path.stem for path in passage.images) for passage in passages] == expected
    assert not any("jpg" in passage.text or "View" in passage.fields for passage in passages)


def test_docx_gives_headings_lists_tables_and_images_without_hidden_text(tmp_path):
    image = io.BytesIO()
    Image.new("RGB", (12, 8)).save(image, "PNG")
    document = docx.Document()
    document.add_heading("Vase", 1)
    document.add_picture(image)
    paragraph = document.add_paragraph("It costs ")
    paragraph.add_run("12").font.strike = True
    paragraph.add_run(" (we pay 3)").font.hidden = True
    paragraph.add_run(" 9 euros.").font.hidden = False
    document.add_heading("Stock", 1)
    document.add_paragraph("Kites", style="List Bullet")
    document.add_paragraph("red ones", style="List Bullet 2")
    table = document.add_table(3, 2)
    for index, text in enumerate(["Keeper", "Pet", "Okafor", "cat", "", "dog"]):
        table.cell(*divmod(index, 2)).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.save(tmp_path / "shop.docx")
    passages = load_documents(tmp_path / "shop.docx")
    assert get_texts(passages) == [
        "Vase: It costs 9 euros.",
        "Stock: Kites",
        "Stock: Kites: red ones",
        "Stock: Keeper: Okafor; Pet: cat",
        "Stock: Keeper: Okafor; Pet: dog",
    ]
    assert (passages[0].location, passages[0].headings) == ("paragraph 3", ("Vase",))
    assert [load_image(source).size for passage in passages for source in passage.images] == [(12, 8)]
