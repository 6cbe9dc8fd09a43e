"""python3 tests/fuzz/plan.py FLAG...: runs libFuzzer on vea_torch's reader of plans, for tests/fuzz/run."""

import random
import re
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import torch

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "torch"), str(TESTS.parent / "python")]
with atheris.instrument_imports(
    include=["vea_torch.swap.plans", "vea_torch.problem.quantizer", "vea_torch.interception.layers"]
):
    import vea_torch
    from blocks import Block, Stack

ODD_VALUES = rb"""null true false -1 0 2 32 0.5 1e300 1e-300 NaN -Infinity [] [[]] {} "" "\ud800" "\u0000"
    "\u001b" "\u009b" "row" "thread" "pytorch" "pipelined" "layers.1" "layers.0.step.1" "-" """.split()
ODD_VALUES += [b"9" * 400, b'"layers.%s"' % (b"9" * 5000)]
ODD_VALUES += [b'"%s"' % name.encode() for name in vea_torch.Quantizer._fields]

torch.manual_seed(0)
MODEL, X = Stack(Block(), Block(is_causal=True)), torch.randn(1, 1, 2, 32)


def follow(path):
    """Raises only if vea_torch broke a promise."""
    try:
        with torch.no_grad(), vea_torch.swap(plan=path):
            MODEL(X)
    except ValueError as refusal:
        message = str(refusal)
        assert message.startswith((f"cannot follow {path}: ", f"{path} is for another model: ")), message
        assert message.isprintable(), f"this could drive a terminal: {message!r}"


def exercise(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        follow(file.name)


def mutate(data, most, seed):
    """Mostly replaces a whole key or value, since changed bytes seldom leave it JSON."""
    choose = random.Random(seed)
    places = list(re.finditer(rb'"[^"]*"|[\w.+-]+', data)) + list(re.finditer(rb"\{[^{}]*\}", data))
    if not places or choose.random() < 0.3:
        return atheris.Mutate(data, most)
    place, new = choose.choice(places), choose.choice([choose.choice(ODD_VALUES), choose.choice(places)[0]])
    return (data[: place.start()] + new + data[place.end() :])[:most]


warnings.filterwarnings("ignore", "vea took no part")
atheris.Setup(sys.argv, exercise, custom_mutator=mutate)
atheris.Fuzz()
