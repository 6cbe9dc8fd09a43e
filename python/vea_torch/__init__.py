"""vea's low-bit attention in PyTorch: call it, swap it into a model, or record a model's tensors."""

import importlib
from contextlib import suppress
from typing import Any

import wrapt

from ._core import variants
from .backends.recipe import Recipe, recipes
from .cache import KVCache
from .checking import Check, check
from .dispatch.auto import report as auto_report
from .dispatch.counts import SwapReport
from .dispatch.functional import attention
from .dispatch.kept_kv import KeptKV
from .dispatch.precision import Precision, precision
from .dispatch.timing import Timing, bench
from .errors import UnsupportedError
from .problem.quantizer import Quantizer
from .record.recording import Recording, record
from .swap.swapping import swap

__all__ = [
    "Check",
    "KVCache",
    "KeptKV",
    "Precision",
    "Quantizer",
    "Recipe",
    "Recording",
    "SwapReport",
    "Timing",
    "UnsupportedError",
    "attention",
    "auto_report",
    "bench",
    "check",
    "precision",
    "recipes",
    "record",
    "swap",
    "variants",
]


def __getattr__(name: str) -> Any:
    if name != "Cache":  # it needs Transformers, which takes seconds to import
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".integrations.generation.cache", __name__).Cache


def _offer_to_transformers(_modeling_utils: object) -> None:
    """Gives Transformers attn_implementation="vea", once the program imports it."""
    with suppress(ImportError):  # it is too old for vea, which must not stop its other users
        importlib.import_module(".integrations.hugging_face", __name__)


wrapt.register_post_import_hook(_offer_to_transformers, "transformers.modeling_utils")
