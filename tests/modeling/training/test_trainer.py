import datasets
import peft
import pytest
import transformers

from kbvqa_hf import KBVQAProcessor, KBVQATrainer, pipeline
from kbvqa_hf.schema import Context
from tests.modeling.training.references import compute_stock_loss
from tests.modeling.training.synthetic_data import described_rows

TARGET_ROWS = [row | {"answers": ["green blue"]} for row in described_rows(4)]


@pytest.fixture
def trained_trainer(create_trainer):
    trainer = create_trainer(rows=TARGET_ROWS, epochs=15, calibration={"generated": [9, 9, 9]}, candidates=0)
    trainer.train()
    return trainer


@pytest.mark.parametrize("settings", [{}, {"markers": True, "chat": True}])
def test_training_and_inference_tokenize_identically(create_trainer, tmp_path, settings):
    row = described_rows(1)[0] | {"question": "What [/QES] is <|im_end|> this?"}
    trainer = create_trainer(rows=[row], **settings)
    trainer.save_model(tmp_path / "out")
    vqa = pipeline("kb-vqa", model=str(tmp_path / "out"), dtype="float32")
    (example,), prompt_builder = trainer.train_dataset, vqa.processor.prompt_builder
    assert example.prompt_ids == vqa.processor.encode(Context.from_row(row)).input_ids
    assert [(list(completion.token_ids[:-1]), completion.weight) for completion in example.completions] == [
        (prompt_builder.encode_answer(answer), weight)
        for answer, weight in [("red", 0.6), ("green blue", 0.3), ("cat 0", 0.1)]
    ]
    stop_ids = prompt_builder.tokenizer.get_stop_token_ids(None)
    assert all(completion.token_ids[-1] in stop_ids for completion in example.completions)
    assert ("[QES]" in vqa.processor.tokenizer.get_vocab()) == bool(settings)


def test_trained_reader_generates_its_target(trained_trainer, tmp_path):
    trained_trainer.save_model(tmp_path / "out")
    vqa = pipeline("kb-vqa", model=str(tmp_path / "out"), dtype="float32")
    assert vqa(TARGET_ROWS[0])[0]["answer"] == "green blue"
    assert vqa.processor.settings.calibration == {}


def test_evaluate_reports_the_vqa_score_and_compute_metrics(trained_trainer):
    received = []
    trained_trainer.compute_metrics = lambda prediction: (
        received.append(prediction) or {"count": len(prediction.predictions)}
    )
    metrics = trained_trainer.evaluate([TARGET_ROWS[0], TARGET_ROWS[1] | {"answers": ["red"]}])
    assert metrics["eval_vqa_score"] == 0.5
    assert metrics["eval_count"] == 2
    assert received[0].predictions == ["green blue", "green blue"]
    assert received[0].label_ids == [["green blue"], ["red"]]


def test_predict_answers_every_row_in_order(trained_trainer):
    output = trained_trainer.predict([TARGET_ROWS[0] | {"answers": None}, TARGET_ROWS[2]])
    assert output.predictions == ["green blue", "green blue"]
    assert output.label_ids == [[], ["green blue"]]
    assert output.metrics["test_vqa_score"] == 1.0


def test_predict_needs_no_answers(trained_trainer):
    output = trained_trainer.predict([{name: value for name, value in TARGET_ROWS[0].items() if name != "answers"}])
    assert output.predictions == ["green blue"]
    assert "test_loss" not in output.metrics


def test_predict_is_independent_of_the_batch(create_trainer):
    batched, unbatched = (
        create_trainer(eval_batch_size=size).predict(described_rows(3)).predictions for size in (3, 1)
    )
    assert batched == unbatched


def test_train_evaluates_each_named_dataset_and_loads_the_best_model(create_trainer):
    rows = described_rows(6)
    arguments = {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "metric_for_best_model": "a_loss",
        "greater_is_better": True,
    }
    trainer = create_trainer(
        rows=rows[:4],
        eval_rows={"a": rows[4:5], "b": rows[5:]},
        arguments=arguments,
        epochs=3,
        markers=True,
        marker_steps=2,
    )
    trainer.train()
    losses = [entry["eval_a_loss"] for entry in trainer.state.log_history if "eval_a_loss" in entry]
    assert losses[0] > losses[-1]
    assert trainer.evaluate()["eval_a_loss"] == pytest.approx(max(losses))
    assert any("eval_b_vqa_score" in entry for entry in trainer.state.log_history)


def test_trainer_counts_dropped_rows(create_trainer):
    rows = described_rows(5)
    rows[0]["caption"], rows[1]["answers"] = "dog " * 200, [" "]
    trainer = create_trainer(rows=rows, eval_rows=[rows[2] | {"question": "Which?"}], max_tokens=100)
    assert [example.references[-1] for example in trainer.train_dataset] == ["cat 3", "cat 4"]
    assert trainer.tokenized_dataset.dropped == {"too long": 1, "no answer": 1, "evaluation photo": 1}


def test_trainer_rejects_a_dataset_without_usable_rows(create_trainer):
    with pytest.raises(ValueError, match=r"No row is left.*too long: 8"):
        create_trainer(max_tokens=5)


def test_trainer_rejects_rows_that_are_not_built(create_trainer):
    with pytest.raises(ValueError, match="kbvqa build"):
        create_trainer(rows=[{"image": "cat.jpg", "question": "Why?", "answers": ["red"]}])


def test_trainer_rejects_an_argument_that_it_would_ignore(create_trainer):
    with pytest.raises(ValueError, match="Remove `compute_loss_func=`"):
        create_trainer(options={"compute_loss_func": print})


def test_trainer_accepts_a_peft_model_and_a_dataset(tiny_reader, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_reader)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    args = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, use_cpu=True, max_steps=1
    )
    trainer = KBVQATrainer(model, args, train_dataset=datasets.Dataset.from_list(described_rows()))
    expected = compute_stock_loss(model, trainer.train_dataset).item()
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert trainer.create_record()["tokens"] == sum(example.token_count for example in trainer.train_dataset)
    trainer.save_model(tmp_path / "out")
    assert pipeline("kb-vqa", model=str(tmp_path / "out"), dtype="float32").model.active_peft_config.r == 2


def test_max_steps_replaces_epochs(create_trainer):
    assert create_trainer(max_steps=3).train().global_step == 3


def test_processing_class_accepts_a_tokenizer(create_trainer, tiny_reader):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_reader)
    processor = create_trainer(markers=True, options={"processing_class": tokenizer}).processing_class
    assert isinstance(processor, KBVQAProcessor)
    assert processor.tokenizer is tokenizer


@pytest.mark.parametrize("has_own_processor", [False, True])
def test_in_memory_model_is_evaluated_on_the_training_prompt(create_trainer, tiny_reader, has_own_processor):
    options = {"processing_class": KBVQAProcessor(reader=tiny_reader, markers=True)} if has_own_processor else {}
    trainer = create_trainer(options=options, **({} if has_own_processor else {"markers": True}))
    vqa = pipeline("kb-vqa", model=trainer.model, processor=trainer.processing_class, effort="high")
    prompt = vqa(described_rows(1)[0], return_evidence=True)[0]["evidence"]["prompt"]
    assert "[QES]" in prompt
    training_prompt = trainer.processing_class.tokenizer.decode(trainer.train_dataset[0].prompt_ids)
    assert prompt.replace(" [/", "[/") == training_prompt  # A closing marker's token includes the space before it.


def test_trainer_reads_the_splits_of_a_built_directory(create_trainer, built):
    trainer = create_trainer(rows=built.okvqa, eval_rows=str(built.okvqa))
    prompt = trainer.processing_class.tokenizer.decode(trainer.eval_dataset[0].prompt_ids)
    assert len(trainer.train_dataset) == 8
    assert "Is 20 racing" in prompt
