"""vea's own benchmark, on PyTorch's tensors."""

import weakref
from ctypes import byref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import abi, launch
from .backends import VariantLike
from .calls import Call, to_problem
from .functional import to_request
from .keywords import Keywords, to_splits
from .lending import DTYPES, check_values, describe, describe_problem, gpu_of, on_one_device
from .library import check, core
from .problem import Request, new_output
from .quantizer import DEFAULTS, Quantizer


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
        check_values(problem)
        staged = self._staged = launch.stage(on_one_device(problem), request)
        self._problem, self._options = describe_problem(staged.problem), launch.options_of(staged, request)
        self._dtype, self._gpu = launch.written_dtype(staged, request), gpu_of(problem.q)
        is_default = request.splits is None and staged.variant.takes(abi.FEATURE_SPLITS)
        self._splits = abi.SPLITS_AUTO if is_default else to_splits(request.splits)
        self._inputs: abi.Inputs | None = None
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)  # the core works on a stream of its own

    def _quantized(self) -> Any:
        if self._inputs is None:
            inputs, handle = abi.Inputs(), self._staged.variant.handle
            check(core().vea_quantize(handle, byref(self._problem), byref(self._options), byref(inputs)))
            weakref.finalize(self, core().vea_inputs_release, byref(inputs)).atexit = False
            self._inputs = inputs
        return byref(self._inputs)

    def kernel_result(self) -> Tensor:
        """What the kernel makes of the quantized inputs that it is timed on."""
        q, _, v, _ = self._staged.problem
        out, result = new_output(q, v, self._dtype), abi.RunResult()
        into = describe(out)
        options = abi.RunOptions(device=into.device, into=into, out_dtype=into.dtype, splits=self._splits)
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        check(
            core().vea_run(self._staged.variant.handle, self._quantized(), byref(options), byref(result))
        )
        core().vea_run_result_release(byref(result))
        return out

    def time(
        self, with_quantization: bool, seconds: float, samples: int = 0, cold_l2: bool = False
    ) -> Timing:
        options = abi.BenchOptions(gpu=self._gpu, cold_l2=cold_l2, samples=samples, seconds=seconds)
        options.out_dtype, options.splits = DTYPES[self._dtype], self._splits
        handle, timing = self._staged.variant.handle, abi.Timing()
        if with_quantization:
            structs = self._problem, self._options, options, timing
            check(core().vea_bench_attention(handle, *map(byref, structs)))
        else:
            check(core().vea_bench(handle, self._quantized(), byref(options), byref(timing)))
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
