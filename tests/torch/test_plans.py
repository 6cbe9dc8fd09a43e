"""Following a plan."""

import copy
import itertools
import json
import random

import pytest
import torch
import vea_torch
from blocks import Block, Encoder, Stack
from support import same_bits, vea
from vea_torch import Quantizer
from vea_torch.dispatch import auto
from vea_torch.swap import plans, swapping


@pytest.fixture
def model():
    return Stack(Block(), Block(), Block())


@pytest.fixture
def plan(model):
    settings = (("hopper", {"balance": True, "rotate": True}), ("pytorch", {}), ("hopper_qk16", {}))
    common = {"model": "Stack", "model_id": plans.model_id(model), "head_dim": 32}
    layers = [
        {"name": f"layers.{n + 1}", "module": f"layers.{n}", "variant": variant, "options": options, **common}
        for n, (variant, options) in enumerate(settings)
    ]
    return {"format": "vea-plan", "version": 2, "layers": layers}


def by_hand(model, x):
    with vea_torch.swap("hopper", quantizer=Quantizer(balance=True, rotate=True)):
        x = model.layers[0](x)
    x = model.layers[1](x)
    with vea_torch.swap("hopper_qk16"):
        return model.layers[2](x)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_layer_gets_its_setting_and_other_models_stay_with_pytorch(model, plan, x, tmp_path, encoding):
    (tmp_path / "plan.json").write_text(
        json.dumps(plan, indent=1) + "\n\n", encoding=encoding, newline="\r\n"
    )
    encoder = Encoder(Block())
    want = by_hand(model, encoder(x))
    with vea_torch.swap(plan=tmp_path / "plan.json") as report:
        assert same_bits(model(encoder(x)), want)
    assert (report.to_vea, report.reasons) == (2, {swapping.UNPLANNED: 1, swapping.PLANNED: 1})


def test_a_plan_serves_its_model_in_another_dtype_inside_another_and_compiled(model, plan, x):
    outer, x = Encoder(model).bfloat16(), x.bfloat16()
    want = by_hand(model, x)
    torch.compiler.reset()
    for runner in (outer, torch.compile(outer, backend="eager", fullgraph=True)):
        with vea_torch.swap(plan=plan):
            assert same_bits(runner(x), want)


def test_with_auto_a_plan_applies_only_where_vea_is_faster(model, plan, x):
    want = model(x)
    with vea_torch.swap("auto", plan=plan) as report:
        assert same_bits(model(x), want)
    assert report.reasons == {auto.ON_CPU: 2, swapping.PLANNED: 1}


def changed(plan, **fields):
    return plan | {"layers": [layer | fields for layer in plan["layers"]]}


def test_a_plan_for_another_model_is_an_error(model, plan, x):
    for other, given, cause in (
        (Stack(Block(), Block(), Block()), plan, "other weights"),
        (Stack(*model.layers[:2]), plan, "other weights"),
        (Stack(Block()), changed(plan, model_id=None), "no module layers.1"),
        (model, changed(plan, head_dim=64), "head size 32, not 64"),
        (Encoder(Block()), plan, "no attention call came from any of its layers, such as Stack:layers.0"),
    ):
        with pytest.raises(ValueError, match=f"for another model: .*{cause}"), vea_torch.swap(plan=given):
            other(x)


def test_a_plan_tells_any_changed_weight_from_a_change_of_dtype(model, plan, x):
    for dtypes in itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2):
        assert plans.is_same_model(*(plans.model_id(copy.deepcopy(model).to(dtype)) for dtype in dtypes))
    edits = (
        lambda w: w.mul_(1.1),
        lambda w: w.mul_(256),
        lambda w: w[0].mul_(30),
        lambda w: w.copy_(w.flip(0)),
    )
    for (name, weight), edit in itertools.product(model.named_parameters(), edits):
        if weight.dim() > 1:
            other = copy.deepcopy(model)
            edit(other.get_parameter(name))
            with pytest.raises(ValueError, match="other weights"), vea_torch.swap(plan=plan):
                other(x)


def test_a_wrong_plan_is_refused_before_the_model_runs(plan, tmp_path):
    files = {
        "not JSON": b"<html>",
        r"not JSON \(max": b"[" * 100_000,
        "'variant' twice": b'{"layers": [{"variant": "pytorch", "variant": "hopper"}]}',
        "16 MiB": b" " * (plans.MOST_BYTES + 1),
    }
    for index, data in enumerate(files.values()):
        (tmp_path / str(index)).write_bytes(data)
    for settings, cause in (
        *(({"plan": tmp_path / str(index)}, cause) for index, cause in enumerate(files)),
        ({"plan": plan | {"version": 3}}, "version 3"),
        ({"plan": plan | {"format": "vea-report"}}, "format"),
        ({"plan": plan | {"bounds": 1}}, "unknown field 'bounds'"),
        ({"plan": changed(plan, option={"rotate": True})}, "layers.0 has the unknown field 'option'"),
        ({"plan": plan | {"layers": plan["layers"] * 2}}, "the layer layers.1 twice"),
        ({"plan": changed(plan, module="layers.0")}, "the module layers.0 twice"),
        ({"plan": changed(plan, variant="kernel.py")}, "unknown variant"),
        ({"plan": changed(plan, options={"spin": True})}, "unknown option 'spin'"),
        ({"plan": changed(plan, options={"v_range": -1})}, "in layers.0, v_range is -1"),
        ({"plan": changed(plan, variant="hopper_qk16", options={"q_clip": 0.5})}, "does not take q_clip"),
        ({"plan": changed(plan, module="\x1b[2J")}, "module must be printable"),
        ({"plan": plan, "variant": "hopper"}, "give it alone"),
        ({"plan": plan, "quantizer": Quantizer(rotate=True)}, "give it alone"),
    ):
        with pytest.raises(ValueError, match=cause), vea_torch.swap(**settings):
            pytest.fail("the block ran")


def test_a_damaged_plan_is_read_or_refused_with_a_message(plan):
    choose, refused = random.Random(0), 0
    values = [
        None,
        True,
        -1,
        10**400,
        1.5,
        float("nan"),
        "",
        "\ud800",
        "\0",
        [],
        [[]],
        {},
        {"v_range": 10**400},
        {"rotate": []},
    ]
    for _ in range(1000):
        damaged = copy.deepcopy(plan)
        place = choose.choice([damaged, *damaged["layers"], damaged["layers"][0]["options"]])
        place[choose.choice([*place, "call", "granularity"])] = choose.choice(values)
        try:
            plans.Plan(damaged)
        except ValueError as error:
            assert str(error).startswith("cannot follow the plan: ")
            refused += 1
    assert 300 < refused < 1000


def test_follows_the_plan_that_the_report_writes(x, tmp_path):
    encoder, model = Encoder(Block()), Stack(Block(is_causal=True), Block(scale=-0.1))
    with vea_torch.record(tmp_path / "in.safetensors"):
        model(encoder(x))
    vea(
        "report",
        tmp_path / "in.safetensors",
        "--plan",
        tmp_path / "plan.json",
        "-o",
        tmp_path / "report.html",
    )
    with vea_torch.swap(plan=tmp_path / "plan.json") as report:
        model(x)
    assert (report.to_vea, report.reasons) == (1, {swapping.PLANNED: 1})
