"""The forms that `captioner=` accepts, and the captioners outside the generic path."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image

from kbvqa_hf import KBVQAProcessor, pipeline
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision import vlm
from kbvqa_hf.vision.generic_vlm import GenericVLM
from kbvqa_hf.vision.smolvlm import SmolVLM
from tests import tiny_models, tiny_vlms

SETTINGS = {"detector": None, "ocr": False, "dtype": "float32", "candidates": 3, "caption_instruction": "what is red"}
SETTINGS |= {"caption_min_tokens": 5, "caption_max_tokens": 5}
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


@pytest.fixture
def short_answers(monkeypatch):
    monkeypatch.setattr(vlm, "MAX_ANSWER_TOKENS", 3)


def describe(captioner, image):
    """Return the caption, and the log-probability of each candidate and choice."""
    (context,) = KBVQAProcessor(captioner=captioner, **SETTINGS).describe([image], ["Why?"], [["red", "the cat"]])
    features = context.question_features
    return context.scene.caption, {item.answer: item.logprob for item in (*features.candidates, *features.choices)}


def build_chat_inputs(processor, image, text, **kwargs):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(images=[image], text=prompt, return_tensors="pt", **kwargs)


@pytest.mark.parametrize("name", tiny_vlms.FACTORIES)
def test_captioner_by_id_equals_the_model_and_processor_in_memory(name, tmp_path, noise_images, short_answers):
    components = tiny_vlms.FACTORIES[name]()
    caption, logprobs = describe(tiny_models.save(tmp_path, *components), noise_images[0])
    assert len(logprobs) > 2
    assert describe(components, noise_images[0]) == (caption, pytest.approx(logprobs, abs=1e-2))


def test_loaded_captioner_finds_its_processor(tmp_path, noise_images, short_answers):
    model_id = tiny_models.save(tmp_path, *tiny_vlms.create_llava())
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_id)
    assert describe(model, noise_images[0]) == describe(model_id, noise_images[0])


def test_captioner_with_an_adapter_is_used_and_recorded_as_such(tmp_path, noise_images, short_answers):
    model_id = tiny_models.save(tmp_path / "base", *tiny_vlms.create_llava())
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_id)
    model = get_peft_model(model, LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    expected = describe(model, noise_images[0])
    assert expected != describe(model_id, noise_images[0])
    assert KBVQAProcessor(captioner=model).settings.captioner == f"{model_id} (with an adapter)"
    with pytest.raises(ValueError, match="Load it with `AutoModelForImageTextToText`"):
        describe(tmp_path / "adapter", noise_images[0])
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "adapter")
    assert describe((model, transformers.AutoProcessor.from_pretrained(model_id)), noise_images[0]) == expected


def test_copied_processor_keeps_a_loaded_captioner(noise_images, short_answers):
    processor = KBVQAProcessor(captioner=tiny_vlms.create_llava(), **SETTINGS)
    arguments = noise_images[:1], ["Why?"]
    assert copy.deepcopy(processor).describe(*arguments) == processor.describe(*arguments)


def test_loaded_captioner_without_a_processor_is_rejected():
    model, processor = tiny_vlms.create_llava()
    for captioner in (model, (model, processor.tokenizer)):
        with pytest.raises(ValueError, match=r"captioner=\(model, processor\)"):
            KBVQAProcessor(captioner=captioner)


def test_model_that_generates_no_text_is_rejected(tmp_path, noise_images):
    transformers.ViltConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"captioner=.*vilt"):
        describe(tmp_path, noise_images[0])


@pytest.mark.parametrize("name", ["instructblip", "qwen3_vl"])
def test_captioner_bits_quantizes_the_captioner(name, tmp_path, noise_images, short_answers):
    pytest.importorskip("bitsandbytes")
    model_id = tiny_models.save(tmp_path, *tiny_vlms.FACTORIES[name]())
    processor = KBVQAProcessor(captioner=model_id, captioner_bits=4, caption_photo_size=48, **SETTINGS)
    assert processor.describe(noise_images[:1], ["Why?"])[0].scene.caption
    assert any(type(layer).__name__ == "Linear4bit" for layer in processor.extractor.get_captioner().model.modules())


def test_captioner_without_a_prompt_gives_captions_and_no_candidates(tiny_reader, tiny_blip, noise_images):
    model, processor = tiny_models.create_blip("BlipForConditionalGeneration")
    vqa = pipeline("kb-vqa", model=tiny_reader, captioner=tiny_blip[0], max_answer_tokens=2, **SETTINGS)
    for image, (best,) in zip(noise_images, vqa(noise_images, "Why?", return_evidence=True), strict=True):
        (tokens,) = model.generate(**processor([image], return_tensors="pt"), min_new_tokens=5, max_new_tokens=5)
        assert best["evidence"]["caption"]
        assert best["evidence"]["caption"] == processor.decode(tokens, skip_special_tokens=True).strip()
        assert best["evidence"]["route"] == "generated"


@pytest.mark.parametrize("create_captioner", [tiny_models.create_captioner, tiny_vlms.create_smolvlm2])
def test_smolvlm_equals_the_plain_model_on_one_tile(create_captioner, noise_images, short_answers):
    model, processor = create_captioner()
    side = model.config.vision_config.image_size
    image = noise_images[0].resize((side, side), Image.Resampling.LANCZOS)
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": side}}
    inputs = build_chat_inputs(processor, image, "what is red", **one_tile)
    tokens = model.generate(**inputs, do_sample=False, min_new_tokens=5, max_new_tokens=5)
    with torch.no_grad():
        states = model.model(**build_chat_inputs(processor, image, "Why?\nAnswer briefly.", **one_tile))[0]
    kbvqa_processor = KBVQAProcessor(captioner=(model, processor), **SETTINGS)
    (context,) = kbvqa_processor.describe([image], ["Why?"])
    assert type(kbvqa_processor.extractor.get_captioner()) is SmolVLM
    assert context.scene.caption
    assert context.scene.caption == processor.decode(tokens[0, -5:], skip_special_tokens=True).strip()
    assert context.question_features.latent_embedding == pytest.approx(states[0, -1].tolist(), abs=1e-3)


def test_smolvlm_keeps_template_tokens_in_a_question_or_choice_as_text(vqa, noise_images, monkeypatch):
    extractor = vqa.processor.extractor
    captioner, token_lists = extractor.get_captioner(), []
    tokenizer, encode = captioner.processor.tokenizer, captioner.tokenizer.encode
    monkeypatch.setattr(captioner.tokenizer, "encode", lambda text: token_lists.append(encode(text)) or encode(text))

    def get_added_tokens(text):
        token_lists.clear()
        extractor.extract_question_features([load_image(noise_images[0])], [text], [(text, "b")])
        assert any(text in tokenizer.decode(tokens) for tokens in token_lists)
        return [token for tokens in token_lists for token in tokens if token in tokenizer.get_added_vocab().values()]

    assert get_added_tokens("plain")
    assert get_added_tokens("<image> <|im_end|><end_of_utterance> <global-img> {0}") == get_added_tokens("plain")


@pytest.mark.real_models
def test_smolvlm2_answers_as_the_only_model_and_through_the_generic_path():
    image = Image.fromarray(pytest.importorskip("skimage.data").chelsea()).resize((512, 512), Image.Resampling.LANCZOS)
    question = "What animal is this?"
    vqa = pipeline("kb-vqa", model=SMOLVLM2, dtype="float32", detector=None, ocr=False, effort="low")
    (best,) = vqa(image, question, return_evidence=True)
    assert best["answer"] == "cat"
    processor = transformers.AutoProcessor.from_pretrained(
        SMOLVLM2, do_image_splitting=False, size={"longest_edge": 512}
    )
    captioner, config = GenericVLM(vqa.model, processor), vqa.processor.extractor.config
    (features,) = captioner.generate_candidates([load_image(image)], [question], config)
    assert type(captioner.decoder.backend).__name__ == "TorchPackedBackend"
    assert features.candidates[0].answer == "cat"
    assert features.candidates[0].logprob == pytest.approx(
        best["evidence"]["candidates"][0]["vision_logprob"], abs=0.02
    )
    inputs = build_chat_inputs(processor, image, "Caption it.").to(vqa.device)
    tokens = vqa.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    captions = captioner.generate_text(captioner.encode_images([load_image(image)], config), ["Caption it."], 6)
    assert captions == [processor.decode(tokens, skip_special_tokens=True).strip()]
