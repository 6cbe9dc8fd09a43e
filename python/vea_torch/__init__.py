"""vea's low-bit attention in PyTorch: call it, swap it into a model, or record a model's tensors."""

from ._core import variants
from .auto import report as auto_report
from .checking import Check, check
from .counts import SwapReport
from .errors import UnsupportedError
from .functional import attention
from .kept import KeptKV
from .late_import import import_after
from .quantizer import Quantizer
from .recipe import Recipe
from .recording import Recording, record
from .swapping import swap
from .timing import Timing, bench

__all__ = [
    "Check",
    "KeptKV",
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
    "record",
    "swap",
    "variants",
]

# This gives Transformers attn_implementation="vea".
import_after("transformers.modeling_utils", f"{__name__}.hugging_face")
