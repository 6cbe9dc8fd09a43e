"""What is to be computed, and how: the forms in which a call travels through this package."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import lib
from .quantizer import DEFAULTS, Quantizer

CAUSAL = ("none", "top_left", "bottom_right")  # as in vea_causal


class Pattern(NamedTuple):
    """Which keys a row sees, and what its logits are, as in vea_pattern. The numbers come first."""

    causal: str = "none"
    scale: float | None = None  # None for the default, which torch.compile may know only as a symbol
    softcap: float | None = None
    window: tuple[int, int] | None = None
    block_size: tuple[int, int] | None = None
    kv_lens: Tensor | None = None
    q_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    block_mask: Tensor | None = None
    sinks: Tensor | None = None

    def with_attn_mask(self, mask: Tensor | None) -> "Pattern":
        is_bias = mask is not None and mask.dtype != torch.bool
        return self._replace(bias=mask) if is_bias else self._replace(mask=mask)

    def attn_mask(self) -> Tensor | None:
        return self.bias if self.mask is None else self.mask

    def numbers(self) -> tuple[object, ...]:
        return self[:5]

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[5:]

    def named_tensors(self) -> dict[str, Tensor]:
        """Those that are given."""
        return {name: x for name, x in zip(self._fields[5:], self[5:], strict=True) if x is not None}


class Problem(NamedTuple):
    """Tensors are [batch, heads, rows, channels], on one device."""

    q: Tensor
    k: Tensor
    v: Tensor
    pattern: Pattern

    def on_one_device(self) -> "Problem":
        """With the pattern's tensors on q's device too."""
        moved = [None if x is None else x.to(self.q.device) for x in self.pattern.tensors()]
        return Problem(self.q, self.k, self.v, Pattern._make([*self.pattern.numbers(), *moved]))


class Request(NamedTuple):
    variant: "str | Backend | None" = None
    quantizer: Quantizer = DEFAULTS
    splits: int | str | None = None
    out_dtype: torch.dtype | None = None
    return_lse: bool = False
    kept: Tensor | None = None  # what vea_keep_kv filled

    def kernel(self) -> str | None:
        """The variant's name, where it is known to be one of the core's."""
        assert not isinstance(self.variant, Backend)
        return self.variant


Result = tuple[Tensor, Tensor | None]
"""`out`, and `lse` if it was asked for."""


class Backend(ABC):
    """Anything that computes attention outside the core's table, and can so be given as `variant`."""

    @abstractmethod
    def attend(self, problem: Problem, request: Request) -> Result:
        """Gives `out` in any float dtype. NotImplementedError refuses the call."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def default_block_size() -> tuple[int, int]:
    return lib.VEA_DEFAULT_BLOCK_ROWS, lib.VEA_DEFAULT_BLOCK_KEYS


def scale_of(scale: float | None, head_dim: int) -> float:
    return 1 / math.sqrt(head_dim) if scale is None else scale


def new_output(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """With its axes in q's order in memory, as PyTorch's own kernels give it."""
    batch, heads, rows, head_dim = q.shape
    if q.stride(3) == 1 and min(q.stride()[:3]) > 1:
        if v.size(3) == head_dim:
            return torch.empty_like(q, dtype=dtype)
        if q.stride(1) < q.stride(2):
            return q.new_empty((batch, rows, heads, v.size(3)), dtype=dtype).transpose(1, 2)
    return q.new_empty((batch, heads, rows, v.size(3)), dtype=dtype)


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)
