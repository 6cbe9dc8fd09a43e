"""The yardstick of recipes.lua: its NVFP4 arithmetic in PyTorch, timed on one thread.

Usage: torch_nvfp4.py QKV.safetensors OUT.npy. Prints the CPU seconds with sums in FP64, as a recipe
has them, and then in FP32. The length must be a multiple of the tile.
"""

import sys
import time

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

TILE, BLOCK, E2M1_LARGEST, E4M3_LARGEST = 128, 16, 6.0, 448.0
EXPONENT_BITS = 0x7F800000


def nvfp4(x: Tensor, largest: Tensor) -> Tensor:
    """In blocks along the last axis. `largest` is that of the outer blocks, and broadcasts to x."""
    blocks, largest = x.float().reshape(len(x), -1, BLOCK), largest.float()

    outer = (largest / (E2M1_LARGEST * E4M3_LARGEST)).clamp_min(1e-30)[..., None]
    inner = blocks.abs().amax(-1, keepdim=True) / E2M1_LARGEST / outer
    scale = inner.to(torch.float8_e4m3fn).float() * outer
    codes = (blocks / scale.clamp_min(1e-38)).clamp_(-E2M1_LARGEST, E2M1_LARGEST)
    step = (codes.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min_(1).mul_(0.5)
    rounded: Tensor = codes.div_(step).round_().mul_(step).mul_(scale).flatten(-2)
    return rounded.to(x.dtype)


def head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A tile of keys at a time, which stays in the cache: faster than a whole matrix of scores."""
    k, q_mean = k - k.mean(0), q.mean(0)
    q, offsets = q - q_mean, k @ q_mean
    q, k, v = (nvfp4(x, x.abs().max()) for x in (q, k, v.T))
    top, total = q.new_full((len(q), 1), -torch.inf), q.new_zeros(len(q), 1)
    out = q.new_zeros(len(q), len(v))
    for first in range(0, len(k), TILE):
        tile = slice(first, first + TILE)
        logits = torch.addmm(offsets[tile], q, k[tile].T).mul_(q.size(1) ** -0.5)
        before, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        p, rescale = logits.sub_(top).exp_(), (before - top).exp()
        total = total * rescale + p.sum(1, keepdim=True)
        out.mul_(rescale).addmm_(nvfp4(p, p.amax(1, keepdim=True)), v[:, tile].T)
    return out / total


def main() -> None:
    torch.set_num_threads(1)
    stored = load_file(sys.argv[1])
    for dtype in (torch.float64, torch.float32):
        q, k, v = (stored[name][0].to(dtype) for name in "qkv")
        head(q[0], k[0], v[0])  # warms up
        start = time.process_time()
        out = torch.stack([head(*tensors) for tensors in zip(q, k, v, strict=True)])
        print(time.process_time() - start)
    np.save(sys.argv[2], out[None].numpy())


if __name__ == "__main__":
    main()
