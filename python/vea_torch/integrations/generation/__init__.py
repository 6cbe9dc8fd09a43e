"""`vea_torch.Cache`: generating with Transformers from a low-bit KV cache. It needs Transformers."""
