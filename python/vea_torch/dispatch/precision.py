"""Which precision the guard gives a call's work."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import check, ffi, lib
from ..backends import launch
from ..problem.keywords import Keywords, splits_code
from ..problem.quantizer import DEFAULTS, Quantizer
from ..problem.sdpa import Call, to_problem
from .functional import to_request


class Precision(NamedTuple):
    """Shares of the work, which sum to 1."""

    int8: float  # INT8 Q and K
    qk16: float  # 16-bit Q and K, with FP8 P and V
    full: float  # FP32 throughout


def precision(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    variant: str | None = None,
    quantizer: Quantizer = DEFAULTS,
    splits: int | str | None = None,
    **keywords: Any,
) -> Precision:
    """Runs `attention` with grouped heads and waits for it, to give what Lua calls `run.precision`."""
    request = to_request(variant, quantizer, splits)
    if not isinstance(request.variant, str | None):
        raise ValueError(f"only vea's kernels have a guard, and not {variant!r}")
    problem, _ = to_problem(
        Call(query, key, value, attn_mask, 0.0, is_causal, scale, True), Keywords(**keywords)
    )
    staged = launch.stage(problem, request)
    call = launch.Launch(staged, request, staged.q.dtype)
    if staged.q.is_cuda:
        torch.cuda.synchronize(staged.q.device)  # the core works on a stream of its own
    inputs, result = ffi.new("vea_inputs *"), ffi.new("vea_run_result *")
    check(lib.vea_quantize(call.variant.handle, call.problem, call.options, inputs))
    inputs = ffi.gc(inputs, lib.vea_inputs_release)
    options = ffi.new("vea_run_options *", {"device": call.problem.q.device, "splits": splits_code(splits)})
    options.problem, options.quantized_with = call.problem, call.options
    check(lib.vea_run(call.variant.handle, inputs, options, result))
    shares = Precision(*result.precision)
    lib.vea_run_result_release(result)
    return shares
