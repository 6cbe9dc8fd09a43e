"""The short way for a call that differs from an earlier one only in its tensors' addresses and values."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.autograd import forward_ad

from . import abi, auto, launch
from .calls import Call
from .launch import ALIGNMENT, KERNEL_DTYPES
from .operators import is_ordinary
from .problem import Problem, Request, Result

MOST_ALIKE = 4  # calls of one shape, but with other strides or dtypes

_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_has_dispatch_mode, _is_autocasting = torch._C._len_torch_dispatch_stack, torch._C._is_any_autocast_enabled


class Shortcut:
    def __init__(
        self, tensors: tuple[Tensor, ...], staged: launch.Staged, problem: Problem, request: Request
    ):
        # torch.compile's own check, in one call: a tensor's type, dtype, device, sizes, strides and need of
        # gradients, and the dispatch keys, which tell of autocast, tracing, transforms and lazy negation.
        tensor_guards: Any = guards.TensorGuards
        self.fits = tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._launch, self._request = launch.launch_for(staged, request), request
        self._pattern = problem.pattern._replace(mask=None, bias=None)
        self.run = self._launch.run if len(tensors) == 3 else self._run_masked

    def _run_masked(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Result:
        staged = launch.stage(Problem(q, k, v, self._pattern.with_attn_mask(mask)), self._request)
        self._launch.point_at(staged, self._request)
        return self._launch.run(q, k, v)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.known: dict[Hashable, list[Shortcut]] = {}


_per_thread = _PerThread()


def _key(tensors: tuple[Tensor, ...], settings: Hashable) -> Hashable:
    q, k, v = tensors[:3]
    mask_bits = tensors[3].data_ptr() & ALIGNMENT if len(tensors) > 3 else None
    alignment = q.data_ptr() & ALIGNMENT, k.data_ptr() & ALIGNMENT, v.data_ptr() & ALIGNMENT, mask_bits
    autocast = _is_autocasting() and torch.get_autocast_dtype(q.device.type)  # which no dispatch key tells
    return q.numel(), k.numel(), alignment, settings, _is_grad_enabled(), autocast


def take(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Hashable) -> Result | None:
    """The call's result, if `learn` was given one like it. `settings` stands for all its other arguments."""
    if _is_compiling() or type(q) is not Tensor or _has_dispatch_mode() or forward_ad._current_level >= 0:
        return None
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    try:
        alike = _per_thread.known.get(_key(tensors, settings), ())
    except (AttributeError, RuntimeError, TypeError):  # the long way names what is wrong
        return None
    for shortcut in alike:
        if shortcut.fits(*tensors):
            result: Result = shortcut.run(*tensors)
            return result
    return None


def _goes_as_it_is(call: Call, problem: Problem, request: Request) -> bool:
    q, k, v, pattern = problem
    mask = pattern.bias if pattern.mask is None else pattern.mask
    return (
        (q is call.query and k is call.key and v is call.value and mask is call.attn_mask)
        and (q.dtype in KERNEL_DTYPES and q.numel() > 0 and v.numel() > 0)
        and (mask is None or mask.device == q.device)
        and (request.variant != auto.NAME and isinstance(request.variant, str | None))
        and not any(isinstance(setting, Tensor) for setting in call[4:])
    )


def learn(call: Call, problem: Problem, request: Request, settings: Hashable) -> None:
    """Prepares the short way for calls like this one, which has just succeeded."""
    tensors = tuple(x for x in call[:4] if x is not None)
    if not is_ordinary(*tensors) or not _goes_as_it_is(call, problem, request):
        return
    staged = launch.stage(problem, request)
    if call.attn_mask is None or staged.variant.takes(abi.FEATURE_MASK):
        key, known = _key(tensors, settings), _per_thread.known
        launch.remember(
            known, key, [Shortcut(tensors, staged, problem, request), *known.get(key, ())][:MOST_ALIKE]
        )
