"""Running a variant of the core. A model makes the same few calls over and over, so each is prepared once."""

import threading
from collections.abc import Hashable
from ctypes import byref, c_size_t
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from . import abi, masks, prefixes
from .errors import UnsupportedError
from .keywords import to_splits
from .lending import current_stream, describe, describe_problem, gpu_of
from .library import Variant, check, core, find_variant
from .problem import Problem, Request, Result, new_lse, new_output
from .quantizer import to_options

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ALIGNMENT = 255  # these bits of an address may decide how the core reads a tensor, and so its workspace
MOST_REMEMBERED = 512
F16_LARGEST = torch.finfo(torch.float16).max


class Staged(NamedTuple):
    """A problem in the form that its variant takes."""

    variant: Variant
    problem: Problem
    per_row_if: Tensor | None  # one boolean: whether each query row gets a scale of its own
    dtype: torch.dtype  # of the result


class _PerThread(threading.local):
    """Each thread has its own launches, since a call writes its addresses into one."""

    def __init__(self) -> None:
        self.launches: dict[Hashable, Launch] = {}
        self.masks: masks.MaskMemory | None = None  # while a model runs


per_thread = _PerThread()
T = TypeVar("T")


def remember(known: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(known) >= MOST_REMEMBERED:  # as in generation, where each step has one more key
        known.clear()
    known[key] = value
    return value


def stage(problem: Problem, request: Request) -> Staged:
    q, k, v, pattern = problem
    assert request.variant is None or isinstance(request.variant, str)
    variant, dtype = find_variant(request.variant, gpu_of(q)), request.out_dtype or q.dtype
    if (head_dim := max(q.size(3), v.size(3))) > variant.info.max_head_dim:
        name, limit = variant.info.name.decode(), variant.info.max_head_dim
        raise UnsupportedError(f"the head size is {head_dim}, and {name} takes at most {limit}")
    if q.dtype not in KERNEL_DTYPES:
        problem = Problem(q.float(), k.float(), v.float(), pattern)
    if not variant.takes(abi.FEATURE_MASK):
        return Staged(variant, prefixes.without_mask(problem), None, dtype)

    # A mask that hides a key from every row means padding, and then some queries may be padding too.
    quantizer = request.quantizer
    for_padding = quantizer.granularity is None and quantizer.q_granularity is None and not quantizer.balance
    for_padding &= variant.takes(abi.FEATURE_Q_GRANULARITY) and not variant.takes(abi.FEATURE_WIDE_QK)
    derive, per_row_if = per_thread.masks.derive if per_thread.masks else masks.derive, None
    if pattern.mask is not None and for_padding:
        per_row_if = derive(pattern.mask, True).hides_a_key
    if pattern.bias is not None:
        bias, hides_a_key = derive(pattern.bias, for_padding)
        problem = problem._replace(pattern=pattern._replace(bias=bias))
        per_row_if = hides_a_key if per_row_if is None or hides_a_key is None else per_row_if | hides_a_key
    return Staged(variant, problem, per_row_if, dtype)


def options_of(staged: Staged, request: Request) -> abi.QuantizeOptions:
    options = to_options(request.quantizer, staged.variant)
    if staged.per_row_if is not None:
        options.q_granularity, options.per_row_if = abi.PER_ROW, describe(staged.per_row_if)
    return options


def written_dtype(staged: Staged, request: Request) -> torch.dtype:
    """What the kernel rounds its result to. By default f32 goes by way of bf16, as it was released."""
    variant, dtype = staged.variant, staged.dtype
    if request.out_dtype is not None:
        return request.out_dtype
    if variant.takes(abi.FEATURE_WIDE_QK):
        return dtype if dtype in KERNEL_DTYPES else torch.float32
    return dtype if dtype == torch.float16 and variant.takes(abi.FEATURE_OUT_DTYPE) else torch.bfloat16


def converted(out: Tensor, dtype: torch.dtype) -> Tensor:
    """A finite value stays finite in f16."""
    if dtype == torch.float16 and out.dtype != dtype:
        return torch.where(out.isfinite(), out.to(dtype).clamp(-F16_LARGEST, F16_LARGEST), out.to(dtype))
    return out.to(dtype)


def _other_tensors(staged: Staged, request: Request) -> tuple[Tensor | None, ...]:
    return *staged.problem.pattern.tensors(), staged.per_row_if, request.kept


class Launch:
    """All of a call but its addresses and its stream."""

    def __init__(self, staged: Staged, request: Request) -> None:
        q, _, v, _ = staged.problem
        self._dtype, self._device, self._gpu = staged.dtype, q.device, gpu_of(q)
        self._written, self._wants_lse = written_dtype(staged, request), request.return_lse
        out = new_output(q, v, self._written)
        self._shape, self._strides = tuple(out.shape), out.stride()

        problem, options = describe_problem(staged.problem), options_of(staged, request)
        call = self._call = abi.AttentionCall(out=describe(out), splits=to_splits(request.splits))
        if request.return_lse:
            call.lse = describe(new_lse(q))
        if request.kept is not None:
            call.kept_kv = abi.Buffer(request.kept.data_ptr(), request.kept.numel())
        self._run = core().vea_attention
        self._arguments = staged.variant.handle, byref(problem), byref(options), byref(call)
        self._workspace_bytes = 0
        if self._gpu is not None:
            size = c_size_t()
            check(core().vea_attention_workspace(*self._arguments, byref(size)))
            self._workspace_bytes = call.workspace.bytes = size.value

        # Reaching a field of a field costs as much as setting it.
        self._places = problem.q, problem.k, problem.v, call.out, call.workspace
        in_pattern = (getattr(problem.pattern.contents, name) for name in abi.PATTERN_TENSORS)
        self._other_places = *in_pattern, options.per_row_if, call.kept_kv

    def point_at(self, staged: Staged, request: Request) -> None:
        """Takes the addresses of all but q, k and v."""
        for place, tensor in zip(self._other_places, _other_tensors(staged, request), strict=True):
            if tensor is not None:
                place.data = tensor.data_ptr()

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Result:
        """Quantizes and runs, on the current stream."""
        q_place, k_place, v_place, out_place, workspace_place = self._places
        q_place.data, k_place.data, v_place.data = q.data_ptr(), k.data_ptr(), v.data_ptr()
        out = torch.empty_strided(self._shape, self._strides, dtype=self._written, device=self._device)
        out_place.data, lse = out.data_ptr(), None
        if self._wants_lse:
            lse = new_lse(q)
            self._call.lse.data = lse.data_ptr()
        if self._gpu is not None:
            # PyTorch's allocator gives this memory to nobody else before the stream is done with it.
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            workspace_place.data, self._call.stream = workspace.data_ptr(), current_stream(self._gpu)
        if status := self._run(*self._arguments):
            check(status)
        return out if self._written is self._dtype else converted(out, self._dtype), lse


def _view(tensor: Tensor | None) -> Hashable:
    return (
        None
        if tensor is None
        else (tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() & ALIGNMENT)
    )


def launch_for(staged: Staged, request: Request) -> Launch:
    """It serves any q, k and v that differ from the problem's only in their addresses and values."""
    q, k, v, pattern = staged.problem
    others = _other_tensors(staged, request)
    key = *map(_view, (q, k, v, *others)), q.device, staged.dtype, pattern.numbers(), request[:-1]
    known = per_thread.launches
    launch = known.get(key) or remember(known, key, Launch(staged, request))
    launch.point_at(staged, request)
    return launch


def run(problem: Problem, request: Request) -> Result:
    staged = stage(problem, request)
    return launch_for(staged, request).run(*staged.problem[:3])
