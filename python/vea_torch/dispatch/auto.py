"""The rule of variant="auto": which calls vea is faster at. docs/pytorch.md has the figures behind it."""

import functools

import torch
from torch import Tensor

from .._core import find_variant
from ..errors import UnsupportedError
from .counts import SwapReport

NAME, VARIANT = "auto", "hopper_qk16"

LEAST_QUERIES = 65_536  # in all heads: two or three jobs for each multiprocessor
# The costs that do not grow with the scores: a job's start is spread over its keys, and the pass over V over
# the query rows that share it.
KEYS_FOR_START, ROWS_FOR_V, MOST_OVERHEAD = 1024, 2560, 2.25
PADDED_HEAD_SIZES = range(129, 256)  # which are computed as 256

ON_CPU = "auto: the tensors are not on a GPU"
LITTLE_WORK = "auto: the call is too small to gain"
FEW_ROWS = "auto: too few queries share each key"
FEW_KEYS = "auto: the rows are too short to gain"
PADDED = "auto: the head size would be padded too far"

report = SwapReport()
"""Counts the calls of `attention` with this variant, outside compiled code."""


@functools.cache
def _find_support(variant: str, gpu: int) -> tuple[int, str]:
    try:
        return find_variant(variant, gpu).info.max_head_dim, "auto: the head size is too large"
    except UnsupportedError as cause:
        return 0, f"auto: {cause}"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _support(variant: str, gpu: int) -> tuple[int, str]:
    """The largest head size that the variant takes on this GPU, and why it takes no more."""
    return _find_support(variant, gpu)


def reason_by_shape(q: torch.Size, k: torch.Size, is_causal: bool) -> str | None:
    """Why PyTorch's fused kernels are faster at this shape, or None if they are not."""
    queries, keys, head_dim = q[-2], k[-2], q[-1]
    if q.numel() < LEAST_QUERIES * head_dim or k.numel() == 0:
        return LITTLE_WORK
    if PADDED_HEAD_SIZES.start <= head_dim < PADDED_HEAD_SIZES.stop:
        return PADDED
    seen = (min(queries, keys) + 1) // 2 if is_causal else keys
    of_start, of_v = KEYS_FOR_START / seen, ROWS_FOR_V * k.numel() / (q.numel() * keys)
    if of_start + of_v <= MOST_OVERHEAD:
        return None
    return FEW_KEYS if of_start > of_v else FEW_ROWS


def reason_by_query(q: Tensor) -> str | None:
    """The reason of `reason_to_leave` for a call of SDPA, where the query is enough to tell it."""
    if not q.is_cuda:
        return ON_CPU
    return LITTLE_WORK if not q.is_nested and q.dim() > 1 and q.numel() < LEAST_QUERIES * q.size(-1) else None


def reason_to_leave(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, is_fused: bool = True, variant: str = VARIANT
) -> str | None:
    """Why a call should stay with PyTorch, or None. `is_fused` says that PyTorch has a kernel for it."""
    if not q.is_cuda:
        return ON_CPU
    if q.is_nested or q.dim() < 2 or k.dim() < 2:
        return "auto: the tensors are nested, or have no rows"
    if is_fused and (reason := reason_by_shape(q.shape, k.shape, is_causal)):
        return reason
    largest, beyond = _support(variant, q.device.index)
    return beyond if q.size(-1) > largest or v.size(-1) > largest else None


def count(reason: str | None) -> None:
    if torch.compiler.is_compiling():
        return
    if reason is None:
        report.to_vea += 1
    else:
        report.reasons[reason] += 1
