"""Tiny random models under the default models' ids, so that code written for users runs as it stands, offline."""

import shutil
import string

import torch
import transformers
from huggingface_hub import constants

from kbvqa_hf.configuration import DEFAULT_READER, KBVQAConfig
from kbvqa_hf.modeling.loading import SHIPPED_CHECKPOINT, LazyReader
from kbvqa_hf.retrieval.text_encoder import DEFAULT_TEXT_ENCODER
from kbvqa_hf.utils.devices import DeviceConfig
from kbvqa_hf.utils.hub import PINNED_REVISIONS
from tests import tiny_models


def create_cat_detector():
    """Return a DETR that detects a cat in every image."""
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[4])
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=2, id2label={0: "cat"}, **sizes)
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[0] = 5
    return model, transformers.DetrImageProcessor()


def create_letter_tokenizer():
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def create_text_encoder(model_class=transformers.BertModel, **config):
    tokenizer = create_letter_tokenizer()
    return model_class(transformers.BertConfig(vocab_size=len(tokenizer), **tiny_models.SIZES, **config)), tokenizer


def create_reranker():
    return create_text_encoder(transformers.BertForSequenceClassification, num_labels=1)


def create_image_text_encoder(layer_count=2):
    tokenizer, sizes = create_letter_tokenizer(), tiny_models.SIZES | {"num_hidden_layers": layer_count}
    token_ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.SiglipConfig(
        text_config=sizes | token_ids, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    image_processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return transformers.SiglipModel(config), tokenizer, image_processor


def get_snapshot_directory(cache, model_id):
    return cache / f"models--{model_id.replace('/', '--')}" / "snapshots" / PINNED_REVISIONS[model_id]


def fill_cache(cache):
    torch.manual_seed(0)
    models = {
        DEFAULT_READER: tiny_models.create_reader(max_position_embeddings=8192),
        KBVQAConfig.captioner: tiny_models.create_captioner(),
        KBVQAConfig.detector: create_cat_detector(),
        DEFAULT_TEXT_ENCODER: create_text_encoder(),
        KBVQAConfig.reranker: create_reranker(),
        KBVQAConfig.image_text_encoder: create_image_text_encoder(),
    }
    for model_id, components in models.items():
        directory = get_snapshot_directory(cache, model_id)
        tiny_models.save(directory, *components)
        (directory.parent.parent / "refs").mkdir()
        (directory.parent.parent / "refs" / "main").write_text(directory.name, encoding="utf-8")
    shutil.copytree(get_snapshot_directory(cache, DEFAULT_READER), cache / "shipped")
    shutil.copy(SHIPPED_CHECKPOINT / "processor_config.json", cache / "shipped")
    return cache


def use_tiny_models(monkeypatch, cache):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(cache / "assets"))  # Embeddings are cached by model id.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    from_pretrained, resolve = LazyReader.from_pretrained, DeviceConfig.resolve

    def open_tiny_reader(name, **options):  # The shipped adapter fits only the real reader.
        return from_pretrained(str(cache / "shipped") if str(name) == str(SHIPPED_CHECKPOINT) else name, **options)

    def resolve_uncompiled(device=None, dtype=None):
        return resolve(device, "float32" if dtype in (None, "auto") else dtype)

    monkeypatch.setattr(LazyReader, "from_pretrained", open_tiny_reader)
    monkeypatch.setattr(DeviceConfig, "resolve", resolve_uncompiled)
