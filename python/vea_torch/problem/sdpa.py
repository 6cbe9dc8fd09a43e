"""The arguments of scaled_dot_product_attention, and the problem that they mean to vea."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UnsupportedError
from . import masks
from .keywords import NO_KEYWORDS, Keywords, to_pattern
from .types import Problem


class Call(NamedTuple):
    """PyTorch's arguments, by its names and in its order."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def _as_pytorch_computes(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.query, call.key, call.value
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UnsupportedError(f"{name} is a nested or sparse tensor")
        if tensor.dim() < 2 or not tensor.is_floating_point():
            raise ValueError(f"{name} must hold rows of floats, not {tensor.dtype} {list(tensor.shape)}")
    if not q.device == k.device == v.device:
        raise ValueError(f"query, key and value are on different devices: {q.device}, {k.device}, {v.device}")
    if not (q.is_cuda or q.is_cpu):
        raise UnsupportedError(f"the tensors are on {q.device.type}, and vea runs on cuda and cpu")
    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
        return q.to(dtype), k.to(dtype), v.to(dtype)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"query, key and value have different dtypes: {q.dtype}, {k.dtype}, {v.dtype}")
    return q, k, v


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives all three one rank of at least 4 and equal batch axes, and k and v equal heads."""
    rank = max(q.dim(), k.dim(), v.dim(), 4)
    q, k, v = [tensor[(None,) * (rank - tensor.dim())] for tensor in (q, k, v)]
    try:
        batch_shapes = q.shape[:-3], k.shape[:-3], v.shape[:-3]
        batch = torch.broadcast_shapes(*batch_shapes)  # type: ignore[no-untyped-call, unused-ignore]
    except RuntimeError:
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"the batch sizes of query, key and value differ: {shapes}") from None
    if k.shape[-3] != v.shape[-3] and min(k.shape[-3], v.shape[-3]) != 1:
        raise UnsupportedError(f"key has {k.shape[-3]} heads and value has {v.shape[-3]}")
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 and not enable_gqa else q.shape[-3]
    kv_shape = (*batch, kv_heads, -1, -1)
    return q.expand(*batch, heads, -1, -1), k.expand(kv_shape), v.expand(kv_shape)


def _check_sizes(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> None:
    heads, head_dim, kv_heads, keys, key_dim, values = q[-3], q[-1], k[-3], k[-2], k[-1], v[-2]
    if heads != kv_heads and kv_heads != 1 and not (enable_gqa and kv_heads and heads % kv_heads == 0):
        remedy = "they must divide evenly" if enable_gqa else "grouped heads need enable_gqa=True"
        raise ValueError(f"query has {heads} heads and key has {kv_heads}: {remedy}")
    if head_dim != key_dim:
        raise ValueError(f"query has head size {head_dim} and key has {key_dim}")
    if keys != values:
        raise ValueError(f"key has {keys} rows and value has {values}")


def to_problem(call: Call, keywords: Keywords = NO_KEYWORDS) -> tuple[Problem, tuple[int, ...]]:
    """The problem, and the shape of PyTorch's result. No tensor's values are read.

    Raises UnsupportedError for what vea cannot express, and ValueError for what PyTorch refuses too.
    """
    q, k, v = _as_pytorch_computes(call)
    if call.dropout_p != 0:
        raise UnsupportedError("vea has no dropout: dropout_p must be 0, as it is after model.eval()")
    scale = None if call.scale is None else float(call.scale)
    if scale is not None and not 0 <= scale < math.inf:
        raise UnsupportedError(f"scale must be finite and not negative, not {scale}")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = max(len(q_shape), len(k_shape), len(v_shape))
    is_usual = len(q_shape) == len(k_shape) == 4 and k_shape[:-1] == v_shape[:-1] and q_shape[0] == k_shape[0]
    if not is_usual or q_shape[1] < k_shape[1]:
        q, k, v = _broadcast(q, k, v, call.enable_gqa)
        q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    _check_sizes(q_shape, k_shape, v_shape, call.enable_gqa)
    if rank > 4:
        q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)
    causal, mask = masks.express(call.attn_mask, call.is_causal, (*q_shape[:-1], k_shape[-2]))
    pattern = to_pattern(keywords)
    pattern = pattern._replace(causal=causal, scale=scale).with_attn_mask(mask)
    return Problem(q, k, v, pattern), (*q_shape[:-1], v_shape[-1])[-rank:]
