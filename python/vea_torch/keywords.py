"""Checking the keywords that go beyond scaled_dot_product_attention's, and giving each one form."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import abi
from .problem import DEFAULT_BLOCK_SIZE, Pattern

Integers = Tensor | Sequence[int]
LARGEST = 2**31 - 1
OUT_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


class Keywords(NamedTuple):
    """Those that change the problem."""

    window: Sequence[int] | None = None
    softcap: float | None = None
    sinks: Tensor | Sequence[float] | None = None
    block_mask: Tensor | None = None
    block_size: Sequence[int] | None = None
    kv_lens: Integers | None = None
    q_lens: Integers | None = None
    cu_seqlens_q: Integers | None = None
    cu_seqlens_k: Integers | None = None


NO_KEYWORDS = Keywords()


def _pair(name: str, given: Any, least: int) -> tuple[int, int] | None:
    if given is None:
        return None
    if not hasattr(given, "__len__") or len(given) != 2 or not all(hasattr(x, "__index__") for x in given):
        raise ValueError(f"{name} must be two integers, not {given!r}")
    first, second = (operator.index(x) for x in given)
    if min(first, second) < least:
        raise ValueError(f"{name} must be two integers of at least {least}, not {given!r}")
    return min(first, LARGEST), min(second, LARGEST)


def to_integers(name: str, given: Integers | None, count: int | None) -> Tensor | None:
    if given is None:
        return None
    tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    if tensor.dim() != 1 or tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must be a row of integers, not {tensor.dtype} {list(tensor.shape)}")
    if count is not None and len(tensor) != count:
        raise ValueError(f"{name} has {len(tensor)} entries for a batch of {count}")
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-LARGEST, LARGEST)  # so that no wrong value wraps round to a right one
    return tensor.int().contiguous()


def _sinks(given: Tensor | Sequence[float] | None, heads: int) -> Tensor | None:
    if given is None:
        return None
    tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    if tensor.shape != (heads,):
        raise ValueError(f"sinks must have one logit for each of {heads} heads, not {list(tensor.shape)}")
    return tensor.float().contiguous()


def _block_mask(given: Tensor | None, size: tuple[int, int] | None, scores: Sequence[int]) -> Tensor | None:
    if given is None:
        if size is not None:
            raise ValueError("block_size needs a block_mask")
        return None
    if not isinstance(given, Tensor) or given.is_floating_point():
        raise ValueError("block_mask must be a tensor of booleans or integers")
    batch, heads, queries, keys = scores
    rows, columns = size or DEFAULT_BLOCK_SIZE
    blocks = (queries + rows - 1) // rows, (keys + columns - 1) // columns
    mask = given[(None,) * (4 - given.dim())]
    if mask.shape[2:] != blocks or mask.size(0) not in (1, batch) or mask.size(1) not in (1, heads):
        raise ValueError(
            f"block_mask has shape {list(given.shape)}, and blocks of {rows} by {columns} need "
            f"[{batch} or 1, {heads} or 1, {blocks[0]}, {blocks[1]}]"
        )
    return mask.bool()


def to_pattern(given: Keywords, scores: Sequence[int]) -> Pattern:
    """`scores` is [batch, heads, queries, keys]. The tensors stay on their devices."""
    batch, heads = scores[:2]
    softcap = None if given.softcap is None else float(given.softcap)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    starts_q = to_integers("cu_seqlens_q", given.cu_seqlens_q, None)
    starts_k = to_integers("cu_seqlens_k", given.cu_seqlens_k, None)
    if starts_q is not None or starts_k is not None:
        if starts_q is None or starts_k is None or len(starts_q) != len(starts_k) or len(starts_q) < 2:
            raise ValueError("cu_seqlens_q and cu_seqlens_k must each give sequences + 1 offsets")
        if batch != 1:
            raise ValueError(f"cu_seqlens_q packs sequences into a batch of 1, not of {batch}")
    block_size = _pair("block_size", given.block_size, 1)
    return Pattern(
        softcap=softcap,
        window=_pair("window", given.window, -1),
        block_size=block_size,
        kv_lens=to_integers("kv_lens", given.kv_lens, batch),
        q_lens=to_integers("q_lens", given.q_lens, batch),
        cu_seqlens_q=starts_q,
        cu_seqlens_k=starts_k,
        block_mask=_block_mask(given.block_mask, block_size, scores),
        sinks=_sinks(given.sinks, heads),
    )


def to_out_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    dtype = OUT_DTYPES.get(given, given) if isinstance(given, str) else given
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in OUT_DTYPES.values()):
        return dtype
    raise ValueError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {given!r}")


def to_splits(given: int | str | None) -> int:
    """As vea.h counts them."""
    if given is None:
        return 0
    if given == "auto":
        return abi.SPLITS_AUTO
    if isinstance(given, bool) or not isinstance(given, int) or not 1 <= given <= abi.MAX_SPLITS:
        raise ValueError(f'splits must be "auto" or an integer from 1 to {abi.MAX_SPLITS}, not {given!r}')
    return given
