"""The methods of `KBVQATrainer` that save and upload its checkpoint."""

import json
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard
from peft import PeftConfig
from transformers import Trainer

from kbvqa_hf import __version__
from kbvqa_hf.modeling.saving import save_checkpoint
from kbvqa_hf.modeling.training import adapter, arguments, card, outputs
from kbvqa_hf.modeling.training.encoding import TokenizedDataset
from kbvqa_hf.modeling.training.memory import MemoryPlan
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.utils.files import compute_digest, compute_file_digest, guard_overwrite, stage_files, write_atomic
from kbvqa_hf.utils.hub import is_local_model, push_files

RESUMABLE_KEYS = ("memory_gb", "tokens_per_pass", "processor")
"""The recipe's keys that may change when a run resumes. The processor is compared by the tokens that it produces."""


class TrainerOutputMixin(Trainer):
    """Replaces `Trainer`'s outputs with a checkpoint for `pipeline("kb-vqa")`, its model card and its record."""

    recipe: Recipe
    peft_config: PeftConfig | None
    """The user's own adapter config, if there is one."""
    tokenized_dataset: TokenizedDataset
    plan: MemoryPlan
    dtype: torch.dtype
    """The dtype of the activations."""
    overwrite: bool
    _saved_digests: dict[Path, str]
    """The digest of the checkpoint that this trainer last saved in each directory."""

    def save_model(
        self,
        output_dir: str | Path | None = None,
        _internal_call: bool = False,
        *,
        overwrite: bool = False,
        plots: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write the adapter, the processor, the model card and `training.json`, for `pipeline("kb-vqa")`.

        Args:
            output_dir: The checkpoint's directory. By default, `args.output_dir`.
            overwrite: Whether to replace files other than those that this trainer saved.
            plots: SVG images for the card, by file name.

        Raises:
            OverwriteError: If the directory holds another checkpoint, or one that was edited after it was saved.
        """
        directory = Path(output_dir or self.args.output_dir).expanduser()
        if self.args.should_save and _internal_call:  # An intermediate checkpoint, to resume from.
            save_checkpoint(self.model, self.processing_class, directory, dtype=torch.float32, overwrite=True)
        elif self.args.should_save:
            self._save_final_checkpoint(directory, overwrite, plots or {})
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def create_model_card(self, **metadata: Any) -> None:
        """Save the checkpoint to `args.output_dir`, with `metadata` as fields of its card's header."""
        if self.args.should_save:
            self._save_final_checkpoint(Path(self.args.output_dir), False, {}, **metadata)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **metadata: Any,
    ) -> str | Future[str] | None:
        """Upload the checkpoint and its model card to `args.hub_model_id`. No other file of `args.output_dir` is sent.

        Args:
            commit_message: The commit's summary.
            blocking: Whether to wait for the upload.
            token: A token with write access. By default, `args.hub_token` or the saved one.
            revision: The branch. By default, `args.hub_revision`.
            private: Whether a new repository is private. By default, `args.hub_private_repo`.
            **metadata: Fields of the card's header, such as `license` or `tags`.

        Returns:
            The commit's URL, or its future without `blocking`. None in a process other than the first.

        Raises:
            ValueError: If the base model or a vision model is a local path.
        """
        outputs.reject_local_models(self.processing_class.to_dict())
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        with TemporaryDirectory() as staging_directory:  # A snapshot, since training may continue during the upload.
            self._write_checkpoint(Path(staging_directory), {}, **metadata)
            files = {path.name: path.read_bytes() for path in Path(staging_directory).iterdir()}
        upload = partial(
            push_files,
            partial(outputs.write_files, files=files),
            self.hub_model_id,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            commit_message=commit_message,
            delete_patterns=outputs.CHECKPOINT_PATTERNS,
        )
        return upload() if blocking else HfApi().run_as_future(upload)

    def create_record(self) -> card.TrainingRecord:
        """Return the contents of `training.json`. It has no local path."""
        history, dataset = self.state.log_history, self.tokenized_dataset
        eval_history = history if isinstance(self.eval_dataset, list) else []
        precision = "int8" if self.plan.int8 else str(self.dtype).removeprefix("torch.")
        if self.args.fp16 or self.args.bf16:
            precision = "float16" if self.args.fp16 else "bfloat16"
        return {
            "written_by": f"kbvqa-hf {__version__}",
            "recipe": card.remove_local_paths(self._get_effective_recipe()),
            "base_revision": self.model.active_peft_config.revision,
            "data": dataset.sources,
            "rows": card.count_rows_by_kind(dataset.examples),
            "held_out": len(self.eval_dataset) if isinstance(self.eval_dataset, list) else 0,
            "dropped": dict(dataset.dropped),
            "trainable": self.model.get_nb_trainable_parameters()[0],
            "hardware": card.describe_hardware(self.args.device, self.args.world_size),
            "precision": f"{precision} over {self.recipe.bits}-bit weights" if self.recipe.bits else precision,
            "steps": self.state.global_step,
            "tokens": sum(entry.get("tokens", 0) for entry in history),
            "seconds": round(sum(entry.get("seconds", 0) for entry in history), 2),
            "loss": card.get_logged_values(history, "loss"),
            "held_out_loss": card.get_logged_values(eval_history, "eval_loss"),
            "held_out_vqa_score": card.get_logged_values(eval_history, "eval_vqa_score"),
        }

    def describe_run(self) -> dict[str, Any]:
        """Return everything that determines the intermediate checkpoints, as JSON values."""
        run = {key: value for key, value in self._get_effective_recipe().items() if key not in RESUMABLE_KEYS}
        run |= {"rows": compute_digest([self.train_dataset, self.eval_dataset]), "processes": self.args.world_size}
        return json.loads(json.dumps(run, default=str))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Replace the stock upload, which sends all of `args.output_dir` and a pickle of `args` with local paths."""
        strategy = self.args.hub_strategy
        if strategy != "end":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")
        if strategy in ("checkpoint", "all_checkpoints") and self.is_world_process_zero():
            HfApi(token=self.args.hub_token).upload_folder(
                repo_id=self.hub_model_id,
                folder_path=checkpoint_folder,
                path_in_repo="last-checkpoint" if strategy == "checkpoint" else Path(checkpoint_folder).name,
                revision=self.args.hub_revision,
            )

    def _save_final_checkpoint(
        self, directory: Path, overwrite: bool, plots: Mapping[str, bytes], **metadata: Any
    ) -> None:
        old_files = outputs.find_checkpoint_files(directory)
        is_own_checkpoint = self._saved_digests.get(directory.resolve()) == compute_file_digest(old_files)
        outputs.guard_checkpoint_directory(directory, overwrite or self.overwrite or is_own_checkpoint)
        with stage_files(directory, commit_last="adapter_config.json") as staging_directory:
            self._write_checkpoint(staging_directory, plots, **metadata)
            stale_files = [path for path in old_files if not (staging_directory / path.name).exists()]
        for path in stale_files:
            path.unlink()
        self._saved_digests[directory.resolve()] = compute_file_digest(outputs.find_checkpoint_files(directory))

    def _write_checkpoint(self, directory: Path, plots: Mapping[str, bytes], **metadata: Any) -> None:
        record = self.create_record()
        dtype = torch.bfloat16 if self.plan.int8 else self.dtype  # bfloat16 is finer than the int8 products.
        model_card = self._create_card(record, plots, **metadata)
        save_checkpoint(self.model, self.processing_class, directory, dtype=dtype, card=model_card)
        outputs.write_files(
            directory, {**plots, outputs.RECORD_FILE_NAME: f"{json.dumps(record, indent=2)}\n".encode()}
        )

    def _create_card(self, record: card.TrainingRecord, plots: Mapping[str, bytes], **metadata: Any) -> ModelCard:
        base_model = None if is_local_model(self.recipe.model) else self.recipe.model
        return card.create_card(record, plots, **{"base_model": base_model, **metadata})

    def _get_effective_recipe(self) -> dict[str, Any]:
        """Return the recipe's values, with those that `args` and the user's own adapter replace."""
        lora_values = adapter.get_lora_values(self.model.active_peft_config) if self.peft_config else {}
        return self.recipe.to_dict() | arguments.get_argument_values(self.args) | lora_values

    def _guard_intermediate_checkpoints(self, is_resumed: bool) -> None:
        """Raise if training would replace or rotate out another run's checkpoints, and record this run's identity."""
        if self.args.save_strategy != "no":
            directory, run = Path(self.args.output_dir), self.describe_run()
            is_continuation = is_resumed or self.state.global_step > 0
            guard_overwrite(directory, outputs.describe_other_run(directory, run), self.overwrite or is_continuation)
            if self.args.should_save:
                write_atomic(directory / outputs.RUN_FILE_NAME, json.dumps(run).encode())
