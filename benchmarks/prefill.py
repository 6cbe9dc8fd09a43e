"""Times vea beside PyTorch's back ends, and cuDNN FP8, FlashAttention-3 and SageAttention if installed.

    python3 benchmarks/prefill.py --json speed.json --chart speed.svg
    python3 benchmarks/prefill.py --workloads grid decode --contenders cudnn hopper hopper:kernel

The contenders run by turns in one process, as CUDA graphs, and each output is checked against FP64 after a
replay. A figure is the median of the rounds. The exit status is 1 if one of vea's contenders failed.
"""

import argparse
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import vea_torch
from harness import contenders, workloads
from harness.contenders import Contender
from harness.results import Figure, Results
from harness.workloads import Case, Workload
from peers import NotInstalledError
from timer import Timer, by_turns
from vea_torch._core import outputs

DRY_RUN_LENGTH = 256


def parse(known: dict[str, Contender]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        help="grid, models (these two by default), patterns, the start of a name, or a shape such as "
        "1,32/8,512x4096,128,causal",
    )
    add("--contenders", nargs="+", choices=known, metavar="NAME", help=f"of {', '.join(known)}")
    add("--variants", nargs="+", choices=vea_torch.variants(), help="these, whole and kernel, beside PyTorch")
    add("--seconds", type=float, default=0.1, help="to sample each figure for, in each round (%(default)s)")
    add("--rounds", type=int, default=3, help="(%(default)s)")
    add("--batch", type=int, default=4, help="of the grid, as are the next three (%(default)s)")
    add("--heads", type=int, default=32)
    add("--head-dim", type=int, default=128)
    add("--lengths", type=int, nargs="+", default=list(workloads.LENGTHS))
    add("--q-factor", type=float, default=1, help="multiplies Q: at 4 every head needs 16-bit Q and K")
    add("--json", type=Path, help="a file for the figures")
    add("--csv", type=Path, help="likewise")
    add("--chart", type=Path, help="an .svg or .png file of the grid")
    add("--show", type=Path, metavar="JSON", help="takes the figures from this file, and needs no GPU")
    add("--dry-run", action="store_true", help="runs small problems on the CPU, to try the script")
    args = parser.parse_args()
    if not min(args.seconds, args.rounds, args.batch, args.heads, args.head_dim, *args.lengths) > 0:
        parser.error("sizes, --seconds and --rounds must be positive")
    picture = "png" if args.chart and args.chart.suffix.lower() == ".png" else "svg"
    try:
        if args.show:
            outputs.declare_input(args.show)
        for flag, kind in (("json", "speed"), ("csv", "csv"), ("chart", picture)):
            if path := getattr(args, flag):
                outputs.declare_output(path, kind, f"--{flag}")
    except OSError as cause:
        parser.error(str(cause))
    grid = workloads.grid(args.batch, args.heads, args.head_dim, args.lengths)
    is_usual = grid == workloads.grid(4, 32, 128, list(workloads.LENGTHS))
    try:
        words = args.workloads or (["grid", "models"] if is_usual else ["grid"])
        args.workloads = workloads.choose(words, workloads.groups(grid))
    except ValueError as cause:
        parser.error(str(cause))
    of_variants = [name for variant in args.variants or () for name in (variant, f"{variant}:kernel")]
    names = args.contenders or (["cudnn", "flash"] if args.variants else contenders.DEFAULT)
    args.contenders = {name: known[name] for name in (*names, *of_variants)}
    return args


@contextmanager
def noting_failure(figure: Figure) -> Iterator[None]:
    """One contender's failure must not cost the others their figures."""
    try:
        yield
    except Exception as cause:
        figure.failure = f"{type(cause).__name__}: {cause}"


def prepare(case: Case, chosen: dict[str, Contender], absent: set[str]) -> list[tuple[Figure, Timer | None]]:
    prepared: list[tuple[Figure, Timer | None]] = []
    for name, contender in chosen.items():
        figure, timed = (
            Figure(case.work.name, case.work.shape, name, contender.label, contender.is_whole),
            None,
        )
        with noting_failure(figure):
            try:
                timed = contender.prepare(case)
            except NotInstalledError:
                absent.add(name)
                continue
            except NotImplementedError:
                if not contender.is_ours:
                    continue
                raise
            error = case.error(timed.output())
            if not error <= contender.bound:
                raise ArithmeticError(f"its output is wrong: rel-L1 {error:.3g}")
            figure.rel_l1 = error
        prepared.append((figure, timed))
    return prepared


def sample(figure: Figure, timer: Timer, seconds: float) -> float:
    if figure.failure is None:
        with noting_failure(figure):
            microseconds = timer.microseconds(seconds)
            figure.operations = getattr(timer, "operations", None)
            return microseconds
    return math.nan


def measure(work: Workload, args: argparse.Namespace, absent: set[str]) -> list[Figure]:
    device = torch.device("cpu" if args.dry_run else "cuda")
    case = Case(work.shrunk(DRY_RUN_LENGTH) if args.dry_run else work, device, args.q_factor)
    prepared = prepare(case, args.contenders, absent)
    measures = {x.contender: partial(sample, x, timer, args.seconds) for x, timer in prepared if timer}
    medians = by_turns(measures, args.rounds)
    times = {x.contender: medians[x.contender] for x, _ in prepared if x.failure is None}
    baseline = next((name for name in contenders.BASELINES if name in times), None)
    for figure, _ in prepared:
        figure.microseconds = times.get(figure.contender)
        if baseline and figure.microseconds:
            figure.baseline, figure.speed = baseline, times[baseline] / figure.microseconds
    return [figure for figure, _ in prepared]


def run(args: argparse.Namespace) -> Results:
    if not (args.dry_run or torch.cuda.is_available()):
        sys.exit("prefill.py needs a GPU, and a PyTorch built for CUDA")
    torch.manual_seed(0)
    machine = "A dry run on the CPU" if args.dry_run else torch.cuda.get_device_name()
    results = Results(f"{machine}, PyTorch {torch.__version__}; {args.rounds} rounds of {args.seconds} s")
    if args.q_factor != 1:
        results.method += f"; Q times {args.q_factor:g}"
    absent: set[str] = set()
    for work in args.workloads:
        whole = Figure(work.name, work.shape, "set-up", "set-up", is_whole=True)
        figures = [whole]
        with noting_failure(whole):
            figures = measure(work, args, absent)
            if not args.dry_run:
                torch.cuda.empty_cache()  # the core allocates beside PyTorch
        results.figures += figures
        shown = (f"{x.contender} {x.failure or format(x.microseconds, '.1f')}" for x in figures)
        print(f"{work.name}: {', '.join(shown)}", file=sys.stderr, flush=True)
        if args.json:
            results.save_json(args.json)  # so that a run which is cut short leaves its figures
    if absent:
        results.method += f". Not installed: {', '.join(sorted(absent))}"
    return results


def main() -> None:
    known = contenders.known()
    args = parse(known)
    try:
        with torch.no_grad():
            results = Results.load(args.show) if args.show else run(args)
        print(results.text(), flush=True)
        for path, save in (
            (args.json, results.save_json),
            (args.csv, results.save_csv),
            (args.chart, results.save_chart),
        ):
            if path:
                save(path)
    except (OSError, ValueError, subprocess.CalledProcessError) as cause:
        sys.exit(f"prefill.py: {cause}")
    peers = {name for name, contender in known.items() if not contender.is_ours}
    sys.exit(any(figure.failure and figure.contender not in peers for figure in results.figures))


if __name__ == "__main__":
    main()
