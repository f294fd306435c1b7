"""Object detectors."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, PreTrainedConfig

from kbvqa_hf.runtime.weights import load_model
from kbvqa_hf.schema import DetectedObject
from kbvqa_hf.utils.hub import DEFAULT_HUB_OPTIONS, HubOptions, is_yolo_id
from kbvqa_hf.utils.images import DecodedImage
from kbvqa_hf.vision.boxes import create_detections
from kbvqa_hf.vision.yolo import YoloDetector

MAX_ASPECT_RATIO = 8
"""A more elongated image is squeezed, because its short side would otherwise be resized to zero pixels."""


class Detector(Protocol):
    model: torch.nn.Module
    threshold: float
    size: int | None
    use_batching: bool
    """Whether images are padded to one fixed shape and run together. It is set except on a CPU, where it is slower."""

    def detect(self, images: Sequence[DecodedImage]) -> list[tuple[DetectedObject, ...]]:
        """Return each image's objects, in descending order of score. They do not depend on the other images."""


def load_detector(
    model_id: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    threshold: float,
    size: int | None = None,
    hub: HubOptions = DEFAULT_HUB_OPTIONS,
) -> Detector:
    """Load an object detector.

    Args:
        model_id: An `AutoModelForObjectDetection` checkpoint, or YOLO weights that end in `.pt` or `.yaml`.
        device: The device that runs the model.
        dtype: The model's precision. A model that is known to fail in it runs in float32.
        threshold: The minimum score of an object.
        size: The shortest side of the model's input. None uses the model's default.
        hub: The options for downloads.

    Returns:
        The detector.

    Raises:
        ValueError: If `threshold` or `size` is out of range, or a YOLO model is for another task.
        OSError: If the model cannot be found or downloaded.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"The detector's `threshold=` must be between 0 and 1, not {threshold}.")
    if size is not None and size < 32:
        raise ValueError(f"The detector's `size=` must be at least 32 pixels, not {size}.")
    detector_class = YoloDetector if is_yolo_id(str(model_id)) else TransformersDetector
    return detector_class(str(model_id), device, dtype, threshold=threshold, size=size, hub=hub)


class TransformersDetector:
    """A detector for any `AutoModelForObjectDetection`. See `load_detector` for the arguments."""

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
        hub_kwargs = hub.get_kwargs(model_id)
        config = AutoConfig.from_pretrained(model_id, **hub_kwargs)
        # Deformable attention calls `grid_sample`, which returns NaN in half precision on a CPU.
        if device.type == "cpu" and hasattr(config, "decoder_n_points"):
            dtype = torch.float32
        self.device, self.dtype, self.threshold, self.size = device, dtype, threshold, size
        self.use_batching = device.type != "cpu"
        self.image_processor = AutoImageProcessor.from_pretrained(model_id, **hub_kwargs)
        model = load_model(_get_model_class(config), model_id, config=config, dtype=dtype, **hub_kwargs)
        self.model = model.to(device, memory_format=torch.channels_last)
        self._has_pixel_mask = "pixel_mask" in inspect.signature(model.forward).parameters

    def detect(self, images: Sequence[DecodedImage]) -> list[tuple[DetectedObject, ...]]:
        if not self.use_batching:
            return [self._detect_batch([image], [self.preprocess_image(image)])[0] for image in images]
        # DETR's output depends on the amount of padding, so the padded shape must not depend on the batch.
        inputs = [self._pad_inputs(self.preprocess_image(image)) for image in images]
        indices_by_shape = defaultdict(list)
        for index, tensors in enumerate(inputs):
            indices_by_shape[tensors["pixel_values"].shape].append(index)
        detections: dict[int, tuple[DetectedObject, ...]] = {}
        for indices in indices_by_shape.values():
            outputs = self._detect_batch([images[index] for index in indices], [inputs[index] for index in indices])
            detections.update(zip(indices, outputs, strict=True))
        return [detections[index] for index in range(len(images))]

    def preprocess_image(self, image: DecodedImage) -> dict[str, torch.Tensor]:
        """Return the model's unpadded inputs for `image`, as a batch of one on the CPU."""
        pixels = image.image
        max_side = min(pixels.size) * MAX_ASPECT_RATIO
        pixels = pixels.resize((min(pixels.width, max_side), min(pixels.height, max_side)))
        inputs = self.image_processor(images=pixels, size=self._get_sides(), return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}

    def _get_sides(self) -> dict[str, int]:
        sides = {name: side for name, side in dict(self.image_processor.size).items() if side}
        scale = self.size / min(sides.values()) if self.size else 1
        return {name: round(side * scale) for name, side in sides.items()}

    def _pad_inputs(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        padded_side = self._get_sides().get("longest_edge")
        if padded_side is None or not self._has_pixel_mask:
            return inputs
        pixel_values = inputs["pixel_values"]
        height, width = pixel_values.shape[-2:]
        padding = (0, padded_side - width, 0, padded_side - height)
        pixel_mask = torch.ones(1, height, width, dtype=torch.bool)
        return {"pixel_values": pad(pixel_values, padding), "pixel_mask": pad(pixel_mask, padding)}

    @torch.inference_mode()
    def _detect_batch(
        self, images: Sequence[DecodedImage], inputs: Sequence[dict[str, torch.Tensor]]
    ) -> list[tuple[DetectedObject, ...]]:
        batch = {name: torch.cat([tensors[name] for tensors in inputs]).to(self.device) for name in inputs[0]}
        batch["pixel_values"] = batch["pixel_values"].to(self.dtype, memory_format=torch.channels_last)
        output = self.model(**batch)
        # In half precision, scores near 1 would tie.
        output.logits, output.pred_boxes = output.logits.cpu().float(), output.pred_boxes.cpu().float()
        if output.logits.isnan().any():
            raise RuntimeError(f'The detector returned NaN in {self.dtype}. Pass `dtype="float32"`.')
        results = self.image_processor.post_process_object_detection(
            output, threshold=self.threshold, target_sizes=[(1, 1)] * len(images)
        )
        id2label = self.model.config.id2label
        return [
            create_detections(
                image,
                [id2label[label] for label in result["labels"].tolist()],
                result["scores"].tolist(),
                result["boxes"].tolist(),
            )
            for image, result in zip(images, results, strict=True)
        ]


def _get_model_class(config: PreTrainedConfig) -> type:
    if config.model_type != "detr":
        return AutoModelForObjectDetection
    from transformers import DetrForObjectDetection as BaseModel

    class DetrForObjectDetection(BaseModel):
        # DETR's checkpoints have unused batch norm counters, which transformers' pattern misses and warns about.
        _keys_to_ignore_on_load_unexpected = (r"num_batches_tracked$",)

    return DetrForObjectDetection
