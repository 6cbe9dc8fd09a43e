"""attn_implementation="vea" for Transformers. Importing this package registers it."""

from functools import partial

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from ...backends.external import VariantLike
from ...dispatch import auto
from ...dispatch.functional import to_request
from ...problem.quantizer import DEFAULTS, Quantizer
from . import loading
from .attention import attention
from .masks import make_mask

NAMES = {"vea": auto.NAME, "vea_hopper": "hopper", "vea_hopper_qk16": "hopper_qk16"}


def register(
    name: str,
    variant: VariantLike = auto.NAME,
    quantizer: Quantizer = DEFAULTS,
    splits: int | str | None = None,
) -> None:
    """Makes attn_implementation=NAME run this variant with these settings."""
    AttentionInterface.register(name, partial(attention, to_request(variant, quantizer, splits)))
    AttentionMaskInterface.register(name, make_mask)
    loading.implementations.add(name)


loading.check_models_at_load()
for _name, _variant in NAMES.items():
    register(_name, _variant)
