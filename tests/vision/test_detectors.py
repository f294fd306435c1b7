import json
import logging

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from kbvqa_hf.utils.hub import HubOptions
from kbvqa_hf.utils.images import DecodedImage, load_image
from kbvqa_hf.vision.detectors import load_detector

CPU = torch.device("cpu")
TINY_CONFIG = {
    "d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16,
    "num_queries": 6, "id2label": {0: "kite", 1: "cat", 2: "vase"}, "backbone": "test_resnet",
}  # fmt: skip


def create_noise(width, height):
    return load_image(np.random.default_rng(width).integers(0, 255, (height, width, 3), dtype=np.uint8))


IMAGES = [create_noise(120, 80), create_noise(50, 200), create_noise(2000, 1), create_noise(1, 1)]


@pytest.fixture(scope="module", params=["Detr", "DeformableDetr"])
def model_directory(request, tmp_path_factory):
    """A tiny detector, whose config names its timm backbone as the published checkpoints do."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp(request.param)
    config = getattr(transformers, f"{request.param}Config")(**TINY_CONFIG)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    saved_config = json.loads((directory / "config.json").read_text(encoding="utf-8"))
    del saved_config["backbone_config"]
    saved_config |= {"backbone": "test_resnet", "use_timm_backbone": True, "use_pretrained_backbone": True}
    (directory / "config.json").write_text(json.dumps(saved_config), encoding="utf-8")
    size = {"shortest_edge": 96, "longest_edge": 160}
    getattr(transformers, f"{request.param}ImageProcessor")(size=size).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("use_batching", [False, True])
def test_detect_matches_a_plain_forward_pass(model_directory, use_batching):
    processor = transformers.AutoImageProcessor.from_pretrained(model_directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(model_directory)
    padding = {"do_pad": True, "pad_size": {"height": 160, "width": 160}} if use_batching else {}
    output = model(**processor(images=IMAGES[0].image, return_tensors="pt", **padding))
    [expected] = processor.post_process_object_detection(output, threshold=0, target_sizes=[(80, 120)])
    detector = load_detector(model_directory, CPU, torch.float32, threshold=0)
    detector.use_batching = use_batching
    [objects] = detector.detect(IMAGES[:1])
    expected_scores = sorted(expected["scores"].tolist(), reverse=True)
    assert [item.score for item in objects] == pytest.approx(expected_scores, abs=1e-4)
    best_index = expected["scores"].argmax()
    assert objects[0].label == model.config.id2label[expected["labels"][best_index].item()]
    clipped_box = expected["boxes"][best_index].clamp(min=0).minimum(torch.tensor([120, 80, 120, 80]))
    assert objects[0].box == pytest.approx(clipped_box.tolist(), abs=0.05)


def test_detect_does_not_depend_on_the_batch(model_directory):
    detector = load_detector(model_directory, CPU, torch.float32, threshold=0, size=64)
    assert detector.detect(IMAGES) == [detector.detect([image])[0] for image in IMAGES]
    assert detector.preprocess_image(IMAGES[0])["pixel_values"].shape == (1, 3, 64, 96)


def test_batched_detect_runs_one_forward_pass_and_does_not_depend_on_the_batch(model_directory, monkeypatch):
    detector = load_detector(model_directory, CPU, torch.float32, threshold=0, size=64)
    detector.use_batching = True
    unbatched_results = [detector.detect([image])[0] for image in IMAGES]
    calls = []
    detector.model.register_forward_hook(lambda *_: calls.append("forward"))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: calls.append("copy") or tensor)
    results = detector.detect(IMAGES)
    assert calls == ["forward", "copy", "copy"]
    for objects, expected in zip(results, unbatched_results, strict=True):
        assert [item.score for item in objects] == pytest.approx([item.score for item in expected], abs=1e-5)


def test_detect_scales_boxes_to_the_full_size(model_directory):
    detector = load_detector(model_directory, CPU, torch.bfloat16, threshold=0)
    [small, *_], [large, *_] = detector.detect([IMAGES[0], DecodedImage("", IMAGES[0].image, (1200, 800))])
    assert large.box == pytest.approx([10 * edge for edge in small.box], abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_directory", ["DeformableDetr"], indirect=True)
def test_deformable_detr_gives_float32_results_when_half_precision_is_requested_on_cpu(model_directory, dtype):
    expected = load_detector(model_directory, CPU, torch.float32, threshold=0).detect(IMAGES[:1])
    assert expected[0]
    assert load_detector(model_directory, CPU, dtype, threshold=0).detect(IMAGES[:1]) == expected


def test_detect_raises_on_nan_instead_of_finding_nothing(model_directory):
    detector = load_detector(model_directory, CPU, torch.float32, threshold=0)
    next(detector.model.parameters()).data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        detector.detect(IMAGES[:1])


def test_threshold_filters_objects_and_is_validated(model_directory):
    image = load_image(Image.new("RGB", (64, 64)))
    assert load_detector(model_directory, CPU, torch.float32, threshold=1).detect([image]) == [()]
    with pytest.raises(ValueError, match="between 0 and 1"):
        load_detector(model_directory, CPU, torch.float32, threshold=70)


def test_load_detector_passes_hub_options_to_every_download(model_directory, monkeypatch):
    tokens = []
    for loader in (transformers.AutoConfig, transformers.AutoImageProcessor, transformers.PreTrainedModel):

        def record_token(cls, *args, from_pretrained=loader.from_pretrained.__func__, **kwargs):
            tokens.append(kwargs.get("token"))
            return from_pretrained(cls, *args, **kwargs)

        monkeypatch.setattr(loader, "from_pretrained", classmethod(record_token))
    load_detector(model_directory, CPU, torch.float32, threshold=0, hub=HubOptions(token="hf_test"))
    assert len(tokens) >= 3
    assert set(tokens) == {"hf_test"}


def test_load_detector_does_not_patch_transformers(model_directory):
    load_detector(model_directory, CPU, torch.float32, threshold=0)
    assert r"num_batches_tracked$" not in (
        transformers.DetrForObjectDetection._keys_to_ignore_on_load_unexpected or ()
    )


@pytest.mark.real_models
def test_detr_loads_without_a_warning_and_finds_the_cat(caplog, monkeypatch):
    cat = pytest.importorskip("skimage.data").chelsea()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    detector = load_detector("facebook/detr-resnet-50", CPU, torch.float32, threshold=0.7, size=256)
    assert "LOAD REPORT" not in caplog.text
    assert detector.detect([load_image(cat)])[0][0].label == "cat"
