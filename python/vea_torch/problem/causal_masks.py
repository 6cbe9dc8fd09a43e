"""Recognizing causal masks and padding on the right, for variants and files that take no mask tensor."""

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .masks import hiding_bias, is_capturing
from .types import CAUSAL, Problem


def _visible(bias: Tensor) -> Tensor:
    visible = bias == 0
    if not (visible | (bias <= hiding_bias(bias.dtype))).all():
        raise UnsupportedError("attn_mask adds a bias to the scores")
    if not (visible.any(-1) | bias.isinf().all(-1)).all():
        raise UnsupportedError("attn_mask hides a whole row with a finite value, which acts as a bias")
    return visible


def _match(visible: Tensor, queries: int, keys: int) -> tuple[str, Tensor | None]:
    """`visible` is [batch, heads or 1, queries or 1, keys]."""
    key = torch.arange(keys, device=visible.device)
    row = torch.arange(queries, device=visible.device)[:, None]
    lengths = (visible.any(2).any(1) * (key + 1)).amax(-1)
    length = lengths[:, None, None, None]
    limits = (length, length.minimum(row + 1), length + row + 1 - queries)
    for name, limit in zip(CAUSAL, limits, strict=True):
        if (visible == (key < limit)).all():
            return name, None if (lengths == keys).all() else lengths.int()
    raise UnsupportedError("attn_mask is a general mask: neither causal nor padding on the right")


def without_mask(problem: Problem) -> Problem:
    """The same problem by `causal` and `kv_lens`, or else UnsupportedError. It waits for the mask."""
    q, k, _, pattern = problem
    if pattern.mask is None and pattern.bias is None:
        return problem
    if is_capturing(q.device):
        raise UnsupportedError("attn_mask cannot be read while a graph is captured: use is_causal")
    others = pattern.window, pattern.kv_lens, pattern.q_lens, pattern.cu_seqlens_q
    if pattern.causal == "bottom_right" or any(other is not None for other in others):
        raise UnsupportedError("attn_mask comes with a window, lengths or offsets")
    queries, keys = q.size(2), k.size(2)
    visible = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=q.device)
    if pattern.mask is not None:
        visible = visible & pattern.mask
    if pattern.bias is not None:
        visible = visible & _visible(pattern.bias)
    if pattern.causal == "top_left":
        visible = visible & torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
    causal, kv_lens = _match(visible.expand(q.size(0), -1, -1, keys), queries, keys)
    return problem._replace(pattern=pattern._replace(causal=causal, kv_lens=kv_lens, mask=None, bias=None))
