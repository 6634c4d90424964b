"""Selection of the compute device and its floating-point precision."""

import torch

from shared.core.errors import InvalidInputError
from shared.learning.config.options import DevicePreference

CPU = torch.device("cpu")


def select_device(preference: DevicePreference) -> torch.device:
    """Return the GPU if available and allowed by `preference`. Raise if `cuda` is requested but missing."""
    if preference == "cuda" and not torch.cuda.is_available():
        raise InvalidInputError(
            "The device is set to cuda, but PyTorch finds no GPU here. Choose auto or cpu."
        )
    return torch.device("cuda" if preference != "cpu" and torch.cuda.is_available() else "cpu")


def verify_device(device: torch.device) -> None:
    """Run a convolution on `device`, because PyTorch also lists GPUs that its build has no kernels for."""
    try:
        ones = torch.ones(1, 1, 3, 3, device=device, dtype=get_compute_dtype(device))
        torch.conv2d(ones, ones).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(
            f"PyTorch {torch.__version__} cannot compute on {device} ({cause}). Its default CUDA build needs "
            "a Turing or newer GPU. Install another build, or set the device to cpu."
        ) from error


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32, which is faster than emulation."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32
