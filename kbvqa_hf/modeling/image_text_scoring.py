"""The third score of `effort="high"`: how well each answer matches the image, by the image-text encoder."""

from dataclasses import replace

from kbvqa_hf.modeling.ranking import ScoredCandidate
from kbvqa_hf.retrieval.models import RetrievalModels
from kbvqa_hf.utils.images import DecodedImage

MAX_SCORE_GAP = 3.0
"""A candidate more nats behind the best is not embedded, since the third score rarely makes up for that."""


class ImageTextScorer:
    def __init__(self, models: RetrievalModels, weight: float) -> None:
        self.models, self.weight = models, weight

    def add_scores(self, ranking: list[ScoredCandidate], image: DecodedImage) -> list[ScoredCandidate]:
        """Return `ranking` with an `image_text_score` of 0 for the best match, and less for the others."""
        answers = [item.answer for item in ranking if ranking[0].combined_score - item.combined_score <= MAX_SCORE_GAP]
        if len(answers) < 2:
            return ranking
        encoder = self.models.image_text_encoder
        similarities = encoder.embed(answers) @ encoder.embed_images([image.image])[0]
        offsets = self.weight * encoder.logit_scale * (similarities - similarities.max())
        scores = dict(zip(answers, offsets.tolist(), strict=True))
        return [replace(item, image_text_score=scores.get(item.answer, min(scores.values()))) for item in ranking]
