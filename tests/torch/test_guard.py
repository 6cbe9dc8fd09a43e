"""With no options, attention is right wherever PyTorch's own is."""

import random


import pytest
import torch
import vea_torch
from support import same_bits
from torch.nn.functional import scaled_dot_product_attention
from vea_torch import flash, sage

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
TOTAL, ROW, CHANNEL = 0.07, 0.2, 0.2
MASKS = "none", "causal", "window", "lengths", "packed", "documents", "blocks", "key bias", "dense bias"


def errors(out, truth):
    """In the worst head, once its channels have one size: in total, in a row and in a channel."""
    units = truth.abs().mean(2, keepdim=True).clamp(min=1e-300)
    off, sizes = (out.cpu().double() - truth).abs() / units, truth.abs() / units
    return [float((off.sum(axes) / sizes.sum(axes).clamp(min=1e-300)).max()) for axes in ((2, 3), 3, 2)]


def is_right(out, truth):
    return all(error <= bound for error, bound in zip(errors(out, truth), (TOTAL, ROW, CHANNEL)))


def draw_mask(kind, choose, tokens, dtype):
    """The keywords of `attention`; the same as one bias; and the keys that some rows do not see."""
    cut, index = choose.randint(20, tokens - 20), torch.arange(tokens)
    row, key = index[:, None], index[None, :]
    seen, keywords, low = torch.ones(tokens, tokens, dtype=torch.bool), {}, -torch.inf
    if kind == "causal":
        seen, keywords = key <= row, {"is_causal": True}
    elif kind == "window":
        seen, keywords = (key <= row) & (key >= row - 70), {"window": (70, 0)}
    elif kind == "lengths":
        seen, keywords = seen & (key < cut), {"kv_lens": [cut]}
    elif kind == "packed":
        offsets = [0, cut, tokens]
        seen, keywords = (row < cut) == (key < cut), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    elif kind == "documents":
        seen = (row < cut) == (key < cut)
        keywords = {"attn_mask": seen}
    elif kind == "blocks":
        blocks = torch.arange(-(-tokens // 24))
        shown = (blocks[:, None] + blocks[None, :]) % 3 != 0
        seen, keywords = shown[row // 24, key // 24], {"block_mask": shown, "block_size": (24, 24)}
    elif kind != "none":
        low = choose.choice([-1e4, torch.finfo(dtype).min])
        seen = key < cut if kind == "key bias" else (key <= row) & (key < cut)
    bias = torch.where(seen, 0, low).to(dtype)
    return {"attn_mask": bias} if "bias" in kind else keywords, bias, slice(cut, tokens)


def draw(seed):
    """Q, K and V in which some rows, channels and hidden tokens are scaled by orders of magnitude."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = choose.choice([torch.bfloat16, torch.float16, torch.float32])
    tokens, size = choose.randint(130, 300), choose.choice([64, 64, 128, 40])
    keywords, bias, hidden = draw_mask(MASKS[seed % len(MASKS)], choose, tokens, dtype)
    tensors = [torch.randn(1, 1, tokens, size, generator=generator) for _ in "qkv"]
    for _ in range(choose.randint(1, 3)):
        tensor, factor = choose.choice(tensors), 10 ** choose.uniform(-6, 6)
        rows, channels = (choose.sample(range(n), choose.choice([1, 3, n // 4])) for n in (tokens, size))
        place = choose.choice([(rows, slice(None)), (slice(None), channels), (hidden, slice(None))])
        tensor[0, 0][place] *= factor
    largest = torch.finfo(dtype).max
    return [x.clamp(-largest, largest).to(dtype) for x in tensors], keywords, bias


def on(device, keywords):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in keywords.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_scaled_rows_channels_and_hidden_tokens(device):
    wrong, judged, seeds = {}, 0, range(180)
    for seed in seeds:
        qkv, keywords, bias = draw(seed)
        truth = scaled_dot_product_attention(*(x.double() for x in qkv), bias.double())
        if is_right(scaled_dot_product_attention(*qkv, bias), truth):
            out = vea_torch.attention(*(x.to(device) for x in qkv), **on(device, keywords))
            judged += 1
            if not is_right(out, truth):
                wrong[seed] = errors(out, truth)
    assert wrong == {}
    assert judged > 0.8 * len(seeds)
