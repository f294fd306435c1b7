"""Question-guided captions from SmolVLM, which describes the regions that it attends to when it answers.

The caption's prompt omits the question, since the model would repeat its answer and the reader's score would no longer
be independent. No image is encoded again: a region is a crop of the features, enlarged to the whole grid.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kbvqa_hf.configuration import VisionConfig
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.smolvlm import SmolVLM
from kbvqa_hf.vision.vlm import EncodedImage

MAX_TOKENS = 20
SELECTED_REGION_DECAY = 0.5
"""Scales a selected region's weights, so that the next one lies elsewhere unless little else matters."""


def caption_regions(
    captioner: SmolVLM, images: Sequence[DecodedImage], questions: Sequence[str], config: VisionConfig
) -> list[tuple[str, ...]]:
    """Return the distinct captions of `config.guided_captions` regions for each question, the most attended first."""
    count, regions = config.guided_captions, []
    for image, question in zip(captioner.encode_images(images, config), questions, strict=True):
        for cells in select_regions(compute_attention(captioner, image, question), count):
            features = image.features[cells.to(image.features.device)]
            regions.append(EncodedImage(features, captioner.create_node(features)))
    requests = [captioner.format_caption_request(config.caption_instruction)] * len(regions)
    captions = captioner.generate_text(regions, requests, MAX_TOKENS, config.caption_min_tokens)
    groups = (captions[start : start + count] for start in range(0, len(captions), count))
    return [tuple(dict.fromkeys(filter(None, group))) for group in groups]


@torch.no_grad()
def compute_attention(captioner: SmolVLM, image: EncodedImage, question: str) -> Tensor:
    """Return the ratio of each grid cell's attention at the start of the answer to that before the question.

    A few cells attract attention for any question, which the ratio cancels.
    """
    model = captioner.model.model.get_decoder()
    image_node, prompt = captioner.create_prompt(
        image, captioner.format_answer_request(captioner.tokenizer.escape(question))
    ).get_path()
    prompt_embeddings = model.get_input_embeddings()(torch.tensor(prompt.tokens, device=model.device))
    embeddings = torch.cat([torch.as_tensor(image_node.tokens).to(prompt_embeddings), prompt_embeddings])
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")  # The others do not return their weights.
    try:
        layers = model(inputs_embeds=embeddings[None], output_attentions=True, use_cache=False).attentions
    finally:
        model.set_attn_implementation(implementation)
    start, cell_count = len(captioner.before_image), len(image.features)
    weights = torch.cat(layers[len(layers) // 2 :]).float().mean((0, 1)).cpu()
    weights = weights[start + cell_count :, start : start + cell_count]
    weights /= weights.sum(1, keepdim=True)
    side = math.isqrt(cell_count)
    return (weights[-1] / (weights[0] + 1 / cell_count)).reshape(side, side)


def select_regions(weights: Tensor, count: int) -> list[Tensor]:
    """Return `count` windows of half the grid's side, heaviest first, as the cell indices that fill the whole grid."""
    side, weights = len(weights), weights.clone()
    size = max(side // 2, 1)
    offsets = torch.arange(side) * size // side
    regions = []
    for _ in range(count):
        means = nn.functional.avg_pool2d(weights[None], size, stride=1)[0]
        top, left = divmod(int(means.argmax()), len(means))
        weights[top : top + size, left : left + size] *= SELECTED_REGION_DECAY
        regions.append(((top + offsets)[:, None] * side + left + offsets).flatten())
    return regions
