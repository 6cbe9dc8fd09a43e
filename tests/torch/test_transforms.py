"""What traces, compiles or transforms a call, and values that hide behind a tensor."""

import pytest
import torch
import vea_torch
from drawn import draw
from support import random_qkv, same_bits
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from vea_torch import Quantizer, UnsupportedError, attention
from vea_torch.dispatch import functional
from vea_torch.flash import flash_attn_func, flash_attn_varlen_func
from vea_torch.problem.types import Pattern
from vea_torch.sage import sageattn, sageattn_varlen


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(dynamic):
    def block(q, k, v, mask):
        tensors = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        out = attention(*tensors, mask, enable_gqa=True, quantizer=Quantizer(smooth_v=True), window=(9, 0))
        return out.transpose(1, 2).view(2, -1, 64)

    as_graph = compiled(block, dynamic=dynamic)
    for rows in (70, 33):
        q, k, v = random_qkv((2, rows, 4, 32), (2, rows, 2, 32))
        tensors = q, k, v[..., :16], torch.randn(2, 1, 1, rows) > -1
        assert same_bits(as_graph(*tensors), block(*tensors))


@pytest.mark.parametrize(
    ("seed", "variant"), [(1, "hopper"), (4, "hopper_qk16"), (9, "hopper"), (12, "auto")]
)
def test_compiles_with_any_keywords(seed, variant):
    tensors, keywords = draw(seed, torch.float16)
    keywords |= {"variant": variant, "return_lse": True, "splits": "auto"}
    got, want = compiled(attention)(*tensors, **keywords), attention(*tensors, **keywords)
    assert same_bits(got[0], want[0]) and same_bits(got[1], want[1])


def test_the_operator_describes_its_results_truly():
    q, k, v = (x.transpose(1, 2) for x in random_qkv((2, 70, 4, 32)))
    pattern, settings = Pattern(), [None] * (4 + len(Quantizer._fields))
    arguments = q, k, v[..., :8], torch.float32, True, *pattern, *settings
    outcome = torch.library.opcheck(
        torch.ops.vea.attention, arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_a_traced_call_computes_on_new_values():
    def call(q, k, v):
        return attention(q, k, v, is_causal=True)

    first, second = random_qkv(), random_qkv()
    call(*first)
    for traced in (
        make_fx(call)(*first),
        make_fx(call, pre_dispatch=True)(*first),
    ):
        assert same_bits(traced(*second), call(*second))


@pytest.mark.filterwarnings("ignore")
def test_vmap_and_tangents_are_right_or_left_to_pytorch():
    q, k, v = random_qkv((2, 1, 2, 20, 16), dtype=torch.float64)
    assert same_bits(torch.vmap(attention)(q, k, v), attention(q, k, v))

    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(q, k), k, v)).tangent

    with pytest.raises(UnsupportedError, match="tangents"):
        tangent(attention)
    want = tangent(pytorch_attention), torch.vmap(pytorch_attention)(q, k, v)
    with vea_torch.swap() as report:
        got = tangent(pytorch_attention), torch.vmap(pytorch_attention)(q, k, v)
    assert same_bits(got[0], want[0]) and same_bits(got[1], want[1]) and report.to_pytorch == 2


@pytest.mark.filterwarnings("ignore")
def test_operators_that_take_functions_work_inside_a_swap():
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

    q, k, v = random_qkv((1, 2, 20, 16))

    def results():
        return (
            torch.vmap(Double.apply)(q),
            torch.cond(q.sum() > 0, torch.sin, torch.cos, (q,)),
            flex_attention(q, k, v),
        )

    with vea_torch.swap():
        got = results()
    assert all(same_bits(*pair) for pair in zip(got, results(), strict=True))


def test_a_lazily_negated_view_has_its_sign():
    q, k, z = *random_qkv()[:2], torch.randn(2, 4, 70, 32, dtype=torch.complex64)
    attention(q, k, z.imag)
    assert same_bits(attention(q, k, z.conj().imag), attention(q, k, -z.imag))
    bias = z.conj().imag[0, 0, :, :1]
    assert same_bits(attention(q, k, k, bias), attention(q, k, k, bias.resolve_neg()))


def test_a_setting_in_a_tensor_is_read_at_each_call():
    tensors, value = random_qkv(), torch.tensor(0.5)
    for settings in (
        lambda x: {"scale": x},
        lambda x: {"softcap": x},
        lambda x: {"quantizer": Quantizer(q_clip=x)},
    ):
        attention(*tensors, **settings(value.fill_(0.5)))
        assert same_bits(
            attention(*tensors, **settings(value.fill_(0.25))), attention(*tensors, **settings(0.25))
        )


def test_a_repeated_call_still_refuses_gradients():
    q, k, v = random_qkv()
    assert attention(q, k, v).dtype == torch.float32
    with torch.enable_grad(), pytest.raises(UnsupportedError, match="gradients"):
        attention(q.requires_grad_(), k, v)


def swapped(*tensors):
    with vea_torch.swap():
        return pytorch_attention(*tensors)


def packed(function):
    offsets = torch.tensor([0, 1, 2])
    return lambda *tensors: function(*(x[:, 0] for x in tensors), offsets, offsets, 1, 1)


@pytest.mark.parametrize(
    "function",
    [attention, swapped, sageattn, flash_attn_func, packed(sageattn_varlen), packed(flash_attn_varlen_func)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_each_call_has_pytorchs_dtype_as_autocast_changes(function, dtype):
    tensors = random_qkv((2, 2, 9, 16), dtype=dtype)
    for cast in (None, torch.bfloat16, torch.float16, torch.bfloat16, None):
        with torch.autocast("cpu", cast, enabled=cast is not None):
            got, wanted = function(*tensors), pytorch_attention(*tensors).dtype
        assert got.dtype == wanted and same_bits(got, function(*(x.to(wanted) for x in tensors)))


def test_the_fast_path_takes_new_shapes_and_leaves_odd_calls_to_the_long_way(monkeypatch):
    def the_long_way(*arguments):
        return attention(*arguments, q_lens=[arguments[0].size(2)] * len(arguments[0]))

    drawn = [random_qkv((2, 4, n, size), (2, 4, 2 * n, size)) for n, size in ((9, 32), (70, 32), (70, 64))]
    drawn.append([x.transpose(1, 2).contiguous().transpose(1, 2) for x in drawn[0]])
    calls = drawn + [[q, k, v, torch.rand(2, 1, 1, k.size(2)) > 0.3] for q, k, v in drawn]
    wanted = [the_long_way(*call) for call in calls]
    attention(*calls[0]), attention(*calls[-1])
    with monkeypatch.context() as patch:
        patch.setattr(functional, "to_problem", None)
        assert all(same_bits(attention(*call), want) for call, want in zip(calls, wanted, strict=True))

    q, k, v = drawn[0]
    assert same_bits(attention(q, k[:1], v[:1]), attention(q, k[[0, 0]], v[[0, 0]]))
    assert attention(q[:, :, :0], k, v).shape == (2, 4, 0, 32)
    for cause, wrong in (
        ("enable_gqa", (k[:, :2], v[:, :2])),
        ("dtypes", (k, v.half())),
        ("rows", (k, v[:, :, 1:])),
    ):
        with pytest.raises(ValueError, match=cause):
            attention(q, *wrong)
    assert same_bits(attention(q, k, v), wanted[0])


def test_the_fast_path_takes_a_causal_bias_of_the_calls_own_sizes(monkeypatch):
    first, (q, k, v) = random_qkv((1, 2, 5, 32), (1, 2, 20, 32)), random_qkv((1, 2, 30, 32), (1, 2, 70, 32))
    plain, top_left, want = (attention(q, k, v, **x) for x in ({}, {"is_causal": True}, {"window": (-1, 0)}))
    attention(*first, causal_lower_right(5, 20))
    with monkeypatch.context() as patch:
        patch.setattr(functional, "to_problem", None)
        assert same_bits(attention(q, k, v, causal_lower_right(30, 70)), want)
        assert same_bits(attention(q, k, v), plain)
    for bias in (causal_upper_left(30, 70), causal_lower_right(9, 9)):
        assert same_bits(attention(q, k, v, bias), top_left)


def test_a_repeated_call_reads_its_own_tensors():
    tensors, other = random_qkv((1, 2, 64, 64)), random_qkv((1, 2, 64, 64))
    seen = torch.randn(2, 1, 2, 64, 64) > 0
    for first, second in ((None, None), (seen[0], seen[1]), (seen[0] * -1e9, seen[1] * -1e9)):
        attention(*tensors, first)
        for q in (other[0], other[0].mT):
            unshortened = attention(q, *other[1:], second, window=(-1, -1))
            assert all(same_bits(attention(q, *other[1:], second), unshortened) for _ in range(2))
