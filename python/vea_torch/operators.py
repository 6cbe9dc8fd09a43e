"""The custom operator that stands for vea wherever PyTorch traces or transforms a call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from . import launch
from .lending import check_values, on_one_device
from .problem import Pattern, Problem, Request, Result, new_lse, new_output
from .quantizer import Quantizer

_C: Any = torch._C
_is_compiling = torch.compiler.is_compiling

SCHEMA = """(
    Tensor q, Tensor k, Tensor v, ScalarType dtype, bool return_lse,
    str causal, float? scale, float? softcap, int[]? window, int[]? block_size,
    Tensor? kv_lens, Tensor? q_lens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,
    Tensor? mask, Tensor? bias, Tensor? block_mask, Tensor? sinks,
    str? variant, int? splits, ScalarType? out_dtype, Tensor? kept,
    float? v_range, float? q_clip, float? k_clip, bool? smooth_k, bool? smooth_v,
    str? granularity, str? q_granularity, bool? balance, bool? rotate, bool? smooth_q, bool? one_pass
) -> (Tensor, Tensor)"""
AUTO_SPLITS = -1


def is_ordinary(*tensors: Tensor) -> bool:
    """Whether the tensors hold their values in memory, and nothing traces or transforms what is done to them.

    The dispatcher costs more than a small launch does, so such calls go around it.
    """
    if _is_compiling() or has_torch_function(tensors):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg():
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def run_directly(problem: Problem, request: Request) -> Result:
    check_values(problem)
    return launch.run(on_one_device(problem), request)


def _run(q: Tensor, k: Tensor, v: Tensor, _dtype: torch.dtype, return_lse: bool, *rest: Any) -> Any:
    fields = [tuple(field) if isinstance(field, list) else field for field in rest[: len(Pattern._fields)]]
    variant, splits, out_dtype, kept, *settings = rest[len(fields) :]
    splits = "auto" if splits == AUTO_SPLITS else splits
    request = Request(variant, Quantizer(*settings), splits, out_dtype, return_lse, kept)
    out, lse = run_directly(Problem(q, k, v, Pattern._make(fields)), request)
    return like_output(out, q, v), q.new_empty(0, dtype=torch.float32) if lse is None else lse


def like_output(out: Tensor, q: Tensor, v: Tensor) -> Tensor:
    """With the strides that a compiled graph was promised."""
    promised = new_output(q, v, out.dtype)
    return out if out.stride() == promised.stride() else promised.copy_(out)


_operator = torch.library.custom_op("vea::attention", _run, mutates_args=(), schema=" ".join(SCHEMA.split()))


@_operator.register_fake
def _describe(q: Tensor, _k: Tensor, v: Tensor, dtype: torch.dtype, return_lse: bool, *_: Any) -> Any:
    return new_output(q, v, dtype), new_lse(q) if return_lse else q.new_empty(0, dtype=torch.float32)


def run(problem: Problem, request: Request) -> Result:
    """Runs a variant of the core."""
    q, k, v, pattern = problem
    if is_ordinary(q, k, v, *[tensor for tensor in pattern.tensors() if tensor is not None]):
        return run_directly(problem, request)
    variant, quantizer, splits, out_dtype, return_lse, kept = request
    settings = variant, AUTO_SPLITS if splits == "auto" else splits, out_dtype, kept, *quantizer
    out, lse = _operator(q, k, v, out_dtype or q.dtype, return_lse, *pattern, *settings)
    return out, lse if return_lse else None
