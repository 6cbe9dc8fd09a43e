"""Giving one type to each keyword that scaled_dot_product_attention lacks. The core checks the rest."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import lib
from .types import Pattern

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

    def has_tensors(self) -> bool:
        lengths_are_absent = self.kv_lens is self.q_lens is self.cu_seqlens_q is self.cu_seqlens_k is None
        return not (lengths_are_absent and self.sinks is self.block_mask is None)


NO_KEYWORDS = Keywords()


def _pair(name: str, given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    if not hasattr(given, "__len__") or len(given) != 2 or not all(hasattr(x, "__index__") for x in given):
        raise ValueError(f"{name} must be two integers, not {given!r}")
    first, second = (max(-LARGEST, min(operator.index(x), LARGEST)) for x in given)
    return first, second


def _tensor(given: Tensor | Sequence[float]) -> Tensor:
    return given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")


def to_integers(name: str, given: Integers | None) -> Tensor | None:
    if given is None:
        return None
    tensor = _tensor(given)
    if tensor.dim() != 1 or tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must be a row of integers, not {tensor.dtype} {list(tensor.shape)}")
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-LARGEST, LARGEST)  # so that no wrong value wraps round to a right one
    return tensor.int().contiguous()


def to_pattern(given: Keywords) -> Pattern:
    """The tensors stay on their devices."""
    if given is NO_KEYWORDS:
        return Pattern()
    blocks, block_size = given.block_mask, _pair("block_size", given.block_size)
    if blocks is not None and (not isinstance(blocks, Tensor) or blocks.is_floating_point()):
        raise ValueError("block_mask must be a tensor of booleans or integers")
    if given.softcap == 0 or (block_size is not None and 0 in block_size):  # to the core, 0 means None
        raise ValueError(f"{'softcap' if given.softcap == 0 else 'block_size'} must be positive, or None")
    return Pattern(
        softcap=None if given.softcap is None else float(given.softcap),
        window=_pair("window", given.window),
        block_size=block_size,
        kv_lens=to_integers("kv_lens", given.kv_lens),
        q_lens=to_integers("q_lens", given.q_lens),
        cu_seqlens_q=to_integers("cu_seqlens_q", given.cu_seqlens_q),
        cu_seqlens_k=to_integers("cu_seqlens_k", given.cu_seqlens_k),
        block_mask=None if blocks is None else blocks[(None,) * (4 - blocks.dim())].bool(),
        sinks=None if given.sinks is None else _tensor(given.sinks).float().contiguous(),
    )


def to_out_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    dtype = OUT_DTYPES.get(given, given) if isinstance(given, str) else given
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in OUT_DTYPES.values()):
        return dtype
    raise ValueError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {given!r}")


def check_splits(given: int | str | None) -> None:
    if not (given is None or given == "auto" or (type(given) is int and 1 <= given <= LARGEST)):
        raise ValueError(f'splits must be "auto" or a count from 1, not {given!r}')


def splits_code(splits: int | str | None) -> int:
    code: int = lib.VEA_SPLITS_AUTO if splits == "auto" else int(splits or 0)
    return code
