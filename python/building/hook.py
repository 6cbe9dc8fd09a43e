"""Builds vea, and puts what `vea install` gives into the wheel, as vea_torch/prefix."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CHECKOUT = Path(__file__).resolve().parents[2]


class Hook(BuildHookInterface):  # type: ignore[misc, type-arg, unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        prefix = Path(self._folder.name)
        if version == "editable":
            return
        if subprocess.run(["env", "-u", "DESTDIR", CHECKOUT / "vea", "install", prefix]).returncode:
            raise RuntimeError("vea did not build: its messages are above")

        # A wheel holds no links, so the library keeps only the name that vea_torch asks for.
        library = prefix / "lib/libvea.so"
        library.resolve().replace(library)
        (prefix / "lib/pkgconfig/vea.pc").unlink()
        build_data["force_include"][str(prefix)] = "vea_torch/prefix"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
