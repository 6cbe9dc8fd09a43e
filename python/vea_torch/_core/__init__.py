"""The C core, through cffi, and the vea program."""

from .library import check, ffi, lib
from .tensors import describe, dtype_code, gpu_of, stream_of
from .variants import Variant, find_variant, variants

__all__ = [
    "Variant",
    "check",
    "describe",
    "dtype_code",
    "ffi",
    "find_variant",
    "gpu_of",
    "lib",
    "stream_of",
    "variants",
]
