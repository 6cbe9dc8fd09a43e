"""Letting `intercept` reach into compiled models, which stay compiled.

Inside the block the dispatch key makes Dynamo trace a model again. Each attention call then becomes an opaque
operator, which offers the call to the thread's handlers every time that the graph runs.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from .._pytorch import trace_instead, trace_with_site
from ..backends import fallback
from ..backends.custom_op import like_output
from ..problem.keywords import NO_KEYWORDS, Keywords
from ..problem.sdpa import Call, to_problem
from ..problem.types import Request, new_output
from .handlers import offer, per_thread

UNKNOWN_SITE = "?"

# `settings` only tells graphs apart, since a CUDA graph keeps what the handlers did at its capture.
SCHEMA = (
    "(str site, str settings, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, "
    "float? scale, bool enable_gqa, bool is_plain, int[]? window, float? softcap, Tensor? sinks, "
    "Tensor? kv_lens) -> Tensor"
)


def _has_layout_of(query: Tensor, shape: tuple[int, ...]) -> bool:
    return query.dim() == len(shape) == 4 and query.shape[:3] == shape[:3]


def _run(site: str, _settings: str, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    attn_mask, is_causal, scale, enable_gqa, is_plain, window, softcap, sinks, kv_lens = rest
    keywords = NO_KEYWORDS if is_plain else Keywords(window, softcap, sinks, kv_lens=kv_lens)
    out = offer(Call(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa), keywords, site)
    return like_output(out, query, value) if _has_layout_of(query, out.shape) else out.contiguous()


torch.library.custom_op("vea::offer", _run, mutates_args=(), schema=SCHEMA)
_operator = torch.ops.vea.offer.default


@torch.library.register_fake(_operator)  # type: ignore[untyped-decorator, unused-ignore]
def _describe(_site: str, _settings: str, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    enable_gqa = rest[3]
    leading = [(*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (key, value)]
    batch = torch.broadcast_shapes(query.shape[:-2], *leading)  # type: ignore[no-untyped-call, unused-ignore]
    shape = (*batch, query.size(-2), value.size(-1))
    return new_output(query, value, query.dtype) if _has_layout_of(query, shape) else query.new_empty(shape)


def offer_anywhere(call: Call, keywords: Keywords = NO_KEYWORDS) -> Tensor:
    """`offer`, also while Dynamo traces. Of the keywords, that takes those that Transformers needs."""
    if not torch.compiler.is_compiling():
        return offer(call, keywords)
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa = call
    tensors = [x for x in (query, key, value, attn_mask, keywords.sinks) if isinstance(x, Tensor)]
    if dropout_p or query.is_nested or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        if keywords is not NO_KEYWORDS:
            return fallback.run(to_problem(call, keywords)[0], Request())[0]
        own = torch.ops.aten.scaled_dot_product_attention.default
        return cast(Tensor, own(*call[:6], scale=scale, enable_gqa=enable_gqa))
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    beyond = keywords is NO_KEYWORDS, keywords.window, keywords.softcap, keywords.sinks, keywords.kv_lens
    out: Tensor = _operator(
        UNKNOWN_SITE, per_thread.settings, query, key, value, attn_mask, is_causal, scale, enable_gqa, *beyond
    )
    return out


def _stand_in(*args: Any, **kwargs: Any) -> Tensor:
    return offer_anywhere(Call(*args, **kwargs))


def _site(modules: list[tuple[str, type]]) -> str:
    """CLASS:PATH of the calling module."""
    if not modules:
        return ""
    outermost_path, outermost = modules[0]
    return f"{'' if outermost_path else outermost.__name__}:{modules[-1][0]}"


@functools.cache
def teach_dynamo() -> None:
    def is_intercepting() -> bool:
        return bool(per_thread.handlers)

    trace_with_site(_operator, UNKNOWN_SITE, _site)
    trace_instead(scaled_dot_product_attention, _stand_in, is_intercepting)
    # Dynamo would not enter this one.
    trace_instead(multi_head_attention_forward, multi_head_attention_forward, is_intercepting)
