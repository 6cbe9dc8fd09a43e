"""The quantizer's settings."""

from ctypes import byref
from typing import NamedTuple

from . import abi
from .library import Variant, check, core

CHOICES = {"granularity": abi.GRANULARITIES, "q_granularity": abi.GRANULARITIES | {"row": abi.PER_ROW}}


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


DEFAULTS = Quantizer()


def to_options(quantizer: Quantizer, variant: Variant) -> abi.QuantizeOptions:
    options = abi.QuantizeOptions()
    check(core().vea_variant_defaults(variant.handle, byref(options)))
    for name, value in quantizer._asdict().items():
        if value is None:
            continue
        if name in CHOICES:
            if not isinstance(value, str) or value not in CHOICES[name]:
                raise ValueError(f"{name} must be one of {tuple(CHOICES[name])}, not {value!r}")
            value = CHOICES[name][value]
        elif isinstance(getattr(options, name), bool):
            if value not in (False, True):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        elif isinstance(value, str):
            raise ValueError(f"{name} must be a number, not {value!r}")
        setattr(options, name, value)
    return options
