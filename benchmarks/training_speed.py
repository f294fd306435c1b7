"""Training throughput in tokens of real text: `KBVQATrainer` against `Trainer` with peft at their defaults.

python benchmarks/training_speed.py BUILT_DATASET --model HuggingFaceTB/SmolLM2-1.7B-Instruct --rows 64

Every system gets the same rows in the same batches, the most frequent answer as the target, and the same learning rate
and schedule. `Trainer` runs in bfloat16, or in float32 where the hardware would emulate that. The rates exclude
padding and the first step; "Total s" includes that step and any quantization. The held-out loss is transformers' own,
on the unquantized model.
"""

import argparse
import gc
import tempfile
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from kbvqa_hf import KBVQATrainer
from kbvqa_hf.experiments.train import prepare
from kbvqa_hf.modeling.training.encoding import TokenizedDataset
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.splits import read_splits
from kbvqa_hf.modeling.training.trainer import training_arguments
from kbvqa_hf.utils.devices import resolve_device, resolve_dtype
from kbvqa_hf.utils.text_tables import format_table

STOCK_DTYPE = "bfloat16" if resolve_dtype(resolve_device()) == torch.bfloat16 else "float32"
COMMON_ARGUMENTS = {
    "train_sampling_strategy": "sequential",  # The rows are already shuffled.
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "report_to": "none",
}


class TimerCallback(TrainerCallback):
    def __init__(self):
        self.wall_times, self.cpu_times = [], []

    def on_step_end(self, *args, **kwargs):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.wall_times.append(time.perf_counter())
        self.cpu_times.append(time.process_time())


def convert_example(example):
    answer_ids = list(example.completions[0].token_ids)
    return {"input_ids": [*example.prompt_ids, *answer_ids], "labels": [-100] * len(example.prompt_ids) + answer_ids}


def create_stock_trainer(prepared, examples, directory):
    recipe, tokenizer = prepared.recipe, prepared.processor.tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    args = TrainingArguments(
        directory,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup,
        num_train_epochs=1,
        seed=recipe.seed,
        bf16=STOCK_DTYPE == "bfloat16",
        use_cpu=prepared.use_cpu,
        **COMMON_ARGUMENTS,
    )
    model = AutoModelForCausalLM.from_pretrained(recipe.model, dtype=STOCK_DTYPE)
    set_seed(recipe.seed)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    return Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), list(map(convert_example, examples)))


def create_kbvqa_trainer(prepared, examples, directory, peft_config=None):
    return KBVQATrainer(
        args=training_arguments(prepared.recipe, directory, **COMMON_ARGUMENTS),
        train_dataset=TokenizedDataset(examples),
        processing_class=prepared.processor,
        recipe=prepared.recipe,
        peft_config=peft_config,
    )


SYSTEMS = {
    "Trainer, peft's default adapter": create_stock_trainer,
    "KBVQATrainer, the same adapter": lambda *args: create_kbvqa_trainer(*args, LoraConfig(task_type="CAUSAL_LM")),
    "KBVQATrainer, its default adapter": create_kbvqa_trainer,
}


@torch.no_grad()
def compute_held_out_loss(model, examples):
    model.eval()
    total = 0
    for example in examples:
        inputs = {name: torch.tensor([ids], device=model.device) for name, ids in convert_example(example).items()}
        total += model(**inputs).loss.item() * example.loss_weight
    return total / sum(example.loss_weight for example in examples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="BUILT_DATASET", help="any split serves, since no adapter is saved")
    parser.add_argument("--model", default=Recipe().model)
    parser.add_argument("--rows", type=int, default=64, help="the number of rows to train on")
    parser.add_argument("--held-out", type=int, default=16, help="the number of rows for the held-out loss")
    args = parser.parse_args()
    recipe = Recipe(
        args.model, target="most_frequent", held_out=0, photo_rows=args.rows + args.held_out, decontaminate=False
    )
    prepared = prepare(recipe, [[row for split in read_splits(args.data) for row in split.rows]])
    eval_examples, examples = (
        prepared.train_dataset.examples[: args.held_out],
        prepared.train_dataset.examples[args.held_out :],
    )
    if len(examples) <= recipe.batch_size or not eval_examples:
        parser.error(f"The benchmark needs more than {recipe.batch_size} training rows, and at least one held out.")
    token_count = sum(example.length for example in examples[recipe.batch_size :])
    print(f"{len(examples)} rows, {token_count:,} timed tokens, {torch.get_num_threads()} threads. {prepared.plan}")
    table = [["System", "Tokens/s", "Ratio", "Tokens/CPU s", "Total s", "First loss", "Mean loss", "Held-out loss"]]
    rates = []
    for name, create_trainer in SYSTEMS.items():
        with tempfile.TemporaryDirectory() as directory:
            trainer, timer = create_trainer(prepared, examples, directory), TimerCallback()
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(timer)
            start_time = time.perf_counter()
            mean_loss = trainer.train().training_loss
        rate, cpu_rate = (token_count / (times[-1] - times[0]) for times in (timer.wall_times, timer.cpu_times))
        rates.append(rate)
        losses = trainer.state.log_history[0]["loss"], mean_loss, compute_held_out_loss(trainer.model, eval_examples)
        timings = [
            f"{rate:.1f}",
            f"{rate / rates[0]:.2f}",
            f"{cpu_rate:.1f}",
            f"{timer.wall_times[-1] - start_time:.0f}",
        ]
        table.append([name, *timings, *(f"{loss:.3f}" for loss in losses)])
        del trainer
        gc.collect()
    print(format_table(table))


if __name__ == "__main__":
    main()
