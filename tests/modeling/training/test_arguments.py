import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from kbvqa_hf import KBVQATrainer
from kbvqa_hf.modeling.training.arguments import enable_gradient_scaler, reconcile_arguments, training_arguments
from kbvqa_hf.modeling.training.recipe import Recipe
from tests.modeling.training.synthetic_data import described_rows


@pytest.mark.parametrize(
    ("recipe_values", "argument_values", "message"),
    [
        ({"learning_rate": 1e-3}, {"learning_rate": 1e-5}, "`learning_rate` is 0.001 in `recipe` and 1e-05 in `args`"),
        ({"learning_rate": Recipe().learning_rate}, {}, "`learning_rate` is 0.0004"),
        ({"batch_size": 8}, {"gradient_accumulation_steps": 2}, "`batch_size` is 8 in `recipe` and 16"),
        ({}, {"label_smoothing_factor": 0.1}, "`label_smoothing_factor`"),
        ({"max_steps": 5}, {}, "`max_steps` is 5"),
        ({"dtype": "float32"}, {"bf16": True}, "`dtype` is 'float32'"),
    ],
)
def test_reconcile_arguments_rejects_conflicts(tmp_path, recipe_values, argument_values, message):
    with pytest.raises(ValueError, match=message):
        reconcile_arguments(Recipe(**recipe_values), TrainingArguments(tmp_path, use_cpu=True, **argument_values))


def test_reconcile_arguments_accepts_keys_that_only_args_sets(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True, learning_rate=1e-5, bf16=True)
    assert reconcile_arguments(Recipe(rank=2), args) == Recipe(rank=2, dtype="bfloat16")


def test_reconcile_arguments_accepts_the_recipes_own_arguments(tmp_path):
    recipe = Recipe(**Recipe(max_steps=3, eval_steps=2, schedule="cosine").to_dict())
    assert reconcile_arguments(recipe, training_arguments(recipe, tmp_path, use_cpu=True)) == recipe


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float16, "fp16"), (torch.bfloat16, "no")])
def test_enable_gradient_scaler_sets_mixed_precision_for_float16(tmp_path, dtype, expected):
    args = TrainingArguments(tmp_path, use_cpu=True)
    enable_gradient_scaler(args, dtype)
    assert args.mixed_precision == expected


def test_trainer_computes_in_float32_for_a_float16_model_on_a_cpu(tiny_reader, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_reader, dtype="float16")
    trainer = KBVQATrainer(model, TrainingArguments(tmp_path, use_cpu=True), train_dataset=described_rows())
    assert trainer.model(input_ids=torch.tensor([[5, 6]])).logits.dtype == torch.float32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_trainer_scales_gradients_for_a_float16_model_on_a_gpu(tiny_reader, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_reader, dtype="float16")
    trainer = KBVQATrainer(model, TrainingArguments(tmp_path), train_dataset=described_rows())
    assert trainer.accelerator.scaler.is_enabled()
