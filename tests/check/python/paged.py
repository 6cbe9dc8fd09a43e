"""Paged decode kernels in plain PyTorch: right ones of several formats, and one for each planted bug."""

import functools
import math

import torch
from torch.nn.functional import pad

SPLIT = 128


def affine(x, bits, dim):
    low, high = x.amin(dim, keepdim=True), x.amax(dim, keepdim=True)
    step = (high - low).clamp(min=1e-20) / (2**bits - 1)
    return ((x - low) / step).round() * step + low


def symmetric(x, bits, step=None):
    most = 2 ** (bits - 1) - 1
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / most if step is None else step
    return (x / step).round().clamp(-most, most) * step


def kivi(k, v, bits):
    """K by channel in groups of 32 tokens, V by token, and at least 64 recent tokens exact."""
    old = max(len(k) - 64, 0) // 32 * 32
    groups = k[:old].reshape(-1, 32, *k.shape[1:])
    k = torch.cat([affine(groups, bits, 1).flatten(0, 1), k[old:]])
    return k, torch.cat([affine(v[:old], bits, -1), v[old:]])


def rotated(x):
    """A random rotation, and the best 2-bit codebook for normal values."""
    size = x.size(-1)
    turn = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0))).Q.to(x.device)
    y = x @ turn
    spread = y.square().mean(-1, keepdim=True).sqrt()
    return (y.sign() * torch.where(y.abs() > 0.98 * spread, 1.51, 0.453) * spread) @ turn.T


FORMATS = {
    "exact": lambda k, v: (k, v),
    "int8": lambda k, v: (symmetric(k, 8), symmetric(v, 8)),
    "int4": lambda k, v: (symmetric(k, 4), symmetric(v, 4)),
    "uint3": lambda k, v: (affine(k, 3, -1), affine(v, 3, -1)),
    "uint2": lambda k, v: (affine(k, 2, -1), affine(v, 2, -1)),
    "kivi2": lambda k, v: kivi(k, v, 2),
    "kivi4": lambda k, v: kivi(k, v, 4),
    "rotated2": lambda k, v: (rotated(k), rotated(v)),
}

kept = {}


def length_of(bug, lengths, sequence, page):
    length = int(lengths.max() if bug == "longest_length" else lengths[sequence])
    changes = {
        "whole_last_page": -length % page,
        "one_slot_more": 1 if length % page else 0,
        "partial_page_dropped": -(length % page) if length > page else 0,
        "last_key_at_page_end": -1 if length and length % page == 0 and page > 1 else 0,
        "last_key_at_256": -1 if length and length % 256 == 0 else 0,
        "only_128_pages": min(128 * page - length, 0),
    }
    return length + changes.get(bug, 0)


def gathered(bug, cache, row, length):
    page = cache.size(1)
    pages = row[: -(-length // page)].long()
    if bug == "pages_in_order":
        pages = (pages[:1] + torch.arange(len(pages), device=row.device)) % len(cache)
    if bug == "narrow_page_numbers":
        pages = pages % 256
    slots = torch.arange(length, device=row.device)
    within = slots % 16 % page if bug == "page_size_assumed" else slots % page
    values = cache.float()[pages] if cache.element_size() == 1 else cache[pages].float()
    if bug == "stale_in_scales":
        values = symmetric(values, 8, values.abs().amax((1, 3), keepdim=True) / 127)
    if bug == "frozen_scales":
        values = symmetric(values, 8, kept.setdefault("step", values.abs().max() / 127))
    return values[slots // page, within]


def hidden(bug, rows, keys, causal, window, device):
    ahead = torch.arange(keys, device=device) - torch.arange(rows, device=device)[:, None]
    ahead = ahead - (0 if bug == "causal_from_top_left" and causal and rows > 1 else keys - rows)
    left, right = (size if size >= 0 else math.inf for size in window)
    left = {"window_ignored": math.inf, "window_too_wide": left + 1}.get(bug, left)
    return (ahead < -left) | (ahead > (0 if causal and bug != "causal_ignored" else right))


def weighted(bug, logits, v):
    """Splits of the keys, merged as in flash decoding."""
    top = logits.amax(2, keepdim=True)
    out = total = 0
    for start in range(0, logits.size(2), SPLIT):
        split = logits[..., start : start + SPLIT]
        p = (split - (split.amax(2, keepdim=True) if bug == "splits_not_rescaled" else top)).exp()
        p = split.exp() if bug == "no_maximum" else p
        out, total = out + p @ v[:, start : start + SPLIT], total + p.sum(2, keepdim=True)
    return out / (total + {"denominator": 0.1, "small_denominator": 0.01}.get(bug, 0))


def decode(
    form,
    bug,
    q,
    k_cache,
    v_cache,
    cache_seqlens,
    page_table,
    causal=False,
    softmax_scale=None,
    window_size=(-1, -1),
    softcap=0.0,
    k_descale=None,
    v_descale=None,
):
    (batch, rows, heads, size), (page, kv_heads) = q.shape, k_cache.shape[1:3]
    scale = size**-0.5 if softmax_scale is None or bug == "scale_ignored" else softmax_scale
    scale *= math.log2(math.e) if bug == "temperature" else 1
    index = torch.arange(heads, device=q.device)
    index = index % kv_heads if bug == "wrong_kv_head" else index // (heads // kv_heads)
    out = torch.full_like(q, math.nan if bug == "empty_unwritten" else 0)
    for sequence in range(batch):
        length = length_of(bug, cache_seqlens, sequence, page)
        if not length:
            continue
        row = page_table[0 if bug == "first_row_of_table" else sequence]
        k, v = (gathered(bug, cache, row, length) for cache in (k_cache, v_cache))
        if k_descale is not None:
            k = k * k_descale[sequence, :, None]
            v = v * (k_descale if bug == "descale_of_k" else v_descale)[sequence, :, None]
        if bug == "last_page_scale":
            v[(length - 1) // page * page :] *= 1.2
        if bug == "shared_page_skipped":
            others = page_table[:sequence].flatten()
            v = v * ~torch.isin(row, others).repeat_interleave(page)[:length, None, None]
        k, v = (x[:, index].transpose(0, 1) for x in FORMATS[form](k, v))
        logits = q[sequence].float().transpose(0, 1) @ k.transpose(1, 2) * scale
        if softcap and bug != "softcap_ignored":
            logits = softcap * (logits / softcap).tanh()
        logits = logits.masked_fill(hidden(bug, rows, length, causal, window_size, q.device), -math.inf)
        if bug == "zero_logits":
            logits, v = pad(logits, (0, -length % page)), pad(v, (0, 0, 0, -length % page))
        out[sequence] = weighted(bug, logits, v).transpose(0, 1)
    if bug == "cache_changed":
        k_cache.zero_()
    return (
        pad(out[..., : size // 32 * 32 or size], (0, size % 32 * (size > 32))) if bug == "channels" else out
    )


def __getattr__(name):
    """FORMAT is a right kernel, and FORMAT_with_BUG a wrong one."""
    form, _, bug = name.partition("_with_")
    if form not in FORMATS:
        raise AttributeError(name)
    return functools.partial(decode, form, bug)


def only_256(q, k_cache, v_cache, cache_seqlens, block_table):
    """It gathers the whole table and masks the logits, so NaN in a stale slot of V reaches the result."""
    if k_cache.size(1) != 256 or q.size(1) > 1:
        raise NotImplementedError("one query, and pages of 256")
    group = q.size(2) // k_cache.size(2)
    k, v = (
        x[block_table.long()].flatten(1, 2).float().repeat_interleave(group, 2) for x in (k_cache, v_cache)
    )
    logits = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) / q.size(3) ** 0.5
    is_stale = torch.arange(k.size(1), device=q.device) >= cache_seqlens.view(-1, 1, 1, 1)
    p = logits.masked_fill(is_stale, -math.inf).softmax(3).nan_to_num()
    return torch.einsum("bhqk,bkhd->bqhd", p, v).to(q.dtype)


def only_one_sequence(q, k_cache, v_cache, cache_seqlens, page_table):
    if len(q) > 1:
        raise NotImplementedError("one sequence")
    return decode("exact", None, q, k_cache, v_cache, cache_seqlens, page_table)
