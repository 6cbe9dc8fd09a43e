"""FlashAttention-3's two forward calls, computed by vea: `from vea_torch.flash import flash_attn_func`.

Masks are aligned at the bottom right. `pack_gqa`, `deterministic` and the longest lengths only tune the
original's kernels: vea packs heads where that helps, always repeats its bits, and reads offsets on the GPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ..backends import fallback
from ..backends.external import VariantLike
from ..dispatch import routing
from ..dispatch.functional import to_request
from ..errors import UnsupportedError
from ..problem.keywords import Keywords
from ..problem.quantizer import DEFAULTS
from ..problem.sdpa import Call, to_problem
from ..problem.types import Pattern, Problem
from .varlen import find_sequences, without_gaps

P = ParamSpec("P")


def _refusing_dropout_at(place: int) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """FlashAttention-2 has functions of the same names, whose argument at this place is dropout_p."""

    def decorate(function: Callable[P, Any]) -> Callable[P, Any]:
        name = function.__code__.co_varnames[place]

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> Any:
            given, following = (*args[place : place + 2], None, None)[:2]
            is_dropout = name != "softmax_scale" or given == 0 or isinstance(following, float)
            if isinstance(given, int | float) and is_dropout:
                raise TypeError(
                    f"argument {place + 1} is {name}, as in FlashAttention-3, but {given} looks like "
                    "FlashAttention-2's dropout_p: leave that out, and name the arguments after it"
                )
            return function(*args, **kwargs)

        return checked

    return decorate


def _descaled(
    name: str, tensor: Tensor, descale: Tensor | None, offsets: Tensor | None, heads: int
) -> Tensor:
    """`descale` is [sequences, heads], where those are K's heads."""
    if descale is None:
        return tensor.float()
    sequences = len(tensor) if offsets is None else len(offsets) - 1
    if descale.shape != (sequences, heads):
        raise ValueError(f"{name}_descale must be [{sequences}, {heads}], not {list(descale.shape)}")
    factor = descale.to(tensor.device).repeat_interleave(tensor.size(-2) // heads, 1)[..., None]
    if offsets is None:
        return tensor.float() * factor[:, None]
    return (
        tensor.float()
        * factor[fallback.places(offsets.to(tensor.device), None, len(tensor), tensor.device)[0][0]]
    )


def _chunked(problem: Problem, chunk: int) -> Problem:
    """A row sees only its own chunk of the keys. That takes a dense mask, which then holds the rest too."""
    q, k, _, pattern = problem
    _, row, rows = (
        x[:, None, :, None]
        for x in fallback.places(pattern.cu_seqlens_q, pattern.q_lens, q.size(2), q.device)
    )
    _, key, keys = (
        x[:, None, None, :]
        for x in fallback.places(pattern.cu_seqlens_k, pattern.kv_lens, k.size(2), q.device)
    )
    mask = (row + keys - rows) // chunk == key // chunk
    seen = fallback.visible(problem._replace(pattern=pattern._replace(mask=mask)))
    return problem._replace(
        pattern=Pattern(scale=pattern.scale, softcap=pattern.softcap, q_lens=pattern.q_lens, mask=seen)
    )


@_refusing_dropout_at(7)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    variant: VariantLike = None,
) -> Any:
    """Q, and K with V, are each [tokens, heads, channels] with offsets, and else as in `flash_attn_func`.

    `lse` is [heads, tokens] for packed Q. Rows that belong to no sequence give zeros.
    """
    if qv is not None or sm_margin != 0:
        raise UnsupportedError(f"vea does not take {'sm_margin' if qv is None else 'qv'}")
    for name, tensor, offsets in (("q", q, cu_seqlens_q), ("k", k, cu_seqlens_k), ("v", v, cu_seqlens_k)):
        if tensor.dim() != (4 if offsets is None else 3):
            raise ValueError(
                f"{name} must have rank 3 with cu_seqlens and rank 4 without, not {tensor.dim()}"
            )
    if attention_chunk < 0:
        raise ValueError(f"attention_chunk must not be negative, and is {attention_chunk}")
    out_dtype = None
    if q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn:
        q = _descaled("q", q, q_descale, cu_seqlens_q, k.size(-2))
        k = _descaled("k", k, k_descale, cu_seqlens_k, k.size(-2))
        v = _descaled("v", v, v_descale, cu_seqlens_k, k.size(-2))
        out_dtype = None if torch.is_autocast_enabled(q.device.type) else torch.bfloat16
    elif not q_descale is k_descale is v_descale is None:
        raise ValueError(f"q_descale, k_descale and v_descale are for float8_e4m3fn tensors, not {q.dtype}")

    rows, is_packed = q.shape[:-2], cu_seqlens_q is not None or cu_seqlens_k is not None
    lengths: dict[str, Any] = {"q_lens": seqused_q, "kv_lens": seqused_k}
    if is_packed:
        of_q, of_k = (
            find_sequences("q", q, cu_seqlens_q, seqused_q),
            find_sequences("k", k, cu_seqlens_k, seqused_k),
        )
        lengths = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), without_gaps(of_q, of_k), strict=True))
        q, k, v = (x.flatten(0, -3)[None] for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    left, right = window_size
    window = None if left < 0 and (right < 0 or causal) else (max(left, -1), max(right, -1))
    keywords = Keywords(window, softcap or None, **lengths)
    problem, _ = to_problem(Call(q, k, v, scale=softmax_scale, enable_gqa=True), keywords)
    problem = problem._replace(pattern=problem.pattern._replace(causal="bottom_right" if causal else "none"))
    if attention_chunk:
        problem = _chunked(routing.ready(problem), attention_chunk)
    splits: int | str = "auto" if num_splits < 1 else num_splits
    out, lse = routing.run(problem, to_request(variant, DEFAULTS, splits, out_dtype, return_attn_probs))
    out = out[0].transpose(0, 1).view(*rows, q.size(1), v.size(3)) if is_packed else out.transpose(1, 2)
    if lse is not None and is_packed:
        lse = lse[0] if cu_seqlens_q is not None else lse.view(q.size(1), *rows).transpose(0, 1)
    return out if lse is None else (out, lse)


@_refusing_dropout_at(3)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    variant: VariantLike = None,
) -> Any:
    """Tensors are [batch, tokens, heads, channels]. `return_attn_probs` adds lse, [batch, heads, tokens]."""
    no_lengths = (None,) * 6
    scores = softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    tuning = num_splits, pack_gqa, deterministic, sm_margin
    arguments: Any = q, k, v, *no_lengths, *scores, *tuning, return_attn_probs
    return flash_attn_varlen_func(*arguments, variant=variant)
