"""K and V kept for many calls: cross-attention, or chunks of queries over one prefix."""

from typing import Any

import torch
from torch import Tensor

from .._core import check, ffi, find_variant, lib, stream_of
from ..backends import launch
from ..errors import UnsupportedError
from ..problem.keywords import Integers, Keywords
from ..problem.quantizer import DEFAULTS, Quantizer, to_options
from ..problem.sdpa import Call, to_problem
from ..problem.types import Problem, Request
from . import auto, routing
from .functional import to_request

ALIGNMENT = 256


def _aligned_bytes(count: int, device: torch.device) -> Tensor:
    room = torch.empty(count + ALIGNMENT, dtype=torch.uint8, device=device)
    return room[-room.data_ptr() % ALIGNMENT :][:count]


def _shape_alone(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.size(3)).expand(tensor.shape)


class KeptKV:
    """Keeps `key` and `value`, [batch, KV heads, keys, channels], in the one form that its kernel needs.

    The guard reads the floats, so with it they are copied, and each call quantizes them. On a GPU, with no
    variant, quantizer or attn_mask, a call that PyTorch is faster at goes there. Without the guard they are
    quantized once, on the current stream. `hopper_qk16` then reads a 16-bit `key` where it is, so leave that
    unchanged.

    `kv_lens`, or `key_mask` as booleans [batch, keys], says which keys count. The others are hidden in every
    call.
    """

    def __init__(
        self,
        key: Tensor,
        value: Tensor,
        *,
        variant: str | None = None,
        quantizer: Quantizer = DEFAULTS,
        kv_lens: Integers | None = None,
        key_mask: Tensor | None = None,
    ) -> None:
        request = to_request(variant, quantizer, None)
        if request.variant == auto.NAME or not isinstance(request.variant, str | None):
            raise ValueError(f"KeptKV needs one of vea's kernels by name, not {variant!r}")
        if key.dim() != 4 or value.dim() != 4 or key.numel() == 0 or value.numel() == 0:
            raise ValueError("key and value must be [batch, KV heads, keys, channels], and not empty")
        if key_mask is not None and (key_mask.dtype != torch.bool or key_mask.dim() != 2):
            raise ValueError("key_mask must hold booleans [batch, keys]")
        mask = None if key_mask is None else key_mask[:, None, None].clone()
        key, value = key.detach().resolve_neg(), value.detach().resolve_neg()
        is_guarded = to_options(quantizer, find_variant(variant)).guard
        if is_guarded:
            key, value = key.clone(), value.clone()
        problem, _ = to_problem(Call(key[:, :, :1], key, value, mask), Keywords(kv_lens=kv_lens))
        problem = routing.ready(problem)
        if is_guarded and problem.pattern.mask is not None:  # PyTorch's masks do not stop a NaN
            is_seen = problem.pattern.mask.mT
            problem = problem._replace(k=problem.k.where(is_seen, 0), v=problem.v.where(is_seen, 0))
        lengths = problem.pattern.kv_lens
        self._problem = problem._replace(
            pattern=problem.pattern._replace(kv_lens=None if lengths is None else lengths.clone())
        )
        self._request = request
        if not is_guarded:
            self._request = request._replace(
                kept=self._quantize(launch.stage(self._problem, request), request)
            )
            reads_k = find_variant(variant).takes(lib.VEA_FEATURE_WIDE_QK) and problem.k.element_size() == 2
            k, v = problem.k if reads_k else _shape_alone(problem.k), _shape_alone(problem.v)
            self._problem = self._problem._replace(q=k[:, :, :1], k=k, v=v)

    @property
    def nbytes(self) -> int:
        """The memory of the floats and the codes that calls read."""
        held = self._request.kept, self._problem.k, self._problem.v
        return sum(x.untyped_storage().nbytes() for x in held if x is not None)

    @staticmethod
    def _quantize(staged: Problem, request: Request) -> Tensor:
        call, buffer = launch.Launch(staged, request, staged.k.dtype), ffi.new("vea_buffer *")
        arguments = call.variant.handle, call.problem, call.options, buffer, stream_of(staged.k)
        check(lib.vea_keep_kv(*arguments))  # with no memory, it gives the size
        kept = _aligned_bytes(buffer.bytes, staged.k.device)
        buffer.data = ffi.cast("void *", kept.data_ptr())
        check(lib.vea_keep_kv(*arguments))
        return kept

    def attention(
        self,
        query: Tensor,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        splits: int | str | None = None,
        out_dtype: torch.dtype | str | None = None,
        return_lse: bool = False,
        **keywords: Any,
    ) -> Any:
        """As `vea_torch.attention` on the kept keys, with grouped heads. A call may hide more keys."""
        _, k, v, own = self._problem
        if query.dim() != 4 or query.size(0) != k.size(0):
            raise ValueError(
                f"query must be [{k.size(0)}, heads, queries, channels], not {list(query.shape)}"
            )
        call = Call(query, k, v, attn_mask, 0.0, is_causal, scale, True)
        (q, cast_k, _, pattern), _ = to_problem(call, Keywords(**keywords))
        if cast_k.dtype != k.dtype or pattern.cu_seqlens_q is not None:
            raise UnsupportedError("kept keys cannot be packed, or take another dtype under autocast")
        if own.mask is not None:
            mask = own.mask if pattern.mask is None else own.mask & pattern.mask.to(k.device)
            pattern = pattern._replace(mask=mask)
        if own.kv_lens is not None:
            given = (
                own.kv_lens if pattern.kv_lens is None else own.kv_lens.minimum(pattern.kv_lens.to(k.device))
            )
            pattern = pattern._replace(kv_lens=given)
        variant, quantizer, *_, kept = self._request
        # PyTorch would give NaN for a key that holds one, if only this call's mask hides it.
        if variant is None and quantizer == DEFAULTS and k.is_cuda and attn_mask is None:
            variant = auto.NAME
        request = to_request(variant, quantizer, splits, out_dtype, return_lse)._replace(kept=kept)
        result = routing.run(Problem(q, k, v, pattern), request)
        return result if return_lse else result[0]
