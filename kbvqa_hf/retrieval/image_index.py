"""Embeddings of the entities' reference images and names, in the space of one image-text encoder."""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from kbvqa_hf.retrieval.entities import Entity
from kbvqa_hf.retrieval.search import EmbeddingMatrix, select_top_k
from kbvqa_hf.retrieval.weights import Features
from kbvqa_hf.schema import ImageSource
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.image_sources import describe_image_source, is_url, read_image_bytes
from kbvqa_hf.utils.images import DecodedImage, ImageLoadError, compute_image_hash, load_image
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder

READING_THREADS = 8
NEUTRAL_IMAGE_COUNT = 5
"""The center of the reference images is their mean with this many blank ones, so that a small catalog has one too."""
UNNAMED_LABEL = "an item"
NEUTRAL_LABELS = ("lemur", "tulip", "ravioli", "valve", "wagon", "wardrobe", "necklace", "chapel", "karate", "Oscar")
"""Similarities to names are measured from the mean similarity to these, which differs between images and encoders."""
QUERY_CROP = 0.6
REFERENCE_CROP = 0.85
TILE_COUNT = 3
MAX_TILE_SIDE = 256


class ImageIndex:
    """Compares an image's embedding with each entity's reference images and name.

    Args:
        images: The embeddings of the reference images, entity by entity.
        image_counts: The number of them that each entity has.
        names: The embedding of each entity's name.
        descriptions: The embedding of each entity's description, which is used if it has no reference image.
        neutral_image: The embedding of a blank image.
        neutral_name: The mean embedding of `NEUTRAL_LABELS`.
    """

    def __init__(
        self,
        images: np.ndarray,
        image_counts: Sequence[int],
        names: np.ndarray,
        descriptions: np.ndarray,
        neutral_image: np.ndarray,
        neutral_name: np.ndarray,
    ) -> None:
        self.has_images = np.asarray(image_counts) > 0
        self.digest = ""
        """Identifies the content of the reference images."""
        self._offsets = np.cumsum([0, *image_counts])
        # What all reference images share, such as a white background, is subtracted before they are compared.
        self._center = (images.sum(axis=0) + NEUTRAL_IMAGE_COUNT * neutral_image) / (len(images) + NEUTRAL_IMAGE_COUNT)
        centered = images - self._center
        self._norms = np.linalg.norm(centered, axis=1).clip(1e-6)
        self._images = EmbeddingMatrix(centered / self._norms[:, None])
        self._names = EmbeddingMatrix(names - neutral_name)
        self._text_only_indices = np.flatnonzero(~self.has_images)
        self._descriptions = EmbeddingMatrix(descriptions[self._text_only_indices] - neutral_name)

    @classmethod
    def build(
        cls, entities: Sequence[Entity], encoder: ImageTextEncoder, on_skip: Callable[[str], None]
    ) -> ImageIndex:
        """Embed what is not yet in the cache on disk. `on_skip` is called for each image that cannot be read."""
        sources = list(dict.fromkeys(source for entity in entities for source in entity.images))
        embeddings, hashes = embed_reference_images(sources, encoder, on_skip)
        groups = [[embeddings[source] for source in entity.images if source in embeddings] for entity in entities]
        labels = [entity.name or UNNAMED_LABEL for entity in entities]
        names = encoder.embed_cached(labels)
        descriptions = names.copy()
        if indices := [index for index, entity in enumerate(entities) if entity.description and not groups[index]]:
            descriptions[indices] = encoder.embed_cached([entities[index].description for index in indices])
        images = np.array([row for group in groups for row in group], np.float32).reshape(-1, names.shape[1])
        neutral_name = encoder.embed_cached(NEUTRAL_LABELS).mean(axis=0)
        index = cls(images, list(map(len, groups)), names, descriptions, embed_neutral_image(encoder), neutral_name)
        index.digest = compute_digest([[hashes.get(source) for source in entity.images] for entity in entities])
        return index

    def find_nearest(self, embedding: np.ndarray, count: int) -> np.ndarray:
        """Return the indices of up to `count` entities with reference images, and up to `count` without."""
        image_indices = select_top_k(self._images.compute_similarities(embedding - self._center), count)
        text_indices = select_top_k(self._descriptions.compute_similarities(embedding), count)
        owners = np.searchsorted(self._offsets, image_indices, side="right") - 1
        return np.union1d(owners, self._text_only_indices[text_indices])

    def compute_features(self, embedding: np.ndarray, indices: np.ndarray) -> Features:
        """Return the similarities between the image that has `embedding` and the entities at `indices`."""
        names, has_images = self._names.get_rows(indices), self.has_images[indices]
        query = embedding - self._center
        query /= max(np.linalg.norm(query), 1e-6)
        image, centered_image, reference_name, label = np.zeros((4, len(indices)))
        for row, index in enumerate(indices):
            if has_images[row]:
                span = slice(self._offsets[index], self._offsets[index + 1])
                centered = self._images.get_rows(span)
                best = np.argmax(centered @ query)
                reference = centered[best] * self._norms[span][best] + self._center
                image[row], centered_image[row] = reference @ embedding, centered[best] @ query
                reference_name[row] = reference @ names[row]
            else:
                description = self._descriptions.get_rows(np.searchsorted(self._text_only_indices, [index]))[0]
                label[row] = max(names[row] @ embedding, description @ embedding)
        return {
            "has_images": has_images.astype(float),
            "image": image,
            "centered_image": centered_image,
            "name": names @ embedding * has_images,
            # How well the name fits the entity's own image, which is what a query image of it should reach.
            "reference_name": reference_name,
            "label": label,
        }


def create_query_views(image: Image.Image) -> list[Image.Image]:
    """Return the image and a close-up of its center, whose embeddings are averaged."""
    return [image, _crop_center(image, QUERY_CROP)]


def create_tiled_view(image: Image.Image) -> Image.Image:
    """Return a grid of small copies of a reference image, as the item looks from further away or in a stack."""
    tile = _crop_center(image, REFERENCE_CROP)
    tile.thumbnail((MAX_TILE_SIDE, MAX_TILE_SIDE))
    return Image.fromarray(np.tile(np.asarray(tile), (TILE_COUNT, TILE_COUNT, 1)))


def average_views(embeddings: np.ndarray) -> np.ndarray:
    """Return the unit mean of `embeddings` along their second last axis."""
    total = embeddings.sum(axis=-2)
    return total / np.linalg.norm(total, axis=-1, keepdims=True)


def embed_neutral_image(encoder: ImageTextEncoder) -> np.ndarray:
    image = load_image(Image.new("RGB", (64, 64), "white"))
    return encoder.embed_images_cached([image.hash], lambda _: image)[0]


def embed_reference_images(
    sources: Sequence[ImageSource], encoder: ImageTextEncoder, on_skip: Callable[[str], None]
) -> tuple[dict[ImageSource, np.ndarray], dict[ImageSource, str]]:
    """Return the embedding and the hash of each readable image. Only images with new content are decoded."""
    with TemporaryDirectory() as download_directory:

        def read_source(source: ImageSource) -> tuple[str, ImageSource] | str:
            """Return the image's hash and a local source of it, or else an error message."""
            if isinstance(source, DecodedImage):
                return source.hash, source
            try:
                data = read_image_bytes(source)
                _validate_header(data)
            except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
                return f"Skipped the reference image {describe_image_source(source)}: {error}"
            image_hash = compute_image_hash(data)
            if isinstance(source, str) and is_url(source):
                source = Path(download_directory, image_hash)
                source.write_bytes(data)
            return image_hash, source

        readable: dict[ImageSource, tuple[str, ImageSource]] = {}
        with ThreadPoolExecutor(READING_THREADS) as executor:
            results = executor.map(read_source, sources, buffersize=4 * READING_THREADS)
            progress = tqdm(results, "Reading", len(sources), unit="image", delay=3, disable=None)
            for source, result in zip(sources, progress, strict=True):
                if isinstance(result, str):
                    on_skip(result)
                else:
                    readable[source] = result
        pending: list[ImageSource] = []

        def decode(index: int) -> DecodedImage:
            pending[:] = [remaining[index // 2]]
            image = load_image(readable[pending[0]][1])
            return replace(image, image=create_tiled_view(image.image)) if index % 2 else image

        while remaining := list(readable):
            try:
                hashes = {source: image_hash for source, (image_hash, _) in readable.items()}
                keys = [key for image_hash in hashes.values() for key in (image_hash, f"{image_hash} tiled")]
                embeddings = average_views(encoder.embed_images_cached(keys, decode).reshape(len(hashes), 2, -1))
                return dict(zip(remaining, embeddings, strict=True)), hashes
            except ImageLoadError as error:  # Its pixel data is damaged. The next attempt resumes from the cache.
                on_skip(f"Skipped the reference image {describe_image_source(pending[0])}: {error.__cause__}")
                del readable[pending[0]]
        return {}, {}


def _crop_center(image: Image.Image, fraction: float) -> Image.Image:
    left, top = (int(side * (1 - fraction) / 2) for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def _validate_header(data: bytes) -> None:
    """Raise an ImageLoadError if `data` is not an image file. A file in a common format is not decoded."""
    try:
        Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")).close()
    except Exception:  # `load_image` reads more than this does, and says what is wrong.
        load_image(data)
