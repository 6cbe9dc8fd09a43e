import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import vea_torch
from safetensors.torch import load_file
from support import SAMPLE, lua, random_qkv, rel_l1, same_bits, sample_layers
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from vea_torch import Quantizer, UnsupportedError, attention
from vea_torch.problem.types import Backend


def assert_close_to_pytorch(tensors, variant=None, **arguments):
    got, want = attention(*tensors, variant=variant, **arguments), pytorch_attention(*tensors, **arguments)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert rel_l1(got, want) < 0.05


RELEASED_OPTIONS = dict(v_range=2, q_clip=0.9, k_clip=1.1, smooth_k=False, smooth_v=True, granularity="warp")
TUNED = {
    "hopper": RELEASED_OPTIONS
    | dict(q_granularity="row", balance=True, rotate=True, smooth_q=True, one_pass=True),
    "hopper_qk16": dict(v_range=100),
}


@pytest.mark.parametrize("variant", vea_torch.variants())
def test_gives_the_bits_of_lua(variant, tmp_path):
    tuned = TUNED.get(variant, RELEASED_OPTIONS)
    in_lua = ", ".join(f"{name} = {json.dumps(value)}" for name, value in tuned.items())
    lua(f"""
        local problem = vea.load_problems("{SAMPLE}")[1].problem
        local tuned = {{ variant = "{variant}", device = "cpu", {in_lua} }}
        vea.save("{tmp_path}/out.safetensors", {{ tuned = vea.attention(problem, tuned).out,
            plain = vea.attention(problem, {{ variant = "{variant}", device = "cpu" }}).out }})""")
    want = load_file(tmp_path / "out.safetensors")
    for name, quantizer in (("plain", Quantizer()), ("tuned", Quantizer(**tuned))):
        got = attention(
            *sample_layers()[0], is_causal=True, enable_gqa=True, variant=variant, quantizer=quantizer
        )
        assert same_bits(got, want[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_returns_the_dtype_of_query(dtype):
    assert_close_to_pytorch(random_qkv(dtype=dtype), is_causal=True, scale=0.1)


@pytest.mark.parametrize(
    ("q_shape", "kv_shape"),
    [
        ((70, 32), (90, 32)),
        ((3, 70, 32), (3, 90, 32)),
        ((2, 3, 2, 70, 32), (2, 3, 2, 90, 32)),
        ((2, 4, 70, 32), (1, 1, 90, 32)),
        ((2, 1, 70, 32), (2, 4, 90, 32)),
        ((2, 4, 70, 32), (90, 32)),
        ((1, 4, 1, 40), (3, 4, 90, 40)),
    ],
)
def test_takes_any_rank_and_broadcasts(q_shape, kv_shape):
    assert_close_to_pytorch(random_qkv(q_shape, kv_shape))


def test_takes_grouped_heads_and_aligns_is_causal_at_the_top_left():
    assert_close_to_pytorch(random_qkv((1, 6, 40, 32), (1, 2, 90, 32)), enable_gqa=True, is_causal=True)


def test_views_give_the_bits_of_copies_and_keep_their_order_in_memory():
    q, k, v = (part.transpose(1, 2) for part in torch.randn(2, 70, 3, 4, 32).unbind(2))
    out = attention(q, k, v)
    assert same_bits(out, attention(q.contiguous(), k.contiguous(), v.contiguous()))
    assert out.transpose(1, 2).is_contiguous()
    q, k, v = (tensor.transpose(2, 3) for tensor in random_qkv((1, 2, 32, 70)))
    assert same_bits(attention(q, k, v), attention(q.contiguous(), k.contiguous(), v.contiguous()))


def test_a_call_does_not_depend_on_the_shapes_and_masks_of_earlier_ones():
    choose, device = random.Random(0), "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"queries": 20, "keys": 20, "v_dim": 32, "heads": 2, "mask_rows": 1, "offset": 0}
    options = {"queries": 33, "keys": 150, "v_dim": 48, "heads": 4, "mask_rows": None, "offset": 1}
    for _ in range(30):
        name = choose.choice(list(sizes))
        sizes[name], options[name] = options[name], sizes[name]
        queries, keys, v_dim, heads, mask_rows, offset = sizes.values()
        q, k, v, noise = (
            torch.randn(*shape, channels + 8, dtype=torch.bfloat16, device=device)[..., offset:][
                ..., :channels
            ]
            for *shape, channels in (
                (1, heads, queries, 32),
                (1, 1, keys, 32),
                (1, 1, keys, v_dim),
                (1, 1, mask_rows or queries, keys),
            )
        )
        call = partial(attention, q, k, v, noise > -1, variant="hopper")
        with ThreadPoolExecutor(1) as thread:  # which remembers no call
            assert same_bits(call(), thread.submit(call).result()), sizes


def test_empty_tensors_give_what_pytorch_gives():
    for shapes in (((1, 2, 0, 8), (1, 2, 5, 8)), ((1, 2, 3, 8), (1, 2, 0, 8)), ((0, 2, 3, 8), None)):
        tensors = random_qkv(*shapes)
        assert torch.equal(attention(*tensors), pytorch_attention(*tensors))


def test_follows_autocast():
    q, k, v = random_qkv()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close_to_pytorch((q, k, v.bfloat16()))


KEY, ROW, LENGTH = torch.arange(90), torch.arange(40)[:, None], torch.tensor([90, 55])[:, None, None, None]
MASKS = {
    "all": torch.ones(40, 90, dtype=torch.bool),
    "top left": KEY <= ROW,
    "bottom right": KEY <= ROW + 50,
    "padding": KEY < LENGTH,
    "top left with padding": (KEY <= ROW) & (KEY < LENGTH - 30),
    "bottom right with padding": KEY <= ROW + LENGTH - 40,
}


@pytest.mark.parametrize("variant", ["hopper", "pipelined"])
@pytest.mark.parametrize("name", MASKS)
def test_every_variant_takes_causal_masks_and_padding_on_the_right(name, variant):
    tensors, visible = random_qkv((2, 3, 40, 32), (2, 3, 90, 32)), MASKS[name]
    for mask in (visible, torch.where(visible, 0, -torch.inf), torch.where(visible, 0, torch.finfo().min)):
        assert_close_to_pytorch(tensors, variant, attn_mask=mask)


def test_takes_pytorchs_causal_biases():
    tensors = random_qkv((2, 3, 40, 32), (2, 3, 90, 32))
    for bias, name in ((causal_lower_right, "bottom right"), (causal_upper_left, "top left")):
        assert rel_l1(attention(*tensors, bias(40, 90)), pytorch_attention(*tensors, MASKS[name])) < 0.05


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dropout_p": 0.1}, "dropout"),
        ({"scale": -1.0}, "scale"),
        ({"attn_mask": (KEY <= ROW) & (KEY > ROW - 8)}, "general mask"),
        ({"attn_mask": KEY[None] > 3}, "general mask"),
        ({"attn_mask": KEY <= ROW + 60}, "general mask"),
        ({"attn_mask": torch.tensor([90, 90, 89])[:, None, None] > KEY}, "general mask"),
        ({"attn_mask": (KEY - ROW) * 0.01}, "bias"),
        ({"attn_mask": torch.where(KEY < LENGTH - 55, 0, torch.finfo().min)}, "whole row"),
        ({"window": (4, 0)}, "window"),
        ({"softcap": 5.0}, "softcap"),
        ({"splits": 2}, "splits"),
        ({"out_dtype": torch.float32}, "out_dtype"),
        ({"quantizer": Quantizer(rotate=True)}, "rotate"),
    ],
)
def test_the_prototype_refuses_what_it_cannot_do(arguments, cause):
    with pytest.raises(UnsupportedError, match=cause):
        attention(*random_qkv((2, 3, 40, 32), (2, 3, 90, 32)), variant="pipelined", **arguments)


def test_refuses_gradients_large_heads_and_other_devices():
    q, k, v = random_qkv()
    with torch.enable_grad(), pytest.raises(UnsupportedError, match="gradients"):
        attention(q, k, v.clone().requires_grad_())
    with pytest.raises(UnsupportedError, match="head size is 512"):
        attention(*random_qkv((1, 1, 4, 512)))
    with pytest.raises(UnsupportedError, match="head size is 512"):
        attention(q, k, v.repeat(1, 1, 1, 16))
    with pytest.raises(UnsupportedError, match="on meta"):
        attention(*random_qkv(device="meta"))


def test_names_the_cause_of_a_wrong_call():
    q, k, v = random_qkv()
    for cause, tensors, arguments in (
        ("enable_gqa=True", (q, k[:, :2], v[:, :2]), {}),
        ("divide evenly", (q, k[:, :3], v[:, :3]), {"enable_gqa": True}),
        ("different dtypes", (q, k.half(), v), {}),
        ("rows of floats", (q.int(), k, v), {}),
        ("70 rows and value has 9", (q, k, v[:, :, :9]), {}),
        ("batch sizes", (torch.cat([q, q]), k, v), {}),
        ("does not broadcast", (q, k, v, torch.ones(70, 71).bool()), {}),
        ("hoper", (q, k, v), {"variant": "hoper"}),
        ("granularity", (q, k, v), {"quantizer": Quantizer(granularity="row")}),
        ("v_range", (q, k, v), {"quantizer": Quantizer(v_range=-1)}),
        ("rotate must be True or False", (q, k, v), {"quantizer": Quantizer(rotate="no")}),
        ("splits", (q, k, v), {"splits": 0}),
        ("out_dtype", (q, k, v), {"out_dtype": torch.int8}),
    ):
        with pytest.raises(ValueError, match=cause):
            attention(*tensors, **arguments)
    with pytest.raises(ValueError, match="CUDA tensors"):
        vea_torch.bench(q, k, v)


def test_a_nan_spoils_only_the_head_that_holds_it():
    q, k, v = random_qkv()
    k[1, 2, 5, 5] = torch.nan
    spoiled = attention(q, k, v).isnan()
    assert spoiled[1, 2].all() and spoiled.sum() == 70 * 32


def test_f16_is_rounded_once_and_saturates():
    zero, large = torch.zeros(1, 1, 1, 64).half(), torch.full((1, 1, 1, 64), 65408.0)
    for variant in ("hopper", "hopper_qk16"):
        assert torch.equal(attention(zero, zero, large.half(), variant=variant), large.half())
        beyond = attention(zero.float(), zero.float(), 2 * large, variant=variant, out_dtype=torch.float16)
        assert (beyond == 65504).all()
    assert rel_l1(attention(zero, zero, large.half(), variant="pipelined"), large) < 2**-8


@pytest.mark.parametrize("variant", ["hopper", "hopper_qk16"])
def test_each_out_dtype_rounds_the_same_f32_result(variant):
    tensors = random_qkv()
    full = attention(*tensors, variant=variant, out_dtype="f32")
    assert not torch.equal(full, full.bfloat16().float())
    for dtype in (torch.float16, torch.bfloat16):
        assert same_bits(attention(*tensors, variant=variant, out_dtype=dtype), full.to(dtype))
    assert same_bits(attention(*tensors, variant=variant), full)


def test_splits_change_the_bits_and_not_the_result():
    tensors = random_qkv((1, 4, 48, 32), (1, 1, 900, 32))
    whole, parts = (attention(*tensors, enable_gqa=True, out_dtype="f32", splits=n) for n in (1, 3))
    assert 0 < rel_l1(parts, whole) < 0.05
    assert same_bits(attention(*tensors, enable_gqa=True, out_dtype="f32"), whole)


@pytest.mark.parametrize("variant", ["hopper", "hopper_qk16", "pipelined"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kept_keys_give_the_bits_of_a_whole_call(variant, dtype):
    _, k, v = random_qkv((2, 2, 200, 32), dtype=dtype)
    lengths = torch.tensor([200, 130])
    k[1, :, 130:] = v[1, :, 130:] = torch.nan
    values = v.clone()
    kept = vea_torch.KeptKV(k, values, variant=variant, kv_lens=lengths)
    values.zero_()
    for rows in (70, 5):
        q = torch.randn(2, 4, rows, 32, dtype=dtype)
        want = attention(q, k, v, enable_gqa=True, variant=variant, kv_lens=lengths, return_lse=True)
        got = kept.attention(q, return_lse=True)
        assert want[0].isfinite().all() and same_bits(got[0], want[0]) and same_bits(got[1], want[1])


@pytest.mark.parametrize(("variant", "share"), [("hopper", 0.55), ("hopper_qk16", 0.8)])
def test_kept_keys_hold_the_floats_with_the_guard_and_the_codes_without(variant, share):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = random_qkv((1, 2, 70, 128), (1, 2, 1024, 128), dtype=torch.bfloat16, device=device)
    settings = {"variant": variant, "quantizer": vea_torch.Quantizer(guard=False)}
    kept = vea_torch.KeptKV(k, v, **settings)
    assert kept.nbytes < share * (k.nbytes + v.nbytes)
    assert vea_torch.KeptKV(k, v, variant=variant).nbytes == k.nbytes + v.nbytes
    assert same_bits(kept.attention(q), attention(q, k, v, **settings))


def test_kept_keys_serve_the_chunks_of_a_left_padded_prefill():
    q, k, v = random_qkv((2, 2, 200, 32))
    is_text = torch.arange(200) >= torch.tensor([[0], [30]])
    want = pytorch_attention(q, k, v, is_text[:, None, None] & torch.ones(200, 200).tril().bool())
    k[1, :, :30] = torch.nan
    kept = vea_torch.KeptKV(k, v, key_mask=is_text)
    chunks = [kept.attention(q[:, :, n - 100 : n], window=(-1, 0), kv_lens=[n, n]) for n in (100, 200)]
    assert rel_l1(torch.cat(chunks, 2), want) < 0.05
    with pytest.raises(ValueError, match="query must be"):
        kept.attention(q[:1])


def test_a_backend_is_a_variant():
    class Halved(Backend):
        def attend(self, problem, request):
            if problem.pattern.causal != "none":
                raise NotImplementedError("no masks")
            return pytorch_attention(*problem[:3]).double() / 2, None

    tensors, halved = random_qkv((70, 32)), Halved()
    want = pytorch_attention(*tensors) / 2
    with vea_torch.swap(halved) as report:
        assert torch.allclose(pytorch_attention(*tensors), want, atol=1e-6)
        pytorch_attention(*tensors, is_causal=True)
    assert (report.to_vea, report.reasons) == (1, {"no masks": 1})
    with pytest.raises(UnsupportedError, match="no lse"):
        attention(*tensors, variant=halved, return_lse=True)
    with pytest.raises(ValueError, match="quantizer"):
        attention(*tensors, variant=halved, quantizer=Quantizer(smooth_v=True))
