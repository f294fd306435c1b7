"""Decoding the requests' images, and grouping the requests into batches."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kbvqa_hf.modeling.model import Request
from kbvqa_hf.pipelines.inputs import is_missing_file
from kbvqa_hf.processing.processor import get_image_key
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.images import DecodedImage, load_image
from kbvqa_hf.vision.vlm import IMAGE_CACHE_SIZE

PREFETCHED_IMAGES = 16
DECODING_THREADS = 4


def attach_image(request: Request, uses_stored_images: bool) -> Request:
    return (
        replace(request, image=load_image(request.row["image"]))
        if uses_image(request, uses_stored_images)
        else request
    )


def uses_image(request: Request, uses_stored_images: bool) -> bool:
    return request.precomputed_context is None or (uses_stored_images and request.row.get("image") is not None)


def group_by_image(requests: Sequence[Request], uses_stored_images: bool) -> list[list[int]]:
    """Return the indices of the requests on each image, so that it is decoded and encoded once."""
    groups: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        key = get_image_key(request.row["image"]) if uses_image(request, uses_stored_images) else (index,)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def iter_with_images(
    requests: Sequence[Request], groups: Sequence[Sequence[int]], uses_stored_images: bool
) -> Iterator[Request]:
    """Yield the requests of `groups` with their images, which threads decode while the models run."""

    def decode(index: int) -> DecodedImage | None:
        with prefix_errors(f"Input {index}" if len(requests) > 1 else ""):
            return attach_image(requests[index], uses_stored_images).image

    first_indices = [indices[0] for indices in groups]
    for index in first_indices:  # A mistyped path fails now, and not an hour into the list.
        if is_missing_file(requests[index].row.get("image")):
            decode(index)
    with ThreadPoolExecutor(DECODING_THREADS) as executor:
        for indices, image in zip(
            groups, executor.map(decode, first_indices, buffersize=PREFETCHED_IMAGES), strict=True
        ):
            yield from (replace(requests[index], image=image) for index in indices)


def run_in_batches[Output](
    requests: Iterator[Request], batch_size: int, run: Callable[[list[Request]], Sequence[Output]]
) -> Iterator[Sequence[Output]]:
    """Yield the outputs of each batch. A batch has no more images than the captioner keeps encoded."""
    batch: list[Request] = []
    hashes: set[str] = set()
    for request in requests:
        batch.append(request)
        if request.image:
            hashes.add(request.image.hash)
        if len(batch) == batch_size or len(hashes) == IMAGE_CACHE_SIZE:
            yield run(batch)
            batch, hashes = [], set()
    if batch:
        yield run(batch)
