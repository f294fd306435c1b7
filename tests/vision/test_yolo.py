import os
import pickle
import shutil
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from kbvqa_hf.utils.hub import HubOptions
from kbvqa_hf.utils.images import load_image
from kbvqa_hf.vision.detectors import load_detector

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="requires the yolo extra")
CPU = torch.device("cpu")
IMAGE = load_image(np.random.default_rng(0).integers(0, 255, (90, 160, 3), dtype=np.uint8))


def get_process_state():
    functions = Image.open, torch.save
    thread_counts = torch.get_num_threads(), cv2.getNumThreads(), os.environ.get("OMP_NUM_THREADS")
    return functions, thread_counts, np.get_printoptions()


INITIAL_OPEN, INITIAL_SAVE = Image.open, torch.save


@pytest.fixture(scope="module", autouse=True)
def settings_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        yield


@pytest.fixture(scope="module", params=["yolov5n.yaml", "yolo26n.yaml"])
def weights_path(request, tmp_path_factory):
    load_detector(request.param, CPU, torch.float32, threshold=0)
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo = YOLO(request.param)
    for _ in range(20):  # Until its batch norms have statistics, a random network's output ignores the image.
        yolo.model.train()(torch.rand(2, 3, 64, 64))
    path = tmp_path_factory.mktemp("weights") / "random.pt"
    yolo.save(path)
    return str(path)


def test_load_detector_keeps_ultralytics_offline_and_the_process_unchanged():
    state = get_process_state()
    load_detector("yolov5n.yaml", CPU, torch.bfloat16, threshold=0.5, size=64).detect([IMAGE])
    assert get_process_state() == state
    assert (Image.open, torch.save) == (INITIAL_OPEN, INITIAL_SAVE)
    from ultralytics import utils

    assert (utils.ONLINE, utils.AUTOINSTALL, utils.SAFE_LOAD) == (False, False, True)


def test_detect_matches_the_ultralytics_predictor(weights_path):
    from ultralytics import YOLO

    [objects] = load_detector(weights_path, CPU, torch.float32, threshold=1e-5, size=72).detect([IMAGE])
    thread_count = torch.get_num_threads()
    [expected] = YOLO(weights_path).predict(IMAGE.image, imgsz=128, conf=1e-5, device="cpu", verbose=False)
    torch.set_num_threads(thread_count)
    assert [item.score for item in objects[:5]] == pytest.approx(expected.boxes.conf[:5].tolist(), rel=1e-3)
    assert objects[0].label == expected.names[int(expected.boxes.cls[0])]
    assert objects[0].box == pytest.approx(expected.boxes.xyxy[0].tolist(), abs=0.05)


def test_batched_detect_runs_one_forward_pass_and_does_not_depend_on_the_batch(weights_path):
    detector = load_detector(weights_path, CPU, torch.float32, threshold=1e-5, size=72)
    detector.use_batching = True
    images = [IMAGE, load_image(IMAGE.image.rotate(90, expand=True)), load_image(Image.new("RGB", (2000, 1)))]
    unbatched_results = [detector.detect([image])[0] for image in images]
    calls = []
    detector.model.register_forward_hook(lambda *_: calls.append("forward"))
    for objects, expected in zip(detector.detect(images), unbatched_results, strict=True):
        assert objects[0].score == pytest.approx(expected[0].score, rel=1e-4)
    assert calls == ["forward"]


def test_named_weights_are_downloaded_once_into_the_cache(weights_path, tmp_path, monkeypatch):
    urls = []

    def fake_download(url, file, **options):
        urls.append(url)
        shutil.copy(weights_path, file)

    monkeypatch.setattr("ultralytics.utils.downloads.safe_download", fake_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    for local_files_only in (False, True):
        hub = HubOptions(cache_dir=tmp_path / "cache", local_files_only=local_files_only)
        load_detector("yolov5s.pt", CPU, torch.float32, threshold=0.5, hub=hub)
    assert [url.rpartition("/")[2] for url in urls] == ["yolov5su.pt"]
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.pt")] == ["cache"]


@pytest.mark.parametrize(
    ("model_id", "local_files_only", "offline", "message"),
    [
        ("yolo26n.pt", True, False, "downloads are disabled"),
        ("yolo26n.pt", False, True, "downloads are disabled"),
        ("runs/best.pt", False, False, "neither a file nor"),
    ],
)
def test_missing_weights_cause_no_request(model_id, local_files_only, offline, message, tmp_path, monkeypatch):
    monkeypatch.setattr("requests.get", lambda url, **options: pytest.fail(f"requested {url}"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    hub = HubOptions(cache_dir=tmp_path, local_files_only=local_files_only)
    with pytest.raises(FileNotFoundError, match=message):
        load_detector(model_id, CPU, torch.float32, threshold=0.5, hub=hub)


def test_load_detector_does_not_unpickle_other_objects(tmp_path):
    torch.save({"model": Image.new("L", (1, 1))}, tmp_path / "other.pt")
    with pytest.raises((TypeError, pickle.UnpicklingError), match=r"other\.pt"):
        load_detector(str(tmp_path / "other.pt"), CPU, torch.float32, threshold=0.5)


def test_load_detector_rejects_a_model_for_another_task():
    with pytest.raises(ValueError, match="'classify'"):
        load_detector("yolov8n-cls.yaml", CPU, torch.float32, threshold=0.5)
