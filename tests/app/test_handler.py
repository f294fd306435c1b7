from dataclasses import replace

import pytest

from kbvqa_hf.app import handler
from kbvqa_hf.app.documents import UploadedDocuments
from kbvqa_hf.app.handler import QuestionHandler, Submission
from kbvqa_hf.app.views import render_card
from tests.app.helpers import SHELF_QUESTION, create_uploads, save_image, save_text


@pytest.fixture
def submission(tmp_path):
    [image] = create_uploads(save_image(tmp_path, "red"))
    return Submission(image, SHELF_QUESTION, (), handler.SERVER_DOCUMENTS, (), "high", False)


def test_handler_disables_components_for_one_question_only(vqa, submission):
    question_handler = QuestionHandler(vqa)
    assert question_handler.components == ["caption", "candidates"]

    def get_evidence(*disabled):
        changed = replace(submission, document_source=handler.NO_DOCUMENTS, disabled_components=disabled)
        return question_handler.answer_question(changed).answer["evidence"]

    default_evidence = get_evidence()
    assert default_evidence["route"] == "weighed"
    assert {item["vision_logprob"] for item in get_evidence("candidates")["candidates"]} == {None}
    assert len(get_evidence("caption")["prompt"]) < len(default_evidence["prompt"])
    assert get_evidence()["prompt"] == default_evidence["prompt"]


def test_handler_searches_only_the_selected_documents(catalog_vqa, submission, tmp_path):
    table = save_text(tmp_path, "stock.csv", "name,image,shelf\nCherry,red.png,2F\nLime,green.png,1F")
    uploads = create_uploads(table, submission.image.path, save_image(tmp_path, "green"))
    question_handler, documents = QuestionHandler(catalog_vqa), UploadedDocuments(uploads, catalog_vqa)
    sources = [handler.UPLOADED_DOCUMENTS, handler.NO_DOCUMENTS, handler.SERVER_DOCUMENTS]
    replies = [question_handler.answer_question(replace(submission, document_source=s), documents) for s in sources]
    assert [reply.answer["answer"] for reply in replies] == ["2F", "a guess", "4C"]


def test_handler_offers_no_uncited_mode_with_require_citation(catalog_vqa, submission):
    question_handler = QuestionHandler(catalog_vqa.replace(require_citation=True))
    with pytest.raises(ValueError, match="Select the documents"):
        question_handler.answer_question(replace(submission, document_source=handler.NO_DOCUMENTS))


def test_handler_reports_an_expired_image(catalog_vqa, submission):
    submission.image.path.unlink()
    with pytest.raises(ValueError, match=r"^The image 'red.png' has expired"):
        QuestionHandler(catalog_vqa).answer_question(submission)


def test_card_explains_an_abstention_under_min_score(catalog_vqa, submission):
    submission = replace(submission, question="Why is it ripe?")
    reply = QuestionHandler(catalog_vqa.replace(min_score=0.99)).answer_question(submission)
    assert "is below this server's minimum" in render_card("a", submission, reply)
