import tempfile

import pytest

from kbvqa_hf.app import documents
from kbvqa_hf.app.documents import UploadedDocuments
from kbvqa_hf.app.session import SessionState
from kbvqa_hf.app.uploads import Upload
from tests.app.helpers import SHELF_QUESTION, create_uploads, save_image, save_text


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def save_table(directory, *image_paths):
    rows = [f"Item {name},{path},{name}1" for name, path in zip("AB", image_paths, strict=True)]
    return save_text(directory, "stock.csv", "\n".join(["name,image,shelf", *rows]))


@pytest.mark.parametrize("path", ["red.png", "images/red.png", "./a/b/red.png", "images\\red.png"])
def test_uploaded_image_is_matched_by_file_name(catalog_vqa, tmp_path, path):
    images = [save_image(tmp_path, color) for color in ("red", "green")]
    uploaded = UploadedDocuments(create_uploads(save_table(tmp_path, path, "green.png"), *images), catalog_vqa)
    assert uploaded.skip_messages == []
    assert uploaded.vqa(images[0], SHELF_QUESTION)[0]["answer"] == "A1"


@pytest.mark.parametrize(("other_path", "missing_count"), [("b/red.png", 2), ("red.png", 1)])
def test_ambiguous_file_name_is_not_matched(catalog_vqa, tmp_path, other_path, missing_count):
    uploads = create_uploads(save_table(tmp_path, "a/red.png", other_path), save_image(tmp_path, "red"))
    messages = UploadedDocuments(uploads, catalog_vqa).skip_messages
    assert sum("does not exist" in message for message in messages) == missing_count


def test_uploaded_table_cannot_name_another_users_image(catalog_vqa, tmp_path, temporary_directory):
    first = UploadedDocuments(create_uploads(save_image(tmp_path, "red")), catalog_vqa)
    path = first.uploads[0].path
    table = save_table(tmp_path, path, f"../{path.relative_to(temporary_directory)}")
    messages = UploadedDocuments(create_uploads(table), catalog_vqa).skip_messages
    assert sum("is outside" in message for message in messages) == 2


def test_skip_messages_name_each_unused_file_without_its_directory(catalog_vqa, tmp_path, temporary_directory):
    names = ["broken.docx", "slides.pptx", ".notes.txt", "red.png"]
    paths = [save_text(tmp_path, name, "text") for name in names]
    uploaded = UploadedDocuments(create_uploads(save_table(tmp_path, "red.png", ""), *paths), catalog_vqa)
    report = "\n".join(uploaded.skip_messages)
    assert [name for name in names if name not in report] == []
    assert str(temporary_directory) not in report
    assert uploaded.passage_count == 2


def test_images_alone_give_no_pipeline(catalog_vqa, tmp_path):
    assert UploadedDocuments(create_uploads(save_image(tmp_path, "red")), catalog_vqa).vqa is None


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_PASSAGES", "have 2 passages"), ("MAX_FILES", "make 2 files"), ("MAX_TOTAL_BYTES", "together")],
)
def test_uploads_over_a_limit_are_rejected_before_indexing(tmp_path, monkeypatch, temporary_directory, limit, message):
    monkeypatch.setattr(documents, limit, 1)
    uploads = create_uploads(*(save_text(tmp_path, name, "The shop opens at nine.") for name in ("a.txt", "b.txt")))
    with pytest.raises(ValueError, match=message):
        UploadedDocuments(uploads, vqa=None)
    assert list(temporary_directory.iterdir()) == []


def test_session_keeps_its_documents_when_an_upload_is_rejected(catalog_vqa, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_PASSAGES", 1)
    session = SessionState()
    session.add_documents(create_uploads(save_text(tmp_path, "a.txt", "First note.")), catalog_vqa)
    with pytest.raises(ValueError, match="passages"):
        session.add_documents(create_uploads(save_text(tmp_path, "b.txt", "Second note.")), catalog_vqa)
    assert [upload.path.read_text(encoding="utf-8") for upload in session.documents.uploads] == ["First note."]


def test_session_replaces_a_file_and_deletes_its_copies(catalog_vqa, tmp_path, temporary_directory):
    session = SessionState()
    for text in ("First note.", "Second note."):
        session.add_documents(create_uploads(save_text(tmp_path, "a.txt", text)), catalog_vqa)
    assert [path.read_text(encoding="utf-8") for path in temporary_directory.glob("*/*")] == ["Second note."]
    session.remove_documents()
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.parametrize("name", ["café (1).txt", "../café (1).txt", "C:\\notes\\café (1).txt"])
def test_upload_keeps_the_original_name_without_directories(name):
    assert Upload.from_file_data({"path": "cafe.txt", "orig_name": name}).name == "café (1).txt"
