"""The language model reader: scoring through real prompts, and generation."""

import pytest
import torch

from kbvqa_hf import pipeline
from kbvqa_hf.schema import Context, Scene
from tests import tiny_models

ROW = {"question": "Which animal is this?", "photo_hash": "0", "caption": "A dog."}


def create_scripted_pipeline(*script, rival=None, **settings):
    model, tokenizer = tiny_models.create_scripted_reader(*script, rival=rival)
    return pipeline("kb-vqa", model=model, tokenizer=tokenizer, answering="generate", **settings)


@pytest.mark.parametrize("chat", [False, True])
def test_candidate_logprob_is_that_of_its_text_and_then_any_stop_token(vqa, chat):
    prompt_builder, tokenizer = vqa.replace(chat=chat).processor.prompt_builder, vqa.tokenizer
    prompt, answers = prompt_builder.build(Context("Why?", Scene("A dog."))), ["dog", "red cat"]
    (logprobs,) = vqa.reader.score_candidates(prompt_builder, [prompt], [answers], listed=False)
    for answer, logprob in zip(answers, logprobs, strict=True):
        tokens = tokenizer.encode(prompt.text + ("" if chat else " ") + answer)
        with torch.no_grad():
            rows = vqa.model(torch.tensor([tokens], device=vqa.device)).logits[0].log_softmax(-1)
        text_logprob = sum(rows[index - 1, tokens[index]] for index in range(len(prompt.input_ids), len(tokens)))
        stop_logprob = rows[-1, [tokenizer.eos_token_id, *tokenizer.encode("\n")]].logsumexp(0)
        assert logprob == pytest.approx((text_logprob + stop_logprob).item(), abs=1e-3)


@pytest.mark.parametrize("ending", ["\n", "<|im_end|>", ".\n"])
def test_generation_stops_at_the_end_of_the_line_or_turn(ending):
    (best,) = create_scripted_pipeline(" red", " dog", ending, "Question", " What")(ROW)
    assert best["answer"] == "red dog"
    assert 0 < best["score"] <= 1


def test_generation_stops_at_max_answer_tokens():
    assert create_scripted_pipeline(" red", " dog", " cat", max_answer_tokens=2)(ROW)[0]["answer"] == "red dog"


def test_reasoning_model_answers_without_reasoning():
    assert create_scripted_pipeline(" dog", "\n", rival="<think>")(ROW)[0]["answer"] == "dog"


@pytest.mark.parametrize("template_suffix", ["", "<think>{{ '\\n' }}"])
def test_chat_prompt_of_a_reasoning_model_ends_with_empty_reasoning(template_suffix):
    model, tokenizer = tiny_models.create_reader()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += template_suffix
    prompt = pipeline("kb-vqa", model=model, tokenizer=tokenizer, chat=True).processor.encode(Context("Why?"))
    assert prompt.text.rpartition("assistant")[2].split() == ["<think>", "</think>"]


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("gpt2", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_other_architecture_answers_within_its_context_length(model_type, overrides, tiny_components, noise_images):
    model, tokenizer = tiny_models.create_reader(model_type, max_position_embeddings=192, **overrides)
    tokenizer.pad_token = None
    vqa = pipeline("kb-vqa", model=model, tokenizer=tokenizer, effort="high", max_answer_tokens=3, **tiny_components)
    for answering, route in (("weigh", "weighed"), ("generate", "generated")):
        (best,) = vqa.replace(answering=answering)(noise_images[0], "Why is it so? " * 8, return_evidence=True)
        assert best["answer"]
        assert best["evidence"]["route"] == route
        assert best["evidence"]["prompt_tokens"] < 192
