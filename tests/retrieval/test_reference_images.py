import base64
import csv
import io

import datasets
import numpy as np
import pytest
from PIL import Image

from kbvqa_hf.retrieval.loaders import load_documents
from kbvqa_hf.utils.images import load_image

IMAGE = Image.new("RGB", (8, 8), "teal")
with io.BytesIO() as buffer:
    IMAGE.save(buffer, "PNG")
    PNG = buffer.getvalue()
BASE64 = base64.b64encode(PNG).decode()
URL = "https://example.com/w_100,h_100/vase.jpg?v=2"


@pytest.fixture
def load_catalog(tmp_path):
    """Loads a CSV file of the given rows. Its images are not decodable, which shows that they are not decoded."""
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / "images" / name).write_bytes(b"not decoded")

    def load(*rows, on_skip=pytest.fail, **options):
        with (tmp_path / "catalog.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        return load_documents(tmp_path / "catalog.csv", on_skip=on_skip, **options)

    return load


@pytest.mark.parametrize(
    "cells",
    [
        {"image": "images/a.jpg|images/b.jpg"},
        {"Photos": "images\\a.jpg; images\\b.jpg"},
        {"views": '["images/a.jpg", "images/b.jpg"]'},
        {"image_1": "images/a.jpg", "image_2": "./images/b.jpg", "image_3": ""},
    ],
)
def test_paths_are_resolved_from_the_document_directory(load_catalog, tmp_path, cells):
    [passage] = load_catalog(["name", *cells], ["vase", *cells.values()])
    assert passage.images == (tmp_path / "images" / "a.jpg", tmp_path / "images" / "b.jpg")
    assert passage.fields == {"name": "vase"}
    assert passage.text == "name: vase"


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("bild", URL, URL),
        ("image_url", "https://example.com/media/7", "https://example.com/media/7"),
        ("bild", f"data:image/png;base64,{BASE64}", f"data:image/png;base64,{BASE64}"),
        ("bild", BASE64, BASE64),
        ("bild", PNG, PNG),
        ("bild", {"bytes": PNG, "path": "gone.png"}, PNG),
        ("bild", IMAGE, load_image(IMAGE)),
        ("bild", np.asarray(IMAGE), load_image(IMAGE)),
    ],
)
def test_image_columns_are_recognized_by_their_values(column, cell, expected):
    passages = load_documents([{"name": "vase", column: cell}, {"name": "kite", column: None}], on_skip=pytest.fail)
    assert [passage.images for passage in passages] == [(expected,), ()]
    assert [passage.fields for passage in passages] == [{"name": "vase"}, {"name": "kite"}]


@pytest.mark.parametrize(
    ("column", "cell"),
    [("photo", "yes"), ("photo", "n/a"), ("image", "a vase on a shelf"), ("website", "https://example.com/vase")],
)
def test_other_columns_stay_fields(column, cell):
    [passage] = load_documents([{"name": "vase", column: cell}])
    assert passage.fields == {"name": "vase", column: cell}


@pytest.mark.parametrize("streaming", [False, True])
def test_dataset_images_are_not_decoded(streaming):
    image = {"bytes": b"not decoded", "path": None}
    features = {"name": datasets.Value("string"), "front": datasets.Image(), "sides": datasets.List(datasets.Image())}
    columns = {"name": ["vase"], "front": [image], "sides": [[image, image]]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    [passage] = load_documents(dataset.to_iterable_dataset() if streaming else dataset)
    assert passage.images == (b"not decoded",) * 3
    assert passage.text == "name: vase"


def test_missing_image_is_reported_and_its_row_is_kept(load_catalog, tmp_path):
    messages = []
    [passage] = load_catalog(["name", "image"], ["vase", "images/gone.jpg"], on_skip=messages.append)
    assert passage.images == ()
    assert messages == [f"{tmp_path / 'catalog.csv'}, row 2: the reference image 'images/gone.jpg' does not exist."]


def test_directory_reports_only_images_that_are_not_referenced(load_catalog, tmp_path):
    load_catalog(["name", "image"], ["vase", "images/a.jpg"])
    messages = []
    load_documents(tmp_path, on_skip=messages.append)
    assert [message.rpartition(": ")[2] for message in messages] == ["images/b.jpg"]


def test_external_images_can_be_disallowed(load_catalog, tmp_path, tmp_path_factory):
    outside_path = tmp_path_factory.mktemp("outside") / "private.jpg"
    outside_path.touch()
    (tmp_path / "link.jpg").symlink_to(outside_path)
    cell = f"images/a.jpg|{outside_path}|../{outside_path.parent.name}/private.jpg|link.jpg|{URL}"
    rows, messages = [["name", "image"], ["vase", cell]], []
    assert len(load_catalog(*rows)[0].images) == 5
    [passage] = load_catalog(*rows, on_skip=messages.append, allow_external_images=False)
    assert passage.images == (tmp_path / "images" / "a.jpg",)
    assert ["outside the document's directory" in message for message in messages] == [True] * 4
