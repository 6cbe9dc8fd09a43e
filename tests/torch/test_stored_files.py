"""The plan that release 0.2 wrote. tests/stored_files has the other formats."""

import json
import runpy

import vea_torch
from support import ROOT, same_bits
from vea_torch import Quantizer

FOLDER = ROOT / "tests/stored_files/0.2"
NUMBERS_AND_NAMES = ("v_range", "q_clip", "k_clip", "granularity", "q_granularity")
ALL_OFF = {name: False for name in Quantizer._fields if name not in NUMBERS_AND_NAMES} | {"guard": True}
DEFAULTS_THEN = {
    "hopper": ALL_OFF | {"smooth_k": True, "v_range": 448, "granularity": "thread"},
    "hopper_qk16": ALL_OFF | {"smooth_k": True, "v_range": 448, "one_pass": True},
}


def test_a_plan_of_release_0_2_gives_each_layer_the_options_that_it_had_then_and_the_guard():
    model = runpy.run_path(str(FOLDER / "model.py"))["Model"]()
    with vea_torch.swap(plan=FOLDER / "plan.json") as report:
        got = model()
    entries = json.loads((FOLDER / "plan.json").read_text())["layers"]
    planned = [entry for entry in entries if entry["variant"] != "pytorch"]
    assert report.to_vea == len(planned)
    assert {entry["variant"] for entry in planned} == set(DEFAULTS_THEN)
    for entry in planned:
        quantizer = Quantizer(**DEFAULTS_THEN[entry["variant"]] | entry["options"])
        with vea_torch.swap(entry["variant"], quantizer=quantizer):
            want = model.get_submodule(entry["module"])()
        assert same_bits(got[int(entry["name"].removeprefix("layers."))], want)
