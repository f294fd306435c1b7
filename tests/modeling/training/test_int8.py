import platform

import pytest
import torch
import transformers

from kbvqa_hf.modeling.training import int8
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.devices import DeviceConfig
from tests import tiny_models
from tests.modeling.training.references import compute_stock_loss, run_training_step

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 CPU")


@pytest.fixture(scope="module")
def bfloat16_reader(tmp_path_factory):
    model, tokenizer = tiny_models.create_reader("qwen2", hidden_size=64, head_dim=16, initializer_range=0.05)
    return tiny_models.save(tmp_path_factory.mktemp("bfloat16"), model.to(torch.bfloat16), tokenizer)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_int8_product_is_accurate_with_outlier_channels():
    torch.manual_seed(0)
    inputs, weight = torch.randn(200, 256), torch.randn(96, 256)
    inputs[:, :3] = 100 * inputs[:, :3] + 300
    weight[:, :3] /= 100
    product = int8.Int8Product(weight, sample=inputs[:100])
    assert compute_relative_error(product(inputs[100:]), inputs[100:] @ weight.T) < 0.02


def test_int8_product_does_not_saturate_on_extreme_values():
    product = int8.Int8Product(torch.eye(64).repeat(1, 4)[:1])  # Every level is at its limit after the rotation.
    assert product(torch.eye(64).repeat(1, 4)[:1]).item() == pytest.approx(4, rel=1e-3)


def test_int8_product_rounds_each_token_independently():
    torch.manual_seed(0)
    inputs, product = (
        torch.randn(4, 64) * torch.tensor([[1e-8], [1], [1e4], [0]]),
        int8.Int8Product(torch.randn(8, 64)),
    )
    torch.testing.assert_close(product(inputs), torch.cat([product(row[None]) for row in inputs]), atol=0, rtol=1e-4)


def test_int8_training_step_approximates_float32(create_trainer, bfloat16_reader):
    expected_loss, expected_gradients = run_training_step(create_trainer(bfloat16_reader))
    trainer = create_trainer(bfloat16_reader, dtype="int8")
    with int8.use_int8_products(trainer.model):
        loss, gradients = run_training_step(trainer)
    actual, expected = (
        torch.cat([gradient.flatten() for gradient in values.values()]) for values in (gradients, expected_gradients)
    )
    assert loss.item() == pytest.approx(expected_loss.item(), rel=2e-3)
    assert 0 < compute_relative_error(actual, expected) < 0.06


def test_int8_training_reaches_the_float32_loss(create_trainer, bfloat16_reader):
    losses = {}
    for dtype in ("float32", "int8"):
        trainer = create_trainer(bfloat16_reader, dtype=dtype, epochs=3, markers=True)
        trainer.train()
        losses[dtype] = compute_stock_loss(trainer.model, trainer.train_dataset).item()
    assert losses["int8"] != losses["float32"]
    assert losses["int8"] == pytest.approx(losses["float32"], rel=0.01)
    assert trainer.create_record()["precision"] == "int8"


def test_int8_training_leaves_the_base_model_exact(create_trainer, bfloat16_reader):
    trainer, input_ids = create_trainer(bfloat16_reader, dtype="int8"), torch.tensor([[5, 6, 7]])
    trainer.train()
    expected = transformers.AutoModelForCausalLM.from_pretrained(bfloat16_reader, dtype="float32")(input_ids).logits
    with trainer.model.disable_adapter():
        torch.testing.assert_close(trainer.model(input_ids).logits, expected)
    assert {layer.weight.dtype for layer in int8.find_projections(trainer.model).values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("overrides", "hidden_size", "dtype", "expected"),
    [
        ({}, 2048, torch.float32, True),
        ({}, 64, torch.float32, False),
        ({}, 2048, torch.bfloat16, False),
        ({"dtype": "float32"}, 2048, torch.float32, False),
        ({"bits": 4}, 2048, torch.float32, False),
    ],
)
def test_should_use_int8_only_where_auto_would_be_float32(overrides, hidden_size, dtype, expected):
    config, device_config = transformers.LlamaConfig(hidden_size=hidden_size), DeviceConfig(torch.device("cpu"), dtype)
    assert int8.should_use_int8(Recipe(**overrides), config, device_config) == expected


def test_trainer_rejects_int8_with_bits(create_trainer):
    with pytest.raises(ValueError, match="without `bits`"):
        create_trainer(dtype="int8", bits=4)
