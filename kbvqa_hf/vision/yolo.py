"""YOLO detectors, through ultralytics. It is under the AGPL, so it is an extra that is imported only on request."""

import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import numpy as np
import torch
from huggingface_hub import cached_assets_path, is_offline_mode
from PIL import Image

from kbvqa_hf.schema import DetectedObject
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions
from kbvqa_hf.utils.image_sources import describe_image_source, is_url
from kbvqa_hf.utils.images import MAX_IMAGE_SIDE, DecodedImage
from kbvqa_hf.utils.imports import import_optional
from kbvqa_hf.vision.boxes import create_detections

DEFAULT_LONGEST_SIDE = 640
# Without these, ultralytics sends analytics, installs packages, prints, and unpickles anything in a weights file.
_ENVIRONMENT = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "ULTRALYTICS_SAFE_LOAD": "1",
}


class YoloDetector:
    """Calls the network directly, because ultralytics' predictor resets torch's thread count.

    See `load_detector` for the arguments.
    """

    def __init__(
        self,
        model_id: str,
        device: torch.device,
        dtype: torch.dtype,
        *,
        threshold: float,
        size: int | None,
        hub: HubOptions = DEFAULT_HUB_OPTIONS,
    ) -> None:
        ultralytics = _import_ultralytics()
        yolo = ultralytics.YOLO(_resolve_weights(model_id, hub), verbose=False)
        if yolo.task != "detect":
            raise ValueError(f"{model_id} is a YOLO model for the task '{yolo.task}'. Pass one for detection.")
        # The network computes boxes in pixels, which bfloat16 would round to multiples of 4.
        self.dtype = torch.float32 if dtype == torch.bfloat16 else dtype
        self.device, self.threshold, self.size = device, threshold, size
        self.use_batching = device.type != "cpu"
        self.labels = yolo.names
        self.stride = int(yolo.model.stride.max())
        self.model = yolo.model.eval().fuse(verbose=False).to(device, self.dtype)
        self._lock = threading.Lock()

    def detect(self, images: Sequence[DecodedImage]) -> list[tuple[DetectedObject, ...]]:
        if self.use_batching and images:
            return self._detect_batch(images)
        return [self._detect_batch([image])[0] for image in images]

    def _letterbox_image(self, image: Image.Image) -> np.ndarray:
        from ultralytics.data.augment import LetterBox

        longest_side = DEFAULT_LONGEST_SIDE
        if self.size:
            aspect_ratio = 4 / 3 if self.use_batching else max(image.size) / min(image.size)
            longest_side = min(round(self.size * aspect_ratio), MAX_IMAGE_SIDE)
        longest_side += -longest_side % self.stride
        return LetterBox(longest_side, auto=not self.use_batching, stride=self.stride)(image=np.asarray(image))

    @torch.inference_mode()
    def _detect_batch(self, images: Sequence[DecodedImage]) -> list[tuple[DetectedObject, ...]]:
        from ultralytics.utils.nms import non_max_suppression
        from ultralytics.utils.ops import scale_boxes

        pixels = torch.from_numpy(np.stack([self._letterbox_image(image.image) for image in images]))
        pixels = pixels.to(self.device).permute(0, 3, 1, 2).contiguous().to(self.dtype) / 255
        with self._lock:  # The head caches its anchors for the last input shape.
            output = self.model(pixels)[0]
        results = non_max_suppression(output.float(), self.threshold, end2end=self.model.end2end, host=True)
        detections = []
        for image, rows in zip(images, results, strict=True):
            width, height = image.image.size
            boxes = scale_boxes(pixels.shape[2:], rows[:, :4], (height, width)) / torch.tensor([width, height] * 2)
            labels = [self.labels[label] for label in rows[:, 5].int().tolist()]
            detections.append(create_detections(image, labels, rows[:, 4].tolist(), boxes.tolist()))
        return detections


def _resolve_weights(model_id: str, hub: HubOptions) -> str:
    """Return a local file or an architecture's name. Left to ultralytics, a download goes to the working directory."""
    from ultralytics.utils.checks import check_yolov5u_filename
    from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset, safe_download

    if is_url(model_id):
        name = f"{hashlib.sha256(model_id.encode()).hexdigest()[:16]}-{Path(urlsplit(model_id).path).name}"
    elif not model_id.lower().endswith(".pt"):
        return model_id
    else:
        # ultralytics replaces the original YOLOv3 and YOLOv5 weights, which it cannot load, with its "u" versions.
        name = check_yolov5u_filename(model_id, verbose=False)
        if (local_path := Path(name).expanduser()).is_file():
            return str(local_path.absolute())
        if name not in GITHUB_ASSETS_NAMES:
            raise FileNotFoundError(
                f"{name} is neither a file nor the name of ultralytics weights, such as yolo26n.pt."
            )
    assets_directory = Path(hub.cache_dir).expanduser() if hub.cache_dir else None
    path = cached_assets_path("kbvqa_hf", "yolo", assets_dir=assets_directory) / name
    if not path.is_file():
        if hub.local_files_only or is_offline_mode():
            raise FileNotFoundError(
                f"The YOLO weights {describe_image_source(model_id)} are not in {path.parent}, and downloads are "
                "disabled by `local_files_only=True` or HF_HUB_OFFLINE."
            )
        if is_url(model_id):
            safe_download(model_id, file=path, unzip=False)
        else:
            attempt_download_asset(path, unzip=False)
    return str(path)


def _import_ultralytics() -> ModuleType:
    """Import ultralytics, and undo what its import changes for the whole process."""
    import cv2

    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    open_image, save, opencv_thread_count = Image.open, torch.save, cv2.getNumThreads()
    has_thread_limit = "OMP_NUM_THREADS" in os.environ
    try:
        with np.printoptions(), torch._tensor_str.printoptions():
            # The top-level package imports lazily, so its patches would otherwise be applied after this function.
            return import_optional("ultralytics.models", "yolo")
    finally:
        Image.open, torch.save = open_image, save
        cv2.setNumThreads(opencv_thread_count)
        if not has_thread_limit:
            os.environ.pop("OMP_NUM_THREADS", None)
