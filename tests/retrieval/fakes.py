"""Retrieval models whose outputs a test can predict: texts match by their words, and images by their color."""

import zlib
from collections import Counter

import numpy as np
from PIL import Image, ImageColor

from kbvqa_hf import pipeline
from kbvqa_hf.retrieval import models
from kbvqa_hf.retrieval.terms import extract_stems, tokenize
from kbvqa_hf.utils.embedding_cache import embed_cached

COLORS = ("red", "green", "blue", "yellow", "black", "white")
COLORS_BY_WORD = {"cat": "red", "squirrel": "green", "sparrow": "blue"}
"""A red image shows a cat, and so on."""
TEXT_WIDTH = 2048


def create_image(color):
    return Image.new("RGB", (16, 16), color)


class FakeTextEncoder:
    def embed(self, texts):
        embeddings = np.full((len(texts), TEXT_WIDTH), 1e-6, np.float32)
        for row, text in enumerate(texts):
            embeddings[row, [zlib.crc32(stem.encode()) % TEXT_WIDTH for stem in extract_stems(text)]] = 1
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    embed_cached = embed


class FakeReranker:
    def score_texts(self, question, texts):
        stems = set(extract_stems(question))
        return np.array([9.0 if stems.intersection(extract_stems(text)) else -11.0 for text in texts])


class FakeImageTextEncoder:
    """Its cosines have SigLIP's scale: 0.5 between unrelated images, and 0.16 between an image and its name."""

    logit_scale = 100.0

    def __init__(self):
        self.image_count = 0

    def embed_images(self, images):
        self.image_count += len(images)
        colors = np.array(list(map(ImageColor.getrgb, COLORS)))
        indices = [np.abs(colors - image.getpixel((0, 0))).sum(axis=1).argmin() for image in images]
        basis = np.eye(len(COLORS) + 1, dtype=np.float32)
        return (basis[indices] + basis[-1]) * np.float32(0.5**0.5)

    def embed_cached(self, texts):
        embeddings = np.zeros((len(texts), len(COLORS) + 1), np.float32)
        for row, text in enumerate(texts):
            for word in COLORS_BY_WORD.keys() & tokenize(text):
                embeddings[row, COLORS.index(COLORS_BY_WORD[word])] = 0.16 * 2**0.5
        return embeddings

    embed = embed_cached

    def embed_images_cached(self, hashes, load):
        return embed_cached(
            "fake", hashes, lambda indices: self.embed_images([load(index).image for index in indices])
        )


class FakeReader:
    """Gives `answers`, a map from text to probability, to every prompt."""

    supports_scoring = accepts_images = False
    returns_logprobs = True

    def __init__(self, answers):
        self.answers, self.prompts = answers, []

    def generate(self, prompts, beams, max_tokens):
        self.prompts += prompts
        answers = [(text, float(np.log(probability))) for text, probability in self.answers.items()]
        return [answers if "Document:" in prompt.request else [("a guess", -1.0)] for prompt in prompts]

    def generate_text(self, prompts, max_tokens):
        return [prompt.text for prompt in prompts]

    def provenance(self):
        return {}

    def score_candidates(self, *arguments):
        raise NotImplementedError

    score_and_generate = score_candidates


def use_fake_models(monkeypatch, cache_directory):
    """Replace the models of retrieval, and return a count of the loads of each, by class name."""
    load_counts = Counter()

    def patch_class(name, fake_class):
        monkeypatch.setattr(models, name, lambda *_: load_counts.update([name]) or fake_class())

    patch_class("TextEncoder", FakeTextEncoder)
    patch_class("Reranker", FakeReranker)
    patch_class("ImageTextEncoder", FakeImageTextEncoder)
    monkeypatch.setattr("kbvqa_hf.retrieval.retriever.get_revision", lambda *_, **__: "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(cache_directory))
    return load_counts


def create_pipeline(knowledge, answers=None, **kwargs):
    """Return a pipeline without vision models. Its reader gives `answers` from documents, and else "a guess"."""
    defaults = {"model": FakeReader(answers or {"not stated": 0.9}), "captioner": None, "detector": None, "ocr": False}
    return pipeline("kb-vqa", knowledge=knowledge, **defaults | kwargs)


def create_stored_row(question, caption="", text=(), **columns):
    """Return a row of a built dataset that has no image."""
    return {"question": question, "photo_hash": "0", "caption": caption, "photo_text": list(text), **columns}
