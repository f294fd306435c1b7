"""Decoding tasks on each backend, against one plain forward pass for each continuation."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from kbvqa_hf.runtime import decoder as decoder_module
from kbvqa_hf.runtime import decoding, packed
from kbvqa_hf.runtime.backends import select_backend
from kbvqa_hf.runtime.decoder import Decoder
from kbvqa_hf.runtime.packed import TorchPackedBackend
from kbvqa_hf.runtime.token_tree import TokenNode
from kbvqa_hf.runtime.unpacked import CachedBackend
from tests.tiny_models import text_config

LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 8}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA_3N = {**SLIDING, **PER_LAYER_INPUTS, "laurel_rank": 4, "num_kv_shared_layers": 0}
PACKED_ARCHITECTURES = {
    "llama": ("llama", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 4}),
    "gemma3": ("gemma3_text", SLIDING),
    "mistral": ("mistral", {"sliding_window": 4}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
}
CACHED_ARCHITECTURES = {
    "qwen3_5": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], **LINEAR}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "bloom": ("bloom", {}),
}
ARCHITECTURES = {
    **PACKED_ARCHITECTURES,
    **CACHED_ARCHITECTURES,
    "gemma3n": ("gemma3n_text", {**GEMMA_3N, "activation_sparsity_pattern": [0.0] * 2}),
    "gemma3n_shared_kv": ("gemma3n_text", {**GEMMA_3N, **SHARED_KV, "activation_sparsity_pattern": [0.0] * 4}),
    "gemma4": ("gemma4_text", {**SLIDING, **PER_LAYER_INPUTS, **SHARED_KV, "global_head_dim": 16}),
    "gemma4_unequal_heads": ("gemma4_text", {**SLIDING, **PER_LAYER_INPUTS, "global_head_dim": 16}),
    "mamba": ("mamba", {"state_size": 4}),
    "jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
}
PREFIX, PROMPTS = [5, 6, 7, 8, 9, 10], [[11, 12, 13], [14, 15, 16, 17, 18]]
ANSWERS, STOPS = [[20], [21, 22, 23], [20, 24], [25, 26, 27, 28, 29, 30]], [2, 3]


def create_model(name="llama", vocabulary_size=40):
    model_type, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(text_config(model_type, vocabulary_size, **settings)).eval()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("correct_output_scale"):  # At 0, it hides Gemma 3n's per-layer embeddings.
            parameter.data.fill_(1)
    return model


def create_decoder(model, stops=STOPS):
    return Decoder(select_backend(model), stops)


@torch.no_grad()
def compute_plain_logprob(model, prompt, answer, stops=()):
    rows = model(input_ids=torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    stop_logprob = rows[-1, stops].logsumexp(0).item() if stops else 0
    return sum(rows[index, token].item() for index, token in enumerate(answer)) + stop_logprob


def record_pass_lengths(model):
    lengths = []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    return lengths


def score_prompts(decoder, prefix=None, prompts=PROMPTS):
    prefix = prefix or TokenNode(PREFIX)
    return decoder.run([decoding.score_answers(TokenNode(prompt, prefix), ANSWERS) for prompt in prompts])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_score_answers_equals_a_plain_forward_pass(name):
    model, prefix = create_model(name), TokenNode(PREFIX, is_persistent=True)
    decoder = create_decoder(model)
    expected = [
        [compute_plain_logprob(model, PREFIX + prompt, answer, STOPS) for answer in ANSWERS] for prompt in PROMPTS
    ]
    for _ in ("computing the prefix", "reusing its cache"):
        torch.testing.assert_close(score_prompts(decoder, prefix), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", PACKED_ARCHITECTURES | CACHED_ARCHITECTURES)
def test_select_backend_returns_the_fastest_correct_backend(name):
    expected_class = TorchPackedBackend if name in PACKED_ARCHITECTURES else CachedBackend
    assert type(select_backend(create_model(name))) is expected_class


def test_select_backend_rejects_packing_for_a_model_that_ignores_positions():
    model = create_model()
    model.model.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"position_ids": None}), with_kwargs=True)
    assert type(select_backend(model)) is CachedBackend


def test_supports_tree_attention_is_false_under_flash_attention():
    model = create_model()
    model.config._attn_implementation_internal = "flash_attention_2"
    assert not packed.supports_tree_attention(model)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5", "lfm2", "gemma4"])
def test_decode_greedy_equals_generate(name):
    model = create_model(name)
    tasks = [decoding.decode_greedy(TokenNode(prompt, TokenNode(PREFIX)), 6) for prompt in PROMPTS]
    for prompt, tokens in zip(PROMPTS, create_decoder(model, [2]).run(tasks), strict=True):
        expected = model.generate(torch.tensor([PREFIX + prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
        assert tokens
        assert tokens == [token for token in expected[len(PREFIX + prompt) :] if token != 2]


def test_decoder_shares_one_pass_and_computes_a_persistent_prefix_once():
    model, prefix = create_model(), TokenNode(PREFIX, is_persistent=True)
    decoder = create_decoder(model)
    lengths = record_pass_lengths(model)
    for _ in range(2):
        score_prompts(decoder, prefix)
    assert len(lengths) == 2
    assert lengths[0] - lengths[1] == len(PREFIX)


def test_decoder_splits_a_long_input_into_passes_with_the_same_result(monkeypatch):
    model = create_model("gemma3")
    decoder = create_decoder(model)
    expected, lengths = score_prompts(decoder), record_pass_lengths(model)
    monkeypatch.setattr(packed, "TOKENS_PER_PASS_ON_CPU", 5)
    torch.testing.assert_close(score_prompts(decoder), expected, atol=1e-4, rtol=0)
    assert max(lengths) <= 5


def test_decoder_admits_tasks_under_the_byte_budget(monkeypatch):
    decoder = create_decoder(create_model())
    expected, sizes, step = score_prompts(decoder, prompts=PROMPTS * 20), [], decoder.backend.step
    monkeypatch.setattr(decoder_module, "KV_CACHE_BYTES", budget := 150 * decoder.backend.bytes_per_token)
    monkeypatch.setattr(
        decoder.backend, "step", lambda *args: sizes.append(args[-1].untyped_storage().nbytes()) or step(*args)
    )
    torch.testing.assert_close(score_prompts(decoder, prompts=PROMPTS * 20), expected, atol=1e-4, rtol=0)
    assert max(sizes) <= budget


def test_decoder_evicts_the_oldest_persistent_caches_over_the_budget(monkeypatch):
    decoder, prefixes = create_decoder(create_model()), [TokenNode(PREFIX, is_persistent=True) for _ in range(4)]
    monkeypatch.setattr(decoder_module, "KV_CACHE_BYTES", 2 * len(PREFIX) * decoder.backend.bytes_per_token)
    results = [score_prompts(decoder, prefix) for prefix in prefixes]
    assert [prefix.kv_cache is not None for prefix in prefixes] == [False, False, True, True]
    torch.testing.assert_close(score_prompts(decoder, prefixes[0]), results[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("repeats", [1, 4])
def test_decoder_makes_one_pass_and_one_host_copy_for_each_step_of_a_batch(monkeypatch, repeats):
    model, copies, copy_to_host = create_model(), [], torch.Tensor.cpu
    decoder = create_decoder(model, [2])
    lengths = record_pass_lengths(model)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor.shape[1]) or copy_to_host(tensor))
    decoder.run([decoding.decode_greedy(TokenNode(prompt), 3, 3) for prompt in PROMPTS * repeats])
    assert len(lengths) == len(copies) == 3
    assert max(copies) < model.config.vocab_size


def test_decoder_raises_on_nan_logits():
    model = create_model()
    decoder = create_decoder(model)
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(RuntimeError, match="logits are NaN"):
        score_prompts(decoder)


def test_score_choices_uses_only_the_distinguishing_tokens():
    model, prompt = create_model(), PROMPTS[0]
    choices = [[20, 21, 22, 23], [24], [24, 25, 26], [20, 21, 22, 23]]
    (logprobs,) = create_decoder(model).run([decoding.score_choices(TokenNode(prompt), choices)])
    expected = [compute_plain_logprob(model, prompt, *answer) for answer in (([20],), ([24], STOPS), ([24, 25],))]
    assert logprobs[:3] == pytest.approx(torch.tensor(expected).log_softmax(0).tolist(), abs=1e-4)
    assert logprobs[3] == logprobs[0]


def create_search(decode, width):
    return decoding.BeamSearchConfig(width, 3, decode, lambda tokens: False)


def convert_to_dict(candidates):
    return {candidate.answer: candidate.logprob for candidate in candidates}


def test_score_and_generate_returns_the_answers_above_the_threshold():
    model, prompt = create_model(vocabulary_size=9), [1, 3, 4]
    decoder, search = create_decoder(model, [2]), create_search(lambda tokens: "x".join(map(str, tokens)), 600)
    ((all_answers, _),) = decoder.run([decoding.generate_answers(TokenNode(prompt), search)])
    answers, threshold = [[3, 4], [3], [5]], all_answers[7].logprob - 1e-4
    ((logprobs, generated),) = decoder.run(
        [decoding.score_and_generate(TokenNode(prompt), answers, search, lambda _: threshold)]
    )
    assert logprobs == pytest.approx(
        [compute_plain_logprob(model, prompt, answer, [2]) for answer in answers], abs=1e-4
    )
    assert convert_to_dict(generated) == pytest.approx(convert_to_dict(all_answers[:8]), abs=1e-4)


def test_score_and_generate_makes_no_extra_pass_for_an_unreachable_threshold():
    model = create_model()
    decoder = create_decoder(model)
    lengths = record_pass_lengths(model)
    ((_, generated),) = decoder.run(
        [decoding.score_and_generate(TokenNode(PREFIX), ANSWERS, create_search(str, 3), lambda _: -0.01)]
    )
    assert generated == []
    assert len(lengths) == 1


def generate_answers(model, search):
    ((candidates, _),) = create_decoder(model, [2]).run([decoding.generate_answers(TokenNode([1, 3, 4]), search)])
    return convert_to_dict(candidates)


def enumerate_answers(model, decode):
    """Return every answer of up to three tokens, most probable first. One that reaches the limit needs no stop."""
    probabilities = {}
    for length in (1, 2, 3):
        for tokens in product([0, 1, 3, 4], repeat=length):
            probability = math.exp(compute_plain_logprob(model, [1, 3, 4], tokens, [2] if length < 3 else ()))
            probabilities[decode(tokens).lower()] = probabilities.get(decode(tokens).lower(), 0) + probability
    return {
        answer: math.log(probabilities[answer])
        for answer in sorted(probabilities, key=probabilities.get, reverse=True)
    }


def create_letter_decoder(letters):
    return lambda tokens: "".join(letters[token] for token in tokens)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("letters", ["wx-yz", "xX-yz"], ids=["distinct", "merged"])
def test_generate_answers_with_a_wide_beam_equals_enumeration(name, letters):
    model, decode = create_model(name, vocabulary_size=5), create_letter_decoder(letters)
    search = replace(create_search(decode, 100), pruning_threshold=1000)
    answers = {answer.lower(): logprob for answer, logprob in generate_answers(model, search).items()}
    expected = enumerate_answers(model, decode)
    assert answers == pytest.approx(expected, abs=1e-4)
    assert list(answers)[:10] == list(expected)[:10]


def test_generate_answers_with_a_narrow_beam_finds_the_best_answers():
    model, decode = create_model(vocabulary_size=5), create_letter_decoder("wx-yz")
    answers, expected = generate_answers(model, create_search(decode, 4)), enumerate_answers(model, decode)
    assert len(answers) == 4
    assert list(answers)[:2] == list(expected)[:2]
    assert answers == pytest.approx({answer: expected[answer] for answer in answers}, abs=1e-4)
