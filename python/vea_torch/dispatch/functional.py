"""`attention`."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..backends import external
from ..backends.external import VariantLike
from ..backends.fallback import by_pytorch
from ..errors import UnsupportedError
from ..problem.keywords import NO_KEYWORDS, Integers, Keywords, check_splits, to_out_dtype
from ..problem.quantizer import DEFAULTS, Quantizer
from ..problem.sdpa import Call, to_problem
from ..problem.types import Request, Result
from . import auto, fast_path, routing
from .weighing import Ways

USUAL_AUTO = Request(auto.NAME)


def to_request(
    variant: VariantLike,
    quantizer: Quantizer,
    splits: int | str | None,
    out_dtype: torch.dtype | str | None = None,
    return_lse: bool = False,
) -> Request:
    if not isinstance(quantizer, Quantizer):
        raise TypeError(f"quantizer must be a vea_torch.Quantizer, not {type(quantizer).__name__}")
    check_splits(splits)
    # A tensor may change in place, so only its value may be remembered.
    settings = Quantizer._make([x.item() if isinstance(x, Tensor) else x for x in quantizer])
    return Request(external.resolve(variant), settings, splits, to_out_dtype(out_dtype), bool(return_lse))


def _long_way(call: Call, keywords: Keywords, request: Request, settings: Hashable | None) -> Result:
    """Later calls with the same `settings` may take the fast path."""
    problem, shape = to_problem(call, keywords)
    out, lse = routing.run(problem, request)
    if settings is not None and not torch.compiler.is_compiling():
        fast_path.learn(call, problem, request, settings)
    if len(shape) == 4:
        return out, lse
    return out.reshape(shape), None if lse is None else lse.reshape(shape[:-1])


def attend(call: Call, keywords: Keywords, request: Request) -> Result:
    """`attention`, for callers in this package that have checked their settings."""
    if keywords is not NO_KEYWORDS and keywords.has_tensors():
        return _long_way(call, keywords, request, None)
    settings = call[4:], keywords, request
    return fast_path.take(*call[:4], call.enable_gqa, settings) or _long_way(
        call, keywords, request, settings
    )


def attend_if_faster(
    call: Call, keywords: Keywords, request: Request, ways: Ways | None = None
) -> Tensor | str:
    """vea's result, or why PyTorch should take the call. With `ways`, `call` need only cost the same."""
    if ways is None:
        ways = Ways(lambda chosen: attend(call, keywords, chosen)[0], lambda: by_pytorch(call, keywords))
    try:
        choice = auto.choose_for_call(call, keywords, request, ways)
        return choice if isinstance(choice, str) else ways.by_vea(choice)
    except UnsupportedError as refusal:
        return str(refusal)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    variant: VariantLike = None,
    quantizer: Quantizer = DEFAULTS,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    block_mask: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    kv_lens: Integers | None = None,
    q_lens: Integers | None = None,
    cu_seqlens_q: Integers | None = None,
    cu_seqlens_k: Integers | None = None,
    splits: int | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    return_lse: bool = False,
) -> Any:
    """scaled_dot_product_attention in low-bit arithmetic. It gives `out`, or with `return_lse` (out, lse).

    CUDA tensors run on the current stream, with no wait. CPU tensors go to the variant's model, which gives
    the same bits. Dropout and gradients raise UnsupportedError.
    docs/pytorch.md describes the keywords.
    """
    keywords = NO_KEYWORDS
    settings: Any = None
    if not (
        (window is None and softcap is None and sinks is None and block_mask is None and block_size is None)
        and kv_lens is q_lens is cu_seqlens_q is cu_seqlens_k is None
    ):
        lengths = kv_lens, q_lens, cu_seqlens_q, cu_seqlens_k
        keywords = Keywords(window, softcap, sinks, block_mask, block_size, *lengths)
    elif variant == auto.NAME and out_dtype is None and not return_lse:
        is_usual = quantizer is DEFAULTS and splits is None
        request = USUAL_AUTO if is_usual else to_request(variant, quantizer, splits)
        out = auto.quick_reason(query, key) or attend_if_faster(
            Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa), keywords, request
        )
        auto.count(out)
        if not isinstance(out, str):
            return out
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    else:
        settings = dropout_p, is_causal, scale, enable_gqa, variant, quantizer, splits, out_dtype, return_lse
        if result := fast_path.take(query, key, value, attn_mask, enable_gqa, settings):
            return result if return_lse else result[0]
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    request = to_request(variant, quantizer, splits, out_dtype, return_lse)
    is_as_given = settings is not None and request.variant is variant
    result = _long_way(call, keywords, request, settings) if is_as_given else attend(call, keywords, request)
    return result if return_lse else result[0]
