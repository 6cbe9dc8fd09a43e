"""The keywords that models pass to an attention function. One that is not listed here is refused."""

from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from .masks import LazyMask

TAKEN = frozenset({"dropout", "scaling", "is_causal", "softcap", "s_aux", "position_bias"})

# What FlashAttention needs in place of a mask. The mask says the same.
_IN_THE_MASK = {
    "sliding_window",
    "position_ids",
    "cache_position",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
}
# Arguments for other parts of a model, which its layers hand on with the rest.
_FOR_OTHER_PARTS = {
    "deterministic",
    "labels",
    "logits_to_keep",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "shift_labels",
    "special_tokens_mask",
    "token_type_ids",
    "use_cache",
}
HARMLESS = frozenset(_IN_THE_MASK | _FOR_OTHER_PARTS)


def refuse_unknown(others: dict[str, Any], mask: Tensor | None) -> None:
    for name, value in others.items():
        if name in HARMLESS or value is None:
            continue
        if name == "output_attentions":
            if value:
                raise UnsupportedError(
                    'vea forms no attention weights: use attn_implementation="eager" for those'
                )
        elif name != "indices" or mask is None or isinstance(mask, LazyMask):
            # Sparse attention passes its keys' indices beside a mask that it has made of them.
            raise UnsupportedError(
                f"the model passes its attention the keyword {name!r}, which vea does not know and which may "
                'change the result: leave it out, or use attn_implementation="sdpa" or "eager"'
            )
