"""Selection of the few-shot examples that precede a question."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kbvqa_hf.retrieval.text_encoder import DEFAULT_TEXT_ENCODER, TextEncoder
from kbvqa_hf.schema import Context, Shot
from kbvqa_hf.utils.devices import DeviceLike
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions
from kbvqa_hf.utils.images import DecodedImage, load_image
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder

STRATEGIES = ("random", "similarity", "latent")
EMBEDDING_COLUMNS = ("photo_vector", "latent_vector")


class ExampleSelector:
    """A pool of few-shot examples.

    Args:
        rows: One split of a built dataset, or a list of its rows. Rows without `answers` are skipped.
        strategy: "random"; "similarity", the mean cosine of the questions and of the images; or "latent", the cosine
            of a VQA model's hidden states.
        embedder: Compares questions under "similarity". Images are then compared by the captioner's `photo_vector`.
        encoder: An image-text encoder's id, to compare both instead. The rows then need their `image`.
        column: The embeddings that "latent" compares. The questions' rows need that column too.
        seed: Varies the draw under "random", which otherwise depends only on the image and the question.
        device: Where the embedder or encoder runs.
        hub: How it is downloaded.

    Attributes:
        requires_images: Whether `select_examples` must be given the images.
    """

    def __init__(
        self,
        rows: Any,
        strategy: str = "similarity",
        *,
        embedder: str | TextEncoder = DEFAULT_TEXT_ENCODER,
        encoder: str | None = None,
        column: str = "latent_vector",
        seed: int = 0,
        device: DeviceLike = None,
        hub: HubOptions = DEFAULT_HUB_OPTIONS,
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"The strategy for selecting examples must be one of {STRATEGIES}, not {strategy!r}")
        if encoder and strategy != "similarity":
            raise ValueError(f'encoder= is for the strategy "similarity", not {strategy!r}')
        if column != "latent_vector" and strategy != "latent":
            raise ValueError(f'column= is for the strategy "latent", not {strategy!r}')
        if isinstance(rows, (str, os.PathLike, Mapping)):
            raise ValueError('Examples must be one split of a built dataset, such as load_dataset(directory)["train"]')
        self._rows = list(rows) if isinstance(rows, Iterator) else rows
        self._shared_arguments = {"embedder": embedder, "seed": seed, "device": device, "hub": hub}
        self.strategy, self.seed, self.requires_images = strategy, seed, encoder is not None
        self._column = {"similarity": None if encoder else "photo_vector", "latent": column}.get(strategy)
        self.shots: list[Shot] = []
        self._indices_by_image: dict[tuple[str, str], list[int]] = defaultdict(list)
        row_indices, self._embeddings = self._read_rows()
        self._encoder: TextEncoder | ImageTextEncoder | None = None
        if encoder:
            self._encoder = ImageTextEncoder(encoder, device, hub=hub)
            self._embeddings = self._embed_images(self._encoder, row_indices)
        elif strategy == "similarity":
            self._encoder = TextEncoder(embedder, device, hub) if isinstance(embedder, str) else embedder
        questions = [shot.context.question for shot in self.shots]
        self._question_embeddings = self._encoder.embed_cached(questions) if self._encoder else np.empty(0)

    def replace(self, strategy: str, **kwargs: Any) -> ExampleSelector:
        """Return a selector over the same rows, with another strategy."""
        return type(self)(self._rows, strategy, **{**self._shared_arguments, **kwargs})

    def select_examples(
        self,
        contexts: Sequence[Context],
        count: int,
        *,
        rows: Sequence[Mapping[str, Any]] | None = None,
        images: Sequence[DecodedImage | None] | None = None,
    ) -> list[tuple[Shot, ...]]:
        """Return up to `count` examples for each question, the most similar first, and none on its own image.

        `rows` are the questions' rows, for their `image_id` and for a column of the user's embeddings.
        """
        if count < 0:
            raise ValueError(f"The number of examples cannot be negative: {count}")
        selections = []
        for index, context in enumerate(contexts):
            row = rows[index] if rows else {}
            similarities = self._compute_similarities(context, row, images[index] if images else None)
            excluded = [shot for key in _get_image_keys(context, row) for shot in self._indices_by_image.get(key, ())]
            order = np.argsort(-similarities, kind="stable")
            selections.append(tuple(self.shots[shot] for shot in order[~np.isin(order, excluded)][:count]))
        return selections

    def provenance(self) -> dict[str, Any]:
        """Return all that determines the selection."""
        digest = hashlib.sha256(b"" if self.requires_images else self._embeddings.tobytes())
        for shot in self.shots:
            digest.update(json.dumps([shot.context.to_row(), shot.answer], default=str).encode())
        return {
            "examples": len(self.shots),
            "digest": digest.hexdigest()[:32],
            "strategy": self.strategy,
            "embedder": self._encoder and self._encoder.model_id,
            "column": self._column,
            "seed": self.seed,
        }

    def _read_rows(self) -> tuple[list[int], np.ndarray]:
        """Fill `shots`, and return their indices among the rows and their unit vectors."""
        rows: Any = self._rows
        columns = {*Context("").to_row(), "answers", "image_id"} - set(EMBEDDING_COLUMNS) | {self._column}
        if hasattr(rows, "select_columns"):  # So that a Dataset's images are not decoded.
            rows = rows.select_columns([name for name in rows.column_names if name in columns]).with_format(None)
        elif hasattr(rows, "rows"):  # A built dataset's split, whose other embeddings take seconds to read.
            rows = rows.rows(sorted(filter(None, columns)))
        row_indices, embeddings = [], list[np.ndarray]()
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping) or not row.get("question"):
                raise ValueError(f"Example {index} has no question. Examples are rows that `kbvqa build` wrote.")
            if not (answer := _find_most_frequent(row.get("answers"))):
                continue
            # As Python floats, the embeddings would take eight times the memory.
            context = Context.from_row({**row, **dict.fromkeys(EMBEDDING_COLUMNS)})
            for key in _get_image_keys(context, row):
                self._indices_by_image[key].append(len(self.shots))
            self.shots.append(Shot(context, answer))
            row_indices.append(index)
            if self._column:
                size = len(embeddings[0]) if embeddings else None
                embeddings.append(self._normalize(row.get(self._column), f"Example {index}", size))
        if not self.shots:
            raise ValueError("None of the examples has `answers`. Pass a split that has them, such as train.")
        return row_indices, np.array(embeddings)

    def _embed_images(self, encoder: ImageTextEncoder, row_indices: Sequence[int]) -> np.ndarray:
        def load(index: int) -> DecodedImage:
            if (image := self._rows[row_indices[index]].get("image")) is None:
                raise ValueError(f"Example {row_indices[index]} has no `image`, which {encoder.model_id} needs.")
            return load_image(image)

        hashes = [shot.context.image_hash or load(index).hash for index, shot in enumerate(self.shots)]
        return encoder.embed_images_cached(hashes, load)

    def _normalize(self, values: Any, owner: str, expected_size: int | None) -> np.ndarray:
        embedding = np.asarray([] if values is None else values, np.float32)
        if embedding.ndim != 1 or not embedding.any() or not np.isfinite(embedding).all():
            raise ValueError(
                f"{owner} has no usable vector in `{self._column}`, by which {self.strategy!r} selects examples. "
                'Build the rows with a captioner that gives one, add the column, or use the strategy "random".'
            )
        if expected_size not in (None, len(embedding)):
            raise ValueError(
                f"{owner} has {len(embedding)} numbers in `{self._column}`, where the examples have {expected_size}. "
                "They must all come from one model."
            )
        return embedding / np.linalg.norm(embedding)

    def _compute_similarities(
        self, context: Context, row: Mapping[str, Any], image: DecodedImage | None
    ) -> np.ndarray:
        if self.strategy == "random":
            key = hashlib.sha256(json.dumps([self.seed, context.image_hash, context.question]).encode())
            return np.random.default_rng(list(key.digest())).random(len(self.shots))
        owner = f"The question {context.question[:80]!r}"
        if isinstance(self._encoder, ImageTextEncoder):
            if image is None:
                raise ValueError(f"{owner} comes without its image, which {self._encoder.model_id} needs.")
            (embedding,) = self._encoder.embed_images([image.image])
        else:
            column = str(self._column)
            values = context.to_row()[column] if column in EMBEDDING_COLUMNS else row.get(column)
            embedding = self._normalize(values, owner, self._embeddings.shape[1])
        similarities = self._embeddings @ embedding
        if self._encoder:
            return (similarities + self._question_embeddings @ self._encoder.embed([context.question])[0]) / 2
        return similarities


def _find_most_frequent(answers: Any) -> str:
    if isinstance(answers, str | None):
        return (answers or "").strip()
    counts = Counter(text for answer in answers if answer is not None and (text := str(answer).strip()))
    return counts.most_common(1)[0][0] if counts else ""


def _get_image_keys(context: Context, row: Mapping[str, Any]) -> list[tuple[str, str]]:
    keys = {"hash": context.image_hash, "id": row.get("image_id")}
    return [(kind, str(key)) for kind, key in keys.items() if key not in (None, "")]
