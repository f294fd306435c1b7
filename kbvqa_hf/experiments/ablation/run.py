"""Running an ablation: build the contexts, then answer under each variant with each reader loaded once."""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from PIL import Image

from kbvqa_hf import __version__
from kbvqa_hf.data.prediction_files import find_prediction_losses, read_answered_keys, read_record
from kbvqa_hf.data.questions import Question, Questions
from kbvqa_hf.data.row_keys import RowKey
from kbvqa_hf.data.sources import resolve_built_dataset
from kbvqa_hf.evaluation.scoring import score_predictions
from kbvqa_hf.experiments.ablation.builds import plan_builds, run_build
from kbvqa_hf.experiments.ablation.config import Ablation, Comparison, QuestionSource, Variant, locate_errors
from kbvqa_hf.experiments.ablation.directory import AblationDirectory
from kbvqa_hf.experiments.ablation.results import (
    ResultTable,
    VariantResult,
    compare_variants,
    guard_table,
    write_table,
)
from kbvqa_hf.experiments.ablation.variants import ReaderConfig, ResolvedVariant, resolve_variant
from kbvqa_hf.experiments.predict import predict
from kbvqa_hf.pipelines.components import (
    create_example_selector,
    create_retriever,
    get_selector_arguments,
    load_example_rows,
)
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.distributed import get_rank_and_world_size
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.imports import import_optional

if TYPE_CHECKING:
    import torch

    from kbvqa_hf.retrieval.few_shot import ExampleSelector


def ablate(
    ablation: Ablation,
    directory: AblationDirectory,
    load_reader: Callable[[ReaderConfig], KBVQAPipeline],
    tables: Collection[str] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> Iterator[ResultTable]:
    """Run an ablation, and yield each table once it is written.

    Args:
        ablation: The result of `read_ablation`.
        directory: The output directory. What it already holds is reused.
        load_reader: Returns a pipeline with the given reader.
        tables: The names of the tables to run. By default, all of them.
        device: The device of the vision models.
        dtype: Their precision.

    Raises:
        OverwriteError: If an existing table would lose questions, rows or edits, and `directory.overwrite` is False.
        ValueError: If a variant or a source is invalid. No model has loaded by then.
    """
    import_optional("matplotlib", "plots")
    if get_rank_and_world_size()[1] > 1:
        raise ValueError("An ablation runs in one process. Launch `kbvqa build` on several, and ablate its output.")
    directory.validate()
    comparisons = _select_comparisons(ablation, tables)
    resolved: dict[Variant, list[ResolvedVariant]] = {}
    for comparison in ablation.comparisons:
        for variant in comparison.variants:
            with locate_errors(f"{ablation.path}: table {comparison.name}, row {variant.name}"):
                resolved[variant] = [resolve_variant(variant, source) for source in ablation.sources]
    for comparison in comparisons:
        if not directory.overwrite and any(directory.path.glob(f"{comparison.name}.*")):
            guard_table(comparison, directory.path, _get_row_keys(ablation), overwrite=False)

    rows = [(comparison, variant) for comparison in comparisons for variant in comparison.variants]
    runner = VariantRunner(ablation, directory, {"device": device, "dtype": dtype})
    runner.build_contexts(
        [item for items in resolved.values() for item in items],
        [item for _, variant in rows for item in resolved[variant]],
    )
    results: dict[Variant, list[VariantResult]] = {}
    for reader in dict.fromkeys(resolved[variant][0].reader for _, variant in rows):
        vqa = load_reader(reader)
        if not reader.url:  # The first question compiles the reader, which must not count toward a variant's time.
            row = Context("What is this?").to_row() | {"image": Image.new("RGB", (64, 64))}
            vqa(row, effort="low")
        for comparison, variant in rows:
            if resolved[variant][0].reader != reader:
                continue
            directory.log(f"Variant {len(results) + 1} of {len(rows)}: {comparison.name}, {variant.name}")
            results[variant] = [runner.evaluate_variant(vqa, item) for item in resolved[variant]]
            if results.keys() >= set(comparison.variants):
                table = compare_variants(comparison, results)
                write_table(table, directory.path, directory.overwrite)
                yield table
        del vqa
        gc.collect()  # Two readers may not fit in memory.


@dataclass
class VariantRunner:
    ablation: Ablation
    directory: AblationDirectory
    device_kwargs: dict[str, Any]
    _built_sources: dict[ResolvedVariant, QuestionSource] = field(default_factory=dict, init=False)
    _indexes: dict[object, Any] = field(default_factory=dict, init=False)
    """Retrievers and example selectors, which all variants that use them share."""

    def build_contexts(self, all_variants: Sequence[ResolvedVariant], variants: Sequence[ResolvedVariant]) -> None:
        """Make the builds that `variants` read. The plan covers `all_variants`, so a table run alone is the same."""
        embeds_images = any(variant.uses_images for variant in all_variants)
        plan = plan_builds(_include_examples(all_variants))
        variants = _include_examples(variants)
        sources = {plan[variant]: plan[variant].source for variant in variants}
        pending_builds = {build: build.open_questions() for build in sources if not build.is_prebuilt}
        for source in (*self.ablation.sources, *(build.source for build in pending_builds)):
            _validate_answers(source.questions)
        for variant in variants:
            if variant.requires_images:
                variant.source.questions.with_images()  # A text-only dataset fails now.
        self.directory.create()
        for position, (build, questions) in enumerate(pending_builds.items(), 1):
            self.directory.log(f"Build {position} of {len(pending_builds)}: {questions.name}")
            sources[build] = run_build(build, questions, self.directory, embeds_images, self.device_kwargs)
            gc.collect()
        self._built_sources = {variant: sources[plan[variant]] for variant in variants}

    def evaluate_variant(self, base_pipeline: KBVQAPipeline, variant: ResolvedVariant) -> VariantResult:
        """Predict and score. An earlier run's predictions for the same models, settings and rows are reused."""
        device = base_pipeline.device
        vqa = base_pipeline.replace(
            processor=KBVQAProcessor(**self.device_kwargs, **variant.overrides),
            knowledge=self._get_index(variant.knowledge, partial(create_retriever, variant.knowledge)),
            examples=self._get_example_selector(variant, device),
            **variant.options,
        )
        directory, source = self.directory, self._built_sources[variant]
        questions = source.questions
        dataset = resolve_built_dataset(source.name)
        rows_digest = dataset.open_split(questions.split).digest
        multiple_choice = self.ablation.multiple_choice
        key = compute_digest(
            [__version__, vqa.provenance(), rows_digest, questions.digest, multiple_choice, directory.batch_size]
        )
        path = directory.path / "predictions" / f"{variant.source.path.stem}-{key[:12]}.jsonl"
        questions = questions if multiple_choice else _remove_choices(questions)
        record = read_record(path) or {}
        is_complete = path.exists() and "row_keys" in record and not record["errors"]
        if not is_complete or find_prediction_losses(path, questions):
            directory.run_timed(path, partial(predict, vqa, questions, path, overwrite=directory.overwrite))
            record = read_record(path) or {}
        result = score_predictions(path, dataset.directory, self.ablation.protocol, split=questions.split, subset=True)
        return VariantResult(
            variant.source,
            source.name,
            directory.get_relative_name(path),
            result.scores,
            directory.get_seconds_per_row(path),
            len(record["errors"]),
            read_answered_keys(path),
            result.protocol,
        )

    def _get_example_selector(self, variant: ResolvedVariant, device: torch.device) -> ExampleSelector | None:
        if not variant.examples:
            return None
        source, settings = self._built_sources[variant.examples], variant.settings

        def create_selector() -> ExampleSelector | None:
            dataset = resolve_built_dataset(source.name)
            dataset.open_split("train", variant.selects_examples_by_image)  # Downloads it, if it is on the Hub.
            rows = load_example_rows(dataset.directory, variant.selects_examples_by_image)
            return create_example_selector(
                list(islice(rows, source.limit)) if source.limit else rows, settings, device
            )

        return self._get_index((source, *get_selector_arguments(settings).values()), create_selector)

    def _get_index[T](self, key: object, create: Callable[[], T]) -> T:
        if key not in self._indexes:
            self._indexes[key] = create()
        return self._indexes[key]


def _select_comparisons(ablation: Ablation, names: Collection[str]) -> list[Comparison]:
    known_names = [comparison.name for comparison in ablation.comparisons]
    if unknown_names := set(names) - set(known_names):
        raise ValueError(f"{ablation.path} has no table {min(unknown_names)!r}. It has {', '.join(known_names)}.")
    return [comparison for comparison in ablation.comparisons if not names or comparison.name in names]


def _get_row_keys(ablation: Ablation) -> list[RowKey]:
    keys = [key for source in ablation.sources for key in source.questions.row_keys]
    return keys if ablation.multiple_choice else [key._replace(choices="") for key in keys]


def _validate_answers(questions: Questions) -> None:
    rows = (question.values for question in questions)
    if not any(row.get("answers") or row.get("correct_choice_idx") is not None for row in rows):
        raise ValueError(f"{questions.name} has no answers. Add an `answers` column, or pass another `split=`.")


def _include_examples(variants: Sequence[ResolvedVariant]) -> list[ResolvedVariant]:
    return [*variants, *(variant.examples for variant in variants if variant.examples)]


def _remove_choices(questions: Questions) -> Questions:
    def read() -> Iterator[Question]:
        for question in questions:
            yield replace(question, values={name: cell for name, cell in question.values.items() if name != "choices"})

    def open_with_images() -> Questions:
        return _remove_choices(questions.with_images())

    return replace(questions, read=read, open_with_images=questions.open_with_images and open_with_images)
