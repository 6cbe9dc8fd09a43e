"""What the tests of KVCache share: FP64 attention over a cache's values, and random walks of a cache."""

import random

import torch
from support import same_bits
from vea_torch import KVCache

PAGE, RECENT = 128, 64


def tokens(cache, n, heads=None, side=0):
    batch, kv_heads, *dims = cache._format
    return torch.randn(batch, heads or kv_heads, n, dims[side]).to(cache.device, cache.dtype)


def new_tokens(cache, n):
    return tokens(cache, n), tokens(cache, n, side=1)


def filled(length, *sizes, **options):
    cache = KVCache(*(sizes or (2, 2, 64)), **{"max_tokens": length + 300, "bits": 4} | options)
    cache.append(*new_tokens(cache, length))
    return cache


def exact_attention(q, k, v, lengths, lens=None, window=None, scale=None, softcap=None, sinks=None):
    """Gives out and lse. The first `lens` rows of q are each sequence's last tokens."""
    batch, heads, n, dim = q.shape
    k, v = (x.double().repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    lens = torch.as_tensor(n if lens is None else lens, device=q.device).expand(batch).view(-1, 1, 1, 1)
    row, key = torch.arange(n, device=q.device).view(-1, 1), torch.arange(k.size(2), device=q.device)
    position = lengths.view(-1, 1, 1, 1) - lens + row
    logits = q.double() @ k.mT * (dim**-0.5 if scale is None else scale)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    seen = (key <= position) & (row < lens) & (True if window is None else key >= position - window)
    logits = logits.masked_fill(~seen, -torch.inf)
    lse = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = torch.where(row < lens, torch.logaddexp(lse, sinks.double().view(-1, 1, 1)), lse)
    return torch.where(seen, (logits - lse).exp(), 0) @ v, lse.squeeze(-1)


def same_contents(a, b):
    return torch.equal(a.lengths.cpu(), b.lengths.cpu()) and all(map(same_bits, a.values(), b.values()))


def drawn_settings(seed):
    draw = random.Random(seed).choice
    head_dim = draw([8, 32, 40, 64, 64, 80, 128, 128, 192, 256, 5, 100])
    return {
        "batch": draw([1, 2, 3, 5]),
        "kv_heads": draw([1, 2]),
        "head_dim": head_dim,
        "v_dim": draw([head_dim, head_dim, 48, 128]),
        "bits": draw([4, 4, 8, 16, (8, 4), (16, 8), (4, 16)]),
        "dtype": draw([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        "window": draw([None, None, None, 0, 100, 300]),
        "max_tokens": 1500,
    }


def drawn_steps(seed, cache, count=12):
    """Random calls that suit `cache` as it then is: a method's name, its arguments and its keywords."""
    rng = random.Random(seed)
    batch, kv_heads = cache._format[:2]
    heads = kv_heads * rng.choice([1, 3, 4, 8, 12])
    for _ in range(count):
        lengths = cache.lengths.tolist()
        n = min(rng.choice([1, 1, 2, 5, 63, 64, 65, 128, 300]), cache.max_tokens - max(lengths))
        lens = rng.choice([None, [rng.choice([0, n, rng.randint(0, n)]) for _ in lengths]])
        kind = rng.choice(["append", "append", "step", "step", "attend", "crop", "reorder"])
        if kind == "crop" or n == 0:
            far = [] if cache._pages.format.window >= 0 else [65, 200, 500]
            cut = [max(length - rng.choice([0, 1, 30, 64, 9999, *far]), 0) for length in lengths]
            yield "crop", [cut], {}
            yield "append", new_tokens(cache, RECENT), {}  # so that crops do not add up, past a window
        elif kind == "reorder":
            yield "reorder", [[rng.randrange(batch) for _ in lengths]], {}
        elif kind == "append":
            yield "append", new_tokens(cache, n), {"lens": lens}
        else:
            options = rng.choice([{}, {}, {"softcap": 2.0, "scale": 0.3}, {"sinks": torch.randn(heads)}])
            options |= {"splits": rng.choice([None, None, 1, 3, 40]), "return_lse": True}
            if kind == "attend":
                yield "attention", [tokens(cache, min(n, 5), heads)], options
            else:
                yield "attention", [tokens(cache, n, heads), *new_tokens(cache, n)], options | {"lens": lens}
