"""The calls of FlashAttention-3 and SageAttention."""

import itertools
import random

import pytest
import torch
from drawn import exact, lse_difference
from support import random_qkv, rel_l1, same_bits
from vea_torch import UnsupportedError, attention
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
    for cause, of_k, used in (
        ("seqused_k", offsets, offsets[1:] + 1),
        ("cu_seqlens_k must rise", offsets + 1, None),
        ("k has 2", torch.tensor([0, 4, 9]), None),
    ):
        with pytest.raises(ValueError, match=cause):
            flash_attn_varlen_func(q[0], q[0], q[0], offsets, of_k, 9, 9, seqused_k=used)
    assert flash_attn_func(q, q, q).is_contiguous()


def two_keys(*keys):
    """Q = 1 and V = (0, 1), as [1, tokens, 1, 1]."""
    return [torch.tensor(values).view(1, -1, 1, 1) for values in ([1.0], keys, [0.0, 1.0])]


def test_flash_refuses_the_dropout_of_flash_attention_2():
    tensors, offsets = two_keys(0.0, 3.0), (torch.tensor([0, 1]), torch.tensor([0, 2]))
    for rest in ((0.0,), (0,), (0.0, None, True), (0.1, 1.0)):
        with pytest.raises(TypeError, match="FlashAttention-2's dropout_p"):
            flash_attn_func(*tensors, *rest)
        with pytest.raises(TypeError, match="FlashAttention-2's dropout_p"):
            flash_attn_varlen_func(*(x[0] for x in tensors), *offsets, 1, 2, *rest)
    assert flash_attn_func(*tensors, 1.0, False).item() == pytest.approx(0.953, abs=0.004)
    assert flash_attn_func(*tensors, softmax_scale=0.0).item() == pytest.approx(0.5, abs=0.004)


def test_flash_with_one_split_gives_bits_that_do_not_depend_on_the_batch():
    q, k, v = random_qkv((1, 48, 1, 64), (1, 4096, 1, 64))
    one, automatic = (
        attention(*(x.transpose(1, 2) for x in (q, k, v)), splits=splits).transpose(1, 2)
        for splits in (1, "auto")
    )
    assert not same_bits(one, automatic)
    assert same_bits(flash_attn_func(q, k, v, num_splits=1), one)
    assert same_bits(flash_attn_func(*(x.expand(70, -1, -1, -1) for x in (q, k, v)))[:1], one)
    assert same_bits(flash_attn_func(q, k, v, num_splits=0), automatic)


def scattered(sequences, is_packed, has_used):
    """A buffer with NaN around the sequences, its offsets and used lengths, and each one's place in it."""
    lengths = torch.tensor([len(x) for x in sequences])
    room = lengths + 3 * has_used if is_packed else lengths.max().expand(len(lengths))
    offsets = torch.cat([torch.zeros(1), room]).cumsum(0).int() + 2 * is_packed
    buffer = torch.full((offsets[-1] + 5 * is_packed, *sequences[0].shape[1:]), torch.nan)
    places = [slice(start, start + length) for start, length in zip(offsets[:-1], lengths, strict=True)]
    for place, sequence in zip(places, sequences, strict=True):
        buffer[place] = sequence
    used = lengths if has_used else None
    return (
        (buffer, offsets, used, places)
        if is_packed
        else (buffer.unflatten(0, (len(lengths), -1)), None, used, places)
    )


FORMS = [(True, False), (True, True), (False, True)]  # packed, and with seqused


@pytest.mark.parametrize(("q_form", "k_form", "chunk"), list(itertools.product(FORMS, FORMS, (0, 50))))
def test_flash_takes_sequences_that_do_not_fill_their_buffers(q_form, k_form, chunk):
    qs = [torch.randn(rows, 4, 32) for rows in (5, 70, 0, 9)]
    ks, vs = ([torch.randn(keys, 2, 32) for keys in (140, 70, 8, 30)] for _ in "kv")
    q, cu_q, used_q, places = scattered(qs, *q_form)
    (k, cu_k, used_k, _), v = scattered(ks, *k_form), scattered(vs, *k_form)[0]
    settings = {"causal": True, "window_size": (-1, -1), "attention_chunk": chunk, "softcap": 0.0}
    out, lse = flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 70, 140, used_q, used_k, **settings, return_attn_probs=True
    )
    assert out.shape == q.shape and lse.shape == ((4, len(q)) if q_form[0] else (4, 4, 70))
    out, lse = out.flatten(0, -3), lse if q_form[0] else lse.transpose(0, 1).flatten(1)
    for index in (0, 1, 3):
        want, want_lse = one_sequence(qs[index], ks[index], vs[index], **settings)
        assert rel_l1(out[places[index]], want) < 0.05
        assert lse_difference(lse[:, places[index]], want_lse) < 0.12
        out[places[index]] = 0
    assert not out.any()


def test_sageattn_takes_the_originals_tuning_and_like_it_chooses_for_itself():
    tensors, tuning = two_keys(1000.0, 1003.0), {"qk_quant_gran": "per_warp", "smooth_v": True}
    out = sageattn(
        *tensors, "NHD", pv_accum_dtype="fp32", quantization_backend="cuda", smooth_k=False, **tuning
    )
    assert out.item() == pytest.approx(0.953, abs=0.004)


def test_sageattn_has_the_originals_layouts_and_alignment():
    tensors = random_qkv((2, 4, 70, 64), (2, 2, 90, 64), dtype=torch.float16)
    want, want_lse = exact(*tensors, is_causal=True, scale=0.1)
    out, lse = sageattn(*tensors, is_causal=True, sm_scale=0.1, return_lse=True)
    assert out.dtype == torch.float16 and rel_l1(out, want) < 0.05 and lse_difference(lse, want_lse) < 0.12
    by_token = [x.transpose(1, 2).contiguous() for x in tensors]
    assert same_bits(sageattn(*by_token, "NHD", True, 0.1), out.transpose(1, 2))

    mask = torch.randn(70, 90)
    assert same_bits(
        sageattn(*tensors, attn_mask=mask, scale=0.1), attention(*tensors, mask, scale=0.1, enable_gqa=True)
    )
    for error, settings in (
        (UnsupportedError, {"dropout_p": 0.1}),
        (TypeError, {"window_size": (3, 0)}),
        (ValueError, {"pv_accum_dtype": "fp8"}),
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
    buffers = [torch.cat([x[0], x[0, :, :7] * torch.nan], 1).transpose(0, 1) for x in tensors]
    out = sageattn_varlen(*buffers, offsets, offsets, 130, 130, is_causal=True, pv_accum_dtype="fp32")
    assert rel_l1(out[:150], want[0].transpose(0, 1)) < 0.05
