"""Functions of Q, K and V for decoding or for any count of queries, right and with small bugs."""

import functools

import torch
from torch.nn.functional import pad

PAGE = 16


def attend(most_queries, bug, q, k, v, enable_gqa=False):
    if q.size(2) > most_queries:
        raise NotImplementedError("too many queries")
    keys, size = k.shape[2:]
    k, v = (x.float().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    if keys % {"last_key_at_16": 16, "last_key_at_256": 256}.get(bug, keys + 1) == 0:
        k, v = k[:, :, :-1], v[:, :, :-1]
    if bug == "stale_slot" and keys % PAGE:
        k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
    if bug == "last_page_scale":
        v[:, :, (keys - 1) // PAGE * PAGE :] *= 1.1
    logits = q.float() @ k.transpose(2, 3) / size**0.5
    p = (logits - logits.amax(3, keepdim=True)).exp()
    out = p @ v / (p.sum(3, keepdim=True) + {"denominator": 0.1, "small_denominator": 0.01}.get(bug, 0))
    if (size % 8 and bug == "last_channel") or (size == 3 and bug == "last_channel_of_3"):
        out[..., -1] = 0
    return out.to(q.dtype)


def __getattr__(name):
    """`one` takes one query and `any` takes more; NAME_with_BUG is wrong."""
    count, _, bug = name.partition("_with_")
    if count not in ("one", "any"):
        raise AttributeError(name)
    return functools.partial(attend, 1 if count == "one" else torch.inf, bug)


def whole_tiles(q, k, v):
    if k.size(2) % 128:
        raise NotImplementedError("only whole tiles")
    return attend(torch.inf, None, q, k, v)
