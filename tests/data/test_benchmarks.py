import pytest

from kbvqa_hf.data.benchmarks import read_benchmark
from tests.data.fakes import pack_annotations, save_benchmarks


def test_read_benchmark_gives_okvqa_both_answer_forms_and_category_name(tmp_path):
    assert read_benchmark("okvqa", save_benchmarks(tmp_path, 1), "val") == [
        {
            "question_id": 205,
            "image_id": 20,
            "image": "val2014/COCO_val2014_000000000020.jpg",
            "question": "Is 20 racing",
            "answers": ["racing"] * 10,
            "stemmed_answers": ["race"] * 10,
            "category": "Sports and Recreation",
        }
    ]


def test_read_benchmark_names_truncated_archive(tmp_path):
    archive = pack_annotations(save_benchmarks(tmp_path / "extracted"), tmp_path / "packed") / "aokvqa_v1p0.tar.gz"
    archive.write_bytes(archive.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"aokvqa_v1p0\.tar\.gz is corrupt"):
        read_benchmark("aokvqa", archive.parent)
