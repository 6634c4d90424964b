import pytest
import torch

from shared.core.errors import SfadaError
from shared.learning.config.device import get_compute_dtype, select_device, verify_device


def test_device_that_cannot_run_a_kernel_is_rejected():
    verify_device(torch.device("cpu"))
    with pytest.raises(SfadaError, match="cannot compute on meta"):
        verify_device(torch.device("meta"))


def test_select_device_rejects_cuda_without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto").type == "cpu"
    with pytest.raises(SfadaError, match="no GPU"):
        select_device("cuda")


def test_select_device_prefers_gpu_unless_cpu_is_requested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [select_device(name).type for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_compute_dtype_is_bfloat16_only_with_native_support(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert get_compute_dtype(torch.device("cpu")) == dtype
