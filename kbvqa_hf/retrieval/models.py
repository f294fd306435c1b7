"""The models that retrieval uses, each loaded on first use and shared between pipelines."""

from collections.abc import Hashable
from functools import cached_property

from kbvqa_hf.configuration import RetrievalConfig
from kbvqa_hf.retrieval.reranker import Reranker
from kbvqa_hf.retrieval.subjects import SubjectClassifier
from kbvqa_hf.retrieval.text_encoder import DEFAULT_TEXT_ENCODER, TextEncoder
from kbvqa_hf.vision.extractor import ContextExtractor
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder


class RetrievalModels:
    """Loads the models that `config` names, with the device, Hub options and model cache of `extractor`."""

    def __init__(self, config: RetrievalConfig, extractor: ContextExtractor) -> None:
        self.config, self.extractor = config, extractor
        self._device = extractor.device_config.device
        for model_id in filter(None, (DEFAULT_TEXT_ENCODER, config.reranker, config.image_text_encoder)):
            extractor.models.find(*self.get_model_key(model_id))  # So that it outlives the pipeline that loaded it.

    @property
    def text_encoder(self) -> TextEncoder:
        arguments = DEFAULT_TEXT_ENCODER, self._device, self.extractor.hub
        return self.extractor.models.get(*self.get_model_key(DEFAULT_TEXT_ENCODER), lambda: TextEncoder(*arguments))

    @property
    def reranker(self) -> Reranker:
        arguments = self.config.reranker, self._device, self.extractor.hub
        return self.extractor.models.get(*self.get_model_key(self.config.reranker), lambda: Reranker(*arguments))

    @property
    def image_text_encoder(self) -> ImageTextEncoder:
        model_id, device_config = self.config.image_text_encoder, self.extractor.device_config
        assert model_id is not None
        # Which layers tolerate int8 depends on the weights, and is measured for the default model only.
        compiled = device_config.compiled and model_id == RetrievalConfig.image_text_encoder
        arguments = model_id, self._device, device_config.dtype, self.extractor.hub, compiled
        return self.extractor.models.get(*self.get_model_key(model_id), lambda: ImageTextEncoder(*arguments))

    @cached_property
    def subject_classifier(self) -> SubjectClassifier:
        return SubjectClassifier(self.text_encoder)

    def get_model_key(self, model_id: str) -> tuple[str, Hashable]:
        """Return a model's name and the options that determine its outputs."""
        return model_id, ("retrieval", self.extractor.device_config, self.extractor.hub.revisions.get(model_id))
