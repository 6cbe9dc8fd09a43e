"""The mask that a model gets from Transformers' create_causal_mask and its kin.

Every model understands the dense mask of "eager", and some slice it, extend it or add it to their own logits.
So that is the mask that they get, but it is only built once something reads it. A mask that reaches vea's
attention function unread is still a description, from which the kernels take a window and the padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing


class Band(NamedTuple):
    """A mask that is causal, has a window, or neither, with padding anywhere."""

    window: tuple[int, int]  # aligned at the last of `keys`
    padding: Tensor | None  # booleans [batch, 1, 1, keys]
    keys: int | Tensor  # that the cache has filled


def _additive(asked: dict[str, Any]) -> Tensor:
    """Transformers' eager_mask, which a CUDA graph cannot capture in every version."""
    is_seen: Any = sdpa_mask(**asked, allow_is_causal_skip=False)
    dtype = asked.get("dtype", torch.float32)
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)


class Description:
    """The arguments of Transformers' mask functions, and the forms of the mask that they describe."""

    def __init__(self, asked: dict[str, Any], is_causal: bool, is_bidirectional: bool) -> None:
        self.asked = asked
        # Transformers allows a skip only where it has laid nothing over the causal mask or the window.
        self.is_causal, self.is_bidirectional = is_causal, is_bidirectional
        self.padding = self._to_padding()
        self.band = self._to_band()
        self.additive: Tensor | None = None  # once the model has read it, and may have changed it
        self._boolean: list[Tensor | None] = []

    def _to_padding(self) -> Tensor | None:
        keys, first_key = self.asked["kv_length"], self.asked.get("kv_offset", 0)
        padding: Tensor | None = prepare_padding_mask(self.asked.get("attention_mask"), keys, first_key)
        if padding is None:
            return None
        padding = padding[:, None, None, first_key : first_key + keys]
        return padding if is_tracing(padding) or not padding.all() else None

    def _to_band(self) -> Band | None:
        asked = self.asked
        size, queries, keys = asked.get("local_size"), asked["q_length"], asked["kv_length"]
        first_query, first_key = asked.get("q_offset", 0), asked.get("kv_offset", 0)
        is_chunked = size is not None and getattr(asked.get("config"), "attention_chunk_size", None) == size
        if is_chunked or self.is_causal == self.is_bidirectional:
            return None
        if self.is_causal:
            window, filled = (-1 if size is None else size - 1, 0), first_query - first_key + queries
        elif size is None or (queries == keys and isinstance(first_query, int) and first_query == first_key):
            window, filled = (-1, -1) if size is None else (size, size), keys
        else:
            return None
        if window[0] >= keys - 1:
            window = -1, 0 if self.is_causal else -1
        return Band(window, self.padding, filled)

    def build_additive(self) -> Tensor:
        if self.additive is None:
            self.additive = _additive(self.asked)
        return self.additive

    def boolean(self) -> Tensor | None:
        """The mask of "sdpa", which is None where is_causal, or no mask at all, says the same."""
        if not self._boolean:
            skips: dict[str, Any] = {
                "allow_is_causal_skip": self.is_causal,
                "allow_is_bidirectional_skip": self.is_bidirectional,
            }
            self._boolean.append(sdpa_mask(**self.asked, **skips))
        return self._boolean[0]


# What models and torch.compile ask of a tensor without reading its values.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn is_leaf _base"
_FLAGS = "is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn"
_METHODS = "size dim numel stride storage_offset untyped_storage is_floating_point is_conj is_neg _is_view"
_READ_NO_VALUES = {getattr(Tensor, name).__get__ for name in f"{_PROPERTIES} {_FLAGS}".split()}
_READ_NO_VALUES |= {getattr(Tensor, name) for name in _METHODS.split()}


class LazyMask(Tensor):
    """Eager's mask to every operation of PyTorch. Its own memory is one NaN, so nothing can misread it."""

    description: Description

    @staticmethod
    def of(description: Description, dtype: torch.dtype, device: torch.device | str) -> "LazyMask":
        asked = description.asked
        shape = asked["batch_size"], 1, asked["q_length"], asked["kv_length"]
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
        mask.description = description
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READ_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        if func is Tensor.contiguous:  # generate() calls it
            return args[0]
        if func is Tensor.to and isinstance(mask := args[0], LazyMask) and mask.description.additive is None:
            # A device_map moves the mask to each layer's device.
            target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*_built(args[1:]), **kwargs)
            if target.dtype == mask.dtype and not kwargs.get("copy"):
                return LazyMask.of(mask.description, mask.dtype, target.device)
        return func(*_built(args), **{name: _built(value) for name, value in kwargs.items()})

    def build(self) -> Tensor:
        return self.description.build_additive().to(self.device)


def _built(argument: Any) -> Any:
    if isinstance(argument, LazyMask):
        return argument.build()
    return type(argument)(_built(x) for x in argument) if type(argument) in (list, tuple) else argument


def make_mask(
    allow_is_causal_skip: bool = True, allow_is_bidirectional_skip: bool = False, **asked: Any
) -> Tensor | None:
    """None only where "eager" gives None too: for full attention without padding."""
    if asked["q_length"] == 1 and not allow_is_causal_skip and not allow_is_bidirectional_skip:
        return _additive(asked)  # the input of a compiled step, which is small anyway
    if isinstance(asked.get("q_offset"), Tensor):
        asked["q_offset"] = asked["q_offset"].clone()  # the cache moves it on in place
    description = Description(asked, allow_is_causal_skip, allow_is_bidirectional_skip)
    band = description.band
    if (
        band is not None
        and allow_is_bidirectional_skip
        and band.padding is None
        and not asked.get("local_size")
    ):
        return None
    return LazyMask.of(description, asked.get("dtype", torch.float32), asked.get("device", "cpu"))
