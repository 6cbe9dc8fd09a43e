"""The calls of FlashAttention-3 and SageAttention."""

import itertools
import random

import pytest
import torch
from drawn import exact, lse_difference
from support import random_qkv, rel_l1, same_bits
from vea_torch import Quantizer, UnsupportedError, attention
from vea_torch.flash import flash_attn_func, flash_attn_varlen_func
from vea_torch.sage import sageattn, sageattn_varlen

# The axes of FlashAttention-3's forward tests, at small sizes. Each point draws the rest.
GRID = list(itertools.product(("batched", "packed", "used"), (False, True), (False, True), (False, True)))
LENGTHS = [(1, 1), (1, 139), (64, 128), (113, 203), (203, 113), (130, 130), (139, 3)]
HEAD_SIZES = [(32, 32), (64, 64), (64, 256), (96, 96), (128, 128), (192, 128), (256, 256)]
DTYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn]


def one_sequence(q, k, v, causal, window_size, attention_chunk, softcap):
    """Of [tokens, heads, channels]."""
    centre, key = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    seen = (key <= centre) | (not causal)
    if attention_chunk:
        first = centre - centre % attention_chunk
        seen &= (key >= first) & (key < first + attention_chunk)
    tensors = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse = exact(*tensors, attn_mask=seen, window=window_size, softcap=softcap)
    return out[0].transpose(0, 1), lse[0]


@pytest.mark.parametrize(("form", "causal", "is_local", "is_chunked"), GRID)
def test_flash_attention_3s_grid(form, causal, is_local, is_chunked):
    choose = random.Random(repr((form, causal, is_local, is_chunked)))
    for (queries, keys), dtype in zip(choose.sample(LENGTHS, 3), DTYPES, strict=True):
        (head_dim, v_dim), kv_heads = choose.choice(HEAD_SIZES), choose.choice([1, 2, 6])
        shapes = (queries, 6, head_dim), (keys, kv_heads, head_dim), (keys, kv_heads, v_dim)
        softcap = choose.choice([0.0, 15.0])
        gains = softcap / 4 or 1, 1, 1  # so that the cap bites
        tensors = [
            (gain * torch.randn(2, *shape)).to(dtype) for gain, shape in zip(gains, shapes, strict=True)
        ]
        pattern = {
            "causal": causal,
            "window_size": (choose.randrange(keys), choose.randrange(keys)) if is_local else (-1, -1),
            "attention_chunk": choose.randint(1, 2 * keys) if is_chunked else 0,
            "softcap": softcap,
        }
        settings = pattern | {
            "num_splits": choose.choice([0, 1, 3]),
            "pack_gqa": choose.random() < 0.5,
            "return_attn_probs": True,
        }
        floats = [x.float() for x in tensors]
        if dtype == torch.float8_e4m3fn:
            for name, x in zip("qkv", floats, strict=True):
                descale = settings[f"{name}_descale"] = torch.rand(2, kv_heads) + 0.25
                x *= descale.repeat_interleave(x.size(2) // kv_heads, 1)[:, None, :, None]
        q_lens, kv_lens = ([n, n if form == "batched" else (n + 1) // 2] for n in (queries, keys))
        kv_lens[1] *= form == "batched" or choose.random() < 0.8
        lengths = q_lens, kv_lens, kv_lens
        want = [
            one_sequence(*(x[b, : n[b]] for x, n in zip(floats, lengths, strict=True)), **pattern)
            for b in (0, 1)
        ]

        if form == "packed":
            packed = [torch.cat([x[0], x[1, : n[1]]]) for x, n in zip(tensors, lengths, strict=True)]
            offsets = [torch.tensor([0, n[0], sum(n)], dtype=torch.int32) for n in lengths[:2]]
            settings["window_size"] = torch.tensor(settings["window_size"])  # as the original's test gives it
            out, lse = flash_attn_varlen_func(*packed, *offsets, queries, keys, **settings)
        else:
            if form == "used":
                used = torch.tensor(q_lens), torch.tensor(kv_lens)
                out, lse = flash_attn_varlen_func(*tensors, None, None, queries, keys, *used, **settings)
            else:
                out, lse = flash_attn_func(*tensors, **settings)
            out, lse = (
                torch.cat([out[0], out[1, : q_lens[1]]]),
                torch.cat([lse[0], lse[1, :, : q_lens[1]]], 1),
            )
        assert out.dtype == (torch.float16 if dtype == torch.float16 else torch.bfloat16)
        assert rel_l1(out, torch.cat([pair[0] for pair in want])) < 0.05
        assert lse_difference(lse, torch.cat([pair[1] for pair in want], 1)) < 0.12


def test_flash_refuses_what_it_cannot_do():
    q, offsets = torch.randn(1, 9, 2, 16), torch.tensor([0, 9])
    for error, cause, settings in (
        (UnsupportedError, "qv", {"qv": q}),
        (UnsupportedError, "sm_margin", {"sm_margin": 2}),
        (ValueError, "are for float8", {"k_descale": torch.ones(1, 2)}),
        (ValueError, "softcap", {"softcap": -1.0}),
        (TypeError, "dropout_p", {"dropout_p": 0.1}),
    ):
        with pytest.raises(error, match=cause):
            flash_attn_func(q, q, q, **settings)
    with pytest.raises(UnsupportedError, match="seqused"):
        flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 9, 9, seqused_k=offsets[1:])
    assert flash_attn_func(q, q, q).is_contiguous()


def test_sageattn_has_the_originals_layouts_and_alignment():
    tensors = random_qkv((2, 4, 70, 64), (2, 2, 90, 64), dtype=torch.float16)
    want, want_lse = exact(*tensors, is_causal=True, scale=0.1)
    out, lse = sageattn(*tensors, is_causal=True, sm_scale=0.1, return_lse=True)
    assert out.dtype == torch.float16 and rel_l1(out, want) < 0.05 and lse_difference(lse, want_lse) < 0.12
    by_token = [x.transpose(1, 2).contiguous() for x in tensors]
    assert same_bits(sageattn(*by_token, "NHD", True, 0.1), out.transpose(1, 2))

    mask = torch.randn(70, 90)
    unsmoothed = attention(*tensors, mask, scale=0.1, enable_gqa=True, quantizer=Quantizer(smooth_k=False))
    assert same_bits(sageattn(*tensors, attn_mask=mask, scale=0.1, smooth_k=False), unsmoothed)
    for error, settings in (
        (UnsupportedError, {"dropout_p": 0.1}),
        (TypeError, {"pv_accum_dtype": "fp32"}),
        (ValueError, {"tensor_layout": "BHND"}),
    ):
        with pytest.raises(error, match=next(iter(settings))):
            sageattn(*tensors, **settings)


def test_sageattn_varlen_keeps_its_sequences_apart():
    tensors, offsets = (
        random_qkv((1, 4, 150, 64), (1, 2, 150, 64), dtype=torch.bfloat16),
        torch.tensor([0, 20, 150]),
    )
    want, _ = exact(*tensors, is_causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    out = sageattn_varlen(
        *(x[0].transpose(0, 1) for x in tensors), offsets, offsets, 130, 130, is_causal=True
    )
    assert rel_l1(out, want[0].transpose(0, 1)) < 0.05
