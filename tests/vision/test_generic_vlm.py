"""Each vision-language architecture, against uncached forward passes on its processor's own inputs, with pixels."""

import logging
from functools import cache

import pytest
import torch
from PIL import Image

from kbvqa_hf.configuration import VisionConfig
from kbvqa_hf.normalization import lowercase_answer
from kbvqa_hf.runtime import decoding
from kbvqa_hf.runtime.decoder import Decoder
from kbvqa_hf.runtime.packed import TorchPackedBackend
from kbvqa_hf.runtime.token_tree import TokenNode
from kbvqa_hf.runtime.unpacked import CachedBackend, UncachedBackend
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision import vlm
from kbvqa_hf.vision.captioners import create_captioner
from kbvqa_hf.vision.generic_vlm import GenericVLM
from tests.tiny_vlms import FACTORIES, create_template

CONFIG = VisionConfig(candidates=3, caption_instruction="what is red", caption_min_tokens=2, caption_max_tokens=6)
QUESTIONS = ["What is the cat?", "Which country is this red kite from?"]
CHOICES = ["red dog", "red cat", "green"]
PLAIN_PROMPTS = {
    "paligemma": ("<image>answer en {}", "<image>caption en"),
    "florence2": ("{}", "<CAPTION>"),
    "blip-2": ("Question: {} Short answer:", ""),
    "instructblip": ("Question: {} Short answer:", CONFIG.caption_instruction),
}
"""The question's prompt and the caption's prompt, for the models without a chat template."""
CACHED_ARCHITECTURES = {"qwen3_5", "lfm2_vl", "gemma4_small", "gemma4_large", "mllama", "blip2_opt"}
ENCODER_DECODER_ARCHITECTURES = {"florence2", "blip2_t5", "instructblip_t5"}
SHARED_PREFIX_ARCHITECTURES = [
    name for name in FACTORIES if not name.startswith(("pali", "florence", "blip", "instr"))
]


class ReferenceBackend:
    """Runs the whole model on `inputs` and each continuation, without any of the package's code."""

    device, bytes_per_token = torch.device("cpu"), 1

    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs

    def create_session(self):
        return self

    def forward(self, nodes):
        logits = torch.cat([self.compute_logits(node)[-node.output_count :] for node in nodes])
        return logits, logits

    def compute_logits(self, node):
        inputs, model_type = dict(self.inputs), self.model.config.model_type
        tokens = torch.tensor([[token for member in node.get_path() for token in member.tokens]], dtype=torch.long)
        if self.model.config.get_text_config().is_encoder_decoder:
            start = torch.tensor([[2, 1] if model_type == "florence2" else [0]])
            return self.model(**inputs, decoder_input_ids=torch.cat([start, tokens], 1)).logits[0]
        suffixes = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "mm_token_type_ids": torch.zeros_like(tokens),
            "token_type_ids": torch.full_like(tokens, model_type == "paligemma"),
        }
        if model_type == "mllama":
            suffixes["cross_attention_mask"] = inputs["cross_attention_mask"][:, -1:].repeat(1, tokens.numel(), 1, 1)
        inputs |= {name: torch.cat([inputs[name], suffixes[name]], 1) for name in suffixes.keys() & inputs.keys()}
        return self.model(**inputs, use_cache=False).logits[0]


@cache
def load_captioner(name):
    """SmolVLM2 also takes the generic path here, with its processor's tiles."""
    captioner = (GenericVLM if name == "smolvlm2" else create_captioner)(*FACTORIES[name]())
    assert captioner.decoder
    return captioner


@pytest.fixture(params=FACTORIES)
def captioner(request, monkeypatch):
    monkeypatch.setattr(vlm, "MAX_ANSWER_TOKENS", 4)
    captioner = load_captioner(request.param)
    captioner.clear_cache()
    return captioner


@pytest.fixture(scope="module")
def images(noise_images):
    return [load_image(noise_images[3]), load_image(noise_images[0].rotate(90, expand=True))]


def build_reference_inputs(captioner, image, chat_text, plain_text):
    """Return the inputs as a model's documentation builds them. `plain_text` maps its prompts to the text."""
    processor = captioner.processor
    if prompts := PLAIN_PROMPTS.get(captioner.model.config.model_type):
        inputs = processor(images=[image.image], text=[plain_text(*prompts)], return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "labels"}
    messages = [
        {"role": "user", "content": [{"type": "image", "image": image.image}, {"type": "text", "text": chat_text}]}
    ]
    options = {"enable_thinking": False} if "enable_thinking" in processor.chat_template else {}
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def run_reference(captioner, inputs, task):
    return Decoder(ReferenceBackend(captioner.model, inputs), captioner.decoder.stop_token_ids).run([task])[0]


def ask_everything(captioner, images, question=QUESTIONS[0], choices=CHOICES):
    captioner.generate_candidates(images, [question] * len(images), CONFIG)
    captioner.caption(images, CONFIG)
    questions = [captioner.tokenizer.escape(question)] * len(images)
    captioner.score_choices(captioner.encode_images(images, CONFIG), questions, [choices] * len(images))


def test_candidates_equal_those_of_uncached_passes(captioner, images):
    batch = [images[0], images[1], images[0]], [QUESTIONS[0], QUESTIONS[0], QUESTIONS[1]]
    features = captioner.generate_candidates(*batch, CONFIG)
    # The second call continues the caches of the first.
    features += captioner.generate_candidates(images[1:], QUESTIONS[1:], CONFIG)
    for image, question, actual in zip([*batch[0], images[1]], [*batch[1], QUESTIONS[1]], features, strict=True):
        inputs = build_reference_inputs(
            captioner, image, f"{question}\nAnswer briefly.", lambda prompt, _, text=question: prompt.format(text)
        )
        search = decoding.generate_answers(TokenNode([]), captioner.get_beam_search_config(3, 4))
        expected, _ = run_reference(captioner, inputs, search)
        expected_answers = [lowercase_answer(item.answer.rstrip(". ")) for item in expected]
        assert [item.answer for item in actual.candidates] == expected_answers
        assert [item.logprob for item in actual.candidates] == pytest.approx(
            [item.logprob for item in expected], abs=2e-3
        )
    assert len({item.candidates for item in features}) == 4


def test_choice_logprobs_equal_those_of_uncached_passes(captioner, images):
    image, question, listed = images[0], QUESTIONS[0], f"Options: {', '.join(CHOICES)}."
    chat_text = f"{question}\nAnswer with one of the options.\n{listed}"
    inputs = build_reference_inputs(
        captioner, image, chat_text, lambda prompt, _: prompt.format(f"{question} {listed}")
    )
    task = decoding.score_choices(TokenNode([]), list(map(captioner.encode_answer, CHOICES)))
    (logprobs,) = captioner.score_choices(captioner.encode_images([image], CONFIG), [question], [CHOICES])
    assert logprobs == pytest.approx(run_reference(captioner, inputs, task), abs=2e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_vl", ["R", "ed", "."]),
        ("llava", ["▁", "<0x52>", "e", "d", "<0x2E>"]),
        ("paligemma", ["r", "e", "d"]),
        ("florence2", ["red"]),
        ("blip2_opt", ["Ġred"]),
        ("instructblip", ["▁red"]),
    ],
)
def test_encode_answer_spells_an_answer_as_the_model_would(name, expected):
    captioner = load_captioner(name)
    assert captioner.processor.tokenizer.convert_ids_to_tokens(captioner.encode_answer("red")) == expected


def test_captions_equal_those_of_generate(captioner, images):
    for image, caption in zip(images, captioner.caption(images, CONFIG), strict=True):
        inputs = build_reference_inputs(captioner, image, CONFIG.caption_instruction, lambda _, prompt: prompt)
        (tokens,) = captioner.model.generate(**inputs, do_sample=False, min_new_tokens=2, max_new_tokens=6)
        if not captioner.model.config.get_text_config().is_encoder_decoder:
            tokens = tokens[inputs["input_ids"].shape[1] :]
        assert caption
        assert caption == captioner.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize(("min_tokens", "expected"), [(0, "dog\n cat"), (4, "dog\n cat red")])
def test_caption_continues_past_a_line_break_and_ends_at_eos(images, min_tokens, expected):
    captioner = load_captioner("qwen3_vl")
    encode = captioner.processor.tokenizer.encode
    script = iter(map(encode, [" dog", "\n", " cat", "<|im_end|>", "<|im_end|>"]))
    (image,) = captioner.encode_images(images[:1], CONFIG)
    captioner.generate_text([image], ["Prefill the image."], 1)

    def follow_script(module, args, logits):
        logits[..., encode(" red")], logits[..., next(script)] = 50, 100

    with captioner.model.lm_head.register_forward_hook(follow_script):
        assert captioner.generate_text([image], ["Describe it."], 9, min_tokens) == [expected]


def test_each_image_is_preprocessed_and_encoded_once(captioner, images, monkeypatch):
    calls, image_processor = [], captioner.processor.image_processor
    preprocess = image_processor.preprocess
    monkeypatch.setattr(image_processor, "preprocess", lambda *a, **kw: calls.append("pixels") or preprocess(*a, **kw))
    with captioner.model.get_encoder("image").register_forward_hook(lambda *_: calls.append("encoder")):
        for question in QUESTIONS:
            ask_everything(captioner, images, question)
    assert sorted(calls) == ["encoder", "encoder", "pixels", "pixels"]


@pytest.mark.parametrize("name", SHARED_PREFIX_ARCHITECTURES)
def test_later_questions_do_not_prefill_the_image_again(name, images):
    captioner, batches = load_captioner(name), []
    captioner.generate_candidates(images[:1], QUESTIONS[:1], CONFIG)
    with captioner.model.register_forward_pre_hook(lambda _, a, kwargs: batches.append(kwargs), with_kwargs=True):
        ask_everything(captioner, images[:1], QUESTIONS[1])
    assert batches
    assert not any({"mm_encoder_outputs", "pixel_values"} & kwargs.keys() for kwargs in batches)


@pytest.mark.parametrize("name", FACTORIES)
def test_backend_is_the_fastest_that_the_architecture_allows(name):
    expected = CachedBackend if name in CACHED_ARCHITECTURES | ENCODER_DECODER_ARCHITECTURES else TorchPackedBackend
    assert type(load_captioner(name).decoder.backend) is expected


@pytest.mark.parametrize("name", FACTORIES)
def test_backend_keeps_its_cache_in_bfloat16(name, images):
    model, processor = FACTORIES[name]()
    captioner = create_captioner(model.to(torch.bfloat16), processor)
    assert type(captioner.decoder.backend) is type(load_captioner(name).decoder.backend)
    assert captioner.caption(images[:1], CONFIG)[0]


def test_model_that_is_wrong_with_a_cache_runs_uncached_with_a_warning(images, caplog):
    model, processor = FACTORIES["llava"]()

    def drop_cache(module, args, kwargs):
        return args, kwargs | {"cache": None, "attention_mask": None}

    model.model.register_forward_pre_hook(drop_cache, with_kwargs=True)
    captioner = GenericVLM(model, processor)
    with caplog.at_level(logging.WARNING):
        assert type(captioner.decoder.backend) is UncachedBackend
    assert "many times slower" in caplog.text
    assert captioner.caption(images, CONFIG) == load_captioner("llava").caption(images, CONFIG)


def test_users_text_never_becomes_a_special_token(captioner, images):
    tokenizer = captioner.processor.tokenizer
    added_tokens = tokenizer.get_added_vocab()
    text = " ".join([*list(added_tokens)[:14], "<OD> {0}"])
    (image,) = captioner.encode_images(images[:1], CONFIG)

    def get_tokens(text):
        request = captioner.format_answer_request(captioner.tokenizer.escape(text))
        prompt = GenericVLM.create_prompt(captioner, image, request)
        return [*(token for node in prompt.get_path() for token in node.tokens), *captioner.encode_answer(text)]

    def get_added_tokens(text):
        return [token for token in get_tokens(text) if token in added_tokens.values()]

    assert get_added_tokens(text) == get_added_tokens("plain")
    assert tokenizer.decode(get_tokens(text)).replace(" ", "").count(text.replace(" ", "")) == 2
    ask_everything(captioner, images[:1], text[:60], [text[:30], "<image>"])


def test_image_of_any_shape_gets_a_caption(captioner):
    assert all(
        captioner.caption([load_image(Image.new("RGB", size)) for size in [(1, 1), (2000, 1), (3, 2000)]], CONFIG)
    )


def test_encoded_image_holds_no_pixels_or_hidden_states(images):
    (image,) = load_captioner("llava_onevision").encode_images(images[:1], CONFIG)
    assert "pixel_values" not in image.model_inputs
    assert list(image.model_inputs["mm_encoder_outputs"]["image"]) == ["pooler_output"]


def test_template_that_always_reasons_gets_its_reasoning_closed(images):
    model, processor = FACTORIES["qwen3_5"]()
    processor.chat_template = processor.chat_template.replace("enable_thinking is false", "false")
    assert GenericVLM(model, processor).template_end == load_captioner("qwen3_5").template_end


def test_template_with_the_image_after_the_text_is_rejected(images):
    model, processor = FACTORIES["llava"]()
    processor.chat_template = create_template("", "USER: ", " <image> ASSISTANT:")
    with pytest.raises(ValueError, match="puts the image before the text"):
        GenericVLM(model, processor).caption(images, CONFIG)


def test_prompt_past_the_position_table_is_rejected(images):
    with pytest.raises(ValueError, match=r"takes 512\. Shorten the question"):
        load_captioner("florence2").generate_candidates(images[:1], ["Why? " * 200], CONFIG)


def test_instructblip_truncates_a_long_request_for_its_qformer(images):
    (features,) = load_captioner("instructblip").generate_candidates(images[:1], ["what is " * 60], CONFIG)
    assert features.candidates
