"""Storing a layer's new tokens in its KVCache, and attending to all that it holds."""

from typing import Any

import torch
from torch import Tensor

from ...cache import KVCache
from ...dispatch.functional import attend
from ...problem.keywords import Keywords
from ...problem.sdpa import Call
from ...problem.types import Request
from .padding import Padding, Step, TextFirst


def append(kv: KVCache, k: Tensor, v: Tensor, lens: Tensor | None) -> None:
    kv.append(k.to(kv.dtype), v.to(kv.dtype), lens)


def decode(
    kv: KVCache, q: Tensor, k: Tensor, v: Tensor, lens: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if (dtype := kv.dtype) != v.dtype:
        return decode(kv, q.to(dtype), k.to(dtype), v.to(dtype), lens, options).to(v.dtype)
    out: Tensor = kv.attention(q, k, v, lens, **options)
    return out


def prefill(
    kv: KVCache, call: Call, window: int | None, rows: TextFirst, options: dict[str, Any], request: Request
) -> Tensor:
    """Many queries on the cache's keys and on their own, by the kernel that a prompt takes."""
    q, tokens = call.query, call.query.size(2)
    places = (kv.lengths[:, None] + torch.arange(tokens, device=q.device))[:, None, :, None]
    k, v = (
        torch.nn.functional.pad(old.to(new.dtype), (0, 0, 0, tokens)).scatter_(2, places.expand_as(new), new)
        for old, new in zip(kv.values(), call[1:3], strict=True)
    )
    lens: dict[str, Any] = {
        "q_lens": rows.lens,
        "kv_lens": kv.lengths + (tokens if rows.lens is None else rows.lens),
    }
    keywords = Keywords((-1 if window is None else window, 0), options["softcap"], options["sinks"], **lens)
    seen = None if call.attn_mask is None else call.attn_mask[..., : k.size(2)]
    return attend(Call(q, k, v, seen, scale=options["scale"], enable_gqa=True), keywords, request)[0]


def window_over_a_gap(
    padding: Padding, window: int | None, step: Step, rows: TextFirst, q: Tensor
) -> Tensor | None:
    """A window counts slots, so one that spans padding holds less text. Gives a mask while one does."""
    batch, _, tokens, _ = q.shape
    gap, slots = padding.last_gap, step.slots + tokens
    if gap is None or window is None or slots <= window + 1 or gap < step.slots - window:
        return None
    of_keys = padding.slots_of_text(slots, batch).to(q.device)
    of_queries = step.slots + (torch.arange(tokens, device=q.device) if rows.order is None else rows.order)
    return (of_queries[..., None] - of_keys[:, None] <= window)[:, None]
