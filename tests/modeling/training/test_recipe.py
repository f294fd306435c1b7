from dataclasses import fields
from pathlib import Path

import pytest

from kbvqa_hf.modeling.training.recipe import RECIPE_KEYS, Recipe

MANUAL = Path(__file__).parents[3] / "docs/training.md"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rnak = 4", "Did you mean `rank`"),
        ("rank = 0", "`rank` cannot be 0"),
        ('learning_rate = "fast"', "`learning_rate` cannot be 'fast'.*number"),
        ("held_out = 10", "`held_out` cannot be 10.*less than 1"),
        ('modules = "q_proj"', "`modules` cannot be 'q_proj'"),
        ("explicit_keys = []", "no setting `explicit_keys`"),
        ("rank: 4", "line 1"),
    ],
)
def test_from_file_names_the_file_and_the_error(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"recipe.toml.*{message}"):
        Recipe.from_file(tmp_path / "recipe.toml")


def test_recipe_keys_are_the_fields_in_order():
    assert (*RECIPE_KEYS, "explicit_keys") == tuple(field.name for field in fields(Recipe))


def test_manual_documents_every_recipe_key():
    text = MANUAL.read_text(encoding="utf-8")
    assert [key for key in RECIPE_KEYS if f"`{key}`" not in text and f"`[{key}]`" not in text] == []


def test_is_specified_includes_values_equal_to_the_default():
    recipe = Recipe(epochs=1).with_overrides(seed=0)
    assert [key for key in RECIPE_KEYS if recipe.is_specified(key)] == ["epochs", "seed"]
