"""KVCache: what a user sees of the paged cache."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import lib
from ..errors import UnsupportedError
from .launch import Step, check_step
from .operator import step_operator
from .pages import DTYPES, NO_WINDOW, Format, Pages

Bits = int | tuple[int, int] | list[int]
Numbers = int | Sequence[int] | Tensor
LARGEST = 2**31 - 1


def _count(name: str, value: Any, least: int = 1, most: int = LARGEST) -> int:
    if (
        isinstance(value, bool)
        or not hasattr(value, "__index__")
        or not least <= operator.index(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return operator.index(value)


def _real(name: str, value: Any) -> float | None:
    """A step is remembered by its options, so a tensor among them must not change later."""
    if value is None or isinstance(value, float):
        return value
    if not isinstance(value, int) and not hasattr(value, "item"):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)


def to_widths(bits: Any) -> tuple[int, int]:
    """The bits of K and of V."""
    pair = bits if isinstance(bits, tuple | list) else (bits, bits)
    if len(pair) != 2 or any(each not in (4, 8, 16) for each in pair):
        raise ValueError(f"bits must be 4, 8 or 16, or a pair of those for K and V, not {bits!r}")
    return int(pair[0]), int(pair[1])


def _bits(bits: Any) -> dict[str, int]:
    return dict(zip(("k_bits", "v_bits"), to_widths(bits), strict=True))


def _pool(total_tokens: int | None) -> int:
    return 0 if total_tokens is None else _count("total_tokens", total_tokens, most=2**37)


def _attributes(pages: Pages) -> dict[str, Any]:
    """The compiler reads the last two, since it cannot look into the first."""
    return {"_pages": pages, "_memory": pages.memory, "_format": tuple(pages.format)}


class KVCache:
    """The keys and values of `batch` sequences, in pages of 4, 8 or 16 bits. docs/cache.md describes it.

    A sequence's first token and at least its newest 64 stay exact. The lengths live on the device, so one
    captured CUDA graph serves every step. On the CPU, it runs the model of the kernels.
    """

    _pages: Pages
    _memory: Tensor
    _format: tuple[int, ...]

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        max_tokens: int = 32768,
        *,
        bits: Bits,
        total_tokens: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        v_dim: int | None = None,
        window: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if dtype not in DTYPES:
            raise ValueError(f"a cache's dtype must be bfloat16, float16 or float32, not {dtype}")
        where = torch.get_default_device() if device is None else torch.device(device)
        if where.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"a cache must be on the CPU or a CUDA GPU, not on {where}")
        format = Format(
            batch=_count("batch", batch),
            kv_heads=_count("kv_heads", kv_heads),
            head_dim=_count("head_dim", head_dim),
            v_dim=_count("v_dim", head_dim if v_dim is None else v_dim),
            **_bits(bits),
            max_tokens=_count("max_tokens", max_tokens),
            window=NO_WINDOW if window is None else _count("window", window, 0),
            dtype=DTYPES.index(dtype),
            total_tokens=_pool(total_tokens),
            pages=0,
        )
        vars(self).update(_attributes(Pages(format, where)))

    # ---- What it holds ----

    @property
    def bits(self) -> tuple[int, int]:
        return self._pages.format.k_bits, self._pages.format.v_bits

    @property
    def max_tokens(self) -> int:
        return self._pages.format.max_tokens

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._pages.format.dtype]

    @property
    def device(self) -> torch.device:
        return self._memory.device

    @property
    def nbytes(self) -> int:
        return self._memory.numel()

    @property
    def lengths(self) -> Tensor:
        """A copy of each sequence's length, as i32 on the cache's device."""
        return self._pages.lengths().clone()

    def values(self) -> tuple[Tensor, Tensor]:
        """K and V as the kernel reads them: f32 [batch, kv_heads, longest, size], and zeros elsewhere."""
        return self._pages.values()

    def __repr__(self) -> str:
        batch, kv_heads, head_dim, *_ = self._format
        return f"KVCache({batch}, {kv_heads}, {head_dim}, max_tokens={self.max_tokens}, bits={self.bits})"

    # ---- Steps ----

    def _numbers(self, name: str, given: Numbers, count: int | None = None) -> Tensor:
        """As i32 on the device, with one for each sequence."""
        count = self._format[0] if count is None else count
        numbers = torch.as_tensor(given, device=self._memory.device)
        if numbers.is_floating_point() or numbers.dtype == torch.bool or numbers.shape not in ((), (count,)):
            raise ValueError(f"{name} must be whole numbers, one for each of the {count} sequences")
        if numbers.dtype != torch.int32:
            numbers = numbers.long().clamp(-1, LARGEST).int()
        return numbers.expand(count).contiguous()

    def _step(self, step: Step) -> tuple[Any, Any]:
        if torch.compiler.is_compiling():
            check_step(step, self._memory.device)
            results: tuple[Any, Any] = step_operator(self._memory, list(self._format), *step)
            return results
        return self._pages.step(step)

    def append(self, k: Tensor, v: Tensor, lens: Numbers | None = None) -> None:
        """Each sequence takes its first `lens` of the new tokens. What does not fit changes nothing."""
        if k is None or v is None:
            raise ValueError("append needs both k and v")
        self._step(Step(None, k, v, None if lens is None else self._numbers("lens", lens)))

    def attention(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        lens: Numbers | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        splits: int | Literal["auto"] | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Causal attention for each sequence's last tokens, whose queries are the first `lens` rows of q.

        With k and v, they are appended first, and this call reads them unrounded.
        """
        if q is None:
            raise ValueError("attention needs q")
        if lens is not None:
            lens = self._numbers("lens", lens)
        if sinks is not None:
            sinks = torch.as_tensor(sinks).detach().to(self._memory.device, torch.float32).contiguous()
        scale, softcap = _real("scale", scale), _real("softcap", softcap)
        parts = 0 if splits in (None, "auto") else _count("splits", splits)
        out, lse = self._step(Step(q, k, v, lens, sinks, scale, softcap, parts, return_lse))
        return (out, lse) if return_lse else out

    # ---- Changes ----

    def crop(self, lengths: Numbers) -> None:
        """Keeps each sequence's first tokens. Taking back up to 64 leaves no trace of them."""
        self._pages.change(lib.vea_kv_crop, self._numbers("lengths", lengths))

    def reorder(self, indices: Numbers) -> None:
        """Sequence i becomes what indices[i] was. Copies share their coded pages."""
        self._pages.change(lib.vea_kv_reorder, self._numbers("indices", indices))

    def converted(
        self,
        *,
        bits: Bits | None = None,
        max_tokens: int | None = None,
        total_tokens: int | None = None,
        indices: Sequence[int] | Tensor | None = None,
    ) -> "KVCache":
        """A copy with other bits, with more room, or of the sequences that `indices` lists.

        K or V is coded again only if its bits change.
        """
        old = self._pages.format
        format = old._replace(
            **_bits(self.bits if bits is None else bits),
            max_tokens=old.max_tokens if max_tokens is None else _count("max_tokens", max_tokens),
            total_tokens=old.total_tokens if total_tokens is None else _pool(total_tokens),
            batch=old.batch if indices is None else max(old.batch, len(indices)),
        )
        pages = self._pages.converted(format)
        if indices is not None:
            count = _count("the count of indices", len(indices))
            wanted = self._numbers("indices", indices, count)
            wanted = torch.where(wanted < old.batch, wanted, -1)
            pages.change(lib.vea_kv_reorder, torch.cat([wanted, wanted[:1].expand(format.batch - count)]))
            if count < format.batch:
                pages.change(lib.vea_kv_crop, pad(pages.lengths()[:count], (0, format.batch - count)))
                pages = pages.converted(format._replace(batch=count))
        other = object.__new__(KVCache)
        vars(other).update(_attributes(pages))
        return other

    def __deepcopy__(self, _: Any) -> "KVCache":
        return self.converted()

    def __copy__(self) -> "KVCache":
        return self.converted()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVCache cannot be pickled: save its values() and lengths, and append them later")
