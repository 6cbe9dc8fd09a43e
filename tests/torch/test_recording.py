"""Recording models."""

import json

import pytest
import torch
import vea_torch
from blocks import WINDOW, Block, Encoder, Stack
from safetensors import safe_open
from safetensors.torch import load_file
from support import ROOT, lua, random_qkv, rel_l1, same_bits
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from vea_torch.record import recording as recordings


def test_a_recording_flags_what_vea_cannot_express_and_changes_nothing(model, x, tmp_path):
    want, path = model(x), tmp_path / "recording.safetensors"
    with vea_torch.record(path, metadata={"model": "mine"}):
        assert same_bits(model(x), want)
    with safe_open(path, "pt") as file:
        notes = file.metadata()
        assert same_bits(file.get_tensor("layers.0.k"), model[0].project(x)[..., 32:64])
        assert file.get_tensor("layers.1.q").shape == x.shape
    assert [notes[key] for key in ("format", "version", "layout", "model")] == [
        "vea-recording",
        "1",
        "bhnd",
        "mine",
    ]
    assert [notes[f"layers.{n}.mask"] for n in range(3)] == ["top_left", "unsupported", "none"]
    shown = lua(f"""local problems, flagged = vea.load_problems("{path}")
        print(#problems, problems[2].problem.scale, flagged[1].name, flagged[1].reason)""")
    assert shown.startswith("2\t0.05\tlayers.1\tscale must be finite")


def test_a_recording_gives_vea_the_problem_that_pytorch_solved(tmp_path):
    q, k, v = random_qkv((2, 4, 9, 16), (2, 2, 30, 16), dtype=torch.float64)
    mask = torch.arange(30) <= torch.arange(9)[:, None] + torch.tensor([21, 11])[:, None, None, None]
    with vea_torch.record(tmp_path / "in.safetensors"):
        want = scaled_dot_product_attention(q, k, v, mask, scale=1 / 3, enable_gqa=True)
        q.zero_()
    lua(f"""local problem = vea.load_problems("{tmp_path}/in.safetensors")[1].problem
        vea.save("{tmp_path}/out.safetensors", problem:exact())""")
    assert rel_l1(load_file(tmp_path / "out.safetensors")["out"], want) < 1e-12


def test_recording_nothing_is_an_error_that_keeps_the_old_file(tmp_path):
    path = tmp_path / "old.safetensors"
    path.touch()
    with pytest.raises(ValueError, match="nothing was recorded"), vea_torch.record(path):
        pass
    assert path.read_text() == ""


def test_masks_biases_and_a_head_size_of_vs_own_make_version_2(tmp_path):
    q, k, v = random_qkv((2, 4, 40, 16), dtype=torch.float64)
    left_padding = (torch.arange(40) >= torch.tensor([[0], [9]]))[:, None, None].expand(2, 4, 40, 40)
    bias = torch.randn(4, 40, 40).masked_fill(~WINDOW, torch.finfo().min).double()
    calls = [(v, left_padding), (v, left_padding[:, :1, :1].clone()), (v, bias), (v[..., :8], None)]
    with vea_torch.record(tmp_path / "in.safetensors") as recording:
        want = [scaled_dot_product_attention(q, k, values, mask) for values, mask in calls]
    assert (recording.metadata["version"], recording.metadata["requires"]) == ("2", "bias,mask,shared,v_dim")
    assert (
        recording.tensors["layers.0.mask"].shape == (2, 1, 1, 40) and "layers.1.mask" not in recording.tensors
    )
    lua(f"""local outs = {{}}
        for index, entry in ipairs((vea.load_problems("{tmp_path}/in.safetensors"))) do
            outs["out" .. index] = entry.problem:exact().out
        end
        vea.save("{tmp_path}/out.safetensors", outs)""")
    got = load_file(tmp_path / "out.safetensors")
    assert all(rel_l1(got[f"out{index}"], out) < 1e-12 for index, out in enumerate(want, 1))


class EagerAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


class Mixer(EagerAttention):
    pass


def test_a_recording_names_its_modules_and_warns_of_attention_that_it_could_not_see(x):
    encoder, model, shared = Encoder(EagerAttention()), Stack(Block(), Block()), Stack(*[Block()] * 2)
    with pytest.warns(match="Encoder:layers.0, Mixer:$"), vea_torch.record() as recording:
        nn.Linear(32, 1)(shared(model(Mixer()(encoder(x)))))
    notes = recording.metadata
    assert recording.modules == ["Stack:layers.0", "Stack:layers.1", "Stack:layers.0", "Stack:layers.0"]
    assert json.loads(notes["unseen"]) == recording.unseen == ["Encoder:layers.0", "Mixer:"]
    assert notes["layers.0.model_id"] == notes["layers.1.model_id"] != notes["layers.2.model_id"]
    assert (notes["layers.1.model"], notes.get("layers.2.call"), notes["layers.3.call"]) == (
        "Stack",
        None,
        "2",
    )


def generate(count, **settings):
    model = Block()
    with vea_torch.record(**settings) as recording:
        for step in range(count):
            model(torch.zeros(1, 1, step + 1, 32))
    return recording


def test_a_long_generation_keeps_the_steps_that_are_asked_for_and_by_default_grows_linearly():
    assert generate(9, steps=[0, 7]).calls == ["layers.0", "layers.0.step.7"]
    assert (len(generate(9, steps=3).calls), len(generate(70, steps="all").calls)) == (3, 70)
    with pytest.warns(match="powers of two"):
        long = generate(700)
    assert long.calls[63:] == [f"layers.0.step.{step}" for step in (63, 64, 128, 256, 512)]
    assert long.metadata["calls_left_out"] == str(700 - 68)
    for wrong in (0, "some", [-1]):
        with pytest.raises(ValueError, match="steps must be"):
            generate(1, steps=wrong)


def test_a_recording_stops_at_what_vea_can_open(tmp_path, monkeypatch):
    limits = (ROOT / "docs/files.md").read_text()
    assert all(
        f"{limit:,}" in limits
        for limit in (recordings.MOST_TENSORS, recordings.MOST_KEYS, recordings.MOST_HEADER_BYTES)
    )
    monkeypatch.setattr(recordings, "MOST_TENSORS", 31)
    with pytest.warns(match="only the first 10 calls"):
        recording = generate(20, path=tmp_path / "full.safetensors")
    assert len(load_file(tmp_path / "full.safetensors")) == 30
    with pytest.raises(ValueError, match="too large for vea to open"):
        recording.save(tmp_path / "notes.safetensors", {"notes": "x" * recordings.MOST_HEADER_BYTES})
