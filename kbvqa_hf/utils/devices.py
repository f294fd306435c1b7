"""The device and the precision in which models run. Released metrics include this file: keep Python 3.11 syntax."""

import re
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch

DeviceLike: TypeAlias = str | int | torch.device | None
DtypeLike: TypeAlias = str | torch.dtype | None


def resolve_device(device: DeviceLike = None) -> torch.device:
    """Return `device` as transformers' pipelines interpret it. None is the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not isinstance(device, int | None):
        device_types = ["cpu", accelerator.type] if accelerator else ["cpu"]
        if not re.fullmatch(rf"({'|'.join(device_types)})(:\d+)?", str(device)):
            raise ValueError(f"`device=` cannot be {device!r}. This machine has {' and '.join(device_types)}.")
        return torch.device(device)
    if accelerator is None or (device is not None and device < 0):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index() if device is None else device)


def resolve_dtype(device: torch.device, dtype: DtypeLike = None) -> torch.dtype:
    """Return `dtype`, or by default bfloat16 where the hardware has it, since emulating it is slower than float32."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in (None, "auto"):
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise ValueError(f'`dtype=` is "auto", "float32", "bfloat16" or "float16", not {dtype!r}.')
        return getattr(torch, dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":  # Not float16, in which models that were trained in bfloat16 can overflow.
        return torch.bfloat16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype
    compiled: bool = False
    """Whether the models that have an int8 graph run on ONNX Runtime."""

    @classmethod
    def resolve(cls, device: DeviceLike = None, dtype: DtypeLike = None) -> Self:
        """Return the fastest configuration for this machine. An explicit `dtype` runs torch in exactly that dtype."""
        resolved_device = resolve_device(device)
        compiled = resolved_device.type == "cpu" and dtype in (None, "auto")
        return cls(resolved_device, resolve_dtype(resolved_device, dtype), compiled)

    @property
    def precision(self) -> str:
        return "int8" if self.compiled else str(self.dtype).removeprefix("torch.")
