"""`KBVQATrainer`: transformers' `Trainer`, over packed micro-batches."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from typing import Any

import torch
from datasets import DatasetDict
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProgressCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_callback import PrinterCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from kbvqa_hf.metrics.protocols import compute_vqa_scores
from kbvqa_hf.modeling.training import adapter, arguments, base_model, int8, outputs, packing, splits
from kbvqa_hf.modeling.training.arguments import training_arguments
from kbvqa_hf.modeling.training.callbacks import LossProgressCallback, ThroughputCallback
from kbvqa_hf.modeling.training.decontamination import collect_image_keys, find_evaluation_images, read_official_splits
from kbvqa_hf.modeling.training.encoding import (
    TokenizedDataset,
    TokenizedExample,
    get_end_token_id,
    tokenize_example,
    tokenize_examples,
)
from kbvqa_hf.modeling.training.examples import Row, create_example
from kbvqa_hf.modeling.training.generation import generate_answers
from kbvqa_hf.modeling.training.memory import plan_memory
from kbvqa_hf.modeling.training.mixture import MIXTURE_KEYS, exclude_images
from kbvqa_hf.modeling.training.output_mixin import TrainerOutputMixin
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.splits import TrainingData
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.runtime.backends import select_backend
from kbvqa_hf.runtime.packed import TorchPackedBackend
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.distributed import all_gather_json
from kbvqa_hf.utils.hub import HubOptions, get_revision, is_local_model

logger = logging.getLogger(__name__)

UNSUPPORTED_ARGUMENTS = ("data_collator", "model_init", "compute_loss_func", "preprocess_logits_for_metrics")
CALIBRATION_EXAMPLE_COUNT = 8
CALIBRATION_TOKEN_COUNT = 512


class KBVQATrainer(TrainerOutputMixin):
    """Fine-tunes a causal language model with LoRA or QLoRA to answer from a built dataset's captions and objects.

    Args:
        model: A Hub id, a directory, a loaded model or a peft model. By default, `recipe.model`.
        args: The batch size, optimizer and schedule. By default, `training_arguments(recipe)`.
        train_dataset: A built dataset: a `Dataset`, its rows, a directory, a Hub id or a `DatasetDict`. Of several
            splits, "train" is trained on, without any image of the others.
        eval_dataset: The same, or a dict of them by name. Of several splits, "validation" is used. Its images are
            excluded from training.
        processing_class: A `KBVQAProcessor`, or the model's tokenizer. By default, the recipe's processor.
        recipe: A `Recipe`, or the path of one. Its keys that sample rows apply only to `kbvqa train`.
        peft_config: The adapter, in place of the recipe's LoRA keys.
        source: The directory of the benchmarks' official files, whose evaluation images are excluded from training.
            For A-OKVQA's rows, OK-VQA's annotations are otherwise downloaded.
        overwrite: Whether `train` and `save_model` may replace the output of another run.
        **kwargs: `compute_metrics`, `callbacks` and `optimizers` as for `Trainer`, and the Hub options `token`,
            `cache_dir`, `local_files_only` and `revisions`. `compute_metrics` receives the generated answers as
            `predictions` and the lists of references as `label_ids`.

    Raises:
        ValueError: If `recipe` conflicts with `args`, `peft_config` or `model`, or no row can be trained on.
        ConnectionError: If OK-VQA's validation images must be excluded and cannot be determined.
        MemoryError: If the run cannot fit in memory.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel | None = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: TrainingData | TokenizedDataset,
        eval_dataset: TrainingData | TokenizedDataset | None = None,
        processing_class: KBVQAProcessor | PreTrainedTokenizerBase | None = None,
        recipe: Recipe | str | Path | None = None,
        peft_config: PeftConfig | None = None,
        source: str | Path | None = None,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> None:
        for name in UNSUPPORTED_ARGUMENTS:
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"KBVQATrainer packs its own batches and computes its own loss. Remove `{name}=`.")
        self.hub_options, self.overwrite = HubOptions.pop_from(kwargs), overwrite
        recipe = Recipe.from_file(recipe) if isinstance(recipe, str | Path) else recipe or Recipe()
        recipe = base_model.apply_model(recipe, model)
        if args is None:
            args = training_arguments(recipe, **(arguments.get_evaluation_arguments(recipe) if eval_dataset else {}))
        self.recipe = arguments.reconcile_arguments(recipe, args)
        self.peft_config = adapter.resolve_peft_config(model, peft_config, recipe)
        config = getattr(model, "config", None) or base_model.load_base_config(recipe.model, self.hub_options)

        data_splits = [] if isinstance(train_dataset, TokenizedDataset) else splits.read_splits(train_dataset)
        vision_settings = splits.get_vision_settings(data_splits[0]) if data_splits else {}
        self.processing_class = base_model.create_training_processor(
            recipe, config, processing_class, vision_settings, self.hub_options
        )
        named_data: dict[Any, Any] = eval_dataset if type(eval_dataset) is dict else {None: eval_dataset}
        eval_rows = {name: self._read_evaluation_data(data) for name, data in named_data.items() if data}
        if not isinstance(train_dataset, TokenizedDataset):
            train_dataset = self._tokenize_train_splits(data_splits, list(eval_rows.values()), source)
        self.tokenized_dataset = train_dataset
        eval_examples = {name: self._tokenize_evaluation_data(rows) for name, rows in eval_rows.items()}
        if args.push_to_hub:
            outputs.reject_local_models(self.processing_class.to_dict())

        model = self._create_model(model, config, args)
        arguments.enable_gradient_scaler(args, self.dtype)
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel cannot split a packed sequence.
        args.activation_checkpointing = args.activation_checkpointing or self.plan.activation_checkpointing
        if self.recipe.marker_steps is not None:
            args.ddp_find_unused_parameters = True
        super().__init__(
            model,
            args,
            data_collator=collate_examples,
            train_dataset=train_dataset.examples,
            eval_dataset=eval_examples.get(None, eval_examples) or None,
            processing_class=self.processing_class,
            **kwargs,
        )
        self.loss_is_scaled_for_ga = True
        self.uses_packing = isinstance(select_backend(self.model.eval().get_base_model()), TorchPackedBackend)
        self._token_adapters, self._throughput = adapter.find_token_adapters(self.model), ThroughputCallback()
        self._saved_digests = {}
        self.add_callback(self._throughput)
        self.remove_callback(PrinterCallback)
        if self.pop_callback(ProgressCallback):
            self.add_callback(LossProgressCallback)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, as `Trainer.train` does.

        Raises:
            OverwriteError: If `args.output_dir` holds the intermediate checkpoints of a different run.
        """
        self._guard_intermediate_checkpoints(is_resumed=bool(resume_from_checkpoint))
        with ExitStack() as stack:
            stack.callback(adapter.set_tokens_frozen, self._token_adapters, False)
            if self.plan.int8:
                # Calibrated before a checkpoint loads, the products are the same in a resumed run.
                stack.enter_context(int8.use_int8_products(self.model))
                examples = self.train_dataset[:CALIBRATION_EXAMPLE_COUNT]
                with torch.no_grad():
                    self.create_micro_batches(examples, CALIBRATION_TOKEN_COUNT)[0].compute_loss(self.model.eval())
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], float]:
        batches = list(islice(epoch_iterator, num_batches))
        examples = [example for batch in batches for example in batch["examples"]]
        loss_weight, token_count = self._sum_over_processes(
            sum(example.loss_weight for example in examples), sum(example.token_count for example in examples)
        )
        self._throughput.token_count += round(token_count)
        return batches, loss_weight / self.args.world_size  # The processes' gradients are averaged.

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: float = 1) -> Tensor:
        """Accumulate the gradient of a batch over its micro-batches."""
        marker_steps = self.recipe.marker_steps
        adapter.set_tokens_frozen(
            self._token_adapters, marker_steps is not None and self.state.global_step >= marker_steps
        )
        losses, batches = [], self.create_micro_batches(inputs["examples"])
        with adapter.disable_input_casts(self.model):
            for batch in batches:
                sync_context = nullcontext() if batch is batches[-1] else self.accelerator.no_sync(model)
                with sync_context, packing.skip_unused_positions(self.model.get_base_model(), batch):
                    losses.append(super().training_step(model, {"micro_batch": batch}, num_items_in_batch))
        return torch.stack(losses).sum()

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: float = 1
    ) -> Tensor:
        with self._autocast():
            return inputs["micro_batch"].compute_loss(model, self.recipe.listwise_weight) / num_items_in_batch

    def create_micro_batches(
        self, examples: Sequence[TokenizedExample], tokens_per_pass: int = 0
    ) -> list[packing.MicroBatch]:
        model, tokens_per_pass = self.model.get_base_model(), tokens_per_pass or self.plan.tokens_per_pass
        if not self.uses_packing:
            return packing.pad_examples(examples, model, tokens_per_pass)
        return [packing.pack_examples(group, model) for group in packing.partition_examples(examples, tokens_per_pass)]

    def evaluate(self, eval_dataset: TrainingData | None = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Return `eval_loss`, `eval_vqa_score` and the results of `compute_metrics`, as `Trainer.evaluate` does."""
        if isinstance(eval_dataset, DatasetDict):
            eval_dataset = splits.read_evaluation_rows(eval_dataset)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: TrainingData | None = None) -> DataLoader:
        named_examples = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        if isinstance(eval_dataset, str) and eval_dataset in named_examples:
            examples = named_examples[eval_dataset]
        elif eval_dataset is None or eval_dataset is self.eval_dataset:
            examples = self.eval_dataset
        else:
            examples = self._tokenize_evaluation_data(self._read_evaluation_data(eval_dataset))
        return super().get_eval_dataloader(examples)

    def get_test_dataloader(self, test_dataset: TrainingData) -> DataLoader:
        """Keep every row, with or without answers, so that `predict` returns one answer for each."""
        prompt_builder = self.processing_class.prompt_builder
        options = prompt_builder, get_end_token_id(prompt_builder), self.recipe.target
        rows = splits.read_evaluation_rows(test_dataset)
        return super().get_test_dataloader([tokenize_example(create_example(row), *options) for row in rows])

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Return the loss per answer token, the greedy answers and their VQA score, with `compute_metrics`' results.

        Each process takes a slice of the examples, since the stock loop would average batches and repeat rows.
        """
        examples, rank, world_size = dataloader.dataset, self.args.process_index, self.args.world_size
        local_examples = examples[len(examples) * rank // world_size : len(examples) * (rank + 1) // world_size]
        loss_only = self.args.prediction_loss_only and metric_key_prefix.startswith("eval")
        loss, answers = 0.0, []
        self.model.eval()
        with ExitStack() as stack:
            stack.enter_context(adapter.disable_input_casts(self.model))
            stack.enter_context(self._autocast())
            stack.callback(adapter.set_tokens_frozen, self._token_adapters, False)
            adapter.set_tokens_frozen(self._token_adapters, True)
            for group in batched(local_examples, self.args.eval_batch_size, strict=False):
                for batch in self.create_micro_batches([example for example in group if example.references]):
                    loss += batch.compute_loss(self.model).item()
                if not loss_only:
                    answers += generate_answers(self.model, group, self.processing_class.prompt_builder)
        (loss,) = self._sum_over_processes(loss)
        answers = [answer for part in all_gather_json(answers) for answer in part]
        references = [list(example.references) for example in examples]
        metrics = {"loss": loss / sum(example.loss_weight for example in examples)} if any(references) else {}
        if metrics and not loss_only:
            labeled = [pair for pair in zip(answers, references, strict=True) if pair[1]]
            prediction = EvalPrediction(*map(list, zip(*labeled, strict=True)))
            metrics["vqa_score"] = sum(compute_vqa_scores(prediction.predictions, prediction.label_ids)) / len(labeled)
            if self.compute_metrics:
                options = {"compute_result": True} if self.args.batch_eval_metrics else {}
                metrics |= self.compute_metrics(prediction, **options)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(answers, references if any(references) else None, metrics, len(examples))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs |= self._throughput.pop_totals()
        super().log(logs, *args, **kwargs)

    def _create_model(self, model: Any, config: PreTrainedConfig, args: TrainingArguments) -> PeftModel:
        """Plan the memory, load the base model if necessary, and add the adapter and the markers' embeddings."""
        recipe, is_loaded = self.recipe, isinstance(model, nn.Module)
        has_markers, examples = self.processing_class.prompt_builder.markers, self.tokenized_dataset.examples
        device_config = DeviceConfig(args.device, arguments.resolve_training_dtype(recipe, args.device))
        planned_recipe = recipe
        if self.peft_config:  # An upper bound for the user's own adapter.
            planned_recipe = replace(recipe, rank=getattr(self.peft_config, "r", 1) or 1, modules=(), top_layers=0)
        self.plan = plan_memory(planned_recipe, config, device_config, examples, has_markers, is_loaded)
        if not is_loaded:
            dtype = base_model.get_stored_dtype(config) if self.plan.int8 else device_config.dtype
            model = base_model.load_base_model(recipe, DeviceConfig(args.device, dtype), self.hub_options)
        is_cpu_float16 = (args.device.type, model.dtype) == ("cpu", torch.float16)  # A CPU has no gradient scaler.
        if self.plan.int8 or is_cpu_float16:
            int8.upcast_to_float32(model)
        self.dtype = model.get_input_embeddings().weight.dtype
        if not isinstance(model, PeftModel):
            set_seed(args.seed)
            model = adapter.add_adapter(model, recipe, self.peft_config)
        if not is_loaded and not is_local_model(recipe.model):
            model.active_peft_config.revision = get_revision(recipe.model, **self.hub_options.get_kwargs(recipe.model))
        if has_markers:
            is_pretrained = base_model.has_pretrained_markers(recipe.model, self.hub_options)
            adapter.add_marker_embeddings(model, self.processing_class.tokenizer, initialize=not is_pretrained)
        adapter.prepare_for_training(model)
        return model

    def _tokenize_train_splits(
        self, data_splits: Sequence[splits.DataSplit], eval_data: Sequence[Any], source: str | Path | None
    ) -> TokenizedDataset:
        if keys := [key for key in MIXTURE_KEYS if self.recipe.is_specified(key) and getattr(self.recipe, key)]:
            logger.warning(
                f"KBVQATrainer trains on all of `train_dataset`. Only `kbvqa train` applies {', '.join(keys)}."
            )
        self.recipe = replace(self.recipe, **dict.fromkeys(MIXTURE_KEYS, 0))  # type: ignore[arg-type]
        train_splits = splits.get_train_splits(data_splits)
        rows = [row for split in train_splits for row in split.rows]
        image_keys = find_evaluation_images(self.recipe, rows, data_splits, read_official_splits(source))
        image_keys |= collect_image_keys(row for eval_rows in eval_data for row in eval_rows)
        clean_rows = exclude_images(rows, image_keys)
        dataset = tokenize_examples(
            map(create_example, clean_rows), self.processing_class.prompt_builder, self.recipe, True
        )
        dropped = dataset.dropped + Counter({"evaluation photo": len(rows) - len(clean_rows)})
        return report_dropped_rows(
            replace(dataset, dropped=dropped, sources=[split.describe() for split in train_splits])
        )

    @staticmethod
    def _read_evaluation_data(data: TrainingData | TokenizedDataset) -> list[Row] | TokenizedDataset:
        return data if isinstance(data, TokenizedDataset) else splits.read_evaluation_rows(data)

    def _tokenize_evaluation_data(self, data: list[Row] | TokenizedDataset) -> list[TokenizedExample]:
        if isinstance(data, TokenizedDataset):
            return data.examples
        dataset = tokenize_examples(map(create_example, data), self.processing_class.prompt_builder, self.recipe)
        return report_dropped_rows(dataset).examples

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.args.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _sum_over_processes(self, *values: float) -> list[float]:
        return self.accelerator.reduce(torch.tensor(values, dtype=torch.float32, device=self.args.device)).tolist()


def report_dropped_rows(dataset: TokenizedDataset) -> TokenizedDataset:
    """Log the dropped rows and return `dataset`, or raise a ValueError if no row remains."""
    dataset.require_examples()
    for reason, count in dataset.dropped.items():
        logger.warning(f"Rows dropped ({reason}): {count:,}.")
    return dataset


def collate_examples(examples: list[TokenizedExample]) -> dict[str, list[TokenizedExample]]:
    return {"examples": examples}
