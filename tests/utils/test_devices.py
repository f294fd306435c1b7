import pytest
import torch

from kbvqa_hf.utils.devices import DeviceConfig, resolve_device, resolve_dtype


def set_accelerator(monkeypatch, name):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: name and torch.device(name))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)


@pytest.mark.parametrize("device", [None, 0, -1, "cpu"])
def test_resolve_uses_the_int8_path_without_an_accelerator(monkeypatch, device):
    set_accelerator(monkeypatch, None)
    config = DeviceConfig.resolve(device)
    assert config.device == torch.device("cpu")
    assert config.precision == "int8"


def test_resolve_avoids_float16_on_mps(monkeypatch):
    set_accelerator(monkeypatch, "mps")
    assert DeviceConfig.resolve() == DeviceConfig(torch.device("mps:0"), torch.bfloat16)


@pytest.mark.parametrize(
    ("is_native", "gpu_dtype", "cpu_dtype"),
    [(True, torch.bfloat16, torch.bfloat16), (False, torch.float16, torch.float32)],
)
def test_resolve_uses_bfloat16_only_where_it_is_native(monkeypatch, is_native, gpu_dtype, cpu_dtype):
    set_accelerator(monkeypatch, "cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: is_native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert DeviceConfig.resolve() == DeviceConfig(torch.device("cuda:0"), gpu_dtype)
    assert resolve_device(1) == torch.device("cuda:1")
    assert resolve_dtype(resolve_device(-1)) == cpu_dtype
