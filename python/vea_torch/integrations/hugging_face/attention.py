"""The attention function that Transformers' models call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...dispatch import auto
from ...dispatch.functional import attend, attend_if_faster
from ...dispatch.weighing import Ways
from ...errors import UnsupportedError
from ...interception import compiled, handlers
from ...problem.keywords import NO_KEYWORDS, Keywords
from ...problem.sdpa import Call
from ...problem.types import Request
from . import loading
from .keywords import refuse_unknown
from .masks import Band, Description, LazyMask


def _unread(mask: Tensor | None, query: Tensor, key: Tensor) -> Description | None:
    """The mask's description, if that still says all about this call."""
    if not isinstance(mask, LazyMask) or mask.description.additive is not None:
        return None
    asked = mask.description.asked
    fits = asked["q_length"] == query.size(2) and asked["kv_length"] == key.size(2)
    return mask.description if fits else None


def _with_dense_mask(call: Call, description: Description | None) -> Call:
    mask, is_causal = call.attn_mask, call.is_causal
    if description is not None:
        mask, is_causal = description.boolean(), description.is_causal
    elif isinstance(mask, LazyMask):
        mask = mask.build()
    if mask is not None:
        mask = mask.to(call.query.device)
    return call._replace(attn_mask=mask, is_causal=is_causal and mask is None and call.query.size(2) > 1)


def _with_band(call: Call, band: Band) -> tuple[Call, Keywords]:
    query, key, value = call[:3]
    padding = None if band.padding is None else band.padding.to(query.device)
    if isinstance(band.keys, Tensor):
        lengths = band.keys.to(query.device).expand(query.size(0))
        return call._replace(attn_mask=padding, is_causal=False), Keywords(band.window, kv_lens=lengths)
    is_causal = band.window == (-1, 0) and band.keys == query.size(2)
    call = call._replace(
        key=key[:, :, : band.keys],
        value=value[:, :, : band.keys],
        attn_mask=None if padding is None else padding[..., : band.keys],
        is_causal=is_causal,
    )
    return call, NO_KEYWORDS if is_causal or band.window == (-1, -1) else Keywords(band.window)


def _with_bias(call: Call, bias: Tensor | None) -> Call:
    if bias is None:
        return call
    mask, bias = call.attn_mask, bias[..., : call.key.size(2)]
    if mask is not None:
        bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return call._replace(attn_mask=bias)


def _with_cheapest_mask(call: Call, description: Description | None) -> tuple[Call, Keywords]:
    if description is not None and description.band is not None and call.query.size(2) > 1:
        return _with_band(call, description.band)
    return _with_dense_mask(call, description), NO_KEYWORDS


def _by_transformers(
    module: nn.Module, call: Call, description: Description | None, bias: Tensor | None
) -> Tensor:
    """As attn_implementation="sdpa" computes it."""
    call = _with_dense_mask(call, description)
    arguments: dict[str, Any] = {"is_causal": call.is_causal, "position_bias": bias}
    out: Tensor = sdpa_attention_forward(module, *call[:5], call.scale, **arguments)[0]
    return out


def _attend_if_faster(
    module: nn.Module, call: Call, description: Description | None, bias: Tensor | None, request: Request
) -> Tensor | str:
    if call.dropout_p > 0 or (torch.is_grad_enabled() and call.query.requires_grad):
        return "auto: training"
    if reason := auto.quick_reason(call.query, call.key):
        return reason
    cheapest, keywords = _with_cheapest_mask(call, description)
    ways = Ways(
        lambda chosen: attend(_with_bias(cheapest, bias), keywords, chosen)[0],
        lambda: _by_transformers(module, call, description, bias),
    )
    # Merging a bias with the mask would be wasted on a call that is left.
    sketch = cheapest if bias is None else cheapest._replace(attn_mask=bias[..., : cheapest.key.size(2)])
    return attend_if_faster(sketch, keywords, request, ways)


def attention(
    request: Request,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Gives [batch, queries, heads, channels], and no weights."""
    # vea_torch.Cache gives back a view of the keys with this tag.
    layer, key, cached_value = getattr(key, "vea_cache", (None, key, None))
    if layer is not None:
        says_off = others.get("use_cache") is False and not torch.compiler.is_compiling()
        is_off = says_off and loading.hands_on_use_cache(type(module).__module__)
        layer.acknowledge(not is_off, others.get("position_ids"))
    refuse_unknown(others, attention_mask)
    if is_causal is None:  # it counts only for a model that makes no mask
        is_causal = bool(getattr(module, "is_causal", False))
    call = Call(query, key, value, attention_mask, dropout, is_causal, scaling, enable_gqa=True)
    if layer is not None:
        if value is not cached_value or position_bias is not None or dropout > 0:
            raise UnsupportedError("vea_torch.Cache takes no position bias, no dropout and no changed V")
        if (out := layer.attend(call, softcap, s_aux, request)) is not None:
            return out.transpose(1, 2).contiguous(), None
    description, is_offered = _unread(attention_mask, query, key), handlers.is_on()

    if request.variant == auto.NAME and not is_offered and softcap is None and s_aux is None:
        out = _attend_if_faster(module, call, description, position_bias, request)
        auto.count(out)
        if isinstance(out, str):
            return _by_transformers(module, call, description, position_bias), None
        return out.transpose(1, 2).contiguous(), None

    call, keywords = _with_cheapest_mask(call, description)
    call = _with_bias(call, position_bias)
    # SDPA may not take such a call as it is.
    if call.attn_mask is not None or softcap is not None or s_aux is not None:
        keywords = keywords._replace(softcap=softcap, sinks=s_aux)
    out = compiled.offer_anywhere(call, keywords) if is_offered else attend(call, keywords, request)[0]
    return out.transpose(1, 2).contiguous(), None
