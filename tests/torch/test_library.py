"""The package and libvea.so: their structs, their versions, and finding one from the other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import vea_torch
from support import ROOT
from vea_torch._core import ffi, lib, library
from vea_torch.dispatch.costs import FP32_CHANNELS, FP32_ROWS
from vea_torch.problem.types import CAUSAL


def test_what_python_restates_is_as_in_the_header():
    codes = lib.VEA_NOT_CAUSAL, lib.VEA_TOP_LEFT, lib.VEA_BOTTOM_RIGHT
    assert [CAUSAL[code] for code in codes] == ["none", "top_left", "bottom_right"]
    limits = f"VEA_FEW_CHANNELS = {FP32_CHANNELS},", f"VEA_FEW_ROWS = {FP32_ROWS} "
    assert all(each in (ROOT / "kernels/guard.h").read_text() for each in limits)
    assert set(vea_torch.Quantizer._fields) <= set(dir(ffi.new("vea_quantize_options *")))


def test_an_import_loads_neither_the_library_nor_its_header():
    probe = "import sys, vea_torch; print('pycparser' in sys.modules); vea_torch.variants()"
    environment = os.environ | {"VEA_LIBRARY": "/no/such.so"}
    result = subprocess.run([sys.executable, "-c", probe], env=environment, capture_output=True, text=True)
    assert result.stdout == "False\n" and "/no/such.so" in result.stderr and "./vea info" in result.stderr


@pytest.mark.parametrize(("source", "shown"), [("int vea_version(void) { return 200; }", "0.2.0")])
def test_refuses_an_older_library(source, shown, tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "old.so"], input=source.encode(), check=True
    )
    monkeypatch.setenv("VEA_LIBRARY", str(tmp_path / "old.so"))
    with pytest.raises(OSError, match=f"old.so is from vea {shown}, and this vea_torch needs 0.3.0"):
        library.load()


def test_the_wheel_alone_runs_the_program_and_holds_the_library(tmp_path):
    def run(*words, **settings):
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, **settings)

    pip = sys.executable, "-m", "pip", "--quiet"
    built = run(*pip, "wheel", "--no-deps", ROOT, env=os.environ | {"VEA_NO_BUILD": "1", "PIP_RETRIES": "1"})
    if "NewConnectionError" in built.stderr:
        pytest.skip("needs a package index")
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
