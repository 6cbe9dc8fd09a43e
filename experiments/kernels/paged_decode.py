"""A paged decode kernel in Triton, with the arguments of flash_attn_with_kvcache: `vea check` this file."""

import torch
import triton
import triton.language as tl

TILE_KEYS = 64


@triton.jit
def decode(
    Q,
    K,
    V,
    Out,
    Lengths,
    Table,
    page_stride,
    table_stride,
    scale,
    queries,
    heads,
    group,
    channels,
    left,
    right,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    """One query of one head. It sees `left` keys before its own and `right` after it."""
    sequence, query, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    channel = tl.arange(0, DIM)
    at = ((sequence * queries + query) * heads + head) * channels + channel
    q = tl.load(Q + at, mask=channel < channels, other=0.0).to(tl.float32) * scale
    length = tl.load(Lengths + sequence)
    own = length - queries + query
    end = tl.minimum(length, own + right + 1)

    top, denominator = -float("inf"), 0.0
    totals = tl.zeros([DIM], tl.float32)
    for start in range(tl.maximum(own - left, 0), end, TILE):
        key = start + tl.arange(0, TILE)
        page = tl.load(Table + sequence * table_stride + key // PAGE, mask=key < end, other=0).to(tl.int64)
        slot = page * page_stride + (key % PAGE * (heads // group) + head // group) * channels
        inside = (key < end)[:, None] & (channel < channels)
        k = tl.load(K + slot[:, None] + channel, mask=inside, other=0.0).to(tl.float32)
        v = tl.load(V + slot[:, None] + channel, mask=inside, other=0.0).to(tl.float32)
        logits = tl.where(key < end, tl.sum(k * q, 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits))
        rescale, p = tl.exp(top - new_top), tl.exp(logits - new_top)
        denominator = denominator * rescale + tl.sum(p)
        totals = totals * rescale + tl.sum(p[:, None] * v, 0)
        top = new_top
    tl.store(Out + at, totals / tl.maximum(denominator, 1.0), mask=channel < channels)


def attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    cache_seqlens: torch.Tensor,
    page_table: torch.Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
) -> torch.Tensor:
    batch, queries, heads, channels = q.shape
    left, right = (size if size >= 0 else 2**30 for size in window_size)
    out = q.new_empty(q.shape)
    decode[batch, queries, heads](
        *(q.contiguous(), k_cache, v_cache, out, cache_seqlens, page_table),
        *(k_cache.stride(0), page_table.stride(0), softmax_scale or channels**-0.5),
        *(queries, heads, heads // k_cache.size(2), channels, left, 0 if causal else right),
        *(k_cache.size(1), triton.next_power_of_2(channels), TILE_KEYS),
    )
    return out
