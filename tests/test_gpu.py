"""The CUDA paths, against the CPU's. On a machine with a GPU, the other tests' pipelines run there too."""

import pytest
import torch

from kbvqa_hf import KBVQATrainer, pipeline
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.trainer import training_arguments
from tests import tiny_models, tiny_vlms
from tests.modeling.training.synthetic_data import described_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
QUESTION = "What color is this?"


@pytest.fixture(scope="module")
def wide_reader(tmp_path_factory):
    """The kernels of bitsandbytes need layers of at least 64."""
    return tiny_models.save(tmp_path_factory.mktemp("wide"), *tiny_models.create_reader(hidden_size=64, head_dim=32))


@pytest.fixture
def components(tiny_components, tiny_detector):
    return tiny_components | {"detector": tiny_detector, "detector_threshold": 0, "detector_size": None}


@pytest.fixture
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_same_answers(actual, expected):
    assert [best["answer"] for [best] in actual] == [best["answer"] for [best] in expected]
    assert [best["score"] for [best] in actual] == pytest.approx([best["score"] for [best] in expected], abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"answering": "generate"}, {"choices": ["red", "green blue"]}, {"guided_captions": 2}]
)
def test_pipeline_gives_the_answers_of_the_cpu(tiny_reader, tiny_components, noise_images, exact_float32, settings):
    """Without the detector, whose input is padded on a GPU."""
    on_cpu, on_gpu = (
        pipeline("kb-vqa", model=tiny_reader, device=device, effort="high", **tiny_components, **settings)
        for device in ("cpu", "cuda")
    )
    assert_same_answers(on_gpu(noise_images, QUESTION), on_cpu(noise_images, QUESTION))


@pytest.mark.parametrize("name", tiny_vlms.FACTORIES)
def test_vlm_gives_the_answers_and_uses_the_backend_of_the_cpu(name, noise_images, exact_float32):
    settings = {"detector": None, "ocr": False, "candidates": 3, "effort": "high", "dtype": "float32"}
    on_cpu, on_gpu = (
        pipeline("kb-vqa", model=tiny_vlms.FACTORIES[name](), device=device, **settings) for device in ("cpu", "cuda")
    )
    assert_same_answers(on_gpu(noise_images[:2], QUESTION), on_cpu(noise_images[:2], QUESTION))
    assert type(on_gpu.reader.decoder.backend) is type(on_cpu.reader.decoder.backend)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"dtype": "float16"},
        {"device_map": "auto"},
        *({"reader_bits": bits, "captioner_bits": bits} for bits in (4, 8)),
    ],
    ids=str,
)
def test_every_model_runs_on_the_gpu_by_default(wide_reader, components, noise_images, kwargs):
    vqa = pipeline("kb-vqa", model=wide_reader, effort="high", **components | {"dtype": None} | kwargs)
    assert all(0 <= best["score"] <= 1 for [best] in vqa(noise_images, QUESTION))
    extractor = vqa.processor.extractor
    models = vqa.model, extractor.get_captioner().model, extractor.get_detector().model
    assert [model.device.type for model in models] == ["cuda"] * 3
    assert vqa.model.dtype != torch.float32


@pytest.mark.parametrize(("dtype", "bits"), [("auto", None), ("float16", None), ("auto", 4), ("float16", 4)])
def test_reader_trained_on_the_gpu_generates_its_target(wide_reader, tmp_path, dtype, bits):
    rows = [row | {"answers": ["green blue"]} for row in described_rows(4)]
    recipe = Recipe(wide_reader, dtype=dtype, bits=bits, batch_size=4, learning_rate=0.01, warmup=0, epochs=30)
    recipe = recipe.with_overrides(markers=True)
    args = training_arguments(recipe, tmp_path / "run", save_strategy="no", disable_tqdm=True)
    trainer = KBVQATrainer(args=args, train_dataset=rows, recipe=recipe)
    initial_loss = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    assert trainer.model.device.type == "cuda"
    assert trainer.evaluate(rows)["eval_loss"] < initial_loss / 4
    trainer.save_model(tmp_path / "out")
    assert pipeline("kb-vqa", model=str(tmp_path / "out"))(rows[0])[0]["answer"] == "green blue"
