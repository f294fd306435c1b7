import pytest

from kbvqa_hf.evaluation.scoring import score_predictions
from tests.evaluation.helpers import get_scores, write_file, write_vqa_results

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize(
    ("reference_rows", "prediction_rows", "key_name"),
    [
        ("id,answer\n2,cat\n1,oak", "id,answer\n1,oak\n2,cat", "id"),
        ("image,answer\na.jpg,cat\nb.jpg,oak", "Photo,answer\nb.jpg,oak\na.jpg,cat", "image"),
        ("image,answer\nval/a.jpg,cat\nval/b.jpg,oak", "image,answer\nb,oak\na,cat", "image name"),
        ("question,answer\nWho?,cat\nWhat?,oak", "question,answer\nWhat?,oak\nWho?,cat", "question"),
        ("SKU,answer\nx1,cat\nx2,oak", "sku,answer\nx2,oak\nx1,cat", "SKU"),
        ("index,sku,answer\n0,x1,cat\n1,x2,oak", "index,sku,answer\n0,x2,oak\n1,x1,cat", "sku"),
        ("qid,answer\n5,cat\n6,oak", "index,answer\n6,oak\n5,cat", "question_id (index in the predictions)"),
        (
            "image,question,answer\na.jpg,Who?,cat\na.jpg,What?,oak",
            "question_id,image,question,answer\n1,a.jpg,What?,oak\n2,a.jpg,Who?,cat",
            "image and question",
        ),
        (
            "qid,question,answer\n1,Who?,cat\n2,What?,oak",
            "qid,question,answer\n2,Which tree?,oak\n1,Which pet?,cat",
            "question_id",
        ),
        ("answer\ncat\noak", "prediction\ncat\noak", "position"),
        ("question_id,answer\n7,cat\n8,oak", "prediction\ncat\noak", "position"),
        ("answer\ncat\noak", "question_id,answer\n2,oak\n1,cat", "position"),
        ("answer\ncat\noak", "question_id,answer\n0,cat\n1,oak", "position"),
        ("date,answer\nMay,cat\nJune,oak", "date,answer\nJuly,cat\nAugust,oak", "position"),
    ],
)
def test_rows_are_paired_by_a_shared_key_or_else_by_position(reference_rows, prediction_rows, key_name):
    result = score_predictions(write_file("p.csv", prediction_rows), write_file("r.csv", reference_rows))
    assert (get_scores(result), result.key_name) == ([1, 1], key_name)


@pytest.mark.parametrize(
    ("reference_rows", "prediction_rows", "message"),
    [
        (
            "question,answer\nWho?,a\nWho?,b\nWhy?,c",
            "question,answer\nWhy?,c\nWho?,a\nWho?,b",
            "row 2 has the question",
        ),
        ("image,answer\na.jpg,a\na.jpg,b\nb.jpg,c", "image,answer\nb.jpg,c\na.jpg,a\na.jpg,b", "row 2 has the image"),
        ("answer\ncat\noak", "prediction\noak", "has 1 rows"),
        ("image,answer\na.jpg,cat\nb.jpg,oak", "image,answer\nc.jpg,cat\nd.jpg,oak", "share no image"),
        ("image,answer\na.jpg,cat\nb.jpg,oak", "image,answer\na.jpg,cat\na.jpg,oak", "'a.jpg' is also in row 2"),
        ("item_id,answer\n1,cat\n2,oak", "item_id,answer\n3,cat\n4,oak", "share no item_id"),
    ],
)
def test_doubtful_pairing_is_an_error_even_for_a_subset(reference_rows, prediction_rows, message):
    with pytest.raises(ValueError, match=message):
        score_predictions(write_file("p.csv", prediction_rows), write_file("r.csv", reference_rows), subset=True)


@pytest.mark.parametrize(
    ("question_ids", "message"),
    [
        ([7, 8], r"lacks 1 question \('9'\).*subset=True"),
        ([7, 8, 9, 10], r"has 1 question \('10' \(row 4\)\)"),
        ([1], "share no question_id"),
    ],
)
def test_missing_or_extra_prediction_is_an_error(references, question_ids, message):
    with pytest.raises(ValueError, match=message):
        score_predictions(write_vqa_results(*((question_id, "a") for question_id in question_ids)), references)


def test_partial_match_on_a_custom_key_does_not_fall_back_to_position():
    references = write_file("r.csv", "sku,answer\nx1,cat\nx2,oak")
    with pytest.raises(ValueError, match=r"paired by sku, lacks 1 question \('x1'\)"):
        score_predictions(write_file("p.csv", "sku,answer\nx2,oak\nx3,elm"), references)


def test_subset_has_the_questions_that_all_files_share(references):
    first = write_vqa_results((7, "cat"), (8, "oak"), (10, "x"))
    second = write_vqa_results((8, "elm"), (9, "zoo"), name="baseline.json")
    result = score_predictions(first, references, against=second, subset=True)
    assert (result.question_count, result.metrics["vqa_score"].difference.mean) == (1, 1)
    assert "1 of the references' 3 questions" in result.notes[0]


def test_question_without_references_needs_subset_or_unanswerable():
    references = write_file("r.csv", "question_id,answer\n7,cat\n8,\n")
    predictions = write_vqa_results((7, "cat"), (8, "oak"))
    with pytest.raises(ValueError, match=r"question '8' has no answers.*unanswerable=True.*subset=True"):
        score_predictions(predictions, references)
    assert score_predictions(predictions, references, subset=True).question_count == 1
    assert score_predictions(predictions, references, unanswerable=True).metrics["precision"].score.mean == 0.5
