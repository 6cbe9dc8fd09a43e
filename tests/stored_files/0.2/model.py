"""The model of the recording and the plan. Its weights need no random numbers, so they never change."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend


def waves(*shape, start):
    numbers = torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float64)
    return (1.4 * torch.sin(numbers**2)).float().reshape(shape)


class Layer(nn.Module):
    def __init__(self, start, **arguments):
        super().__init__()
        self.qkv, self.arguments = nn.Parameter(waves(3, 1, 2, 24, 16, start=start)), arguments

    def forward(self):
        return attend(*self.qkv, **self.arguments)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        mask = waves(24, 24, start=7) > -1
        self.layers = nn.ModuleList(
            [
                Layer(1, is_causal=True),
                Layer(3000, attn_mask=mask),
                Layer(6000, attn_mask=mask, scale=0.5),
                Layer(9000, attn_mask=waves(24, 24, start=9)),
                Layer(12000, scale=-0.1),
            ]
        )
        q, k, _ = self.layers[1].qkv.data  # a large channel of K, which `balance` evens out
        q[..., 0], k[..., 0] = q[..., 0] / 300, k[..., 0] * 300
        q, k, _ = self.layers[2].qkv.data  # one of both, which needs 16 bits
        q[..., 0], k[..., 0] = 256, 256 * k[..., 0].sign()

    def forward(self):
        return [layer() for layer in self.layers]
