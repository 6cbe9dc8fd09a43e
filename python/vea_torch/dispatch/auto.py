"""variant="auto": whether vea or PyTorch is faster at a call. docs/pytorch.md has the figures behind it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._core import find_variant
from .._pytorch import sdpa_kernel_name
from ..backends import fallback
from ..errors import UnsupportedError
from ..problem.keywords import Keywords
from ..problem.sdpa import Call
from ..problem.types import Pattern, Problem, Request
from . import costs
from .counts import SwapReport

NAME = "auto"

# The costs miss by about a sixth, and by more with a bias. So a call must be expected to gain this much.
LEAST_GAIN, LEAST_GAIN_WITH_A_BIAS = 1.2, 1.6
HOST_MICROSECONDS = 30  # no call is quicker than the host's work for it
MASK_BUILDING_MICROSECONDS = 60  # for what SDPA can take only as a dense mask
GUARD_MICROSECONDS = 10  # which the guard adds to a call, and the timings of costs.json lack
FP32_CHANNELS, FP32_ROWS, FP32_KEYS = 16, 16, 256  # as in guard.h: smaller calls take its slow FP32 kernel
JOB_ROWS = 64
FEW_KEYS, FEW_PRODUCTS = 1024, 2**29  # under both of these, PyTorch too waits for the host

ON_CPU = "auto: the tensors are not on a GPU"
LITTLE_WORK = "auto: the call is too small to gain"
ONE_QUERY = "auto: one query does not repay the quantizing of its keys"
BIAS = "auto: PyTorch is as fast or faster with this bias"
SHAPE = "auto: PyTorch is as fast or faster at this shape"

report = SwapReport()
"""Counts the calls of `attention` and of Transformers with this variant, outside compiled code."""


def count(reason: str | None) -> None:
    if torch.compiler.is_compiling():
        return
    if reason is None:
        report.to_vea += 1
    else:
        report.reasons[reason] += 1


def for_speed(request: Request) -> Request:
    """The request that vea runs, for a call that it takes only to be faster."""
    variant = None if request.variant == NAME else request.variant
    return request._replace(variant=variant, splits=request.splits or "auto")


@functools.cache
def _find_support(variant: str | None, gpu: int) -> tuple[str, int, str]:
    try:
        found = find_variant(variant, gpu)
    except UnsupportedError as cause:
        return "", 0, f"auto: {cause}"
    timed_as = found.name if found.name in costs.COSTS else "hopper"
    return timed_as, found.info.max_head_dim, "auto: the head size is too large"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _support(variant: str | None, gpu: int) -> tuple[str, int, str]:
    """The variant's name among the costs, the largest head size that it takes here, and why no more."""
    return _find_support(variant, gpu)


def missing_default(q: Tensor) -> str | None:
    """Why q's GPU cannot run the default variant, or None. No other kernel is safe to run unasked."""
    _, largest, reason = _support(None, q.device.index) if q.is_cuda else ("", 1, "")
    return None if largest else reason.removeprefix("auto: ")


def quick_reason(q: Tensor, k: Tensor) -> str | None:
    """The commonest reasons to leave a call that SDPA takes as it is. Small calls cannot afford more."""
    if not q.is_cuda:
        return ON_CPU
    if q.is_nested or k.is_nested or q.ndim < 2 or k.ndim < 2:
        return "auto: the tensors are nested, or have no rows"
    if q.dtype is torch.float32:  # at which PyTorch is slow at any size
        return None
    queries, keys = q.size(-2), k.size(-2)
    if queries == 1:
        return ONE_QUERY
    products = q.numel() * keys  # and a job of few rows costs as much as a full one
    if keys <= FEW_KEYS and products * max(queries, JOB_ROWS) <= FEW_PRODUCTS * queries:
        return LITTLE_WORK
    return None


def compare(ours: str, work: costs.Work, theirs: str, needs_dense_mask: bool = False) -> str | None:
    """Why PyTorch's kernel should run this work, or None. `needs_dense_mask` says that it knows no band."""
    if needs_dense_mask:
        values = max(work.mask_values, work.queries * work.keys)
        dense = work._replace(seen_keys=work.keys, is_triangle=False, mask_values=values, mask_has_rows=True)
        their_time = costs.microseconds("efficient" if theirs == "flash" else theirs, dense)
        their_time += MASK_BUILDING_MICROSECONDS
    else:
        their_time = costs.microseconds(theirs, work)
    our_time = max(costs.microseconds(ours, work) + GUARD_MICROSECONDS, HOST_MICROSECONDS)
    if their_time >= our_time * (LEAST_GAIN_WITH_A_BIAS if work.is_bias else LEAST_GAIN):
        return None
    return BIAS if work.is_bias else SHAPE


_compare_once = functools.lru_cache(maxsize=1024)(compare)


def pytorch_kernel(problem: Problem) -> str:
    """The name of the kernel that PyTorch would run."""
    q, k, v, pattern = problem
    is_wide, causal = _dtype_of(q).itemsize > 2, fallback.causal_alone(problem)
    if torch.compiler.is_compiling() or _dtype_of(q) != q.dtype:  # it cannot be asked, so take its fastest
        name = "efficient" if is_wide else "cudnn"
    else:
        name = sdpa_kernel_name(q, k, v, pattern.attn_mask(), causal == "top_left")
    return "flash" if name == "cudnn" and causal == "bottom_right" else name  # as a causal bias chooses


def _dtype_of(q: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else q.dtype


def reason_to_leave(problem: Problem, request: Request) -> str | None:
    """Why a problem should stay with PyTorch, or None. It may be unchecked, and of any rank."""
    q, k, v, pattern = problem
    if not q.is_cuda:
        return ON_CPU
    ours, largest, beyond = _support(request.kernel(), q.device.index)
    if q.size(-1) > largest or v.size(-1) > largest:
        return str(beyond)
    if pattern.softcap is not None or pattern.sinks is not None or request.return_lse:
        return None  # PyTorch would hold all the scores in memory
    if q.numel() == 0 or k.numel() == 0:
        return LITTLE_WORK
    if v.size(-1) < FP32_CHANNELS or (q.size(-2) < FP32_ROWS and k.size(-2) <= FP32_KEYS):
        return SHAPE
    work = costs.describe_work(problem, _dtype_of(q).itemsize > 2, request.splits != 1)
    needs_dense_mask = fallback.causal_alone(problem) is None
    decide = compare if torch.compiler.is_compiling() else _compare_once
    return decide(ours, work, pytorch_kernel(problem), needs_dense_mask)


def unchecked_problem(call: Call, keywords: Keywords) -> Problem:
    """All of a call that costs time, made more quickly than `to_problem` can."""
    causal, mask = "top_left" if call.is_causal else "none", call.attn_mask
    if isinstance(mask, CausalBias):
        causal, mask = "bottom_right" if mask.variant == CausalVariant.LOWER_RIGHT else "top_left", None
    given: Any = keywords
    pattern = Pattern(causal, None, given.softcap, given.window, kv_lens=given.kv_lens, sinks=given.sinks)
    return Problem(
        call.query, call.key, call.value, pattern if mask is None else pattern.with_attn_mask(mask)
    )


def reason_to_leave_call(call: Call, keywords: Keywords, request: Request) -> str | None:
    if keywords.softcap is None and keywords.sinks is None and (reason := quick_reason(call.query, call.key)):
        return reason
    return reason_to_leave(unchecked_problem(call, keywords), request)
