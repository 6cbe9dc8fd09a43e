"""SageAttention's two calls, computed by vea: `from vea_torch.sage import sageattn`."""

from typing import Any

from torch import Tensor

from ..backends.external import VariantLike
from ..dispatch.functional import attention
from ..problem.quantizer import DEFAULTS, Quantizer
from .varlen import find_sequences, without_gaps

# The keywords that choose among the original's kernels. Its `sageattn` and `sageattn_varlen` take them and
# choose for themselves, and so do these.
TUNING = {
    "pv_accum_dtype": ("fp16", "fp32", "fp16+fp32", "fp32+fp16", "fp32+fp32"),
    "qk_quant_gran": ("per_warp", "per_thread"),
    "quantization_backend": ("triton", "cuda"),
    "smooth_k": (False, True),
    "smooth_v": (False, True),
}


def _check_tuning(tuning: dict[str, Any]) -> None:
    for name, value in tuning.items():
        if name not in TUNING:
            raise TypeError(f"unexpected keyword {name!r}: SageAttention's are {', '.join(TUNING)}")
        if value not in TUNING[name]:
            raise ValueError(f"{name} must be one of {TUNING[name]}, not {value!r}")


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
    variant: VariantLike = None,
    **tuning: Any,
) -> Any:
    """The causal mask is aligned at the top left, and `lse` is [batch, heads, queries].

    Programs put this function in place of scaled_dot_product_attention, so it obeys that one's keywords too.
    """
    _check_tuning(tuning)
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout must be "HND" or "NHD", not {tensor_layout!r}')
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v must have rank 4, not {q.dim()}, {k.dim()} and {v.dim()}")
    if scale is not None and sm_scale is not None:
        raise ValueError("give sm_scale or scale, not both")
    if tensor_layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    arguments = attn_mask, dropout_p, is_causal, scale if sm_scale is None else sm_scale, enable_gqa
    result = attention(q, k, v, *arguments, variant=variant, return_lse=return_lse)
    out = result[0] if return_lse else result
    out = out.transpose(1, 2) if tensor_layout == "NHD" else out
    return (out, result[1]) if return_lse else out


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    variant: VariantLike = None,
    **tuning: Any,
) -> Tensor:
    """Tensors are [tokens, heads, channels]. vea needs no longest length: it reads the offsets on the GPU."""
    _check_tuning(tuning)
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(f"q, k and v must have rank 3, not {q.dim()}, {k.dim()} and {v.dim()}")
    offsets = without_gaps(
        find_sequences("q", q, cu_seqlens_q, None), find_sequences("k", k, cu_seqlens_k, None)
    )
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    out: Tensor = attention(
        q,
        k,
        v,
        is_causal=is_causal,
        scale=sm_scale,
        enable_gqa=True,
        variant=variant,
        quantizer=DEFAULTS if smooth_k else Quantizer(smooth_k=False),
        cu_seqlens_q=offsets[0],
        cu_seqlens_k=offsets[1],
    )
    return out[0].transpose(0, 1)
