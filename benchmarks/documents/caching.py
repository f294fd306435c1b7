"""Keeps the models' outputs on disk, so that a fit or a benchmark resumes, and reruns only what changed."""

import json
from dataclasses import replace
from functools import cached_property

import numpy as np

from kbvqa_hf.retrieval.identification import EntityMatcher
from kbvqa_hf.retrieval.image_index import average_views, create_query_views
from kbvqa_hf.retrieval.reranker import Reranker
from kbvqa_hf.schema import Context, Scene
from kbvqa_hf.utils.cache import SQLiteCache
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.vision.extractor import ContextExtractor

SCENE_FIELDS = ("caption", "objects", "text")


class OutputCache:
    def __init__(self, path, vqa):
        self.cache, self.vqa = SQLiteCache(path, "outputs", "value"), vqa

    @cached_property
    def reader_key(self):
        return self.vqa.reader.provenance()

    @cached_property
    def vision_key(self):
        return self.vqa.processor.provenance()

    def get(self, key, compute):
        """Return the JSON value that is stored under `key`, or else store that of `compute()`."""
        digest = compute_digest(key)
        if (value := self.cache.get_many([digest]).get(digest)) is None:
            value = json.dumps(compute()).encode()
            self.cache.put_many({digest: value})
        return json.loads(value)


def cache_model_outputs(vqa, path):
    """Route the reader, the reranker and the vision models of `vqa`, and of its replacements, through a cache."""
    cache = OutputCache(path, vqa)
    generate, extract_scenes, score_texts = vqa.reader.generate, ContextExtractor.extract_scenes, Reranker.score_texts

    def generate_cached(prompts, *arguments):
        def get_answers(prompt):
            key = [cache.reader_key, prompt.text, prompt.image and prompt.image.hash, arguments]
            return list(map(tuple, cache.get(key, lambda: generate([prompt], *arguments)[0])))

        return list(map(get_answers, prompts))

    def extract_scenes_cached(extractor, images, fields=SCENE_FIELDS):
        def get_field(image, field):
            def compute_row():
                return Context("", extract_scenes(extractor, [image], [field])[0]).to_row()

            row = cache.get([cache.vision_key, image.hash, field], compute_row)
            return getattr(Context.from_row(row).scene, field)

        return [Scene(**{name: get_field(image, name) for name in SCENE_FIELDS if name in fields}) for image in images]

    def score_texts_cached(reranker, question, texts):
        key = [reranker.model.name_or_path, question, list(texts)]
        return np.array(cache.get(key, lambda: score_texts(reranker, question, texts).tolist()))

    def embed_image_cached(matcher, image):
        views = [replace(image, image=view) for view in create_query_views(image.image)]
        keys = [f"{image.hash} view {index}" if index else image.hash for index in range(len(views))]
        return average_views(matcher.models.image_text_encoder.embed_images_cached(keys, views.__getitem__))

    vqa.reader.generate = generate_cached
    ContextExtractor.extract_scenes = extract_scenes_cached
    Reranker.score_texts = score_texts_cached
    EntityMatcher.embed_image = embed_image_cached
