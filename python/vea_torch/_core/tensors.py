"""Describing PyTorch's tensors to the core, with no copy."""

from typing import Any

import torch
from torch import Tensor

from .._pytorch import current_raw_stream
from .library import ffi, lib

DTYPES = {
    torch.float64: "VEA_F64",
    torch.float32: "VEA_F32",
    torch.float16: "VEA_F16",
    torch.bfloat16: "VEA_BF16",
    torch.float8_e4m3fn: "VEA_E4M3",
    torch.float8_e5m2: "VEA_E5M2",
    torch.int8: "VEA_I8",
    torch.uint8: "VEA_U8",
    torch.bool: "VEA_U8",
    torch.int32: "VEA_I32",
    torch.int64: "VEA_I64",
}


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"vea has no dtype for {dtype}")
    code: int = getattr(lib, DTYPES[dtype])
    return code


def gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def stream_of(tensor: Tensor) -> Any:
    """The current stream of the tensor's GPU as a pointer, or NULL on the CPU."""
    return ffi.cast("void *", current_raw_stream(tensor.get_device())) if tensor.is_cuda else ffi.NULL


def describe(tensor: Tensor) -> Any:
    """A vea_tensor, which is valid while the tensor lives. `ffi.addressof` gives a pointer to it."""
    device = (lib.VEA_CUDA, tensor.get_device()) if tensor.is_cuda else (lib.VEA_CPU, 0)
    data, shape = ffi.cast("void *", tensor.data_ptr()), tensor.shape
    fields = data, ffi.NULL, dtype_code(tensor.dtype), device, len(shape), shape, tensor.stride()
    return ffi.new("vea_tensor *", fields)[0]
