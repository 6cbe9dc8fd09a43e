"""Attention in plain PyTorch, tile by tile as a kernel does it: right ones, and one for each planted bug."""

import functools
import math

import torch
from torch.nn.functional import pad

TILE = 64


def rounded(x, kind, scale):
    if kind == "int8":
        return (x / scale).round().clamp(-127, 127)
    if kind == "int2":
        return (x / scale).round().clamp(-1, 1)
    if kind == "int4":
        return (x / scale).round().clamp(-7, 7)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()


def scale_of(x, kind, dims):
    return (
        x.abs().amax(dims, keepdim=True).clamp(min=1e-30)
        / {"int8": 127, "int4": 7, "int2": 1, "e4m3": 448}[kind]
    )


def fake(x, kind, dims):
    scale = scale_of(x, kind, dims)
    return rounded(x, kind, scale) * scale


def by_tile(x, kind, stride=None):
    """With a scale for each tile of each head. The scales are read from a flat array, as a kernel would."""
    batch, heads, rows, channels = x.shape
    count = -(-rows // TILE)
    tiles = pad(x, (0, 0, 0, count * TILE - rows)).reshape(batch * heads, count, TILE, channels)
    scales = scale_of(tiles, kind, (2, 3))
    at = torch.arange(batch * heads)[:, None] * (count if stride is None else stride) + torch.arange(count)
    values = rounded(tiles, kind, scales) * scales.flatten()[at.to(x.device)][..., None, None]
    return values.reshape(batch, heads, -1, channels)[:, :, :rows]


def as_if_contiguous(x):
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return x.as_strided([room], [1])[: x.numel()].reshape(x.shape)


kept = {}


def quantized(q, k, v, arithmetic, bug):
    """Q, K and V as the kernel sees them, and the mean that smoothing took from K."""
    mean = torch.zeros_like(k[:, :, :1])
    if arithmetic == "fp8":
        return *(fake(x, "e4m3", (0, 1, 2, 3)) for x in (q, k, v)), mean
    if arithmetic == "bf16":
        return q, k, v, mean
    if arithmetic == "int2":
        return q, fake(k, "int2", 3), fake(v, "int2", 3), mean
    mean = k.mean(2, keepdim=True)
    k = by_tile(k - mean, arithmetic, k.size(2) // TILE if bug == "scale_stride" else None)
    v_scale = scale_of(v, "e4m3", 2)
    v = rounded(v, "e4m3", v_scale) * (v_scale[:1] if bug == "v_scale_of_first_entry" else v_scale)
    return by_tile(q, arithmetic), k, v, mean


def flash(arithmetic, bug, q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    dtype, (_, heads, rows, channels), keys = q.dtype, q.shape, k.size(2)
    if bug == "strides_ignored":
        q, k, v = map(as_if_contiguous, (q, k, v))
    if bug == "stale_cache":
        k = kept.setdefault(k.shape, k.clone())
    if bug == "input_changed":
        k -= k.mean(2, keepdim=True)
    if bug == "scale_of_padded_size" and scale is None:
        scale = 2 ** (-math.ceil(math.log2(channels)) / 2)
    if scale is None or bug == "scale_ignored":
        scale = channels**-0.5
    scale *= 1.1 if bug == "temperature" else 1
    q, k, v, mean = quantized(q.float(), k.float(), v.float(), arithmetic, bug)
    index = torch.arange(heads, device=q.device)
    index = index % k.size(1) if bug == "wrong_kv_head" else index // (heads // k.size(1))
    k, v, mean = k[:, index], v[:, index], mean[:, index]
    if bug == "tail_not_masked":
        k, v = (pad(x, (0, 0, 0, -keys % TILE)) for x in (k, v))
    if bug == "channels_dropped" and channels > 32:
        q = pad(q[..., : channels // 32 * 32], (0, channels % 32))

    logits = q @ k.transpose(2, 3) * scale
    row, key = torch.arange(rows, device=q.device)[:, None], torch.arange(k.size(2), device=q.device)
    if is_causal:
        shift = {"diagonal": 1, "late_diagonal": -(row >= 128).long(), "alignment": max(keys - rows, 0)}
        logits = logits.masked_fill(key > row + shift.get(bug, 0), -math.inf)
    if attn_mask is not None:
        attn_mask = pad(attn_mask, (0, k.size(2) - keys)) if attn_mask.size(3) > 1 else attn_mask
        attn_mask = attn_mask[:, :1] if bug == "mask_of_first_head" else attn_mask
        logits = (
            logits.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else logits + attn_mask
        )
    if bug == "last_key_dropped" and keys > TILE and keys % TILE:
        logits[..., -1] = -math.inf

    top = torch.full_like(logits[..., :1], 0 if bug == "maximum_from_zero" else -1e30)
    total, out = torch.zeros_like(top), 0
    for start in range(0, k.size(2), TILE):
        tile = logits[..., start : start + TILE]
        new_top = torch.maximum(top, tile.amax(3, keepdim=True))
        p, rescale = (tile - new_top).exp(), (top - new_top).exp()
        total, top = total * rescale + p.sum(3, keepdim=True), new_top
        p = p.bfloat16().float() if arithmetic == "bf16" else rounded(p, "e4m3", 1 / 448) / 448
        out = out * (1 if bug == "missed_rescale" else rescale) + p @ v[:, :, start : start + TILE]
    out = out / total.clamp(min=1e-30)
    if bug == "last_row_unwritten" and rows % TILE:
        out[:, :, -1] = 0
    if bug == "channels_swapped":
        out[..., [-2, -1]] = out[..., [-1, -2]]
    lse = top + total.log()
    if bug != "lse_without_mean":
        lse = lse + q @ mean.transpose(2, 3) * scale
    return out.to(dtype), lse.squeeze(3)


attention = int8_fp8 = functools.partial(flash, "int8", None)
bf16 = functools.partial(flash, "bf16", None)
fp8 = functools.partial(flash, "fp8", None)
int2 = functools.partial(flash, "int2", None)
int4 = functools.partial(flash, "int4", None)


def __getattr__(name):
    """bug_NAME is the INT8 kernel with that bug."""
    if not name.startswith("bug_"):
        raise AttributeError(name)
    return functools.partial(flash, "int8", name.removeprefix("bug_"))


def full(
    q,
    k,
    v,
    attn_mask=None,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    window=None,
    softcap=None,
    sinks=None,
    block_mask=None,
    block_size=(64, 128),
    kv_lens=None,
    q_lens=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    return_lse=False,
):
    """Every keyword, in FP64."""
    (batch, heads, rows, channels), keys = q.shape, k.size(2)
    k, v = (x.double().repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    logits = q.double() @ k.transpose(2, 3) * (channels**-0.5 if scale is None else scale)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    seen = torch.zeros(batch, 1, rows, keys, dtype=torch.bool, device=q.device)
    if cu_seqlens_q is None:
        ends = [
            [size] * batch if lens is None else lens.tolist()
            for size, lens in [(rows, q_lens), (keys, kv_lens)]
        ]
        sequences = [(entry, 0, ends[0][entry], 0, ends[1][entry]) for entry in range(batch)]
    else:
        at_q, at_k = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        sequences = [(0, *at_q[s : s + 2], *at_k[s : s + 2]) for s in range(len(at_q) - 1)]
    left, right = (size if size >= 0 else math.inf for size in window or (-1, -1))
    for entry, first_row, end_row, first_key, end_key in sequences:
        count = end_row - first_row, end_key - first_key
        ahead = (
            torch.arange(count[1])
            - torch.arange(count[0])[:, None]
            - (0 if is_causal else count[1] - count[0])
        )
        seen[entry, 0, first_row:end_row, first_key:end_key] = (ahead >= -left) & (
            ahead <= (0 if is_causal else right)
        )
    if block_mask is not None:
        blocks = block_mask.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3)
        seen = seen & blocks[:, :, :rows, :keys]
    if attn_mask is not None:
        seen, logits = (
            (seen & attn_mask, logits) if attn_mask.dtype == torch.bool else (seen, logits + attn_mask)
        )
    logits = logits.masked_fill(~seen, -math.inf)
    lse = logits.logsumexp(3, keepdim=True)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.double().view(1, -1, 1, 1))
    if q_lens is not None:
        lse = lse.masked_fill(
            torch.arange(rows, device=q.device)[:, None] >= q_lens.view(-1, 1, 1, 1), -math.inf
        )
    out = (logits - lse).exp().nan_to_num() @ v
    return (out, lse.squeeze(3)) if return_lse else out
