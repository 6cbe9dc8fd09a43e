"""vea's own benchmark, on PyTorch's tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import check, describe, dtype_code, ffi, lib
from ..backends import launch
from ..backends.external import VariantLike
from ..problem.keywords import Keywords, splits_code
from ..problem.quantizer import DEFAULTS, Quantizer
from ..problem.sdpa import Call, to_problem
from ..problem.types import Request, new_output
from .functional import to_request


class Timing(NamedTuple):
    median_us: float
    min_us: float
    max_us: float
    spread: float  # the interquartile range over the median
    tops: float
    samples: int


class Bench:
    """A problem that is ready to be timed, with quantization or without."""

    def __init__(self, call: Call, keywords: Keywords, request: Request) -> None:
        if not isinstance(request.variant, str | None):
            raise ValueError("bench times vea's kernels: time a recipe or a function with the vea program")
        problem, _ = to_problem(call, keywords)
        self._staged = launch.stage(problem, request)
        self._launch = launch.Launch(self._staged, request, request.out_dtype or problem.q.dtype)
        is_automatic = request.splits is None and self._launch.variant.takes(lib.VEA_FEATURE_SPLITS)
        splits = splits_code("auto" if is_automatic else request.splits)
        self._options = {"out_dtype": dtype_code(self._launch.written_dtype), "splits": splits}
        self._wait()

    def _wait(self) -> None:
        if self._staged.q.is_cuda:
            torch.cuda.synchronize(self._staged.q.device)  # the core works on a stream of its own

    @functools.cached_property
    def _quantized(self) -> Any:
        call, inputs = self._launch, ffi.new("vea_inputs *")
        check(lib.vea_quantize(call.variant.handle, call.problem, call.options, inputs))
        return ffi.gc(inputs, lib.vea_inputs_release)

    def kernel_result(self) -> Tensor:
        """What the kernel makes of the quantized inputs that it is timed on."""
        out = new_output(self._staged.q, self._staged.v, self._launch.written_dtype)
        into, result = describe(out), ffi.new("vea_run_result *")
        options = ffi.new("vea_run_options *", {"device": into.device, "into": into, **self._options})
        self._wait()
        check(lib.vea_run(self._launch.variant.handle, self._quantized, options, result))
        lib.vea_run_result_release(result)
        return out

    def time(
        self, with_quantization: bool, seconds: float, samples: int = 0, cold_l2: bool = False
    ) -> Timing:
        call, timing = self._launch, ffi.new("vea_timing *")
        options = ffi.new("vea_bench_options *", {"gpu": call.problem.q.device.index, **self._options})
        options.cold_l2, options.samples, options.seconds = bool(cold_l2), samples, seconds
        if with_quantization:
            check(lib.vea_bench_attention(call.variant.handle, call.problem, call.options, options, timing))
        else:
            check(lib.vea_bench(call.variant.handle, self._quantized, options, timing))
        return Timing(*(getattr(timing, name) for name in Timing._fields))


def bench(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    variant: VariantLike = None,
    quantizer: Quantizer = DEFAULTS,
    splits: int | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    with_quantization: bool = False,
    cold_l2: bool = False,
    samples: int = 0,
    seconds: float = 0.5,
    **keywords: Any,
) -> Timing:
    """Times a variant on CUDA tensors as `vea bench` does: the kernel alone, or with quantization.

    It takes the keywords of `attention`, and `splits` is "auto" by default. With `samples` 0 it samples until
    the median is steady, for at most `seconds`.
    """
    if not query.is_cuda or query.dtype not in launch.KERNEL_DTYPES:
        raise ValueError(
            f"bench takes CUDA tensors of float32, float16 or bfloat16, not {query.device} {query.dtype}"
        )
    call = Call(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa=True)
    ready = Bench(call, Keywords(**keywords), to_request(variant, quantizer, splits, out_dtype))
    return ready.time(with_quantization, seconds, samples, cold_l2)
