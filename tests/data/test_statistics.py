import pytest

from kbvqa_hf.data.build import build
from kbvqa_hf.data.statistics import compute_statistics
from tests.data.fakes import Processor, save_benchmarks, save_questions


@pytest.fixture
def table(tmp_path):
    return save_questions(
        tmp_path,
        4,
        question=["In which year", "Whose dog", "Whose dog", "Name the somewhat odd dog"],
        answers=["1990|1990", "dogs|dog", "a big dog|cat|cat", ""],
        category=["Prices", "Pets", "Pets", ""],
    )


def test_statistics_of_table_follow_definitions(table):
    statistics = compute_statistics(table)
    assert statistics.figures == {
        "questions": 4,
        "photos": 4,
        "distinct_questions": 3,
        "words_per_question": 3.0,
        "answered": 3,
        "distinct_answers": 5,
        "words_per_answer": 9 / 7,
        "unanimous": 1,
        "unanimous_stemmed": 2,
    }
    assert statistics.counts["question_words"] == {"who": 2, "which": 1, "other": 1}
    assert statistics.counts["categories"] == {"Pets": 2, "Prices": 1}


def test_statistics_of_built_dataset_add_contexts(table, tmp_path):
    build(Processor(), table, tmp_path / "built", progress=False)
    statistics = compute_statistics(tmp_path / "built")
    assert statistics.figures.items() >= compute_statistics(table).figures.items()
    assert statistics.figures["answer_proposed"] == 1
    assert statistics.counts["objects"] == {"kite": 4}


def test_statistics_of_benchmark_cover_all_splits_unless_one_is_named(tmp_path):
    source = save_benchmarks(tmp_path, 3)
    assert compute_statistics("aokvqa", source).counts["splits"] == {"train": 3, "validation": 3, "test": 3}
    assert compute_statistics("okvqa", source, "val") == compute_statistics(source / "mscoco_val2014_annotations.json")
    assert "answered" not in compute_statistics("aokvqa", source, "test").figures


def test_statistics_of_table_reject_split(table):
    with pytest.raises(ValueError, match="has no splits"):
        compute_statistics(table, split="train")
