"""The fewest built datasets that hold every context that the variants read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kbvqa_hf.configuration import VisionConfig
from kbvqa_hf.data.batch_runner import RunSummary
from kbvqa_hf.data.build import build_splits
from kbvqa_hf.data.questions import Questions
from kbvqa_hf.experiments.ablation.config import QuestionSource
from kbvqa_hf.experiments.ablation.directory import AblationDirectory
from kbvqa_hf.experiments.ablation.variants import COUNT_SETTINGS, ResolvedVariant, get_built_config
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.utils.files import OverwriteError, compute_digest


@dataclass(frozen=True)
class Build:
    source: QuestionSource
    config: VisionConfig

    @property
    def is_prebuilt(self) -> bool:
        """Whether `source` is already this build."""
        return get_built_config(self.source) == self.config

    def open_questions(self) -> Questions:
        """Return the questions of `source` with their images."""
        questions = self.source.questions
        try:
            return questions.with_images()
        except ValueError as error:
            if not (built_config := get_built_config(self.source)):
                raise
            changes = [
                f"{name} = {value!r}" for name, value in asdict(self.config).items() - asdict(built_config).items()
            ]
            raise ValueError(f"For {', '.join(sorted(changes))}, the dataset must be rebuilt. {error}") from error


def plan_builds(variants: Iterable[ResolvedVariant]) -> dict[ResolvedVariant, Build]:
    """Assign a build to each variant. The most demanding come first, so that the others can share their builds."""

    def measure_requirements(variant: ResolvedVariant) -> list[int]:
        settings = variant.get_required_settings()
        return [len(settings), *(settings.get(name, 0) for name in COUNT_SETTINGS)]

    plan: dict[ResolvedVariant, Build] = {}
    for variant in sorted(variants, key=measure_requirements, reverse=True):
        builds = [build for build in plan.values() if build.source == variant.source]
        if built_config := get_built_config(variant.source):
            builds.insert(0, Build(variant.source, built_config))
        new_build = Build(variant.source, variant.get_build_config())
        plan[variant] = next((build for build in builds if not variant.find_unmet_settings(build.config)), new_build)
    return plan


def run_build(
    build: Build,
    questions: Questions,
    directory: AblationDirectory,
    embeds_images: bool,
    device_kwargs: dict[str, Any],
) -> QuestionSource:
    """Extract the contexts that no earlier run has, and return the built dataset. No earlier build loses a row."""
    source = build.source
    processor = KBVQAProcessor(**device_kwargs, **asdict(build.config))
    # The key omits `limit`, so that a run on more questions extends the build of a trial.
    key = compute_digest([source.path, source.source, questions.split, processor.provenance()])
    shared_path = directory.path / "builds" / f"{Path(questions.name).stem}-{key[:12]}"

    def write_build(path: Path, **options: Any) -> RunSummary:
        (summary,) = build_splits(processor, [questions], path, with_images=embeds_images, **options).values()
        return summary

    path = shared_path
    try:
        directory.run_timed(path, partial(write_build, path, overwrite=False))
    except OverwriteError:
        digest = compute_digest([questions.digest, questions.row_keys, embeds_images])
        path = shared_path.with_name(f"{shared_path.name}-{digest[:12]}")
        directory.run_timed(path, partial(write_build, path, overwrite=directory.overwrite, reuse_from=shared_path))
    return QuestionSource(str(path), limit=source.limit)
