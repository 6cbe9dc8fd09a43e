"""Turning attn_mask into what the core takes. All of it runs on the mask's device, and none of it waits."""

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._pytorch import is_ordinary


def hiding_bias(dtype: torch.dtype) -> float:
    """Models hide a key with -inf, with the dtype's lowest value, or with -1e9, which bf16 rounds."""
    return -998244352.0 if dtype == torch.bfloat16 else max(-1e9, torch.finfo(dtype).min)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def bottom_right(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def is_bottom_right(bias: CausalBias, sizes: tuple[int, ...]) -> bool:
    """For so many queries and keys."""
    return bias.variant == CausalVariant.LOWER_RIGHT and (bias.seq_len_q, bias.seq_len_kv) == sizes


def express(mask: Tensor | None, is_causal: bool, scores: tuple[int, ...]) -> tuple[str, Tensor | None]:
    """The name of the causal mask, and attn_mask with rank 4.

    `scores` is the shape [..., heads, queries, keys], with at least one batch axis.
    """
    if isinstance(mask, CausalBias):
        if is_causal:
            raise ValueError("a causal bias cannot go with is_causal")
        if is_bottom_right(mask, scores[-2:]):
            return "bottom_right", None
        sizes = mask.seq_len_q, mask.seq_len_kv
        if mask.variant == CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
            return "top_left", None  # PyTorch reads these as is_causal, whatever the tensors' sizes
        mask = bottom_right(*sizes, torch.device("cpu"))
    causal = "top_left" if is_causal else "none"
    if mask is None:
        return causal, None
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask must be boolean or floating-point, not {mask.dtype}")
    missing = len(scores) - mask.dim()
    if missing < 0 or any(size not in (1, scores[missing + axis]) for axis, size in enumerate(mask.shape)):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to {list(scores)}"
        )
    if missing:
        mask = mask[(None,) * missing]
    return causal, mask if len(scores) == 4 else mask.expand(*scores[:-3], -1, -1, -1).flatten(0, -4)


def unexpanded(tensor: Tensor) -> Tensor:
    """With size 1 for each axis that only repeats its values."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def with_infinities(bias: Tensor) -> Tensor:
    """With -inf for the other hiding values, in the rows that keep a key."""
    bias = unexpanded(bias)
    if bias.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        bias = torch.where(bias.isfinite(), bias.clamp(min=torch.finfo(torch.float32).min), bias).float()
    lowest = hiding_bias(bias.dtype)
    # On the CPU this takes no wait to see, and saves a copy.
    if bias.is_cpu and is_ordinary(bias) and bias.amin() > lowest:
        return bias
    keeps_a_key = bias.amax(-1, keepdim=True) > lowest / 2
    return bias.masked_fill((bias <= lowest) & keeps_a_key, -torch.inf)
