"""The quantizer's settings."""

from typing import Any, NamedTuple

from .._core import Variant, ffi, lib


class Quantizer(NamedTuple):
    """Settings as in Lua's `problem:quantize`. None keeps the variant's default."""

    v_range: float | None = None
    q_clip: float | None = None
    k_clip: float | None = None
    smooth_k: bool | None = None
    smooth_v: bool | None = None
    granularity: str | None = None
    q_granularity: str | None = None
    balance: bool | None = None
    rotate: bool | None = None
    smooth_q: bool | None = None
    one_pass: bool | None = None
    guard: bool | None = None


DEFAULTS = Quantizer()


def _granularity(field: str, name: object) -> int:
    texts = {code: lib.vea_granularity_name(code) for code in range(lib.VEA_PER_ROW + 1)}
    codes = {ffi.string(text).decode(): code for code, text in texts.items() if text}
    if not isinstance(name, str) or name not in codes:
        raise ValueError(f"{field} must be one of {tuple(codes)}, not {name!r}")
    return codes[name]


def to_options(quantizer: Quantizer, variant: Variant) -> Any:
    """A pointer to vea_quantize_options."""
    options = ffi.new("vea_quantize_options *", variant.info.defaults[0])
    for name, value in zip(quantizer._fields, quantizer, strict=True):
        if value is None:
            continue
        try:
            setattr(options, name, _granularity(name, value) if name.endswith("granularity") else value)
        except (OverflowError, TypeError):
            wanted = "True or False" if isinstance(getattr(options, name), bool) else "a number"
            raise ValueError(f"{name} must be {wanted}, not {value!r}") from None
    return options
