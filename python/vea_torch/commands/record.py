"""Records Q, K and V from a model's scaled_dot_product_attention calls, for vea's --input.

vea-record -o FILE --model NAME --text TEXT    runs a Hugging Face model on a text
vea-record -o FILE --script YOURS.py [ARGS]    runs any script of yours, unchanged
"""

import argparse
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import vea_torch

from .._core import outputs
from ..record.recording import Recording
from . import language_model


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def step_choice(text: str) -> list[int] | str:
    return text if text == "all" else numbers(text)


def run_script(words: list[str]) -> None:
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).resolve().parent))
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--layers", type=numbers, help="such as 0,14,29 (all)")
    parser.add_argument(
        "--steps", type=step_choice, help="of a script: 0,1,500, or all (64, then powers of two)"
    )
    language_model.add_arguments(parser, tokens=512, dtype="auto")
    parser.add_argument(
        "--batch", type=language_model.positive, default=1, help="ever shorter parts of the text"
    )
    parser.add_argument("--pad", choices=("left", "right"), default="left", help="the side of their padding")
    parser.add_argument("--script", nargs=argparse.REMAINDER, help="a script and its arguments; give it last")
    args = parser.parse_args()
    if args.script is not None and not (args.script and Path(args.script[0]).is_file()):
        parser.error("--script needs a Python file")
    if args.script and args.batch > 1:
        parser.error("--batch is for --model: a script makes its own")
    try:
        for word in args.script or [args.text]:
            outputs.declare_input(word)
            outputs.declare_input(str(word).rpartition("=")[2])  # as in --data=FILE
        outputs.declare_output(args.output, "recording", "--output")
    except OSError as cause:
        parser.error(str(cause))
    return args


def prepare(args: argparse.Namespace) -> tuple[Callable[[], None], dict[str, str]]:
    """What to run under the recorder, and the notes that describe it."""
    if args.script:
        return lambda: run_script(args.script), {"script": Path(args.script[0]).name}
    model, tokens = language_model.load(args, with_head=False)
    notes = {"model": args.model, "text": args.text.name, "tokens": str(tokens.numel())}
    inputs = {"input_ids": tokens}
    if args.batch > 1:
        notes["batch"] = f"{args.batch}, padded on the {args.pad}"
        inputs = language_model.padded_batch(tokens, args.batch, args.pad)
    if model.config.is_encoder_decoder:  # the decoder reads the same text
        inputs.pop("position_ids", None)
        inputs |= {f"decoder_{name}": tensor for name, tensor in inputs.items()}

    def run() -> None:
        with torch.no_grad():
            model(**inputs)

    return run, notes


def describe(recording: Recording) -> None:
    for name, reason in recording.flagged.items():
        print(f"{name} is flagged as unsupported: {reason}", file=sys.stderr)
    for model_name in dict.fromkeys(name.partition(":")[0] for name in recording.modules if ":" in name):
        paths = [name.partition(":")[2] for name in recording.modules if name.startswith(f"{model_name}:")]
        print(f"{model_name}: {', '.join(paths if len(paths) < 4 else [paths[0], '...', paths[-1]])}")


def main() -> None:
    args = parse()
    path = args.output.absolute()
    run, notes = prepare(args)
    is_running = is_interrupted = False
    try:
        with vea_torch.record(path, layers=args.layers, steps=args.steps, metadata=notes) as recording:
            is_running = True
            run()
            is_running = False
    except KeyboardInterrupt:
        is_interrupted = True
    except (OSError, ValueError) as cause:
        if is_running:  # the script's own error, which needs its traceback
            raise
        raise SystemExit(f"vea-record: {cause}") from None
    if recording.calls:
        describe(recording)
        print(f"{args.output}: {len(recording.calls)} calls, {path.stat().st_size:,} bytes")
    if is_interrupted:
        print("vea-record: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
