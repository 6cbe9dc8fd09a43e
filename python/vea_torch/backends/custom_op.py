"""The custom operator that stands for vea wherever PyTorch traces or transforms a call."""

from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

from .._pytorch import is_ordinary
from ..problem.quantizer import Quantizer
from ..problem.types import Pattern, Problem, Request, Result, new_lse, new_output
from . import launch

OPTIONS = [f"{get_args(hint)[0].__name__}? {name}" for name, hint in get_type_hints(Quantizer).items()]
SCHEMA = f"""(
    Tensor q, Tensor k, Tensor v, ScalarType dtype, bool return_lse,
    str causal, float? scale, float? softcap, int[]? window, int[]? block_size,
    Tensor? kv_lens, Tensor? q_lens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,
    Tensor? mask, Tensor? bias, Tensor? block_mask, Tensor? sinks,
    str? variant, int? splits, ScalarType? out_dtype, Tensor? kept, {", ".join(OPTIONS)}
) -> (Tensor, Tensor)"""
AUTO_SPLITS = -1


def _run(q: Tensor, k: Tensor, v: Tensor, _dtype: torch.dtype, return_lse: bool, *rest: Any) -> Any:
    fields = [tuple(field) if isinstance(field, list) else field for field in rest[: len(Pattern._fields)]]
    variant, splits, out_dtype, kept, *settings = rest[len(fields) :]
    splits = "auto" if splits == AUTO_SPLITS else splits
    request = Request(variant, Quantizer(*settings), splits, out_dtype, return_lse, kept)
    out, lse = launch.run(Problem(q, k, v, Pattern._make(fields)), request)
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
        return launch.run(problem, request)
    variant, quantizer, splits, out_dtype, return_lse, kept = request
    settings = variant, AUTO_SPLITS if splits == "auto" else splits, out_dtype, kept, *quantizer
    out, lse = _operator(q, k, v, out_dtype or q.dtype, return_lse, *pattern, *settings)
    return out, lse if return_lse else None
