"""variant="auto": which calls vea takes, and why it leaves the others."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._core import find_variant
from .._pytorch import is_ordinary, sdpa_kernel_name, sdpa_settings
from ..backends import fallback
from ..errors import UnsupportedError
from ..problem.keywords import NO_KEYWORDS, Keywords
from ..problem.sdpa import Call
from ..problem.types import Pattern, Problem, Request
from . import costs, weighing
from .counts import SwapReport
from .weighing import Contest, Ways

NAME = "auto"

MOST_SIGNATURES = 1024
FEW_KEYS, FEW_VALUES = 256, 2**20  # within both, each multiprocessor has one short job at most

ON_CPU = "auto: the tensors are not on a GPU"
NO_ROWS = "auto: the tensors are nested, or have no rows"
LITTLE_WORK = "auto: the call is too small to gain"
ONE_QUERY = "auto: one query does not repay the quantizing of its keys"
BIAS = "auto: PyTorch is as fast or faster with this bias"
SHAPE = "auto: PyTorch is as fast or faster at this shape"

report = SwapReport()
"""Counts the calls of `attention` and of Transformers with this variant, outside compiled code."""


def count(outcome: object) -> None:
    """A string says why PyTorch took the call."""
    if torch.compiler.is_compiling():
        return
    if isinstance(outcome, str):
        report.reasons[outcome] += 1
    else:
        report.to_vea += 1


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
    q_shape, k_shape = ((), ()) if q.is_nested or k.is_nested else (q.shape, k.shape)
    if len(q_shape) < 2 or len(k_shape) < 2:
        return NO_ROWS
    if q.dtype is torch.float32:  # at which PyTorch is slow at any size
        return None
    queries, keys = q_shape[-2], k_shape[-2]
    if queries == 1:
        return ONE_QUERY
    # A job of few rows costs as much as a full one.
    if keys <= FEW_KEYS and q.numel() * max(queries, costs.JOB_ROWS) <= FEW_VALUES * queries:
        return LITTLE_WORK
    return None


def pytorch_kernel(problem: Problem) -> str:
    """The name of the kernel that PyTorch would run."""
    q, k, v, pattern = problem
    is_wide, causal = _dtype_of(q).itemsize > 2, fallback.causal_alone(problem)
    if torch.compiler.is_compiling() or _dtype_of(q) != q.dtype:  # it cannot be asked, so take its fastest
        name = "efficient" if is_wide else "cudnn"
    else:
        name = sdpa_kernel_name(q, k, v, pattern.attn_mask(), causal == "top_left")
    if name == "flash" and causal is None:  # which takes no dense mask
        return "efficient"
    return "flash" if name == "cudnn" and causal == "bottom_right" else name  # as a causal bias chooses


def _dtype_of(q: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else q.dtype


def choose(problem: Problem, request: Request, ways: Ways) -> Request | str:
    """What vea should run, or why PyTorch should. The problem may be unchecked, and of any rank."""
    q, k, v, pattern = problem
    if not q.is_cuda:
        return ON_CPU
    request = for_speed(request)
    ours, largest, beyond = _support(request.kernel(), q.device.index)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return NO_ROWS
    if q.size(-1) > largest or v.size(-1) > largest:
        return str(beyond)
    if pattern.softcap is not None or pattern.sinks is not None or request.return_lse:
        return request  # PyTorch would hold all the scores in memory
    if q.numel() == 0 or k.numel() == 0:
        return LITTLE_WORK
    work = costs.describe_work(problem, _dtype_of(q).itemsize > 2, request.splits != 1)
    contest = Contest(work, request, ours, pytorch_kernel(problem))
    if is_ordinary(q, k, v):
        chosen = weighing.by_estimates_or_timing(contest, q.device, ways)
    else:
        chosen = weighing.by_estimates(contest)
    return chosen or (BIAS if work.is_bias else SHAPE)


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


def _signature(call: Call, request: Request) -> Hashable:
    q, k, v, mask = call[:4]
    of_mask: Hashable = None
    if isinstance(mask, CausalBias):
        of_mask = mask.variant
    elif mask is not None:
        of_mask = mask.shape, mask.stride(), mask.dtype
    layout = q.shape, q.stride(), k.shape, k.stride(), v.shape, v.stride()
    return layout, q.dtype, q.get_device(), of_mask, call.is_causal, request, sdpa_settings()


_choices: dict[Hashable, Request | str] = {}  # only a cache, as `choose` takes longer than a small call


def choose_for_call(call: Call, keywords: Keywords, request: Request, ways: Ways) -> Request | str:
    q, k, v = call[:3]
    is_sdpas_own = keywords is NO_KEYWORDS or all(each is None for each in keywords)
    if is_sdpas_own and (reason := quick_reason(q, k)):
        return reason
    if not is_sdpas_own or not is_ordinary(q, k, v):
        return choose(unchecked_problem(call, keywords), request, ways)
    signature = _signature(call, request)
    if (choice := _choices.get(signature)) is None:
        if len(_choices) >= MOST_SIGNATURES:
            _choices.clear()
        choice = choose(unchecked_problem(call, keywords), request, ways)
        if not isinstance(choice, weighing.Tentative):
            _choices[signature] = choice
    return choice
