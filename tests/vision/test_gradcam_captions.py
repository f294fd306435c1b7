"""The GradCAM captioner, and the image-text encoder that it shares with shot selection, on tiny random models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from kbvqa_hf.retrieval.few_shot import ExampleSelector
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.hub import HubOptions
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision.gradcam_captions import GradCamCaptioner, GradCamSettings, deduplicate_captions
from kbvqa_hf.vision.image_text_encoder import ImageTextEncoder

VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "picture", "of", "what", "is", "red", "cat", "kite", "on"]
SETTINGS = GradCamSettings(
    layer_index=1, patch_count=4, sample_count=6, return_count=3, max_attempts=12, min_tokens=7, max_tokens=9
)
IMAGES = [load_image(np.random.default_rng(seed).integers(0, 255, (32, 32, 3), dtype=np.uint8)) for seed in range(3)]
QUESTION = "what is red"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "initializer_range": 0.3}
    tokens = {"vocab_size": len(VOCAB), "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3, "pad_token_id": 0}
    components = {
        "text_config": sizes | tokens | {"num_hidden_layers": 3, "max_position_embeddings": 32},
        "vision_config": sizes | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
    }
    torch.manual_seed(0)
    blip = transformers.BlipConfig(**components, initializer_range=0.3)
    directories = {}
    for name, model in {
        "itm": transformers.BlipForImageTextRetrieval(blip),
        "captioner": transformers.BlipForConditionalGeneration(blip),
        "clip": transformers.CLIPModel(transformers.CLIPConfig(**components)),
    }.items():
        directories[name] = directory = str(tmp_path_factory.mktemp(name))
        model.save_pretrained(directory)
        transformers.BertTokenizer(vocab={token: index for index, token in enumerate(VOCAB)}).save_pretrained(
            directory
        )
        transformers.BlipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directories


def load_captioner(models, **overrides):
    return GradCamCaptioner(models["itm"], models["captioner"], replace(SETTINGS, **overrides), "cpu")


def build_inputs(encoder, text, image):
    pixels = encoder.image_processor(images=image.image, return_tensors="pt")
    return {"input_ids": encoder.tokenizer(text, return_tensors="pt")["input_ids"], **pixels}


def test_compute_patch_weights_equals_a_direct_computation(models):
    captioner = load_captioner(models)
    model = transformers.BlipForImageTextRetrieval.from_pretrained(models["itm"])
    attentions = []
    model.text_encoder.encoder.layer[1].crossattention.self.register_forward_hook(
        lambda *call: attentions.append(call[2][1])
    )
    match = model(**build_inputs(captioner.itm_encoder, QUESTION, IMAGES[0])).itm_score[0, 1]
    attentions[0].retain_grad()
    match.backward()
    expected = sum(
        attentions[0][0, head, word, 1:] * attentions[0].grad[0, head, word, 1:].relu()
        for head in (0, 1)
        for word in (1, 2, 3)
    )
    assert expected.shape == (16,)
    assert expected.count_nonzero() > 4
    with torch.inference_mode():
        torch.testing.assert_close(
            captioner.compute_patch_weights(IMAGES[0], QUESTION), expected / 6, rtol=1e-3, atol=0
        )


def test_caption_conditions_on_patches_sampled_by_weight(models, monkeypatch):
    captioner = load_captioner(models)
    weights = torch.zeros(16).index_fill(0, torch.tensor([1, 5, 6, 15]), 0.01)
    monkeypatch.setattr(captioner, "compute_patch_weights", lambda image, question: weights)
    patch_batches = []
    captioner.model.text_decoder.register_forward_pre_hook(
        lambda model, args, inputs: patch_batches.extend(inputs["encoder_hidden_states"]), with_kwargs=True
    )
    captioner.caption(IMAGES[0], QUESTION)
    states = captioner.model.vision_model(build_inputs(captioner.itm_encoder, "", IMAGES[0])["pixel_values"])[0]
    assert patch_batches
    assert all(torch.allclose(patches, states[0, [2, 6, 7, 16]]) for patches in patch_batches)


def test_caption_ranks_by_image_similarity(models):
    captioner = load_captioner(models, return_count=6)
    captions = captioner.caption(IMAGES[0], QUESTION)
    encoder = captioner.itm_encoder
    cosines = [
        encoder.model(**build_inputs(encoder, text, IMAGES[0]), use_itm_head=False)[0].item() for text in captions
    ]
    assert len(captions) == 6
    assert cosines == sorted(cosines, reverse=True)
    assert load_captioner(models).caption(IMAGES[0], QUESTION) == captions[:3]


def test_caption_randomness_depends_only_on_the_seed(models):
    captioner = load_captioner(models)
    state = torch.get_rng_state()
    first = captioner.caption(IMAGES[0], QUESTION, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    captioner.caption(IMAGES[1], QUESTION)
    assert captioner.caption(IMAGES[0], QUESTION, seed=1) == first != captioner.caption(IMAGES[0], QUESTION, seed=2)


def test_caption_encodes_an_image_once_also_in_inference_mode(models):
    with torch.inference_mode():
        captioner, calls = load_captioner(models), []
        for model in (captioner.model, captioner.itm_encoder.model):
            model.vision_model.register_forward_hook(lambda *call: calls.append(1))
        captioner.caption(IMAGES[0], QUESTION)
        captioner.caption(IMAGES[0], "what is on a kite")
    assert len(calls) == 2


def test_caption_stops_at_max_attempts(models, monkeypatch):
    captioner, attempts = load_captioner(models), []
    monkeypatch.setattr(
        captioner, "_generate_captions", lambda patches, generator: attempts.extend(patches) or ["a cat"]
    )
    assert captioner.caption(IMAGES[0], QUESTION) == ("a cat",)
    assert len(attempts) == SETTINGS.max_attempts


def test_deduplicate_captions_drops_substrings():
    assert deduplicate_captions(["a cat", "a dog", "a cat on a mat", "a dog", " "]) == ["a dog", "a cat on a mat"]


def test_caption_escapes_special_tokens_and_truncates_the_question(models):
    captioner = load_captioner(models)
    tokens = captioner.itm_encoder.tokenize(["what [SEP] is [CLS] [PAD]"])["input_ids"][0].tolist()
    assert [token for token in tokens if token in (0, 2, 3)] == [2, 3]
    assert captioner.caption(IMAGES[0], "what " * 100)


def test_captioner_rejects_incompatible_models_and_settings(models):
    with pytest.raises(ValueError, match="`layer_index=` must be 0 to 1"):
        load_captioner(models, layer_index=7)
    with pytest.raises(ValueError, match="16 patches"):
        load_captioner(models, patch_count=20)
    with pytest.raises(ValueError, match="image-text matching"):
        ImageTextEncoder(models["captioner"])


def test_captioner_passes_hub_options_to_its_downloads(models, monkeypatch):
    tokens = []
    for loader in (transformers.AutoTokenizer, transformers.AutoImageProcessor, transformers.PreTrainedModel):

        def record_token(cls, *args, from_pretrained=loader.from_pretrained.__func__, **kwargs):
            tokens.append(kwargs.get("token"))
            return from_pretrained(cls, *args, **kwargs)

        monkeypatch.setattr(loader, "from_pretrained", classmethod(record_token))
    GradCamCaptioner(models["itm"], models["captioner"], SETTINGS, "cpu", hub=HubOptions(token="hf_test"))
    assert set(tokens) == {"hf_test"}


def test_clip_embeddings_match_the_model_cosine(models):
    encoder = ImageTextEncoder(models["clip"], "cpu")
    output = encoder.model(**build_inputs(encoder, QUESTION, IMAGES[0]))
    cosine = encoder.embed([QUESTION, "a longer picture of a cat"])[0] @ encoder.embed_images([IMAGES[0].image])[0]
    assert cosine == pytest.approx((output.text_embeds @ output.image_embeds.T).item(), abs=1e-5)


@pytest.mark.parametrize("name", ["clip", "itm"])
def test_example_selector_caches_image_embeddings(models, name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    rows = [{"question": QUESTION, "answers": [image.hash], "photo_hash": image.hash} for image in IMAGES]
    with pytest.raises(ValueError, match="Example 0 has no `image`"):
        ExampleSelector(rows, encoder=models[name])
    ExampleSelector(
        [row | {"image": image.image} for row, image in zip(rows, IMAGES, strict=True)], encoder=models[name]
    )
    examples = ExampleSelector(rows, encoder=models[name])
    selected = examples.select_examples([Context(QUESTION)] * 3, 1, images=IMAGES)
    assert [shots[0].answer for shots in selected] == [image.hash for image in IMAGES]
    with pytest.raises(ValueError, match="without its image"):
        examples.select_examples([Context(QUESTION)], 1)
