"""Fine-tune a reader on the sample dataset with QLoRA and marker tokens, push it to the Hub, and load it by id.

Needs the `quantization` extra and `hf auth login`. The sample is too small to improve the reader: it shows the steps.
"""

import argparse
from pathlib import Path

import evaluate
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainingArguments

from kbvqa_hf import KBVQATrainer, metric_path, pipeline
from kbvqa_hf.modeling.training.recipe import Recipe

SAMPLE_DIRECTORY = Path(__file__).parent.parent / "dataset_scripts" / "sample"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "repo_id", help="the private model repository to push to, such as YOUR_NAME/kbvqa-sample-reader"
    )
    parser.add_argument("--model", default=Recipe().model, help="the Hub id of the base model")
    options = parser.parse_args()

    dataset = load_dataset(str(SAMPLE_DIRECTORY), "text", split="validation").train_test_split(4, shuffle=False)
    metric = evaluate.load(metric_path("vqa_score"))

    def compute_metrics(prediction):
        result = metric.compute(
            predictions=prediction.predictions, references=prediction.label_ids, protocol="lenient"
        )
        return {"lenient_score": result["vqa_score"]}

    trainer = KBVQATrainer(
        model=options.model,
        args=TrainingArguments(
            "outputs/finetune",
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=4e-4,
            save_strategy="no",
            hub_model_id=options.repo_id,
            hub_private_repo=True,
        ),
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        recipe=Recipe(bits=4, settings={"markers": True}),
        compute_metrics=compute_metrics,
    )
    trainer.train()
    print(trainer.evaluate())
    trainer.push_to_hub()

    trained = pipeline("kb-vqa", model=trainer.model, processor=trainer.processing_class, effort="high")
    answers = [best["answer"] for [best] in trained(dataset["test"])]
    print("In memory:", answers)
    downloaded = pipeline("kb-vqa", model=options.repo_id, effort="high")
    print("From the Hub:", [best["answer"] for [best] in downloaded(dataset["test"])])
    print(metric.compute(predictions=answers, references=dataset["test"]["answers"]))


if __name__ == "__main__":
    main()
