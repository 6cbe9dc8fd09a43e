"""Times `problem:exact()` on the GPU beside PyTorch's float64 attention of the same tensors."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from timer import on_the_clock
from torch.nn.functional import scaled_dot_product_attention

ROUNDS = 5
HERE = Path(__file__).resolve().parent
TIME_EXACT = """
local problem, out = vea.problem((vea.load("in.safetensors"))):to("cuda")
local times = dofile(os.getenv("TIMER"))(function() out = problem:exact().out end, %d)
vea.save("out.safetensors", { out = out })
print(times.wall)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--vea", default=str(HERE.parent / "vea"), help="the program")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("exact.py needs a GPU, and a PyTorch built for CUDA")

    torch.manual_seed(0)
    floats = {name: torch.randn(1, args.heads, args.length, 128) for name in "qkv"}
    with tempfile.TemporaryDirectory() as folder:
        save_file(floats, f"{folder}/in.safetensors")
        environment = os.environ | {"TIMER": str(HERE / "timer.lua")}
        seconds = float(
            subprocess.check_output([args.vea, "-e", TIME_EXACT % ROUNDS], cwd=folder, env=environment)
        )
        out = load_file(f"{folder}/out.safetensors")["out"].cuda()

    q, k, v = (tensor.cuda().double() for tensor in floats.values())
    attend = partial(scaled_dot_product_attention, q, k, v)
    truth, theirs = attend(), 1e-6 * min(on_the_clock(attend) for _ in range(ROUNDS))
    difference = float((out - truth).abs().max())
    if not difference <= 1e-12:
        sys.exit(f"exact differs from PyTorch by {difference:.3g}")
    print(
        f"{torch.cuda.get_device_name()}: exact {1e3 * seconds:.1f} ms, PyTorch {1e3 * theirs:.1f} ms, "
        f"ratio {seconds / theirs:.2f}; largest difference {difference:.1e}"
    )


if __name__ == "__main__":
    main()
