"""The short way for a call with the settings, dtypes and device of an earlier one. Its shapes may be new."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from .._core import find_variant, lib
from .._pytorch import is_autocasting, is_ordinary
from ..backends.launch import KERNEL_DTYPES, Launch, Launches, stage_all_but_bias
from ..problem.masks import is_bottom_right
from ..problem.sdpa import Call
from ..problem.types import Backend, Problem, Request, Result
from . import auto

_launches = Launches()


def _kind(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Hashable) -> Hashable:
    cast = None
    if is_autocasting() and torch.is_autocast_enabled(q.device.type):
        cast = torch.get_autocast_dtype(q.device.type)
    mask_dtype = None if mask is None else mask.dtype
    return settings, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, mask_dtype, cast


def _is_bottom_right(q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    return (
        type(mask) is CausalBias and is_ordinary(q, k) and is_bottom_right(mask, q.shape[2:3] + k.shape[2:3])
    )


def take(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, settings: Hashable
) -> Result | None:
    """The call's result, if `learn` was given one of its kind. `settings` stands for its other arguments."""
    if mask is not None and _is_bottom_right(q, k, mask):
        mask, settings = None, (settings, "bottom_right")
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not is_ordinary(*tensors):
        return None
    if torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or tensors[-1].requires_grad
    ):
        return None
    try:
        launch = _launches.known.get(_kind(q, k, v, mask, settings))
        if launch is None:
            return None
        if mask is not None:
            mask = launch.set_tensor("mask" if mask.dtype is torch.bool else "bias", mask)
        return launch.run(q, k, v, enable_gqa)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None  # the long way broadcasts what the core refuses, or names what is wrong


def _is_constant(setting: object) -> bool:
    """Unlike a tensor or a file, which may hold something else the next time."""
    if isinstance(setting, tuple):
        return all(map(_is_constant, setting))
    return setting is None or isinstance(setting, int | float | str | torch.dtype)


def learn(call: Call, problem: Problem, request: Request, settings: Hashable) -> None:
    """Prepares the short way for calls of the kind of this one, which has just succeeded."""
    q, k, v, mask = call[:4]
    if _is_bottom_right(q, k, mask):
        mask, settings = None, (settings, "bottom_right")
    if not (problem.q is q and problem.k is k and problem.v is v and problem.pattern.attn_mask() is mask):
        return
    if (
        not _is_constant(settings)
        or isinstance(request.variant, Backend)
        or not is_ordinary(*[x for x in (q, k, v, mask) if x is not None])
    ):
        return
    if request.variant == auto.NAME or q.dtype not in KERNEL_DTYPES or q.numel() == 0 or v.numel() == 0:
        return
    if mask is not None and (
        mask.device != q.device or not find_variant(request.kernel()).takes(lib.VEA_FEATURE_MASK)
    ):
        return
    if request.variant is None and auto.missing_default(q):
        return
    launch = Launch(stage_all_but_bias(problem, request), request, request.out_dtype or q.dtype)
    _launches.remember(_kind(q, k, v, mask, settings), launch)
