"""Running the vision models: images and questions in, scenes and question features out."""

import copy
import hashlib
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from kbvqa_hf.configuration import PROMPT_FIELDS, VisionConfig
from kbvqa_hf.schema import Candidate, DetectedObject, QuestionFeatures, Scene
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions, get_revision, is_yolo_id
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.utils.model_cache import ModelCache
from kbvqa_hf.vision.captioners import Captioner, convert_to_captioner, load_captioner
from kbvqa_hf.vision.region_captions import caption_regions
from kbvqa_hf.vision.smolvlm import SmolVLM
from kbvqa_hf.vision.vlm import CandidateGenerator

if TYPE_CHECKING:
    from kbvqa_hf.vision.detectors import Detector
    from kbvqa_hf.vision.gradcam_captions import GradCamCaptioner
    from kbvqa_hf.vision.ocr import TextRecognizer

SCENE_CACHE_SIZE = 1024


class ContextExtractor:
    """Each model is loaded on first use, so answering precomputed rows loads none.

    Args:
        config: The vision settings.
        device_config: Where the models run.
        hub: How they are downloaded.
        models: The models that other extractors have loaded.
        captioner: A loaded captioner, in place of the one that `config` names.
    """

    def __init__(
        self,
        config: VisionConfig,
        device_config: DeviceConfig,
        hub: HubOptions = DEFAULT_HUB_OPTIONS,
        models: ModelCache | None = None,
        captioner: Captioner | None = None,
    ) -> None:
        self.config, self.device_config, self.hub = config, device_config, hub
        self.models = models.fork() if models else ModelCache()
        self.loaded_captioner = captioner
        self._results: LRUCache[tuple[str, str], Any] = LRUCache(3 * SCENE_CACHE_SIZE)
        self._lock, self._results_lock = threading.RLock(), threading.Lock()
        for name, options in self._get_model_keys().values():
            self.models.find(name, options)  # So that it outlives the extractor that loaded it.

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies, and the fingerprints of `Dataset.map`, omit the token and the models that load by id."""
        captioner = self.loaded_captioner
        arguments = self.config, self.device_config, replace(self.hub, token=None)
        return _restore_extractor, (*arguments, captioner and (captioner.model, captioner.processor))

    def extract_scenes(self, images: Sequence[DecodedImage], fields: Collection[str] = PROMPT_FIELDS) -> list[Scene]:
        """Return each image's scene, with only `fields` computed."""
        config, count = self.config, len(images)

        def read_text(new_images: Sequence[DecodedImage]) -> list[tuple[str, ...]]:
            return list(map(self.get_text_recognizer().read, new_images))

        with self._lock, ThreadPoolExecutor(1) as executor:
            captions = [""] * count
            objects: list[tuple[DetectedObject, ...]] = [()] * count
            texts: list[tuple[str, ...]] = [()] * count
            pending_texts = None
            if config.ocr and "text" in fields:
                if self.device_config.device.type == "cpu":
                    texts = self._run_cached("text", images, read_text)
                else:  # OCR runs on the CPU while the other models use the accelerator.
                    pending_texts = executor.submit(self._run_cached, "text", images, read_text)
            if config.captioner and config.caption_max_tokens and "caption" in fields:
                captions = self._run_cached("caption", images, lambda new: self.get_captioner().caption(new, config))
            if config.detector and "objects" in fields:
                objects = self._run_cached("objects", images, lambda new: self.get_detector().detect(new))
            return list(map(Scene, captions, objects, pending_texts.result() if pending_texts else texts, strict=True))

    def extract_question_features(
        self,
        images: Sequence[DecodedImage],
        questions: Sequence[str],
        choices: Sequence[Sequence[str]],
        single_prompt: bool = False,
    ) -> list[QuestionFeatures]:
        """Return each question's candidates. With `single_prompt`, choices are scored as the plain model would."""
        config, features = self.config, [QuestionFeatures()] * len(images)
        if not images:
            return features
        with self._lock:
            captioner = self.get_captioner() if config.captioner and config.candidates and not config.guide else None
            if isinstance(captioner, CandidateGenerator):
                features = captioner.generate_candidates(images, questions, config)
                indices = [index for index, options in enumerate(choices) if options]
                score = captioner.score_choices if single_prompt else captioner.score_choices_by_ensemble
                choice_logprobs = score(
                    captioner.encode_images([images[index] for index in indices], config),
                    [captioner.tokenizer.escape(questions[index]) for index in indices],
                    [choices[index] for index in indices],
                )
                for index, logprobs in zip(indices, choice_logprobs, strict=True):
                    scored_choices = tuple(map(Candidate, choices[index], logprobs, strict=True))
                    features[index] = replace(features[index], choices=scored_choices)
            if config.guided_captions:
                pairs = zip(features, self._generate_guided_captions(images, questions), strict=True)
                features = [replace(item, guided_captions=captions) for item, captions in pairs]
        return features

    def clear_cache(self) -> None:
        """Drop the cached results. Below float32, a caption depends slightly on the batch that it was written in."""
        with self._lock:
            self._results.clear()
            captioner = self.loaded_captioner or self.models.find(*self._get_model_keys()["captioner"])
            if isinstance(captioner, CandidateGenerator):
                captioner.clear_cache()

    def get_provenance(self) -> dict[str, Any]:
        config = self.config
        revisions: dict[str, str | None] = {}
        for model_id in filter(None, (config.captioner, config.detector, config.guide)):
            if model_id == config.captioner and self.loaded_captioner:
                revisions[model_id] = None
            elif Path(model_id).exists() or not is_yolo_id(model_id):  # A YOLO name already fixes its weights.
                revisions[model_id] = get_revision(model_id, **self.hub.get_kwargs(model_id))
        return {"settings": asdict(config), "revisions": revisions, "precision": self.device_config.precision}

    def get_captioner(self) -> Captioner:
        model_id, options = self._get_model_keys()["captioner"]
        arguments = model_id, self.device_config, self.config.captioner_bits, self.hub.get_kwargs(model_id)
        return self.loaded_captioner or self.models.get(model_id, options, lambda: load_captioner(*arguments))

    def get_detector(self) -> Detector:
        from kbvqa_hf.vision.detectors import load_detector

        (model_id, options), config = self._get_model_keys()["detector"], self.config
        device, dtype = self.device_config.device, self.device_config.dtype
        settings: dict[str, Any] = {
            "threshold": config.detector_threshold,
            "size": config.detector_size,
            "hub": self.hub,
        }
        detector = self.models.get(model_id, options, lambda: load_detector(model_id, device, dtype, **settings))
        detector = copy.copy(detector)  # It shares the weights with the extractors that have other settings.
        detector.threshold, detector.size = config.detector_threshold, config.detector_size
        return detector

    def get_text_recognizer(self) -> TextRecognizer:
        from kbvqa_hf.vision.ocr import TextRecognizer

        return self.models.get(*self._get_model_keys()["ocr"], TextRecognizer)

    def get_guide(self) -> GradCamCaptioner:
        from kbvqa_hf.vision.gradcam_captions import GradCamCaptioner, GradCamSettings

        (model_id, options), config = self._get_model_keys()["guide"], self.config
        arguments = (
            GradCamSettings(return_count=GradCamSettings.sample_count),
            self.device_config.device,
            self.device_config.dtype,
        )
        return self.models.get(
            model_id, options, lambda: GradCamCaptioner(model_id, str(config.captioner), *arguments, hub=self.hub)
        )

    def _get_model_keys(self) -> dict[str, tuple[str, Any]]:
        """Return each component's name and the options that determine its weights."""
        config = self.config

        def get_key(model_id: str | None, *options: object) -> tuple[str, Any]:
            return model_id or "", (self.device_config, self.hub.revisions.get(model_id or ""), *options)

        return {
            "captioner": get_key(config.captioner, config.captioner_bits),
            "detector": get_key(config.detector),
            "guide": get_key(config.guide, config.captioner),
            "ocr": ("the OCR models", ()),
        }

    def _run_cached[Result](
        self, field: str, images: Sequence[DecodedImage], run: Callable[[Sequence[DecodedImage]], Sequence[Result]]
    ) -> list[Result]:
        with self._results_lock:
            results = {key: self._results[key] for image in images if (key := (field, image.hash)) in self._results}
        if missing := {(field, image.hash): image for image in images if (field, image.hash) not in results}:
            results |= zip(missing, run(list(missing.values())), strict=True)
            with self._results_lock:
                self._results.update(results)
        return [results[field, image.hash] for image in images]

    def _generate_guided_captions(
        self, images: Sequence[DecodedImage], questions: Sequence[str]
    ) -> list[tuple[str, ...]]:
        config = self.config
        if config.guide and config.captioner:
            return [
                self.get_guide().caption(image, question, compute_seed(image, question))[: config.guided_captions]
                for image, question in zip(images, questions, strict=True)
            ]
        if not config.captioner or not isinstance(captioner := self.get_captioner(), SmolVLM):
            raise ValueError(
                "`guided_captions` requires a SmolVLM or Idefics3 captioner, or a BLIP captioner with "
                f"guide='Salesforce/blip-itm-large-coco'. The captioner is {config.captioner!r}."
            )
        return caption_regions(captioner, images, questions, config)


def _restore_extractor(
    config: VisionConfig, device_config: DeviceConfig, hub: HubOptions, captioner: object
) -> ContextExtractor:
    return ContextExtractor(config, device_config, hub, captioner=convert_to_captioner(captioner, hub))


def compute_seed(image: DecodedImage, question: str) -> int:
    """Return a seed that does not depend on the question's position in a run."""
    return int.from_bytes(hashlib.sha256(f"{image.hash}{question}".encode()).digest()[:7])
