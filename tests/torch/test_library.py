"""The package and libvea.so: their structs, their versions, and finding one from the other."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from vea_torch import abi, library


def test_structs_match_the_header(tmp_path):
    structs = {
        "tensor": abi.Tensor,
        "pattern": abi.Pattern,
        "problem": abi.Problem,
        "sizes": abi.Sizes,
        "inputs": abi.Inputs,
        "quantize_options": abi.QuantizeOptions,
        "variant_info": abi.VariantInfo,
        "buffer": abi.Buffer,
        "attention_call": abi.AttentionCall,
        "run_options": abi.RunOptions,
        "run_result": abi.RunResult,
        "bench_options": abi.BenchOptions,
        "timing": abi.Timing,
    }
    claims = [f"VEA_{name} == {value}" for name, value in vars(abi).items() if isinstance(value, int)]
    for name, struct in structs.items():
        claims.append(f"sizeof(vea_{name}) == {ctypes.sizeof(struct)}")
        claims += [f"offsetof(vea_{name}, {f}) == {getattr(struct, f).offset}" for f, _ in struct._fields_]
    source = tmp_path / "claims.c"
    source.write_text('#include "vea.h"\n' + "".join(f'_Static_assert({claim}, "");\n' for claim in claims))
    subprocess.run(["cc", "-fsyntax-only", "-I", ROOT / "core", source], check=True)


@pytest.mark.parametrize(("source", "shown"), [("int vea_version(void) { return 200; }", "0.2.0")])
def test_refuses_an_older_library(source, shown, tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "old.so"], input=source.encode(), check=True
    )
    monkeypatch.setenv("VEA_LIBRARY", str(tmp_path / "old.so"))
    with pytest.raises(OSError, match=f"old.so is from vea {shown}, and this vea_torch needs 0.3.0"):
        library.core.__wrapped__()


def test_the_wheel_alone_runs_the_program_and_holds_the_library(tmp_path):
    def run(*words, **settings):
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, **settings)

    pip = sys.executable, "-m", "pip", "--quiet"
    built = run(*pip, "wheel", "--no-deps", ROOT, env=os.environ | {"VEA_NO_BUILD": "1"})
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("vea-*-py3-none-manylinux*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "bare", check=True)
    run(*pip, "--python", "bare/bin/python3", "install", "--no-deps", wheel, check=True)

    alone = {"env": {"PATH": f"{tmp_path}/bare/bin:/usr/bin:/bin"}}
    experiments = run("vea", "-e", 'print(require("vea.base.paths").experiments())', **alone).stdout.strip()
    assert experiments.startswith(str(tmp_path / "bare"))
    assert (Path(experiments) / "data/alice.txt").exists()
    assert "needs PyTorch" in run("vea-record", "--help", **alone).stderr
    bundled = Path(experiments).parents[2] / "lib/libvea.so"
    assert (
        run("bare/bin/python3", "-c", f"import ctypes; ctypes.CDLL('{bundled}').vea_version()").returncode
        == 0
    )
    assert "libgomp.so" not in run("readelf", "-d", bundled).stdout  # it has a copy under a name of its own
