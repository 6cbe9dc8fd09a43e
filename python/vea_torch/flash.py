"""FlashAttention-3's calls, computed by vea."""

from .integrations.flash import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
