"""SageAttention's calls, computed by vea."""

from .integrations.sage import sageattn, sageattn_varlen

__all__ = ["sageattn", "sageattn_varlen"]
