"""What each format of the KV cache does to a language model: KL, perplexity and the worst head, against bits.

Every token reads the keys and values before it as it would from a cache in that format.
"""

import argparse
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

import vea_torch

from .._core import outputs, program
from ..problem.types import Problem, Request, Result
from . import language_model
from .perplexity import logits_of, per_token

CACHES = ("kivi2", "kivi4", "kvquant", "turboquant", "q4_0", "q8_0", "fp8_cache", "vea_cache4", "vea_cache8")
UNROUNDED_BITS = 16  # what a cache spends on a K or V that the recipe leaves alone

CHART = """
local vea = require "vea"
local chart = vea.chart { panels = given.panels, x_label = "bits a value", log_y = true, width = 1100 }
if given.path then
    chart:save(given.path)
end
return tostring(chart)
"""


class Row(NamedTuple):
    name: str
    bits: float
    perplexity: float
    change: float
    error: float  # the standard error of the change
    divergence: float
    worst_head: float


def one_row(problem: Problem, row: int) -> Problem:
    """The step of decoding that gives this row of a causal pass."""
    q, k, v, pattern = problem
    end = k.size(2) - q.size(2) + row + 1
    dense = {
        name: x.expand(*x.shape[:-2], q.size(2), k.size(2))[..., row : row + 1, :end]
        for name, x in (("mask", pattern.mask), ("bias", pattern.bias))
        if x is not None
    }
    pattern = pattern._replace(causal="bottom_right", **dense)  # type: ignore[arg-type]
    return Problem(q[:, :, row : row + 1], k[:, :, :end], v[:, :, :end], pattern)


class Measured(vea_torch.Recipe):
    """A recipe that is read as a cache, and keeps the bits and the heads' errors of each call."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.call_bits: list[float] = []
        self.head_errors: list[torch.Tensor] = []

    def attend(self, problem: Problem, request: Request) -> Result:
        q, k, v, _ = problem
        if self.looks_ahead:  # otherwise one pass gives the same, much sooner
            attend = super().attend
            out = torch.cat([attend(one_row(problem, row), request)[0] for row in range(q.size(2))], 2)
        else:
            out = super().attend(problem, request)[0]
        truth = vea_torch.Recipe().attend(problem, request)[0]
        self.head_errors.append(
            ((out - truth).abs().sum((2, 3)) / truth.abs().sum((2, 3)).clamp(min=1e-300)).max()
        )
        sizes = {"k": k.size(3), "v": v.size(3)}
        bits = {x: self.bits(size)[x] if self.fields.get(x) else UNROUNDED_BITS for x, size in sizes.items()}
        self.call_bits.append(sum(bits[x] * size for x, size in sizes.items()) / sum(sizes.values()))
        return out, None


def recipe_of(text: str, index: int) -> Measured:
    if not text.lstrip().startswith("{"):
        return Measured(base=text, name=text)
    return Measured(**{"name": f"recipe-{index}"} | language_model.from_json(text, "--recipe"))


def measure(
    recipe: Measured, model: Any, tokens: torch.Tensor, unchanged: torch.Tensor, base_loss: torch.Tensor
) -> Row:
    with vea_torch.swap(recipe) as report:
        loss, divergence, _ = per_token(logits_of(model, tokens), unchanged, tokens)
    if report.to_pytorch or not report.to_vea:
        raise ValueError(f"{recipe.name} did not get all of the model's attention: {report}")
    added = loss - base_loss
    return Row(
        str(recipe.name),
        sum(recipe.call_bits) / len(recipe.call_bits),
        float(loss.mean().exp()),
        float(added.mean().expm1()),
        float(added.std()) / math.sqrt(len(added)),
        float(divergence.mean()),
        float(torch.stack(recipe.head_errors).max()),
    )


def chart(rows: list[Row], path: Path | None) -> str:
    """Ready recipes that differ only in their bits share a line."""
    lines: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.bits):
        lines.setdefault(re.sub(r"\d", "", row.name) if row.name in CACHES else row.name, []).append(row)
    panels = []
    for title, column in (
        ("KL", "divergence"),
        ("size of the perplexity's change", "change"),
        ("worst head", "worst_head"),
    ):
        series = []
        for line in lines.values():
            points = [(row.bits, abs(y)) for row in line if math.isfinite(y := getattr(row, column))]
            name = ", ".join(row.name for row in line)
            series.append({"name": name, "x": [x for x, _ in points], "y": [y for _, y in points]})
        panels.append({"title": title, "series": series})
    return str(program.evaluate(CHART, {"panels": panels} | ({"path": str(path)} if path else {})))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    language_model.add_arguments(parser, tokens=1025, dtype="float32")
    add = parser.add_argument
    add(
        "--recipe",
        action="append",
        help='a ready recipe, or fields such as {"k": "q4_0"}; may repeat (all caches)',
    )
    add("--plot", type=Path, help="also save the chart, as .svg or .png")
    args = parser.parse_args()
    try:
        recipes = [recipe_of(text, index) for index, text in enumerate(args.recipe or CACHES, 1)]
        if args.plot:
            if (kind := args.plot.suffix.lower()[1:]) not in ("svg", "png"):
                raise ValueError(f"--plot must end in .svg or .png, not {args.plot}")
            outputs.declare_input(args.text)
            outputs.declare_output(args.plot, kind, "--plot")
    except (OSError, TypeError, ValueError) as cause:
        parser.error(str(cause))
    model, tokens = language_model.load(args, with_head=True)

    unchanged, width = logits_of(model, tokens), max(12, *(len(str(recipe.name)) + 1 for recipe in recipes))
    base_loss, rows = per_token(unchanged, unchanged, tokens)[0], []
    print(f"{args.model}, {len(unchanged)} predicted tokens of {args.text.name}\n")
    titles = f"{'perplexity':>12}{'change':>9}{'std. error':>12}{'KL':>10}{'worst head':>12}"
    print(f"{'cache':<{width}}{'bits':>6}{titles}")
    print(f"{'unchanged':<{width}}{'':>6}{base_loss.mean().exp():>12.3f}", flush=True)
    for recipe in recipes:
        try:
            rows.append(row := measure(recipe, model, tokens, unchanged, base_loss))
        except ValueError as cause:
            raise SystemExit(f"vea-compare-caches: {cause}") from None
        figures = f"{row.perplexity:>12.3f}{row.change:>+9.2%}{row.error:>12.2%}{row.divergence:>10.2g}"
        print(f"{row.name:<{width}}{row.bits:>6.2f}{figures}{row.worst_head:>12.3f}", flush=True)
    print(f"\n{chart(rows, args.plot)}")
