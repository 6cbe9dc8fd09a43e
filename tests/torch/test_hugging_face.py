"""attn_implementation="vea"."""

import subprocess
import sys

import pytest
import tiny
import torch
import vea_torch
from support import ROOT, rel_l1, same_bits

USES = [
    *(("llama", use) for use in tiny.CALLS),
    *(
        (name, use)
        for name in ("gemma2", "gemma3_text", "gpt_oss")
        for use in (tiny.prefill, tiny.static_generation)
    ),
    ("gemma2", tiny.chunks),
    ("gpt_oss", tiny.generation),
    ("modernbert", tiny.prefill),
    ("t5", tiny.prefill),
]


@pytest.mark.parametrize(("name", "use"), USES)
def test_auto_is_eager_attention_and_a_named_variant_takes_every_call(name, use):
    want, model = use(tiny.build(name, "eager")), tiny.build(name, "vea")
    assert rel_l1(use(model), want) < 1e-5
    with vea_torch.swap("hopper_qk16") as report:
        got = use(model)
    assert (report.to_vea, report.to_pytorch) == (6 if name == "t5" else tiny.CALLS[use], 0)
    assert 1e-4 < rel_l1(got, want) < 0.05
    assert same_bits(use(tiny.build(name, "vea_hopper_qk16")), got)


@pytest.mark.parametrize(("name", "features"), [("gemma2", "softcap"), ("gpt_oss", "sinks")])
def test_a_recording_has_the_window_and_no_dense_mask(name, features):
    want, model = tiny.prefill(tiny.build(name, "eager")), tiny.build(name, "vea")
    with vea_torch.record() as recording:
        assert rel_l1(tiny.prefill(model), want) < 1e-5
    assert set(recording.metadata["requires"].split(",")) == {"mask", "shared", "window", features}
    assert (recording.metadata["layers.0.window"], recording.metadata["layers.1.mask"]) == (
        "11,0",
        "top_left",
    )
    assert recording.tensors["layers.0.mask"].shape == (2, 1, 1, 40) and not recording.unseen


def test_compiles_as_one_graph_with_its_own_variant_and_under_swap():
    model = tiny.build("gemma2", "vea_hopper")
    want = tiny.prefill(model)
    with vea_torch.swap("hopper_qk16", skip=["model.layers.1"]):
        want_swapped = tiny.prefill(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    assert same_bits(tiny.prefill(model), want)
    with vea_torch.swap("hopper_qk16", skip=["model.layers.1"]) as report:
        assert same_bits(tiny.prefill(model), want_swapped)
    assert (report.to_vea, report.to_pytorch) == (1, 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text", "gpt_oss"])
def test_on_a_gpu_it_stays_close_and_compiles_as_one_graph(name):
    want, model = tiny.prefill(tiny.build(name, "eager", "cuda")), tiny.build(name, "vea_hopper_qk16", "cuda")
    assert 1e-4 < rel_l1(tiny.prefill(model), want) < 0.05
    assert rel_l1(tiny.prefill(tiny.build(name, "vea", "cuda")), want) < 0.05
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert 1e-4 < rel_l1(tiny.prefill(model), want) < 0.05


def test_auto_trains_and_a_named_variant_says_that_it_cannot():
    with torch.enable_grad():
        model = tiny.build("llama", "vea")
        tiny.prefill(model).sum().backward()
        assert model.model.layers[0].self_attn.q_proj.weight.grad.any()
        with pytest.raises(vea_torch.UnsupportedError, match="gradients"):
            tiny.prefill(tiny.build("llama", "vea_hopper"))


def test_layers_that_are_compiled_one_by_one_take_the_mask():
    model = tiny.build("gemma2", "vea_hopper")
    want = tiny.prefill(model)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert same_bits(tiny.prefill(model), want)


def test_the_plug_in_comes_with_transformers_and_does_not_import_it():
    probe = """import sys, vea_torch
assert "transformers" not in sys.modules
from transformers.modeling_utils import AttentionInterface
assert "vea" in AttentionInterface()"""
    subprocess.run([sys.executable, "-c", probe], cwd=ROOT / "python", check=True)
