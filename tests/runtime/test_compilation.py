"""Int8 graphs against the torch modules that they were written from, and their cache."""

import copy
import os

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from torch import nn

from kbvqa_hf import KBVQAProcessor, pipeline
from kbvqa_hf.runtime import graph_writers
from kbvqa_hf.runtime.compilation import GRAPH_FILE, MANIFEST_FILE, WEIGHTS_FILE, CompiledGraph, GraphId
from kbvqa_hf.runtime.onnx_graph import write_graph
from tests import tiny_models

ROW = {
    "question": "Which animal is this?",
    "photo_hash": "0",
    "caption": "A dog.",
    "candidates": [{"answer": answer, "logprob": -2.0} for answer in ("dog", "red cat", "a blue person", "green")],
}
OUTLIER_CHANNELS = [3, 40]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))


@pytest.fixture
def written_graphs(monkeypatch):
    """The directory of each language model's graph that is written."""
    directories, write = [], graph_writers.write_llama_graph
    monkeypatch.setattr(graph_writers, "write_llama_graph", lambda *args: directories.append(args[0]) or write(*args))
    return directories


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = nn.Linear(256, 512).requires_grad_(False)
    layer.weight[:, OUTLIER_CHANNELS] /= 200
    return layer


def create_activations(row_count, seed=0):
    scales = torch.ones(256).index_fill(0, torch.tensor(OUTLIER_CHANNELS), 200)
    return torch.randn(row_count, 256, generator=torch.Generator().manual_seed(seed)) * scales


def compile_layer(layer, revision="1"):
    def write(directory):
        with write_graph(directory) as graph, graph.calibrate(layer) as calibrated:
            calibrated(create_activations(64, seed=1))
            graph.add_output(*graph.add_linear(graph.add_input("inputs"), calibrated))

    return CompiledGraph(GraphId("layer", revision), write)


def run_layer(graph, inputs=None):
    return graph.run({"inputs": (create_activations(9) if inputs is None else inputs).numpy()})[0]


def test_int8_product_is_accurate_despite_outlier_channels(layer):
    expected = layer(create_activations(9))
    assert (run_layer(compile_layer(layer)) - expected).norm() < 0.03 * expected.norm()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_int8_product_of_a_row_is_independent_of_other_rows(layer):
    graph, inputs = compile_layer(layer), create_activations(9)
    assert torch.equal(run_layer(graph, torch.cat([inputs[:1], 50 * inputs[1:]]))[0], run_layer(graph)[0])


def test_graph_cache_discards_an_interrupted_compilation(layer):
    def write_partially(directory):
        (directory / GRAPH_FILE).write_text("half a graph", encoding="utf-8")
        raise KeyboardInterrupt

    expected = run_layer(compile_layer(layer))
    with pytest.raises(KeyboardInterrupt):
        CompiledGraph(GraphId("layer", "2"), write_partially)
    assert torch.equal(run_layer(compile_layer(layer)), expected)


@pytest.mark.parametrize("name", [GRAPH_FILE, WEIGHTS_FILE, MANIFEST_FILE])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: data[:-50] + bytes(50)], ids=["cut", "zeroed"]
)
def test_graph_cache_rebuilds_a_damaged_file(layer, name, damage):
    graph = compile_layer(layer)
    expected, path = run_layer(graph), graph.directory / name
    del graph
    path.write_bytes(damage(path.read_bytes()))
    assert torch.equal(run_layer(compile_layer(layer)), expected)


def test_graph_cache_is_bypassed_if_it_is_not_writable(layer, tmp_path, monkeypatch):
    expected = run_layer(compile_layer(layer))
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="HF_ASSETS_CACHE"):
        assert torch.equal(run_layer(compile_layer(layer)), expected)


def compute_reader_logprobs(directory, dtype, **kwargs):
    vqa = pipeline("kb-vqa", model=str(directory), device="cpu", dtype=dtype, **kwargs)
    (best,) = vqa(ROW, effort="high", return_evidence=True)
    logprobs = {candidate["answer"]: candidate["reader_logprob"] for candidate in best["evidence"]["candidates"]}
    return np.array([logprobs[candidate["answer"]] for candidate in ROW["candidates"]])


def test_reader_is_compiled_once_and_again_when_its_directory_changes(tmp_path, written_graphs):
    tiny_models.save(tmp_path, *tiny_models.create_reader(initializer_range=0.1))
    first = compute_reader_logprobs(tmp_path, "auto")
    assert first == pytest.approx(compute_reader_logprobs(tmp_path, "float32"), abs=0.2)
    assert (compute_reader_logprobs(tmp_path, "auto") == first).all()
    assert len(written_graphs) == 1
    tiny_models.save(tmp_path, *tiny_models.create_reader(seed=1, initializer_range=0.1))
    changed = compute_reader_logprobs(tmp_path, "auto")
    assert changed == pytest.approx(compute_reader_logprobs(tmp_path, "float32"), abs=0.2)
    assert changed != pytest.approx(first, abs=0.4)
    assert written_graphs == written_graphs[:1] * 2


def test_readers_in_subfolders_have_their_own_graphs(tmp_path):
    tiny_models.create_reader()[0].config.save_pretrained(tmp_path)
    for seed, name in enumerate(("first", "second")):
        tiny_models.save(tmp_path / name, *tiny_models.create_reader(seed=seed, initializer_range=0.1))
    for name in ("first", "second"):
        logprobs = compute_reader_logprobs(tmp_path, "auto", model_kwargs={"subfolder": name})
        assert logprobs == pytest.approx(compute_reader_logprobs(tmp_path / name, "float32"), abs=0.2)


@pytest.mark.parametrize("is_tied", [True, False])
def test_adapter_and_markers_are_compiled_into_the_base_model(tmp_path, written_graphs, is_tied):
    model, tokenizer = tiny_models.create_reader(initializer_range=0.1, tie_word_embeddings=is_tied)
    model.name_or_path = base = tiny_models.save(tmp_path / "base", model, tokenizer)
    processor = KBVQAProcessor(copy.deepcopy(tokenizer), builtin_examples=False, instruction="")
    modules = {"target_modules": ["v_proj", "down_proj"], "trainable_token_indices": processor.add_markers()}
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **modules))
    next(weight for name, weight in model.named_parameters() if "tokens_delta" in name).data.normal_(std=0.3)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    processor.save_pretrained(tmp_path / "adapter")
    logprobs = compute_reader_logprobs(tmp_path / "adapter", "auto")
    assert logprobs == pytest.approx(compute_reader_logprobs(tmp_path / "adapter", "float32"), abs=0.2)
    assert logprobs != pytest.approx(compute_reader_logprobs(base, "float32", processor=tmp_path / "adapter"), abs=0.4)
    vqa = pipeline("kb-vqa", model=str(tmp_path / "adapter"), device="cpu")
    vqa(ROW, effort="high")
    assert len(written_graphs) == 1
    assert "model" not in vars(vqa.reader.loaded)
    assert vqa.model.peft_config["default"].r == 4


def test_compiled_captioner_matches_torch(tiny_components, noise_images):
    def compute_embeddings(dtype):
        processor = KBVQAProcessor(**{**tiny_components, "dtype": dtype, "device": "cpu"})
        features = [context.question_features for context in processor.describe(noise_images[:2], ["Why?"] * 2)]
        assert bool(processor.extractor.get_captioner().graph_id) == (dtype == "auto")
        return np.array([(item.image_embedding, item.latent_embedding) for item in features])

    compiled, exact = compute_embeddings("auto"), compute_embeddings("float32")
    error, between_images = np.linalg.norm(compiled - exact, axis=-1), np.linalg.norm(exact[0] - exact[1], axis=-1)
    assert (error < between_images / 3).all()
