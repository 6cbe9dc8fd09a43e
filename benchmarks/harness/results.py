"""The figures of a run: as tables, files and a chart."""

import csv
import io
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from vea_torch._core import outputs, paths

from .workloads import DENSE

FORMAT, VERSION = "vea-speed", 1
GRID = "grid-"

DRAW = """
local chart = require("vea.base.json").decode(io.read("*a"))
vea.chart(chart):save(os.getenv("VEA_CHART"))
"""


@dataclass
class Figure:
    workload: str
    shape: str
    contender: str
    label: str
    is_whole: bool
    microseconds: float | None = None
    speed: float | None = None  # over the baseline's
    baseline: str | None = None
    rel_l1: float | None = None
    operations: float | None = None  # on the scores that are seen
    failure: str | None = None


@dataclass
class Results:
    method: str
    figures: list[Figure] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or (stored.get("format"), stored.get("version")) != (FORMAT, VERSION):
            raise ValueError(f"{path} is not a {FORMAT} file of version {VERSION}")
        return cls(stored["method"], [Figure(**figure) for figure in stored["figures"]])

    def save_json(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"
        outputs.write(path, "speed", [text.encode()])

    def save_csv(self, path: Path) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, [column.name for column in fields(Figure)])
        writer.writeheader()
        writer.writerows(asdict(figure) for figure in self.figures)
        outputs.write(path, "csv", [text.getvalue().encode()])

    def _by_contender(self) -> dict[str, dict[str, Figure]]:
        table: dict[str, dict[str, Figure]] = {}
        for figure in self.figures:
            table.setdefault(figure.contender, {})[figure.workload] = figure
        return table

    def _workloads(self) -> list[str]:
        return list(dict.fromkeys(figure.workload for figure in self.figures))

    def _rows(self, cell: Callable[[Figure], str]) -> Iterator[list[str]]:
        columns = self._by_contender()
        yield ["", *columns]
        for name in self._workloads():
            found = (column.get(name) for column in columns.values())
            yield [name, *("" if x is None else "FAILED" if x.failure else cell(x) for x in found)]

    def _summary(self) -> Iterator[list[str]]:
        columns, grid = self._by_contender().values(), [x for x in self._workloads() if x.startswith(GRID)]
        speeds = [[(column[x].speed or 0) if x in column else 0 for x in grid] for column in columns]
        if grid:
            for name, summarize in (("geometric mean", statistics.geometric_mean), ("worst point", min)):
                yield [f"grid, {name}", *(f"{summarize(each):.2f}" if all(each) else "" for each in speeds)]
        errors = ([x.rel_l1 for x in column.values() if x.rel_l1 is not None] for column in columns)
        yield ["largest rel-L1", *(f"{max(each):.4f}" if each else "" for each in errors)]

    def _over_dense(self, figure: Figure) -> str:
        dense = self._by_contender()[figure.contender].get(DENSE.name)
        if not (dense and dense.microseconds and figure.microseconds and figure.shape == dense.shape):
            return ""
        share = (
            f" ({figure.operations / dense.operations:.3f})" if figure.operations and dense.operations else ""
        )
        return f"{figure.microseconds / dense.microseconds:.3f}{share}"

    def text(self) -> str:
        speeds = [*self._rows(lambda x: f"{x.speed:.2f}" if x.speed else ""), *self._summary()]
        parts = [
            self.method,
            "Speed over cuDNN bf16, or where that is blank over the first column that is not.\n"
            "NAME is the whole call from bf16, and NAME:kernel and FP8 peers start from quantized inputs.",
            _table(speeds),
            "Microseconds",
            _table(list(self._rows(lambda x: f"{x.microseconds:.1f}"))),
        ]
        if DENSE.name in self._workloads():
            rows = [row for row in self._rows(self._over_dense) if any(row[1:])]
            parts += [
                "Time over the dense problem's, with the share of its scores that are seen",
                _table(rows),
            ]
        parts += [f"{x.contender} failed on {x.workload}: {x.failure}" for x in self.figures if x.failure]
        return "\n\n".join(parts)

    def save_chart(self, path: Path) -> None:
        """The grid, with whole calls beside kernels. vea draws it."""
        panels = []
        for title, is_whole in (("Whole call, from bf16", True), ("Kernel, from quantized inputs", False)):
            series = []
            for name, column in self._by_contender().items():
                points = [x for x in column.values() if x.workload.startswith(GRID) and x.speed]
                if points and points[0].is_whole == is_whole and name not in NOT_DRAWN:
                    names = [x.workload.removeprefix(GRID) for x in points]
                    series.append({"name": points[0].label, "x": names, "y": [x.speed for x in points]})
            panels += [{"title": title, "x_label": "length (c: causal)", "series": series}] if series else []
        if not panels:
            raise ValueError("the chart needs figures of the grid")
        chart = {"panels": panels, "y_label": "speed over cuDNN bf16", "limit": 1, "width": 900}
        environment = os.environ | {"VEA_CHART": str(path)}
        subprocess.run(
            [paths.PROGRAM, "-e", DRAW], input=json.dumps(chart).encode(), env=environment, check=True
        )


NOT_DRAWN = ("cudnn", "pytorch", "auto", "hopper+br")  # their lines would lie on others


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            [
                row[0].ljust(widths[0]),
                *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)),
            ]
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
