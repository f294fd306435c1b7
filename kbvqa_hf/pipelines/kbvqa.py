"""`KBVQAPipeline`, the class behind `pipeline("kb-vqa")`."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from PIL import Image
from tqdm.auto import tqdm
from transformers import Pipeline, PreTrainedModel, ProcessorMixin
from transformers.pipelines import PIPELINE_REGISTRY

from kbvqa_hf.configuration import SETTING_NAMES, KBVQAConfig
from kbvqa_hf.modeling.loading import SHIPPED_BASE_CONFIG, SHIPPED_CHECKPOINT, LazyReader
from kbvqa_hf.modeling.model import ABSTENTION_EXPLANATION, KBVQAModel, ModelOutput, Request
from kbvqa_hf.modeling.readers import DecodingReader, LanguageModelReader, VLMReader
from kbvqa_hf.modeling.routing import AnswerRouter
from kbvqa_hf.modeling.saving import CARD_NAME, SHADOWING_FILE_NAMES, save_checkpoint
from kbvqa_hf.pipelines import batching
from kbvqa_hf.pipelines.components import (
    create_document_answerer,
    create_example_selector,
    create_image_text_scorer,
    get_selector_arguments,
    load_reader_weights,
    resolve_processor,
    resolve_reader,
)
from kbvqa_hf.pipelines.inputs import parse_inputs, parse_request
from kbvqa_hf.pipelines.options import OPTION_NAMES, Options
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.processing.prompts import PromptBuilder
from kbvqa_hf.schema import Citation
from kbvqa_hf.utils.devices import DeviceConfig, DeviceLike, DtypeLike
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.hub import HubOptions, find_optional_file, push_files
from kbvqa_hf.utils.validated_dataclass import reject_unknown_names

TASK = "kb-vqa"
DEFAULT_MODEL = str(SHIPPED_CHECKPOINT)
MAX_SHARD_SIZE = "50GB"
PARAMETERS_BY_STEP = (
    ("choices", "effort"),
    ("effort", "return_evidence", "explain", "require_citation"),
    ("top_k", "min_score", "return_evidence", "return_prompt_tokens"),
)
"""The options that `preprocess`, `_forward` and `postprocess` receive."""


class Answer(TypedDict):
    """One answer to a question."""

    answer: str | None
    """None is an abstention."""
    score: float | None
    """The estimated probability that the answer is correct. None if a hosted reader gives no probabilities."""
    citation: NotRequired[Citation | None]
    """With `knowledge=`, what supports the answer. None for an abstention and for the models' own knowledge."""
    explanation: NotRequired[str]
    prompt_tokens: NotRequired[int | None]
    evidence: NotRequired[dict[str, Any]]


class KBVQAPipeline(Pipeline):
    """Answers questions about images that require knowledge. `pipeline("kb-vqa", ...)` creates it.

    Args:
        model: The reader: a KB-VQA checkpoint, a causal language model, a vision-language model or a `HostedReader`.
        task: Always "kb-vqa".
        tokenizer: The tokenizer of a loaded reader.
        processor: A `KBVQAProcessor` or its directory. The settings that it specifies override the checkpoint's.
            With a loaded vision-language model, it may instead be that model's own processor.
        device: Where every model runs. By default, on the accelerator if there is one.
        dtype: Their precision. By default, the fastest on that device, which is int8 on a CPU.
        knowledge: Your documents: a directory, a file, a Dataset, a list of strings or rows, or a `DocumentRetriever`.
        examples: The source of few-shot examples: a built dataset's directory or Hub id, or the rows of one split.
        **kwargs: Any field of `Options` or of `KBVQAConfig`, and `revisions`, a map from model ids to revisions.

    Raises:
        ValueError: If a setting is unknown or invalid, or `model` is not a reader.
    """

    _load_processor = _load_image_processor = _load_video_processor = False
    _load_feature_extractor = _load_tokenizer = False
    _pipeline_calls_generate = False

    def __init__(
        self,
        model: Any,
        task: str = TASK,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        device: DeviceLike | DeviceConfig = None,
        dtype: DtypeLike = None,
        knowledge: Any = None,
        examples: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("torch_dtype", None)  # transformers has copied it to `dtype`.
        hub = HubOptions.pop_from(kwargs)
        if isinstance(model, LazyReader):
            model = replace(model, hub=(hub := model.hub.merge(hub)))
            device = model.device if device is None else device
            dtype = model.dtype if dtype in (None, "auto") else dtype
        settings = {name: kwargs.pop(name) for name in SETTING_NAMES & kwargs.keys()}
        if settings.get("shot_vectors"):
            settings.setdefault("shot_selection", "latent")
        self._sanitize_parameters(**kwargs)  # A mistyped name fails before any weights load.
        self.options = Options(**{name: kwargs[name] for name in OPTION_NAMES if name in kwargs})
        self._default_parameters, self._example_source = kwargs, examples
        # A processor object keeps its own device, unless one is named here.
        keeps_devices = (
            isinstance(processor, KBVQAProcessor)
            and isinstance(device, DeviceConfig | None)
            and dtype in (None, "auto")
        )
        self._device_config = device if isinstance(device, DeviceConfig) else DeviceConfig.resolve(device, dtype)
        if isinstance(processor, ProcessorMixin) and not isinstance(processor, KBVQAProcessor):
            tokenizer, processor = processor, None
        processor = resolve_processor(processor, hub)
        hub = processor.extractor.hub.merge(hub)
        spec = resolve_reader(model, tokenizer, processor, self._device_config, hub)
        processor = processor.replace(
            spec.tokenizer,
            None if keeps_devices else self._device_config,
            hub,
            spec.settings,
            spec.digest,
            **settings,
        )
        self._reader_spec = spec = load_reader_weights(spec, processor.settings, self._device_config)
        assert spec.reader is not None
        self.reader, self._hub = spec.reader, processor.extractor.hub
        if isinstance(self.reader, VLMReader) and examples is not None:
            raise ValueError("A vision-language `model=` takes no few-shot `examples=`. Pass it as `captioner=`.")
        has_readers_captioner = processor.settings.captioner == spec.settings.get("captioner")
        if isinstance(self.reader, VLMReader) and has_readers_captioner and not processor.extractor.loaded_captioner:
            processor = processor.replace(captioner=self.reader.vlm, calibration=processor.settings.calibration)
        prompt_builder = PromptBuilder(
            processor.settings, spec.tokenizer, getattr(self.reader, "context_length", None)
        )
        if spec.tokenizer is not None:
            processor.prompt_builder = prompt_builder
        scorer = create_image_text_scorer(processor.settings, processor.extractor)
        router = AnswerRouter(self.reader, prompt_builder, scorer)
        self.vqa_model = KBVQAModel(
            processor.extractor,
            router,
            create_document_answerer(knowledge, router, processor.extractor),
            create_example_selector(examples, processor.settings, self._device_config.device, self._hub),
        )
        super().__init__(self.vqa_model, spec.tokenizer, task=task, device=self.vqa_model.device, **kwargs)
        self.processor = processor
        del self.model  # From here on it is the reader's torch model, which may never need to load.

    @cached_property
    def model(self) -> PreTrainedModel | Any:
        """The reader's transformers or peft model, or the `HostedReader`."""
        return self.reader.model if isinstance(self.reader, LanguageModelReader | VLMReader) else self.reader

    @property
    def requires_images(self) -> bool:
        """Whether the rows of a built dataset need their images too."""
        return self.vqa_model.requires_images

    @property
    def uses_images(self) -> bool:
        """Whether those rows use their images if they have them, as they do with `knowledge=` and at high effort."""
        return self.vqa_model.uses_images(self.options.effort)

    @property
    def returns_scores(self) -> bool:
        """Whether the reader's answers have a score. A hosted reader may make one request to find out."""
        return self.reader.supports_scoring or self.reader.returns_logprobs

    def __call__(self, image: Any = None, question: Any = None, **kwargs: Any) -> Any:
        """Answer one or more questions.

        Args:
            image: An image, a dict with `image` and `question`, or a list, Dataset or iterator of either.
            question: A question, or a list of them.
            **kwargs: Any field of `Options`.

        Returns:
            For one question, a list of `Answer`s, best first. For a list, a list of such lists. For a Dataset or an
            iterator, an iterator of them.

        Raises:
            ValueError: If an input or an option is invalid. The message gives the input's index.
        """
        inputs = parse_inputs(kwargs.pop("inputs", image), question)
        overrides = {name: value for name, value in kwargs.items() if value is not None or name not in OPTION_NAMES}
        parameters = self._default_parameters | overrides
        preprocess_kwargs, forward_kwargs, postprocess_kwargs = self._sanitize_parameters(**parameters)
        options = Options(**{name: parameters[name] for name in OPTION_NAMES if name in parameters})
        skips_reader = options.effort == "low" and self.processor.settings.get_candidate_count()
        if options.require_citation and self.vqa_model.retriever is None:
            raise ValueError("`require_citation=True` needs documents to cite. Pass `knowledge=` too.")
        if options.min_score and not (skips_reader or options.require_citation or self.returns_scores):
            raise ValueError("This reader gives no probabilities, so `min_score=` cannot be applied. Omit it.")
        self.call_count += 1
        uses_images = self.vqa_model.uses_images(options.effort)

        def iter_requests() -> Iterator[Request]:
            for index, row in enumerate(inputs.rows):
                with prefix_errors("" if inputs.kind == "single" else f"Input {index}"):
                    request = self.preprocess(row, **preprocess_kwargs)
                    is_stream = inputs.kind == "stream"
                    request = batching.attach_image(request, uses_images) if is_stream else request
                yield request

        def iter_answers(requests: Iterator[Request]) -> Iterator[list[Answer]]:
            is_short = inputs.row_count is not None and inputs.row_count <= options.batch_size
            forward = partial(self.forward, **forward_kwargs)
            with tqdm(
                total=inputs.row_count, unit="question", delay=3, disable=is_short or not options.progress
            ) as bar:
                for outputs in batching.run_in_batches(requests, options.batch_size, forward):
                    bar.update(len(outputs))
                    yield from (self.postprocess(output, **postprocess_kwargs) for output in outputs)

        if inputs.kind == "stream":
            return iter_answers(iter_requests())
        requests = list(iter_requests())
        groups = batching.group_by_image(requests, uses_images)
        grouped_answers = iter_answers(batching.iter_with_images(requests, groups, uses_images))
        answers = dict(zip((index for indices in groups for index in indices), grouped_answers, strict=True))
        return answers[0] if inputs.kind == "single" else [answers[index] for index in range(len(requests))]

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        if misplaced := SETTING_NAMES & kwargs.keys():
            raise ValueError(
                f"A call has no option `{min(misplaced)}`. It is a setting: pass it to `pipeline` or `replace`."
            )
        reject_unknown_names(kwargs, [*OPTION_NAMES, *SETTING_NAMES], "option or setting")
        options = Options(**kwargs)
        return tuple(
            {name: getattr(options, name) for name in names if name in kwargs} for names in PARAMETERS_BY_STEP
        )

    def preprocess(self, row: Any, choices: Sequence[str] | bool | None = None, effort: str = "medium") -> Request:
        """Validate one row. Its image is decoded later, once for all the questions on it."""
        request = parse_request(row, choices)
        self.vqa_model.validate_request(request, effort)
        return request

    def _forward(
        self,
        requests: Sequence[Request],
        effort: str = "medium",
        return_evidence: bool = False,
        explain: bool = False,
        require_citation: bool = False,
    ) -> list[ModelOutput]:
        """Run the models on one batch."""
        return self.vqa_model(requests, effort, return_evidence, explain, require_citation)

    def postprocess(
        self,
        output: ModelOutput,
        top_k: int = 1,
        min_score: float | None = None,
        return_evidence: bool = False,
        return_prompt_tokens: bool = False,
    ) -> list[Answer]:
        """Return one question's answers, best first."""
        pairs = zip(output.answers.ranking, output.answers.scores, strict=True)
        ranked = [Answer(answer=candidate.answer, score=score) for candidate, score in pairs]
        answers = [answer for answer in ranked if (answer["score"] or 0) >= (min_score or 0)][:top_k]
        answers = answers or [Answer(answer=None, score=ranked[0]["score"] if ranked else None)]
        if output.explanation is not None:
            answers[0]["explanation"] = ABSTENTION_EXPLANATION if answers[0]["answer"] is None else output.explanation
        evidence = output.build_evidence() if return_evidence else None
        for answer in answers:
            if output.retrieval is not None:
                passage = output.answers.citation
                answer["citation"] = passage.to_citation() if passage and answer["answer"] is not None else None
            if return_prompt_tokens:
                answer["prompt_tokens"] = output.answers.count_prompt_tokens()
            if evidence:
                answer["evidence"] = copy.deepcopy(evidence)
        return answers

    def replace(self, **changes: Any) -> Self:
        """Return a pipeline with other settings, options, `processor`, `knowledge` or `examples`.

        It shares every model that stays the same.

        Raises:
            ValueError: If a change needs the reader to be loaded again.
        """
        if fixed_names := changes.keys() & {"model", "tokenizer", "device", "dtype", "reader_bits"}:
            raise ValueError(
                f"`replace` shares the loaded models, so another `{min(fixed_names)}` needs a new pipeline."
            )
        retriever, selector = self.vqa_model.retriever, self.vqa_model.example_selector
        arguments = {"processor": self.processor, "knowledge": retriever, **self._default_parameters, **changes}
        other = type(self)(self._reader_spec, device=self._device_config, **arguments)
        if "examples" not in changes and selector:
            source, settings = self._example_source, other.processor.settings
            if get_selector_arguments(settings) != get_selector_arguments(self.processor.settings):
                if isinstance(source, (str, os.PathLike)):  # It is opened again, since its images may now be needed.
                    selector = create_example_selector(source, settings, self.device, self._hub)
                else:
                    selector = selector.replace(**get_selector_arguments(settings))
            other.vqa_model.example_selector, other._example_source = selector, source
        return other

    def get_reference_image(self, item: Mapping[str, Any]) -> Image.Image | None:
        """Return the first reference image of a cited or matched entity.

        Args:
            item: An answer's `citation`, or an item of its `evidence["entities"]` or `evidence["passages"]`.

        Returns:
            The image, or None if the entity has no readable one or is not in this pipeline's documents.
        """
        retriever = self.vqa_model.retriever
        return retriever.get_reference_image(item) if retriever else None

    def clear_cache(self) -> None:
        """Drop the cached results for images, so that later answers do not depend on earlier batches."""
        self.processor.clear_cache()

    def get_calibration(self) -> dict[str, tuple[float, ...]]:
        """Return the coefficients of `score` that are in use, by route."""
        return dict(self.vqa_model.router.coefficients)

    def provenance(self) -> dict[str, Any]:
        """Return all that determines the answers, as JSON values."""
        answerer, selector = self.vqa_model.document_answerer, self.vqa_model.example_selector
        return {
            **self.processor.provenance(),
            "settings": asdict(self.processor.settings),
            "reader": self.reader.provenance(),
            "effort": self.options.effort,
            "min_score": self.options.min_score,
            "knowledge": answerer and answerer.provenance(),
            "examples": selector and selector.provenance(),
            **({"explain": True} if self.options.explain else {}),
            **({"require_citation": True} if self.options.require_citation else {}),
        }

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        max_shard_size: int | str = MAX_SHARD_SIZE,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the reader or its adapter, the settings, the tokenizer and a card.

        Options, `knowledge` and `examples` are not saved.

        Args:
            save_directory: The directory, which is created if necessary.
            overwrite: Replace another model or other settings that the directory holds.
            max_shard_size: The maximum size of a full model's files.
            push_to_hub: Also push, to the repository `repo_id` or else one with the directory's name.
            **kwargs: The arguments of `push_to_hub`.

        Raises:
            FileExistsError: If the directory holds another model or other settings, and `overwrite` is False.
            ValueError: If the reader is hosted or a vision-language model.
        """
        if not isinstance(self.reader, LanguageModelReader):
            raise ValueError(
                "A hosted or vision-language reader has no weights to save here. Save the settings with "
                "`vqa.processor.save_pretrained`, and pass the same `model` with that `processor`."
            )
        options: dict[str, Any] = {"card": self._read_card(), "max_shard_size": max_shard_size}
        save_checkpoint(self.model, self.processor, save_directory, overwrite=overwrite, **options)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), max_shard_size=max_shard_size, **kwargs)

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str = MAX_SHARD_SIZE, **kwargs: Any) -> str:
        """Upload what `save_pretrained` writes, in place of any model in the repository, and return the commit's URL.

        `kwargs` are `private`, `token`, `commit_message`, `commit_description`, `revision`, `create_pr` and `tags`.
        """
        write = partial(self.save_pretrained, max_shard_size=max_shard_size)
        stale_names = None if hasattr(self.model, "peft_config") else list(SHADOWING_FILE_NAMES)
        return push_files(write, repo_id, delete_patterns=stale_names, **kwargs)

    def __repr__(self) -> str:
        settings = self.processor.settings
        reader = (
            " + ".join(self.reader.provenance()["revisions"])
            if isinstance(self.reader, DecodingReader)
            else self.reader
        )
        components = {"reader": reader, "captioner": settings.captioner, "detector": settings.detector}
        return f"{type(self).__name__}: {components | {'device': self.device.type}}"

    def _read_card(self) -> str | None:
        """Return the checkpoint's own card, if it still describes this pipeline."""
        checkpoint = self._reader_spec.checkpoint
        if checkpoint is None or checkpoint.stored_settings is None:
            return None
        stored = {name: value for name, value in checkpoint.stored_settings.items() if name in SETTING_NAMES}
        path = find_optional_file(checkpoint.source.model_id, CARD_NAME, **checkpoint.hub_kwargs)
        if path is None or KBVQAConfig(**stored) != self.processor.settings:
            return None
        if "[More Information Needed]" in (text := path.read_text(encoding="utf-8")):  # peft's blank template.
            return None
        return re.sub(r"!\[[^\]]*\]\((?!https?:)[^)]*\)\n*", "", text)  # Its plots are not saved.


PIPELINE_REGISTRY.register_pipeline(
    TASK, KBVQAPipeline, pt_model=LazyReader, default={"model": (str(SHIPPED_BASE_CONFIG), "main")}, type="multimodal"
)
