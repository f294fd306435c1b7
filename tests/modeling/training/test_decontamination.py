import json
import shutil

import datasets
import pytest

from kbvqa_hf.data.build import build
from kbvqa_hf.data.sources import open_questions
from kbvqa_hf.modeling.training import decontamination
from kbvqa_hf.modeling.training.mixture import build_mixture
from kbvqa_hf.modeling.training.recipe import Recipe
from tests.data.fakes import Processor, save_csv
from tests.modeling.training.synthetic_data import described_rows

RECIPE = Recipe(held_out=0)


@pytest.fixture
def overlapping_source(built, tmp_path):
    """Official files in which OK-VQA's last validation question, which is not built, has A-OKVQA's train image 30."""
    source = shutil.copytree(built.source, tmp_path / "overlapping")
    path = source / "OpenEnded_mscoco_val2014_questions.json"
    content = json.loads(path.read_bytes())
    content["questions"][-1]["image_id"] = 30
    path.write_text(json.dumps(content), encoding="utf-8")
    return source


@pytest.fixture
def fake_download(monkeypatch, overlapping_source):
    downloads = {("okvqa", "validation"): overlapping_source}
    monkeypatch.setattr(decontamination, "download_annotations", lambda *key: downloads[key])


def test_mixture_drops_images_of_every_evaluation_split(built, tmp_path):
    renamed = {"image": built.source / "coco/train2014/COCO_train2014_000000000010.jpg", "image_id": "mine"}
    resized = {"image": built.source / "coco/val2017/000000000040.jpg", "image_id": 11}
    table = save_csv(tmp_path / "test.csv", [row | {"question": "Why"} for row in (renamed, resized)])
    build(Processor(), open_questions(table, split="test"), tmp_path / "test", progress=False)
    source = shutil.copytree(built.source, tmp_path / "source")
    questions = json.loads((source / "aokvqa_v1p0_val.json").read_bytes())
    questions[0]["image_id"], questions[1]["image_id"] = 12, 18  # One built row, and one text row.
    (source / "aokvqa_v1p0_val.json").write_text(json.dumps(questions), encoding="utf-8")
    mixture = build_mixture(Recipe(held_out=0, text_rows=99), [built.okvqa, tmp_path / "test"], source)
    used_questions = {example.context.question for example in mixture.train_examples}
    assert used_questions == {"Where is it indoors", *(f"Is {index} racing" for index in (13, 14, 15, 16, 17, 19))}
    assert mixture.dropped == {"evaluation photo": 4}


def test_mixture_downloads_okvqa_validation_for_aokvqa(built, fake_download):
    assert build_mixture(RECIPE, [built.aokvqa]).dropped == {"evaluation photo": 1}


def test_mixture_does_not_rely_on_a_partial_okvqa_validation_split(built, fake_download):
    assert build_mixture(RECIPE, [built.aokvqa, built.okvqa]).dropped == {"evaluation photo": 1}


def test_mixture_needs_no_download_with_a_complete_okvqa_validation_split(built, monkeypatch):
    monkeypatch.setattr(decontamination, "OKVQA_VALIDATION_SIZE", 8)
    assert len(build_mixture(RECIPE, [built.aokvqa, built.okvqa]).train_examples) == 16


def test_mixture_downloads_okvqa_validation_when_source_lacks_it(built, fake_download, tmp_path):
    source = shutil.copytree(built.source, tmp_path / "source", ignore=shutil.ignore_patterns("*mscoco*", "coco"))
    assert build_mixture(RECIPE, [built.aokvqa], source).dropped == {"evaluation photo": 1}


def test_mixture_rejects_aokvqa_when_okvqa_validation_is_unavailable(built):
    with pytest.raises(ConnectionError, match=r"OK-VQA's validation split.*`source=`.*`decontaminate`"):
        build_mixture(RECIPE, [built.aokvqa])


def test_mixture_keeps_aokvqa_whole_without_decontaminate(built, overlapping_source):
    recipe = RECIPE.with_overrides(decontaminate=False)
    assert len(build_mixture(recipe, [built.aokvqa], overlapping_source).train_examples) == 8


def test_trainer_recognizes_aokvqa_in_a_loaded_dataset(built, create_trainer, overlapping_source):
    dataset = datasets.load_dataset(str(built.aokvqa), "text", split="train")
    with pytest.raises(ConnectionError, match="OK-VQA's validation split"):
        create_trainer(rows=dataset)
    trainer = create_trainer(rows=dataset, options={"source": overlapping_source})
    assert trainer.tokenized_dataset.dropped == {"evaluation photo": 1}


@pytest.mark.parametrize("shared_column", [{"photo_hash": "image0"}, {"image_id": 0}])
def test_trainer_drops_images_of_eval_dataset(create_trainer, shared_column):
    rows = [row | {"image_id": index} for index, row in enumerate(described_rows(4))]
    trainer = create_trainer(rows=rows[:3], eval_rows=[rows[3] | shared_column])
    assert trainer.tokenized_dataset.dropped == {"evaluation photo": 1}


def test_trainer_drops_images_of_other_splits_in_a_dataset_dict(create_trainer):
    splits = {"train": described_rows(3), "test": described_rows(1)}
    trainer = create_trainer(
        rows=datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    )
    assert len(trainer.train_dataset) == 2
