"""Any problem in PyTorch's own operations, for the calls that "auto" leaves to it."""

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from ..problem.keywords import NO_KEYWORDS, Keywords
from ..problem.masks import hiding_bias
from ..problem.sdpa import Call, to_problem
from ..problem.types import Problem, Request, Result, default_block_size, scale_of


def places(starts: Tensor | None, lengths: Tensor | None, count: int, device: torch.device) -> list[Tensor]:
    """For each row or key, as [batch or 1, count]: its sequence, its place there, and that one's length."""
    index = torch.arange(count, device=device)[None]
    if starts is None:
        length = torch.full_like(index, count) if lengths is None else lengths[:, None].expand(-1, count)
        return [torch.zeros_like(index), index, length]
    sequence = (index[..., None] >= starts[1:-1]).sum(-1)
    return [sequence, index - starts[sequence], starts[sequence + 1] - starts[sequence]]


def visible(problem: Problem) -> Tensor | None:
    """Which keys each row sees by all but the bias, as booleans of rank 4. None where it sees all."""
    q, k, _, pattern = problem
    queries, keys, seen = q.size(2), k.size(2), pattern.mask
    bounds = pattern.window, pattern.kv_lens, pattern.q_lens, pattern.cu_seqlens_q
    if pattern.causal != "none" or any(bound is not None for bound in bounds):
        of_rows = places(pattern.cu_seqlens_q, pattern.q_lens, queries, q.device)
        of_keys = places(pattern.cu_seqlens_k, pattern.kv_lens, keys, q.device)
        row_sequence, row, row_count = (x[:, None, :, None] for x in of_rows)
        key_sequence, key, key_count = (x[:, None, None, :] for x in of_keys)
        ahead = key - (row if pattern.causal == "top_left" else row + key_count - row_count)
        left, right = pattern.window or (-1, -1)
        band = (row_sequence == key_sequence) & (row < row_count) & (key < key_count)
        if left >= 0:
            band = band & (ahead >= -left)
        if right >= 0 or pattern.causal != "none":
            band = band & (ahead <= (right if pattern.causal == "none" else 0))
        seen = band if seen is None else seen & band
    if pattern.block_mask is not None:
        rows, columns = pattern.block_size or default_block_size()
        blocks = pattern.block_mask[:, :, torch.arange(queries, device=q.device) // rows]
        blocks = blocks[..., torch.arange(keys, device=q.device) // columns]
        seen = blocks if seen is None else seen & blocks
    return seen


def _unfused(problem: Problem, seen: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, pattern = problem
    dtype, group = torch.promote_types(q.dtype, torch.float32), q.size(1) // k.size(1)
    k, v = (x.to(dtype).repeat_interleave(group, 1) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        logits = scale_of(pattern.scale, q.size(3)) * q.to(dtype) @ k.mT
        if pattern.softcap is not None:
            logits = pattern.softcap * (logits / pattern.softcap).tanh()
        if pattern.bias is not None:
            logits = logits + pattern.bias
        logits = logits.masked_fill(~seen, -torch.inf)
        if pattern.sinks is not None:
            logits = torch.cat([logits, pattern.sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
        if pattern.q_lens is not None:  # a padded row has no sink either
            is_padding = (
                torch.arange(q.size(2), device=q.device)[:, None] >= pattern.q_lens[:, None, None, None]
            )
            logits = logits.masked_fill(is_padding, -torch.inf)
        lse = logits.logsumexp(-1)
        weights = logits.masked_fill(lse.isneginf()[..., None], 0).softmax(-1) * ~lse.isneginf()[..., None]
        return weights[..., : k.size(2)] @ v, lse.float()


def causal_alone(problem: Problem) -> str | None:
    """The causal mask that PyTorch's kernels take beside `attn_mask`, or None if they need a dense one."""
    q, k, _, pattern = problem
    causal, window = pattern.causal, pattern.window
    if causal == "none" and window is not None and tuple(window) == (-1, 0):
        causal, window = "bottom_right", None
    if any(
        x is not None
        for x in (window, pattern.kv_lens, pattern.q_lens, pattern.cu_seqlens_q, pattern.block_mask)
    ):
        return None
    if causal == "none":
        return causal
    if pattern.attn_mask() is not None or (causal == "bottom_right" and q.size(-2) > k.size(-2)):
        return None
    return "top_left" if q.size(-2) == k.size(-2) else causal


def _without_nonfinite_keys(problem: Problem, seen: Tensor) -> tuple[Problem, Tensor]:
    """PyTorch's masks do not stop a NaN. So this clears such keys, and gives the rows that see one."""
    q, k, v, pattern = problem
    is_finite = k.isfinite().all(-1, keepdim=True) & v.isfinite().all(-1, keepdim=True)
    is_bad = (~is_finite[..., 0]).to(q.dtype).repeat_interleave(q.size(1) // k.size(1), 1)
    if pattern.bias is not None:
        seen = seen & (pattern.bias.to(q.dtype) > hiding_bias(q.dtype))
    sees_one = torch.einsum("bhqk,bhk->bhq", seen.to(q.dtype), is_bad) > 0
    if pattern.q_lens is not None:
        q = q.where(
            torch.arange(q.size(2), device=q.device)[:, None] < pattern.q_lens[:, None, None, None], 0
        )
    return Problem(q, k.where(is_finite, 0), v.where(is_finite, 0), pattern), sees_one


def _fused(problem: Problem, mask: Tensor | None, is_causal: bool = False) -> Tensor:
    q, k, v, pattern = problem
    if pattern.bias is not None:
        bias = pattern.bias.to(q.dtype)
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    is_dense = mask is not None and not isinstance(mask, CausalBias)
    if is_dense and q.size(1) != k.size(1):  # with both, PyTorch would take its slowest kernel
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    grouped = q.size(1) != k.size(1)
    return scaled_dot_product_attention(
        q, k, v, mask, 0.0, is_causal, scale=pattern.scale, enable_gqa=grouped
    )


def run(problem: Problem, request: Request) -> Result:
    q, k, _, pattern = problem
    dtype, causal = request.out_dtype or q.dtype, causal_alone(problem)
    needs_scores = pattern.softcap is not None or pattern.sinks is not None or request.return_lse
    if causal is not None and not needs_scores:  # a call of SDPA's own
        if causal != "bottom_right":
            mask = pattern.mask
        elif torch.compiler.is_compiling():
            mask = visible(problem)
        else:
            mask = causal_lower_right(q.size(2), k.size(2))
        return _fused(problem, mask, causal == "top_left").to(dtype), None
    seen = visible(problem)
    if seen is None:
        seen = q.new_ones((1, 1, 1, 1), dtype=torch.bool)
    problem, is_spoiled = _without_nonfinite_keys(problem, seen.expand(-1, -1, -1, k.size(2)))
    out, lse = _unfused(problem, seen) if needs_scores else (_fused(problem, seen), None)
    if lse is not None:
        lse = lse.masked_fill(is_spoiled, torch.nan) if request.return_lse else None
    return out.masked_fill(is_spoiled[..., None], torch.nan).to(dtype), lse


def by_pytorch(call: Call, keywords: Keywords = NO_KEYWORDS) -> Tensor:
    if keywords is NO_KEYWORDS:
        return scaled_dot_product_attention(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    problem, shape = to_problem(call, keywords)
    return run(problem.on_one_device(), Request())[0].reshape(shape)
