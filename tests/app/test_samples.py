from pathlib import Path

import pytest

from examples import demo, draw_catalog
from kbvqa_hf import load_documents
from kbvqa_hf.app.samples import CATALOG_DIRECTORY, CATALOG_PATH, CATALOG_SAMPLES
from tests.app.helpers import save_image


def list_images(directory):
    return sorted(path.relative_to(directory) for path in directory.glob("*/*.jpg"))


def test_catalog_has_an_image_for_each_product_and_one_empty_cell():
    rows = load_documents(CATALOG_PATH, on_skip=pytest.fail, allow_external_images=False)
    products = {
        f"{product.brand} {product.kind.title()}": (CATALOG_DIRECTORY / "images" / f"{name}.jpg",)
        for name, product in draw_catalog.PRODUCTS.items()
    }
    assert {row.fields["name"]: row.images for row in rows} == products
    assert [row.fields["name"] for row in rows if "" in row.fields.values()] == ["Emberoast Coffee"]


def test_draw_catalog_writes_every_shipped_image(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["draw_catalog.py", "--out", str(tmp_path)])
    draw_catalog.main()
    assert list_images(tmp_path) == list_images(CATALOG_DIRECTORY)
    assert {Path("queries", path.name) for path in CATALOG_SAMPLES} <= set(list_images(tmp_path))


def test_demo_prints_a_citation_and_an_abstention(catalog_vqa, tmp_path, monkeypatch, capsys):
    image_path = save_image(tmp_path, "red")  # The fake encoder cannot tell the products apart, so they are named.
    samples = {
        image_path: "Which shelf is the Zestrel Lemon Soda on?",
        save_image(tmp_path, "green"): "Who is the supplier of the Emberoast Coffee?",
    }
    monkeypatch.setattr(demo, "CATALOG_SAMPLES", samples)
    demo.print_catalog_answers(catalog_vqa)
    cited, abstention, _ = capsys.readouterr().out.split("\n\n")
    assert "citation: name: Zestrel Lemon Soda" in cited
    assert abstention.endswith("(no answer)")
