import pytest
import torch

from kbvqa_hf.modeling.training.encoding import Completion, TokenizedExample
from kbvqa_hf.modeling.training.packing import pack_examples
from tests import tiny_models
from tests.modeling.training.references import compute_stock_loss, run_training_step
from tests.modeling.training.synthetic_data import described_rows


@pytest.mark.parametrize("listwise_weight", [0.0, 0.5])
@pytest.mark.parametrize(
    ("model_type", "config", "uses_packing"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 8}, True),
        ("qwen3", {}, True),
        ("gpt2", {"num_key_value_heads": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_micro_batches_match_stock_loss_and_gradient(
    create_trainer, tmp_path, model_type, config, uses_packing, listwise_weight
):
    directory = tiny_models.save(tmp_path / model_type, *tiny_models.create_reader(model_type, **config))
    trainer = create_trainer(
        directory,
        instruction="Answer its question in a word.",
        tokens_per_pass=150,
        max_tokens=200,
        listwise_weight=listwise_weight,
        hard_negatives=2,
    )
    examples = trainer.train_dataset
    assert trainer.uses_packing == uses_packing
    assert len(examples[0].completions) == (5 if listwise_weight else 3)
    assert 1 < len(trainer.create_micro_batches(examples)) < 3 * len(examples)
    loss, gradients = run_training_step(trainer)
    expected = compute_stock_loss(trainer.model, examples, listwise_weight)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, trainer.model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
    cross_entropy = compute_stock_loss(trainer.model, examples).item()
    assert trainer.evaluate(described_rows())["eval_loss"] == pytest.approx(cross_entropy, rel=1e-5)


def test_pack_examples_shares_common_prefixes():
    completions = (Completion((20, 21, 2), 0.5), Completion((20, 22, 2), 0.5))
    examples = [TokenizedExample((10, 11, 12), completions), TokenizedExample((10, 11, 13), (Completion((2,), 1.0),))]
    inputs = pack_examples(examples, tiny_models.create_reader()[0]).inputs
    assert inputs["input_ids"].tolist() == [[10, 11, 12, 20, 21, 22, 13]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 4, 2]]


def test_last_layer_runs_only_at_positions_with_a_loss(create_trainer):
    trainer, position_counts = create_trainer(tokens_per_pass=1000), []
    for layer in trainer.model.get_decoder().layers:
        layer.mlp.up_proj.base_layer.register_forward_pre_hook(
            lambda _, args: position_counts.append(args[0].shape[1])
        )
    run_training_step(trainer)
    (batch,) = trainer.create_micro_batches(trainer.train_dataset)
    assert position_counts == [batch.inputs["input_ids"].numel(), len(batch.inputs["logits_to_keep"])]


def test_listwise_loss_ignores_stored_log_probabilities(create_trainer):
    rows = described_rows()
    rescored_rows = [row | {"candidates": [item | {"logprob": -9.0} for item in row["candidates"]]} for row in rows]
    first, second = (create_trainer(rows=data, listwise_weight=1).train_dataset for data in (rows, rescored_rows))
    assert first == second
