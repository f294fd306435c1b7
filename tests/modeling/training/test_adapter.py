import peft
import pytest
import torch
import transformers

from kbvqa_hf import pipeline
from kbvqa_hf.modeling.training.adapter import MARKER_WORDS
from kbvqa_hf.processing.markers import MARKERS
from tests import tiny_models
from tests.modeling.training.references import get_trained_weights
from tests.modeling.training.synthetic_data import described_rows


def get_marker_embeddings(trainer):
    marker_ids = trainer.processing_class.tokenizer.convert_tokens_to_ids(list(MARKERS))
    return trainer.model.get_input_embeddings()(torch.tensor(marker_ids)).detach()


def load_peft_model(directory, **config):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **config))


def record_gradient_flow(trainer):
    """Return a list that receives, for each pass through each decoder layer, whether its output needs a gradient."""
    flags = []
    for layer in trainer.model.get_decoder().layers:
        layer.register_forward_hook(lambda _, args, output: flags.append(output.requires_grad))
    return flags


@pytest.mark.parametrize(("bits", "dtype"), [(None, "float32"), (None, "bfloat16"), (4, "bfloat16")])
def test_adapter_and_markers_learn_after_an_evaluation(create_trainer, tmp_path, bits, dtype):
    if bits:
        pytest.importorskip("bitsandbytes")
    directory = tiny_models.save(tmp_path / "wide", *tiny_models.create_reader(hidden_size=64, head_dim=32))
    trainer = create_trainer(directory, markers=True, bits=bits, dtype=dtype)
    before, loss = get_trained_weights(trainer), trainer.evaluate(described_rows(2))["eval_loss"]
    trainer.train()
    (markers_name,) = (name for name in before if "trainable_tokens" in name)
    after = get_trained_weights(trainer)
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert (before[markers_name] != after[markers_name]).any(dim=1).tolist() == [True] * 6
    assert trainer.evaluate(described_rows(2))["eval_loss"] < loss


def test_no_gradient_flows_below_top_layers(create_trainer):
    trainer = create_trainer(top_layers=1)
    flags = record_gradient_flow(trainer)
    trainer.train()
    assert flags == [False, True] * 2


def test_markers_start_from_word_embeddings(create_trainer, tiny_reader):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_reader)
    matrix = transformers.AutoModelForCausalLM.from_pretrained(tiny_reader).get_input_embeddings().weight
    expected = torch.stack([matrix[tokenizer.encode(MARKER_WORDS[marker])].mean(0) for marker in MARKERS])
    torch.testing.assert_close(get_marker_embeddings(create_trainer(markers=True)), expected)


def test_markers_of_the_base_model_keep_their_embeddings(create_trainer, tmp_path):
    model, tokenizer = tiny_models.create_reader()
    tokenizer.add_tokens(list(MARKERS), special_tokens=True)
    expected = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight[-6:]
    trainer = create_trainer(tiny_models.save(tmp_path / "base", model, tokenizer), markers=True)
    torch.testing.assert_close(get_marker_embeddings(trainer), expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("marker_steps", "expected_flags"), [(0, [False, True, False, True]), (1, [True, True, False, True])]
)
def test_marker_steps_stops_the_gradient_below_top_layers(
    create_trainer, tmp_path, tied, marker_steps, expected_flags
):
    directory = tiny_models.save(tmp_path / "base", *tiny_models.create_reader(tie_word_embeddings=tied))
    trainer = create_trainer(directory, markers=True, marker_steps=marker_steps, top_layers=1, weight_decay=0.1)
    initial_embeddings, flags = get_marker_embeddings(trainer), record_gradient_flow(trainer)
    trainer.train()
    assert flags == expected_flags
    assert torch.equal(get_marker_embeddings(trainer), initial_embeddings) == (marker_steps == 0)


@pytest.mark.parametrize("tied", [False, True])
def test_users_peft_model_trains_and_saves_markers(create_trainer, tmp_path, tied):
    model = load_peft_model(tiny_models.save(tmp_path / "base", *tiny_models.create_reader(tie_word_embeddings=tied)))
    trainer = create_trainer(model, markers=True)
    initial_embeddings, input_ids = get_marker_embeddings(trainer), torch.tensor([trainer.train_dataset[0].prompt_ids])
    trainer.train()
    trainer.save_model(tmp_path / "out")
    assert trainer.model is model
    assert (get_marker_embeddings(trainer) != initial_embeddings).any(dim=1).all()
    vqa = pipeline("kb-vqa", model=str(tmp_path / "out"), dtype="float32", device="cpu")
    torch.testing.assert_close(
        vqa.model(input_ids=input_ids).logits, model(input_ids=input_ids).logits, atol=1e-4, rtol=1e-4
    )


def test_trainer_rejects_markers_for_an_adapter_on_the_embeddings(create_trainer, tiny_reader):
    with pytest.raises(ValueError, match="`trainable_token_indices`"):
        create_trainer(load_peft_model(tiny_reader, target_modules=["embed_tokens"]), markers=True)


def test_peft_config_replaces_the_recipes_adapter(create_trainer):
    peft_config = peft.LoraConfig(r=3, target_modules=["v_proj"])
    trainer = create_trainer(markers=True, options={"peft_config": peft_config})
    assert [weight.shape[0] for name, weight in get_trained_weights(trainer).items() if "lora_A" in name] == [3, 3]
    assert trainer.create_record()["recipe"]["rank"] == 3
    assert peft_config.trainable_token_indices is None


@pytest.mark.parametrize(
    ("peft_config", "overrides", "message"),
    [
        (peft.LoraConfig(r=3), {"rank": 8}, "sets `rank` to 8"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), {}, "learns a prompt"),
    ],
)
def test_trainer_rejects_an_unusable_peft_config(create_trainer, peft_config, overrides, message):
    with pytest.raises(ValueError, match=message):
        create_trainer(options={"peft_config": peft_config}, **overrides)


def test_trainer_rejects_peft_config_with_a_peft_model(create_trainer, tiny_reader):
    with pytest.raises(ValueError, match="already has an adapter"):
        create_trainer(load_peft_model(tiny_reader), options={"peft_config": peft.LoraConfig()})
