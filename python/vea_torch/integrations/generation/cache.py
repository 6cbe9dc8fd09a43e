"""A Transformers cache that holds each attention layer's K and V in a KVCache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ...cache.kv_cache import to_widths
from ...errors import UnsupportedError
from ..hugging_face import loading
from .layer import Layer
from .passes import Shared
from .widths import Bits

LayerBits = str | int | Sequence[int]
ATTENTION_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


def _pair(given: Any) -> Bits | None:
    if isinstance(given, str) and given == "auto":
        return None
    try:
        return to_widths(given)
    except ValueError:
        wanted = '"auto", 4, 8, 16, a pair for K and V, or a list of those'
        raise ValueError(f"bits must be {wanted}, not {given!r}") from None


def _bits_by_layer(given: Any, layers: int) -> list[Any]:
    """A list has an entry for each layer. [8, 4] is a pair, as a tuple is, unless there are two layers."""
    if not isinstance(given, list) or (len(given) == 2 != layers and all(isinstance(x, int) for x in given)):
        return [given] * layers
    if len(given) != layers:
        raise ValueError(f"bits has {len(given)} entries, and the model has {layers} layers")
    return given


def _check_model(config: Any) -> None:
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"vea_torch.Cache takes model.config, not a {type(config).__name__}")
    decoder = config.get_text_config(decoder=True)
    if other := loading.other_implementation(decoder):
        raise UnsupportedError(
            'vea_torch.Cache needs the config of a model that was loaded with attn_implementation="vea", '
            f"and this one has {other!r}"
        )
    kinds = getattr(decoder, "layer_types", None)
    obstacles = {
        "has no attention heads": not hasattr(decoder, "num_attention_heads"),
        "has an encoder": config.is_encoder_decoder or getattr(decoder, "add_cross_attention", False),
        "has layers of cross-attention": getattr(decoder, "cross_attention_layers", None),
        "has chunked attention": "chunked_attention" in kinds
        if kinds
        else getattr(decoder, "attention_chunk_size", None),
        "has layers that share their keys and values": getattr(decoder, "num_kv_shared_layers", 0),
        "is not causal": not getattr(decoder, "is_causal", True),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise UnsupportedError(f"vea_torch.Cache cannot serve {config.model_type}, which {obstacle}")


class Cache(cache_utils.Cache):
    """A low-bit KV cache for `model.generate`. docs/generation.md is its guide.

    `bits` is "auto", 4, 8, 16, a pair for K and V, or a list with one of those for each layer. Without
    `max_tokens` the cache grows. Printing it shows each layer's bits, measured error and memory.
    """

    def __init__(
        self, config: Any, bits: LayerBits | list[LayerBits | None] = "auto", max_tokens: int | None = None
    ) -> None:
        _check_model(config)
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise ValueError(f"max_tokens must be a positive integer or None, not {max_tokens!r}")
        # Layers without attention, such as the linear ones of a hybrid model, stay Transformers' own.
        layers: list[Any] = cache_utils.DynamicCache(config=config).layers
        self._shared = Shared(max_tokens)
        self._ours: list[Layer] = []
        for index, (stock, given) in enumerate(zip(layers, _bits_by_layer(bits, len(layers)), strict=True)):
            if type(stock) in ATTENTION_LAYERS:
                window = getattr(stock, "sliding_window", None)
                layers[index] = Layer(self._shared, index, not self._ours, _pair(given), window)
                self._ours.append(layers[index])
            elif isinstance(stock, cache_utils.CacheLayerMixin):
                raise UnsupportedError(
                    f"vea_torch.Cache cannot serve layer {index}, a {type(stock).__name__}"
                )
        if not self._ours:
            raise UnsupportedError(f"{config.model_type} has no attention layer for vea_torch.Cache to serve")
        self._others = [layer for layer in layers if not isinstance(layer, Layer)]
        super().__init__(layers=layers)

    def _by_layer(self, values: list[Any]) -> list[Any]:
        found = {layer.index: value for layer, value in zip(self._ours, values, strict=True)}
        return [found.get(index) for index in range(len(self.layers))]

    @property
    def bits(self) -> list[Bits | None]:
        """Each layer's bits for K and V, as chosen so far. A layer without attention has None."""
        return self._by_layer([layer.bits for layer in self._ours])

    @property
    def errors(self) -> list[float | None]:
        """Each layer's worst head when "auto" last measured it, or None."""
        return self._by_layer([layer.chooser and layer.chooser.error for layer in self._ours])

    @property
    def nbytes(self) -> int:
        """The memory of the attention layers."""
        return sum(layer.nbytes for layer in self._ours)

    def __str__(self) -> str:
        lines, errors = ["layer  K bits  V bits   error       MiB"], self.errors
        for layer in self._ours:
            error = "" if errors[layer.index] is None else f"{errors[layer.index]:.4f}"
            k, v = layer.bits
            lines.append(f"{layer.index:>5}{k:>8}{v:>8}{error:>8}{layer.nbytes / 2**20:>10.2f}")
        means = [sum(layer.bits[side] for layer in self._ours) / len(self._ours) for side in (0, 1)]
        lines.append(f"{'all':>5}{means[0]:>8.1f}{means[1]:>8.1f}{self.nbytes / 2**20:>18.2f}")
        if stock := sum(layer.stock_nbytes for layer in self._ours):
            lines.append(f"That is {self.nbytes / stock:.0%} of Transformers' own {stock / 2**20:.2f} MiB.")
        return "\n".join(lines)

    def crop(self, tokens: int) -> None:
        """A negative count drops so many of the last tokens. A positive one keeps so many of the first."""
        if tokens != 0:
            slots = self._ours[0].get_seq_length()
            kept = max(slots + int(tokens), 0) if tokens < 0 else min(int(tokens), slots)
            # A window may refuse, and must do so before the other layers have changed.
            for layer in sorted(self._ours, key=lambda layer: not layer.is_sliding):
                layer.keep(kept, slots)
            self._shared.padding.crop(kept)
        for other in self._others:
            other.crop(tokens)

    def _sequences(self) -> Tensor | None:
        first = self._ours[0]
        return None if first.kv is None else torch.arange(first.batch, device=first.kv.device)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)  # type: ignore[arg-type, unused-ignore]
        self._shared.padding.select(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (sequences := self._sequences()) is not None:
            self.reorder_cache(sequences.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if (sequences := self._sequences()) is not None:
            self.reorder_cache(sequences[indices])

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call, unused-ignore]
        self._shared.padding.crop(0)
        self._shared.unanswered = None
