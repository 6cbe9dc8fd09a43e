"""Writes the recording, with the release's own vea_torch: see ../README.md."""

import torch
import vea_torch
from torch.nn.functional import scaled_dot_product_attention as attend

torch.manual_seed(0)
q, k, v = (torch.randn(2, heads, 24, 16, dtype=torch.bfloat16) for heads in (2, 1, 1))
padding = (torch.arange(24) < torch.tensor([[24], [17]]))[:, None, None]
with vea_torch.record("recording.safetensors", metadata={"model": "random"}):
    attend(q, k, v, is_causal=True, enable_gqa=True)
    attend(q, k, v, padding, scale=0.125, enable_gqa=True)
    attend(q, k, v, torch.rand(24, 24) > 0.5, enable_gqa=True)
