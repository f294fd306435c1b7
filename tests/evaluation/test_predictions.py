import pandas as pd
import pytest

from kbvqa_hf.evaluation.predictions import read_predictions
from kbvqa_hf.evaluation.scoring import score_predictions
from tests.evaluation.helpers import get_means, get_scores, write_file, write_vqa_results

pytestmark = pytest.mark.usefixtures("references")

ROWS = [(9, "Where?", "bar"), (7, "Who?", "cat"), (8, "What?", "oak")]
LMMS_EVAL_SAMPLES = [
    {"doc_id": index, "doc": {"question_id": question_id, "question": question}, "filtered_resps": [answer]}
    for index, (question_id, question, answer) in enumerate(ROWS)
]
FILES = {
    "vqa.json": [{"question_id": 9, "answer": ""}, {"question_id": "8", "answer": "Tree"},
                 {"question_id": 7.0, "answer": "cat"}],
    "aokvqa.json": {str(question_id): {"direct_answer": answer} for question_id, _, answer in ROWS},
    "by_id.json": {str(question_id): answer for question_id, _, answer in ROWS},
    "blank_line.jsonl": '{"id": 7, "answer": "cat"}\n\n{"id": 9, "answer": ""}\n{"id": 8, "answer": "oak"}\n',
    "titled.csv": "My run\n\nQuestion ID;Answer;Prediction\n9;zoo;\n8.0;oak;oak\n7;cat;cat\n",
    "infoseek.jsonl": [{"data_id": question_id, "prediction": answer} for question_id, _, answer in ROWS],
    "llava.jsonl": [
        {"question_id": question_id, "prompt": f"{question}\nUse one word.", "text": answer, "metadata": {}}
        for question_id, question, answer in ROWS
    ],
    "vlmevalkit.tsv": "index\tanswer\tprediction\n9\tzoo\tbar\n7\tcat\tcat\n8\toak\toak",
    "lmms_eval.jsonl": LMMS_EVAL_SAMPLES,
    "lmms_eval_logs.json": {"args": {"model": "llava"}, "logs": LMMS_EVAL_SAMPLES},
    "lmms_eval_submission.jsonl": [
        {"doc_id": index, "filtered_resps": [[answer]], "submission": {"question_id": question_id, "answer": "x"}}
        for index, (question_id, _, answer) in enumerate(ROWS)
    ],
    "lmms_eval_without_ids.jsonl": [
        {"doc_id": question_id - 7, "filtered_resps": answer, "input": f"{question} Use one word."}
        for question_id, question, answer in ROWS
    ],
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_scores(references, name):
    result = score_predictions(write_file(name, FILES[name]), references)
    assert get_scores(result) == [1, 1, 0]
    categories = {name: summary.score.mean for name, summary in result.categories.items()}
    assert categories == {"Pets": 1, "Plants": 1, "(none)": 0}


def test_lmms_eval_log_in_another_order_than_the_references_is_rejected(references):
    samples = [{"doc_id": index, "filtered_resps": [row[2]], "input": row[1]} for index, row in enumerate(ROWS)]
    with pytest.raises(ValueError, match=r"row 1 has the prompt 'where\?'"):
        score_predictions(write_file("samples.jsonl", samples), references)


def test_cells_that_pandas_would_convert_stay_text():
    references = write_file("r.csv", "question_id,answer\n007,n/a\n7,nan\n07,007\n")
    predictions = write_file("p.csv", "question_id,answer\n7,nan\n07,7\n007,n/a\n")
    assert get_scores(score_predictions(predictions, references)) == [1, 1, 0]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(7, "a"), (8, "b"), ("7", "c")], "row 3: question_id '7' is also in row 1"),
        ([(7, "a"), (None, "b")], "row 2: it has no question_id"),
        ([(7, "a"), (8, ["b"])], "row 2: expected text, not a list"),
    ],
)
def test_read_predictions_names_the_invalid_row(pairs, message):
    with pytest.raises(ValueError, match=message):
        read_predictions(write_vqa_results(*pairs))


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"7": "a",}', "not a JSON list or object"), ('{"7": "a", "8": "b", "7": "c"}', "'7' appears twice")],
)
def test_read_predictions_rejects_a_malformed_object(content, message):
    with pytest.raises(ValueError, match=message):
        read_predictions(write_file("p.json", content))


def test_null_answer_is_an_abstention_in_every_format(references):
    pd.DataFrame({"question_id": [7, 8, 9], "answer": ["cat", None, "zoo"]}).to_parquet("p.parquet")
    names = [
        "p.parquet",
        write_vqa_results((7, "cat"), (8, None), (9, "zoo")),
        write_file(
            "p.json", {"7": {"direct_answer": "cat"}, "8": {"direct_answer": None}, "9": {"direct_answer": "zoo"}}
        ),
    ]
    for name in names:
        result = score_predictions(name, references)
        assert get_means(result) == {"vqa_score": 2 / 3, "exact_match": 2 / 3, "precision": 1, "coverage": 2 / 3}
        assert result.notes == [f"Empty answers in {name}: 1."]


@pytest.mark.parametrize(
    ("prediction_rows", "expected"),
    [
        ("prediction\nNone\nBlue.", [1, 1]),
        ("prediction\n(A)\nB. blue", [1, 1]),
        ("prediction\nB\nA", [0, 0]),
        ("index,A,B,prediction\n11,two,None,B\n12,blue,red,A", [1, 1]),
    ],
    ids=["text", "letters", "wrong letters", "shuffled choices"],
)
def test_multiple_choice_answer_is_the_text_or_the_letter(prediction_rows, expected):
    references = write_file(
        "r.tsv", "index\tquestion\tA\tB\tanswer\n11\tHow many?\tNone\ttwo\tA\n12\tColor?\tred\tblue\tB"
    )
    result = score_predictions(write_file("p.csv", prediction_rows), references)
    assert get_scores(result) == list(result.scores["multiple_choice"].values()) == expected
