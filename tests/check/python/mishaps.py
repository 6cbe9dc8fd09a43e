"""Functions that misbehave in other ways than by their values."""

import ctypes
import os
import time

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def attention(q, k, v):
    return sdpa(q, k, v)


def mishaps(q, k, v):
    print("a kernel's print")
    if k.size(2) == 63:
        raise ValueError("no 63 keys\nand a second line")
    if k.size(2) == 65 and q.size(2) == 15:
        ctypes.string_at(0)
    if q.size(0) == 3:
        time.sleep(600)
    return sdpa(q, k, v)


def exits(q, k, v):
    os._exit(3)


def only_128(q, k, v, **more):
    if q.size(3) != 128:
        raise NotImplementedError("only head size 128")
    return sdpa(q, k, v, **more)


def takes_nothing(q, k, v):
    raise NotImplementedError


def no_result(q, k, v):
    sdpa(q, k, v)


def transposed(q, k, v):
    return sdpa(q, k, v).transpose(1, 2)


def integers(q, k, v):
    return sdpa(q, k, v).int()


def flat_lse(q, k, v):
    return sdpa(q, k, v), torch.zeros(3)


def two_arguments(q, k):
    return q


def too_large(q, k, v):
    return sdpa(q, k, v) * 1.03


buffers = {}


def one_buffer(q, k, v):
    return buffers.setdefault(q.shape, torch.empty_like(q)).copy_(sdpa(q, k, v))


def typed(q, k, v, scale=None, softcap=None, window=(), splits=None):
    assert [type(x) for x in (scale, softcap, *window, splits)] == [float, float, int, int, int]
    return q * 0 + scale * softcap


def tells(q, k, v, is_causal=None, scale=None, enable_gqa=None, attn_mask=None):
    """What it was given, in its first values."""
    out = q.new_zeros(q.shape, dtype=torch.float64)
    given = [x is not None for x in (is_causal, scale, enable_gqa, attn_mask)]
    out[0, 0, 0, :7] = torch.tensor([*given, q.element_size(), q.stride(2), os.getpid()], dtype=torch.float64)
    return out
