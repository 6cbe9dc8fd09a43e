"""Each private name of PyTorch's that the package uses, so that a new PyTorch fails here, by that name."""

import ast

import pytest
import torch
import vea_torch
from blocks import Stack
from support import ROOT
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode
from vea_torch import _pytorch

X = torch.ones(2, 2)


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and "_orig_mod" in str(node.value):
            yield "_orig_mod"


def test_no_other_file_uses_a_private_name_of_pytorchs():
    of_python = {"_replace", "_make", "_fields", "_asdict", "_getframe"}
    found = {
        path.name: names
        for path in (ROOT / "python/vea_torch").rglob("*.py")
        if "hugging_face" not in path.parts  # whose private names are those of Transformers
        and (
            names := {x for x in private_names(ast.parse(path.read_text())) if x[0] == "_" != x[1]}
            - of_python
        )
    }
    assert list(found) == ["_pytorch.py"], found


def test_is_autocasting():
    with torch.autocast("cpu"):
        assert _pytorch.is_autocasting()
    assert not _pytorch.is_autocasting()


def test_is_in_func_transform():
    assert torch.vmap(lambda x: x * _pytorch.is_in_func_transform())(X).all()
    assert not _pytorch.is_in_func_transform()


def test_computes_tangents():
    with forward_ad.dual_level():
        assert _pytorch.computes_tangents()
    assert not _pytorch.computes_tangents()


def test_is_being_traced():
    mode = FakeTensorMode()
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        assert _pytorch.is_being_traced(mode.from_tensor(X)) and not _pytorch.is_being_traced(X)
    assert not _pytorch.is_being_traced(mode.from_tensor(X))


def test_is_wrapper():
    assert _pytorch.is_wrapper(TwoTensor(X, X)) and not _pytorch.is_wrapper(X)


def test_is_ordinary():
    assert _pytorch.is_ordinary(X)
    with FlopCounterMode(display=False):
        assert not _pytorch.is_ordinary(X)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_current_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _pytorch.current_raw_stream(0) == stream.cuda_stream


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_quick_allocations_on_a_gpu():
    empty = _pytorch.empty_on_gpu((2, 3), (1, 2), torch.float16)
    assert (empty.stride(), empty.dtype, empty.get_device()) == (
        (1, 2),
        torch.float16,
        _pytorch.current_gpu(),
    )
    before = torch.cuda.memory_allocated()
    address = _pytorch.allocate_on_stream(4096, _pytorch.current_raw_stream(0))
    assert torch.cuda.memory_allocated() == before + 4096
    _pytorch.release_on_stream(address)
    assert torch.cuda.memory_allocated() == before


def test_empty_on_cpu():
    empty = _pytorch.empty_on_cpu((2, 3), (1, 2), torch.float16)
    assert (empty.shape, empty.stride(), empty.dtype) == ((2, 3), (1, 2), torch.float16)


def test_sdpa_settings():
    usual = _pytorch.sdpa_settings()
    with sdpa_kernel(SDPBackend.MATH):
        assert _pytorch.sdpa_settings() != usual
    assert _pytorch.sdpa_settings() == usual


def test_sdpa_kernel_name():
    q = torch.ones(1, 2, 8, 8)
    assert _pytorch.sdpa_kernel_name(q, q[:, :1], q[:, :1], None, True) == "flash"
    with sdpa_kernel(SDPBackend.MATH):
        assert _pytorch.sdpa_kernel_name(q, q, q, None, True) == "math"


def test_child_of_a_compiled_module():
    model = nn.Sequential(nn.ReLU())
    wrapper = torch.compile(model, backend="eager")
    assert _pytorch.child(wrapper, _pytorch.COMPILED_CHILD) is model and _pytorch.child(wrapper, "0") is None


def test_a_kernel_under_the_key_serves_only_while_the_key_is_on():
    with vea_torch.record() as recording:
        _pytorch.set_key(False)
        assert not _pytorch.is_key_on()
        scaled_dot_product_attention(X, X, X)
        _pytorch.set_key(True)
        assert _pytorch.is_key_on()
        scaled_dot_product_attention(X, X, X + X)
    assert recording.calls == ["layers.0"] and (recording.tensors["layers.0.v"] == 2).all()


def test_wrap_causal_bias(monkeypatch):
    monkeypatch.setattr(CausalBias, "_dispatch", staticmethod(CausalBias._dispatch))  # to undo it
    _pytorch.wrap_causal_bias(lambda dispatch: lambda *args, **kwargs: 3 * dispatch(*args, **kwargs))
    assert (scaled_dot_product_attention(X, X, X, causal_upper_left(2, 2)) == 3).all()


def test_trace_instead():
    wanted = [True]
    _pytorch.trace_instead(torch.special.bessel_j0, lambda x: 7 * x, lambda: bool(wanted))
    got = torch.compile(lambda x: torch.special.bessel_j0(x), backend="eager", fullgraph=True)(X)
    wanted.clear()
    assert (got == 7).all()


def test_trace_with_site():
    sites = []
    schema = "(str site, Tensor x) -> Tensor"
    custom = torch.library.custom_op(
        "test::site", lambda site, x: sites.append(site) or x + 1, mutates_args=(), schema=schema
    )
    custom.register_fake(lambda _, x: x + 1)
    _pytorch.trace_with_site(torch.ops.test.site.default, "?", lambda modules: modules[-1][0])

    class Caller(nn.Module):
        def forward(self, x):
            return torch.ops.test.site.default("?", x)

    torch.compile(Stack(nn.ReLU(), Caller()), backend="eager", fullgraph=True)(X)
    assert sites == ["layers.1"]


def test_mark_static_address():
    ours, theirs = torch.ones(1), torch.ones(1)
    _pytorch.mark_static_address(ours)
    torch._dynamo.mark_static_address(theirs, guard=False)
    assert vars(ours) == vars(theirs) != {}
