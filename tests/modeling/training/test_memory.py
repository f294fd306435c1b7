from pathlib import Path

import pytest
import torch
import transformers

from kbvqa_hf.modeling.training.encoding import Completion, TokenizedExample
from kbvqa_hf.modeling.training.memory import plan_memory
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.devices import DeviceConfig
from tests import tiny_models
from tests.modeling.training.references import get_trained_weights

RECIPE_DIRECTORY = Path(__file__).parents[3] / "modeling"


def test_low_memory_changes_the_passes_but_not_the_result(create_trainer):
    default_trainer, low_memory_trainer = create_trainer(), create_trainer(memory_gb=0.0006, tokens_per_pass=400)
    assert low_memory_trainer.plan.activation_checkpointing
    assert not default_trainer.plan.activation_checkpointing
    for trainer in (default_trainer, low_memory_trainer):
        trainer.train()
    torch.testing.assert_close(
        get_trained_weights(low_memory_trainer), get_trained_weights(default_trainer), atol=2e-3, rtol=0
    )


def test_trainer_rejects_an_oversized_model_before_loading_weights(create_trainer, tmp_path):
    directory = tiny_models.save(tmp_path / "large", transformers.LlamaConfig(), tiny_models.create_tokenizer())
    with pytest.raises(MemoryError, match=r"needs about 3\d\.\d GB.*bits=4"):
        create_trainer(directory, memory_gb=8, top_layers=1)


@pytest.mark.parametrize(
    ("name", "sizes", "millions"),
    [
        ("dissertation_7b", {}, 129.0),
        ("dissertation_13b", {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40}, 201.9),
    ],
)
def test_dissertation_recipes_have_its_parameter_counts(name, sizes, millions):
    recipe = Recipe.from_file(RECIPE_DIRECTORY / f"{name}.toml").with_overrides(memory_gb=16)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=40 if sizes else 32)
    longest = TokenizedExample((0,) * 1022, (Completion((0, 0), 1.0),))
    plan = plan_memory(recipe, config, DeviceConfig(torch.device("cpu"), torch.float16), [longest], markers=True)
    assert round(plan.trainable_parameter_count / 1e6, 1) == millions
