"""Running a variant of the core."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from struct import Struct, calcsize
from typing import Any

import torch
from torch import Tensor

from .._core import check, describe, dtype_code, ffi, find_variant, gpu_of, lib
from .._pytorch import (
    allocate_on_stream,
    current_gpu,
    current_raw_stream,
    empty_on_cpu,
    empty_on_gpu,
    release_on_stream,
)
from ..problem import causal_masks, masks
from ..problem.keywords import splits_code
from ..problem.quantizer import to_options
from ..problem.structs import check_problem, describe_problem
from ..problem.types import Problem, Request, Result, new_lse, new_output, scale_of

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ALIGNMENT = 255  # these bits of an address may decide how the core reads a tensor, and so its workspace
MOST_REMEMBERED = 512
F16_LARGEST = torch.finfo(torch.float16).max


def converted(out: Tensor, dtype: torch.dtype) -> Tensor:
    """A finite value stays finite in f16."""
    if dtype == torch.float16 and out.dtype != dtype:
        return torch.where(out.isfinite(), out.to(dtype).clamp(-F16_LARGEST, F16_LARGEST), out.to(dtype))
    return out.to(dtype)


def stage(problem: Problem, request: Request) -> Problem:
    """The problem as the request's variant takes it: on one device, with -inf where the bias hides a key."""
    q, k, v, pattern = staged = stage_all_but_bias(problem, request)
    if pattern.bias is None:
        return staged
    return Problem(q, k, v, pattern._replace(bias=masks.with_infinities(pattern.bias)))


def stage_all_but_bias(problem: Problem, request: Request) -> Problem:
    """For a `Launch` that gets the bias through `set_tensor`."""
    device, takes_masks = problem.q.device, find_variant(request.kernel()).takes(lib.VEA_FEATURE_MASK)
    if not takes_masks or any(x is not None and x.device != device for x in problem.pattern.tensors()):
        check_problem(problem)  # the core would come too late
        problem = problem.on_one_device()
    q, k, v, pattern = problem if takes_masks else causal_masks.without_mask(problem)
    if q.dtype not in KERNEL_DTYPES:
        q, k, v = q.float(), k.float(), v.float()
    return Problem(q, k, v, pattern)


def _address(struct: Any, field: str) -> Any:
    """A pointer field as an array of one integer, which is several times quicker to set."""
    return ffi.cast("uintptr_t *", ffi.addressof(struct, field))


def _shaper(tensor: Any) -> Callable[..., None]:
    """Sets the four sizes and then the four strides of a vea_tensor, in a third of cffi's time."""
    sizes_at, strides_at = ffi.offsetof("vea_tensor", "shape"), ffi.offsetof("vea_tensor", "stride")
    form = Struct(f"4q{strides_at - sizes_at - calcsize('4q')}x4q")
    return partial(form.pack_into, ffi.buffer(ffi.addressof(tensor)), sizes_at)


class Launch:
    """The structs of a call. It can run again on other q, k and v of the same dtype and device.

    It does not keep the staged problem's tensors alive. `dtype` is that of the result.
    """

    def __init__(self, staged: Problem, request: Request, dtype: torch.dtype) -> None:
        q, _, _, pattern = staged
        self._gpu, self._scale = gpu_of(q), pattern.scale
        self.variant = find_variant(request.kernel(), self._gpu)
        self.problem = describe_problem(staged)
        self.options = to_options(request.quantizer, self.variant)

        self._dtype, self._wants_lse = dtype, request.return_lse
        self.written_dtype = dtype if dtype in KERNEL_DTYPES else torch.float32
        if request.out_dtype is None and not self.variant.takes(lib.VEA_FEATURE_OUT_DTYPE):
            self.written_dtype = torch.bfloat16
        call = self._call = ffi.new("vea_attention_call *", {"splits": splits_code(request.splits)})
        call.out.dtype, call.out.device = dtype_code(self.written_dtype), self.problem.q.device
        call.out.rank = 4
        if request.kept is not None:
            call.kept_kv = ffi.cast("void *", request.kept.data_ptr()), request.kept.numel()

        # Reaching a field of a field costs as much as setting it.
        self._arguments = self.variant.handle, self.problem, self.options, call
        tensors = self.problem.q, self.problem.k, self.problem.v, call.out
        self._shapers = [_shaper(struct) for struct in tensors]
        self._addresses = [_address(struct, "data") for struct in (*tensors, call.workspace)]
        self._stream = _address(call[0], "stream")
        self._workspace_bytes = ffi.addressof(call.workspace, "bytes")
        self._pattern = self.problem.pattern
        self._hides_by_itself = q.is_cuda and self.variant.takes(lib.VEA_FEATURE_GUARD)
        self._empty = empty_on_cpu if self._gpu is None else empty_on_gpu

        # What the structs hold now.
        self._of_queries: object = None
        self._of_keys: object = None
        self._of_pattern: dict[str, tuple[object, Any]] = {}

    def set_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Replaces a tensor of the pattern. Keep the result alive until `run` returns."""
        if name == "bias" and self._hides_by_itself and tensor.dtype in KERNEL_DTYPES:
            self._call.hiding_bias = masks.hiding_bias(tensor.dtype)
        elif name == "bias":
            self._call.hiding_bias, tensor = 0, masks.with_infinities(tensor)
        address = tensor.data_ptr()
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & ALIGNMENT
        earlier, field = self._of_pattern.get(name, (None, None))
        if layout == earlier:
            field[0] = address
        else:
            setattr(self._pattern, name, describe(tensor))
            self._of_pattern[name], self._of_keys = (
                (layout, _address(getattr(self._pattern, name), "data")),
                None,
            )
        return tensor

    def _lay_out_queries(self, q: Tensor, v: Tensor, layout: tuple[Any, ...]) -> Tensor:
        """Returns an empty result."""
        self._of_queries = self._of_keys = None
        if not q.ndim == v.ndim == 4:
            raise ValueError("the tensors must have rank 4")
        out = new_output(q, v, self.written_dtype)
        self._out_shape, self._out_strides = tuple(out.shape), out.stride()
        self._shapers[0](*layout[0], *layout[1])
        self._shapers[3](*self._out_shape, *self._out_strides)
        self._pattern.scale = scale_of(self._scale, layout[0][3] or 1)
        if self._wants_lse:
            self._call.lse = describe(new_lse(q))
        self._of_queries = layout
        return out

    def _lay_out_keys(self, heads: int, layout: tuple[Any, ...]) -> None:
        """The core checks all the shapes and strides here, as it measures the workspace."""
        k_shape, k_strides, v_shape, v_strides, _, _, enable_gqa = layout
        self._of_keys = None
        if not len(k_shape) == len(v_shape) == 4:
            raise ValueError("the tensors must have rank 4")
        if not enable_gqa and k_shape[1] not in (1, heads):
            raise ValueError("grouped heads need enable_gqa")
        self._shapers[1](*k_shape, *k_strides)
        self._shapers[2](*v_shape, *v_strides)
        if status := lib.vea_attention_workspace(*self._arguments, self._workspace_bytes):
            check(status)
        self._of_keys = layout

    def run(self, q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool = True) -> Result:
        """Quantizes and runs, on the current stream."""
        gpu = self._gpu
        if gpu is not None and gpu != current_gpu():
            with torch.cuda.device(gpu):
                return self.run(q, k, v, enable_gqa)
        q_at, k_at, v_at, out_at, workspace_at = self._addresses
        q_at[0], k_at[0], v_at[0] = a, b, c = q.data_ptr(), k.data_ptr(), v.data_ptr()
        q_shape, v_shape = q.shape, v.shape
        of_queries = q_shape, q.stride(), v_shape[-1], a & ALIGNMENT
        if of_queries == self._of_queries:
            out = self._empty(self._out_shape, self._out_strides, self.written_dtype)
        else:
            out = self._lay_out_queries(q, v, of_queries)
        of_keys = k.shape, k.stride(), v_shape, v.stride(), b & ALIGNMENT, c & ALIGNMENT, enable_gqa
        if of_keys != self._of_keys:
            self._lay_out_keys(q_shape[1], of_keys)
        out_at[0], lse = out.data_ptr(), None
        if self._wants_lse:
            lse = new_lse(q)
            self._call.lse.data = ffi.cast("void *", lse.data_ptr())
        if gpu is None:
            status = lib.vea_attention(*self._arguments)
        else:
            stream = self._stream[0] = current_raw_stream(gpu)
            workspace = workspace_at[0] = allocate_on_stream(self._workspace_bytes[0], stream)
            try:
                status = lib.vea_attention(*self._arguments)
            finally:
                release_on_stream(workspace)
        if status:
            check(status)
        return out if self.written_dtype is self._dtype else converted(out, self._dtype), lse


class Launches(threading.local):
    """Each thread has its own, since a call writes its tensors into one."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Launch] = {}

    def remember(self, kind: Hashable, launch: Launch) -> Launch:
        if len(self.known) >= MOST_REMEMBERED:
            self.known.clear()
        self.known[kind] = launch
        return launch


_launches = Launches()


def run(problem: Problem, request: Request) -> Result:
    q, k, v, pattern = staged = stage_all_but_bias(problem, request)
    dtype, tensors = request.out_dtype or problem.q.dtype, pattern.named_tensors()
    kept = None if request.kept is None else (request.kept.data_ptr(), request.kept.numel())
    kind = request[:-1], kept, dtype, q.dtype, q.device, pattern.numbers(), *tensors
    launch = _launches.known.get(kind) or _launches.remember(kind, Launch(staged, request, dtype))
    for name, tensor in tensors.items():
        tensors[name] = launch.set_tensor(name, tensor)
    return launch.run(q, k, v)
