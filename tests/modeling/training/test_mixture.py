import json
from collections import Counter

import pytest

from kbvqa_hf.modeling.training.mixture import build_mixture
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.schema import Scene


def count_kinds(mixture):
    return Counter(example.kind for example in mixture.train_examples)


def save_captions(path, captions):
    path.write_text(json.dumps(captions), encoding="utf-8")
    return path


def test_build_mixture_adds_seeded_extra_rows_without_held_out_images(built):
    recipe = Recipe(held_out=0.25, text_rows=9, choice_rows=3, document_rows=30, unrelated_rows=2)
    mixture, repeated = (build_mixture(recipe, [built.okvqa, built.aokvqa], built.source) for _ in range(2))
    examples = mixture.train_examples
    assert count_kinds(mixture) == {"photo": 12, "text": 4, "choice": 3, "document": 30, "unrelated": 2}
    assert examples == repeated.train_examples
    assert len(mixture.eval_examples) == 4
    held_out_images = {example.context.image_hash for example in mixture.eval_examples}
    assert held_out_images.isdisjoint(example.context.image_hash for example in examples)
    assert not any(example.context.question_features.candidates for example in examples)
    assert {example.context.scene for example in examples if example.kind == "text"} == {Scene()}


def test_build_mixture_adds_captions_only_for_unbuilt_train_questions(built, tmp_path):
    captions = {"105": "Built.", "185": "A track.", "q38": "A cage.", "q48": "Validation."}
    path = save_captions(tmp_path / "captions.json", captions)
    recipe = Recipe(held_out=0, text_rows=9, choice_rows=99)
    mixture = build_mixture(recipe, [built.okvqa, built.aokvqa], built.source, [path])
    used_captions = {example.context.scene.caption for example in mixture.train_examples if example.kind == "caption"}
    assert used_captions == {"A track.", "A cage."}
    assert count_kinds(mixture) == {"photo": 16, "caption": 2, "text": 2, "choice": 9}
    assert mixture.sources[-1]["name"] == "captions.json"


def test_build_mixture_limits_captions_to_caption_rows(built, tmp_path):
    path = save_captions(tmp_path / "captions.json", {"185": "A track.", "195": "A car."})
    assert count_kinds(build_mixture(Recipe(caption_rows=1), [built.okvqa], built.source, [path]))["caption"] == 1


def test_build_mixture_rejects_captions_of_no_train_question(built, tmp_path):
    path = save_captions(tmp_path / "captions.json", {"q48": "Validation."})
    with pytest.raises(ValueError, match=r"No key of .*captions\.json"):
        build_mixture(Recipe(), [built.okvqa], built.source, [path])


def test_build_mixture_adds_reading_rows_and_shows_some_objects(built):
    recipe = Recipe(held_out=0, entity_rows=3, ocr_rows=2, object_fraction=0.25)
    mixture = build_mixture(recipe, [built.okvqa, built.aokvqa], built.source)
    assert count_kinds(mixture) == {"photo": 16, "entity": 3, "ocr": 2}
    assert sum(example.shows_objects for example in mixture.train_examples) == 4
