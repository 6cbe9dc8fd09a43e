"""vea_torch.Recipe."""

import contextlib
import copy
import json

import pytest
import torch
import vea_torch
from blocks import Block, Stack
from safetensors.torch import load_file, save_file
from support import lua, random_qkv, rel_l1
from torch.nn.functional import scaled_dot_product_attention
from vea_torch import Recipe

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]

EVERY_FIELD = {
    "q": {"format": "int4", "block": (16, 0), "interleave": (4, 2), "range": 8.5},
    "k": {"format": "nvfp4", "rounding": "stochastic", "seed": 3},
    "p": {"format": "e2m1", "block": (1, 16), "scale": "e4m3", "outer": (1, 0)},
    "v": {"format": (-1, 0.2, 1), "block": (2, 8), "zero": False, "outliers": 0.1, "measure": "rms"},
    "accumulate": {"format": "e8m13", "rounding": "zero", "step": 16, "flush": 0},
    "output": "f32",
    "smooth_q": 32,
    "tile_keys": 48,
    "maximum": "tile",
    "exp": (1, 0.66, 0.33),
    "denominator": "rounded",
    "skip": {"threshold": 0.5, "rows": 2},
} | dict.fromkeys(("smooth_k", "smooth_v", "balance", "rotate", "rotate_v", "before_rope"), True)


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_recipe_is_pytorchs_float64_attention(device):
    q, k, v = random_qkv((2, 4, 70, 24), (2, 2, 90, 24), dtype=torch.float64, device=device)
    bias = (
        torch.randn(70, 90, device=device)
        .double()
        .masked_fill(torch.rand(70, 90, device=device) < 0.3, -torch.inf)
    )
    out = vea_torch.attention(q, k, v, attn_mask=bias, enable_gqa=True, variant=Recipe())
    assert out.dtype == torch.float64
    assert rel_l1(out, scaled_dot_product_attention(q, k, v, attn_mask=bias, enable_gqa=True)) < 1e-12


@pytest.mark.parametrize("device", DEVICES)
def test_gives_the_values_of_the_same_recipe_in_lua(tmp_path, device):
    q, k, v = random_qkv()
    save_file({"q": q, "k": k, "v": v}, tmp_path / "qkv.safetensors")
    source = lua(f"""
        local recipe = vea.recipe((require("vea.base.json").decode([[{json.dumps(EVERY_FIELD)}]])))
        local problem = vea.problem((vea.load("{tmp_path}/qkv.safetensors"))):with {{ window = {{ 20, 3 }} }}
        local function out(variant)
            return vea.attention(problem, {{ variant = variant, device = "cpu" }}).out
        end
        vea.save("{tmp_path}/out.safetensors", {{ own = out(recipe), ready = out(vea.recipes.hopper) }})
        print(vea.describe_recipe(recipe).python)""")
    want = load_file(tmp_path / "out.safetensors")
    own = Recipe(**EVERY_FIELD)
    for name, recipe in [
        ("own", own),
        ("own", copy.deepcopy(own)),
        ("own", eval(source)),
        ("ready", Recipe(base="recipes.hopper")),
    ]:
        out = vea_torch.attention(q.to(device), k.to(device), v.to(device), window=(20, 3), variant=recipe)
        assert torch.equal(out.cpu(), want[name].float())


def test_swap_gives_it_a_models_calls(x):
    model = Block(is_causal=True)
    unchanged, errors = model(x), []
    for format in ("bf16", "mxfp8", "nvfp4"):
        with vea_torch.swap(Recipe(q=format, k=format, p=format, v=format)) as report:
            errors.append(rel_l1(model(x), unchanged))
        assert (report.to_vea, report.to_pytorch) == (1, 0)
    assert 0 < errors[0] < errors[1] < errors[2] < 0.1


def test_a_ready_recipes_name_is_a_variant():
    q, k, v = random_qkv()
    for name, base in (("sage3", "sage3"), ("recipes.hopper", "hopper")):
        want = vea_torch.attention(q, k, v, variant=Recipe(base=base))
        assert torch.equal(vea_torch.attention(q, k, v, variant=name), want)
    assert not torch.equal(vea_torch.attention(q, k, v, variant="hopper"), want)
    assert Recipe(base="kivi2").bits(64) == {"q": 64, "k": 3, "p": 64, "v": 3}


def test_swap_takes_a_dict_from_layers_to_variants(x):
    model = Stack(Block(), Block(), Block(), Block())
    variants = {0: "q4_0", "layers.1": "pipelined", model.layers[3]: Recipe(v="int3")}
    with vea_torch.swap(variants) as report:
        got = model(x)
    assert (report.to_vea, report.to_pytorch) == (3, 1)
    want = x
    for layer, variant in zip(model.layers, ("q4_0", "pipelined", None, Recipe(v="int3")), strict=True):
        with vea_torch.swap(variant) if variant else contextlib.nullcontext():
            want = layer(want)
    assert torch.equal(got, want)

    with pytest.warns(match=r"no attention call came from \[9\]"), vea_torch.swap({0: "q8_0", 9: "q8_0"}):
        model(x)
    with pytest.raises(ValueError, match="twice"), vea_torch.swap({1: "q8_0", model.layers[1]: "q4_0"}):
        model(x)
    with pytest.raises(ValueError, match="kivi3"), vea_torch.swap({0: "kivi3"}):
        pass


def test_swap_takes_the_rotary_embedding_from_the_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 77.0, "partial_rotary_factor": 0.5}
    neox = transformers.GPTNeoXModel(
        transformers.GPTNeoXConfig(**sizes, intermediate_size=8, rope_parameters=rope)
    )
    for model, own in (
        (neox, {"theta": 77, "dims": 16}),
        (transformers.GPT2Model(transformers.GPT2Config(**sizes)), False),
    ):
        outs = []
        for before_rope in (True, own, {}):
            with vea_torch.swap(Recipe(k="int3", before_rope=before_rope)):
                outs.append(model.eval()(torch.arange(40)[None]).last_hidden_state)
        assert torch.equal(outs[0], outs[1])
        assert not torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stage", ["q", "k", "p", "v", "output"])
@pytest.mark.filterwarnings("ignore:vea. the recipe's smooth_v")
def test_a_stage_may_be_a_function(stage, device):
    q, k, v = random_qkv(dtype=torch.float64, device=device)
    others = {"rotate": True, "smooth_v": True, "before_rope": True, "exact": {"first": 2, "recent": 5}}

    def out(rounding):
        return vea_torch.attention(q, k, v, is_causal=True, variant=Recipe(**others, **{stage: rounding}))

    toward_zero = {"format": "e9m3", "scale": "none", "rounding": "zero"}
    assert (
        rel_l1(out(lambda x: (x.view(torch.int64) >> 49 << 49).view(torch.float64)), out(toward_zero)) < 1e-6
    )
    assert rel_l1(out(lambda x: x), out(toward_zero)) > 1e-3
    with pytest.raises(ValueError, match=f"function for {stage} must return a tensor of the shape"):
        out(lambda x: x[0])
    with pytest.raises(ZeroDivisionError):
        out(lambda _: 1 / 0)


def test_a_nan_spoils_its_own_row_alone():
    q, k, v = random_qkv((1, 1, 20, 16))
    q[0, 0, 5, 0] = torch.inf
    out = vea_torch.attention(q, k, v, variant=Recipe(q="e4m3", p="nvfp4"))
    assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": "fp4"}, 'q: unknown format "fp4"'),
        ({"q": {"format": "int4", "block": (16,)}}, "q: block must be two integers"),
        ({"q": {"format": "int4", "block": (2**32, 0)}}, "two integers from 0 to 2"),
        ({"v": {"format": "f16", "block": (1, 0)}}, "block describes a scale"),
        ({"accumulate": abs}, "not a function"),
        ({"k": {"format": {1, 2}}}, "not {1, 2}"),
        ({"smooth": True}, "unknown field .smooth.; did you mean"),
        ({"k": {"format": "int4", "step": 4}}, "k: unknown field .step"),
        ({"rotate": "yes"}, "true or false"),
        ({"maximum": "row"}, '"running" or "tile"'),
        ({"exp": ()}, "coefficients"),
        ({"base": "sage9"}, "no ready recipe"),
    ],
)
def test_refuses_wrong_fields(fields, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**fields)
