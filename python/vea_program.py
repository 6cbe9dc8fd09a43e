"""The wheel's commands. They are outside vea_torch, since the vea program needs no PyTorch."""

import importlib
import importlib.util
import os
import signal
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> None:
    bundled = HERE / "vea_torch/prefix/bin/vea"
    program = bundled if bundled.exists() else HERE.parent / "vea"  # an editable install has the checkout's
    os.environ.setdefault("VEA_PYTHON", sys.executable)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the program would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def _with_pytorch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"vea-{command.replace('_', '-')} needs PyTorch: pip install torch transformers")
    importlib.import_module(f"vea_torch.commands.{command}").main()


def record() -> None:
    _with_pytorch("record")


def perplexity() -> None:
    _with_pytorch("perplexity")


def compare_caches() -> None:
    _with_pytorch("compare_caches")
