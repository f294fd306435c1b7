import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from kbvqa_hf.evaluation.references import read_references
from tests.data.fakes import save_benchmarks
from tests.evaluation.helpers import write_file

pytest_plugins = ["tests.fake_hub"]
pytestmark = pytest.mark.usefixtures("references")

COLUMNS = {"question_id": [7, 8], "answers": [{"answer": ["cat", "cat"]}, {"answer": ["oak"]}]}


def get_answers(references):
    return {question_id: reference.answers for question_id, reference in references.by_id.items()}


def test_read_references_accepts_datasets_and_their_directories():
    dataset = Dataset.from_dict(COLUMNS)
    DatasetDict(train=dataset.select([0]), validation=dataset).save_to_disk("saved")
    dataset.to_parquet("parquet/validation-00000-of-00001.parquet")
    for source in (dataset, "saved", "parquet"):
        assert get_answers(read_references(source)) == {"7": ["cat", "cat"], "8": ["oak"]}


def test_read_references_accepts_a_hub_id(fake_hub):
    Dataset.from_dict(COLUMNS).to_parquet("repository/data/test-00000-of-00001.parquet")
    fake_hub.add_dataset("me/references", Path("repository"))
    assert get_answers(read_references("me/references", "test")) == {"7": ["cat", "cat"], "8": ["oak"]}


def test_read_references_prefers_a_local_directory_to_a_benchmark_name():
    Dataset.from_dict(COLUMNS).save_to_disk("okvqa")
    assert list(read_references("okvqa").by_id) == ["7", "8"]


def test_read_references_accepts_renamed_okvqa_annotations_without_questions():
    document = json.loads((save_benchmarks(Path("official"), 1) / "mscoco_val2014_annotations.json").read_bytes())
    references = read_references(write_file("mine.json", document))
    (reference,) = references.by_id.values()
    assert (reference.answers[0], reference.stemmed_answers[0]) == ("racing", "race")
    assert (reference.category, references.answers_field) == ("Sports and Recreation", "raw_answer")


def test_read_references_rejects_a_null_answer():
    rows = [{"id": 7, "answers": ["cat"]}, {"id": 8, "answers": ["oak", None]}]
    with pytest.raises(ValueError, match="row 2: answers holds a null"):
        read_references(write_file("r.jsonl", rows))
