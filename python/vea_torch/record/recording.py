"""Recording the tensors of a model's attention calls. docs/files.md has the format."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from .._core import outputs
from ..errors import UnsupportedError
from ..interception.handlers import Handler
from ..interception.intercept import Shared, intercept
from ..interception.layers import Layer, LayerChoice, LayerName, LayerTracker
from ..interception.model_id import model_id
from ..problem import causal_masks, masks
from ..problem.keywords import NO_KEYWORDS, Keywords
from ..problem.sdpa import Call, to_problem
from ..problem.types import Problem, scale_of
from .missed_modules import Unseen

FORMAT = {"format": "vea-recording", "version": "1", "layout": "bhnd"}
OWN_NOTES = (*FORMAT, "requires", "calls_left_out", "unseen", "interrupted")
EARLY_STEPS = 64
SHARED_FIELDS = ("mask", "bias", "block_mask")  # a model gives the same few to all its layers
MOST_TENSORS, MOST_KEYS, MOST_HEADER_BYTES = 65_000, 300_000, 16_000_000  # that vea opens
KEYS_OF_A_TENSOR, BYTES_OF_A_TENSOR = 4, 140
ROOM_FOR_NOTES = 0.02


def _copy(tensor: Tensor) -> Tensor:
    dense = torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor
    return dense.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _header_bytes(tensors: Iterable[str], metadata: Mapping[str, str]) -> int:
    return sum(len(name) + BYTES_OF_A_TENSOR for name in tensors) + len(json.dumps(metadata))


def _share_of_limits(tensors: int, notes: int, header_bytes: int) -> float:
    keys = KEYS_OF_A_TENSOR * tensors + notes
    return max(tensors / MOST_TENSORS, keys / MOST_KEYS, header_bytes / MOST_HEADER_BYTES)


def _checked_notes(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict of strings, not {type(metadata).__name__}")
    notes = dict(metadata or {})
    for key, value in notes.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata holds only strings, not {key!r:.40}: {value!r:.40}")
        if key in OWN_NOTES:
            raise ValueError(f"the recorder writes the metadata's {key!r} itself: choose another name")
        if re.search("[\0\ud800-\udfff]", key + value):
            raise ValueError(f"the metadata's {key!r:.40} has a NUL, or is not valid Unicode")
    _check_header({}, notes)
    return notes


def _check_header(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> None:
    if _share_of_limits(len(tensors), len(notes), _header_bytes(tensors, notes)) > 1:
        raise ValueError("with this metadata the file's header would be too large for vea to open")


def _contents(problem: Problem) -> tuple[dict[str, Tensor], dict[str, str], set[str]]:
    """A problem's tensors, its notes, and the features that version 1 lacks."""
    if problem.q.numel() == 0 or problem.k.numel() == 0:
        problem = problem._replace(pattern=problem.pattern._replace(mask=None, bias=None))
    with suppress(UnsupportedError):
        problem = causal_masks.without_mask(problem)
    q, k, v, pattern = problem
    if pattern.bias is not None:
        pattern = pattern._replace(bias=masks.with_infinities(pattern.bias))
    tensors = pattern.named_tensors()
    tensors |= {name: masks.unexpanded(tensors[name]) for name in ("mask", "bias") if name in tensors}
    pairs = {"window": pattern.window, "block_size": pattern.block_size}
    notes = {name: f"{pair[0]},{pair[1]}" for name, pair in pairs.items() if pair is not None}
    if pattern.softcap is not None:
        notes["softcap"] = repr(pattern.softcap)
    features = {"cu_seqlens" if name.startswith("cu_") else name for name in (*tensors, *notes)}
    if v.size(3) != q.size(3):
        features.add("v_dim")
    features -= {"kv_lens", "block_size"}
    return {"q": q, "k": k, "v": v} | tensors, {"mask": pattern.causal} | notes, features


class Recording:
    """Copies on the CPU of each call's tensors, and what a file's metadata says of them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = dict(FORMAT)
        self.calls: list[str] = []
        self.flagged: dict[str, str] = {}  # the calls that vea cannot express, each with its reason
        self.modules: list[str] = []  # CLASS:PATH of each layer that was kept
        self.unseen: list[str] = []  # likewise, for what may hold attention that calls no operator for it
        self.is_full = False
        self._features: set[str] = set()
        self._header_bytes = 0
        self._recent: dict[str, list[str]] = {field: [] for field in SHARED_FIELDS}
        self._described: set[int] = set()
        self._model_ids: dict[nn.Module, str] = {}

    def _origin(self, layer: Layer) -> dict[str, str]:
        notes = {"module": layer.path} if layer.path else {}
        if layer.number in self._described or not layer.modules:
            return notes
        model = layer.modules[0]
        if model not in self._model_ids:
            self._model_ids[model] = model_id(model)
        notes |= {"model": type(model).__name__, "model_id": self._model_ids[model]}
        return notes | ({"call": str(layer.call)} if layer.call > 1 else {})

    def _twin(self, field: str, tensor: Tensor) -> str | None:
        earlier = ((name, self.tensors[name]) for name in self._recent.get(field, ()))
        return next(
            (name for name, kept in earlier if kept.dtype == tensor.dtype and kept.equal(tensor)), None
        )

    def add(self, layer: Layer, call: Call, keywords: Keywords = NO_KEYWORDS) -> None:
        """Keeps the call, unless the file would then be too much for vea to open."""
        name = f"{layer.name}.step.{layer.step}" if layer.step else layer.name
        try:
            tensors, notes, features = _contents(to_problem(call, keywords)[0].on_one_device())
        except UnsupportedError as reason:
            tensors = {"q": call.query, "k": call.key, "v": call.value}
            tensors |= {"attn_mask": call.attn_mask} if type(call.attn_mask) is Tensor else {}
            notes, features = {"mask": "unsupported", "unsupported": str(reason)}, set()
        scale = repr(float(scale_of(call.scale, call.query.size(-1))))
        notes = self._origin(layer) | notes | {"scale": scale}
        copies = {field: _copy(tensor) for field, tensor in tensors.items()}
        for field in SHARED_FIELDS:
            if field in copies and (twin := self._twin(field, copies[field])):
                del copies[field]
                notes[f"{field}_from"] = twin
                features.add("shared")
        if self._keep(name, copies, notes, features) and layer.number not in self._described:
            self._described.add(layer.number)
            self.modules.append(layer.full_path)

    def _keep(self, name: str, copies: dict[str, Tensor], notes: dict[str, str], features: set[str]) -> bool:
        tensors = {f"{name}.{field}": tensor for field, tensor in copies.items()}
        metadata = {f"{name}.{key}": value for key, value in notes.items()}
        header_bytes = self._header_bytes + _header_bytes(tensors, metadata)
        counts = len(self.tensors) + len(tensors), len(self.metadata) + len(metadata), header_bytes
        if _share_of_limits(*counts) > 1 - ROOM_FOR_NOTES:
            self.is_full = True
            return False
        self._require(features)
        self.metadata |= metadata
        self.tensors |= tensors  # after what describes them, since Ctrl-C may come at any line
        self._header_bytes = header_bytes
        self.calls.append(name)
        if "unsupported" in notes:
            self.flagged[name] = notes["unsupported"]
        for field in self._recent.keys() & copies.keys():
            self._recent[field] = [f"{name}.{field}", *self._recent[field][:1]]
        return True

    def _require(self, features: set[str]) -> None:
        if features:
            self._features |= features
            self.metadata |= {"version": "2", "requires": ",".join(sorted(self._features))}

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Writes a safetensors file, whole or not at all. `metadata` adds notes of your own."""
        if not self.calls:
            raise ValueError(
                "nothing was recorded: no chosen layer called scaled_dot_product_attention. A Hugging Face "
                'model needs attn_implementation="sdpa"'
            )
        notes = _checked_notes(metadata) | self.metadata
        _check_header(self.tensors, notes)
        outputs.write(path, "recording", outputs.safetensors_pieces(self.tensors, notes))


Steps = int | Iterable[int] | str | None


def _step_choice(steps: Steps) -> Callable[[int], bool]:
    if steps is None:  # each step holds all earlier keys, so keeping every one would grow as the square
        return lambda step: step < EARLY_STEPS or step.bit_count() == 1
    if steps == "all":
        return lambda _: True
    chosen = (
        range(steps) if isinstance(steps, int) else steps if isinstance(steps, range | str) else set(steps)
    )
    if not chosen or not (isinstance(chosen, range) or all(isinstance(x, int) and x >= 0 for x in chosen)):
        raise ValueError(f'steps must be a positive count, numbers from 0, or "all", not {steps!r}')
    return lambda step: step in chosen


_eagerly = Shared(lambda: torch.compiler.set_stance("force_eager"))


class _Recorder:
    def __init__(self, layers: Iterable[LayerName] | None, steps: Steps) -> None:
        self.recording, self._tracker = Recording(), LayerTracker()
        self.unseen = Unseen(self._tracker)
        self._chosen = None if layers is None else LayerChoice(layers)
        self._keeps_step, self._has_default_steps = _step_choice(steps), steps is None
        self._calls = self._steps_left_out = 0

    def watch(self, call: Call, keywords: Keywords, site: str) -> None:
        layer = self._tracker.next_call(site)
        self.unseen.saw(layer)
        self._calls += 1
        if self._chosen is not None and not self._chosen.holds(layer):
            return
        if not self._keeps_step(layer.step):
            self._steps_left_out += 1
        elif not self.recording.is_full:
            self.recording.add(layer, call, keywords)

    def finish(self) -> Iterator[str]:
        """Notes what the recording lacks, and gives the warnings of it."""
        recording = self.recording
        if left_out := self._calls - len(recording.calls):
            recording.metadata["calls_left_out"] = str(left_out)
        recording.unseen = self.unseen.names()
        if recording.unseen:
            recording.metadata["unseen"] = json.dumps(recording.unseen)
        if recording.unseen and recording.calls:
            shown = ", ".join(recording.unseen[:3]) + (", ..." if len(recording.unseen) > 3 else "")
            yield f"vea: not recorded, since they never called scaled_dot_product_attention: {shown}"
        if self._chosen and self._chosen.unmatched:
            yield f"vea: no attention call came from the layers {self._chosen.unmatched}"
        if self._chosen and (ambiguity := self._chosen.ambiguity()):
            yield f"vea: in layers, {ambiguity}"
        if recording.is_full:
            yield f"vea: a file holds only the first {len(recording.calls)} calls. Choose layers or steps"
        elif self._steps_left_out and self._has_default_steps:
            yield f"vea: after step {EARLY_STEPS}, only powers of two were recorded. Choose others with steps"


@contextmanager
def record(
    path: str | os.PathLike[str] | None = None,
    *,
    layers: Iterable[LayerName] | None = None,
    steps: Steps = None,
    metadata: Mapping[str, str] | None = None,
) -> Iterator[Recording]:
    """Records the block's calls of scaled_dot_product_attention, and saves them to `path` if it is given.

    PyTorch still computes each call, and compiled models run eagerly. `layers` takes the names that `swap`
    does. A layer's calls are its steps, from 0: `steps` is a count of them, their numbers, or "all". By
    default it is the first 64, and then the powers of two. Ctrl-C saves what was recorded until then.
    """
    notes = _checked_notes(metadata)
    if path is not None:
        path = Path(path).absolute()  # the block may change the working folder
        outputs.check(path, "recording")
    elif notes:
        raise ValueError("metadata needs a path: without one, give it to the recording's save")
    recorder = _Recorder(layers, steps)
    recording = recorder.recording
    try:
        with _eagerly, recorder.unseen.watching(), intercept(Handler(recorder.watch)):
            yield recording
        doubts = list(recorder.finish())
        if path is not None:
            recording.save(path, notes)
    except (KeyboardInterrupt, SystemExit, GeneratorExit) as end:
        if isinstance(end, KeyboardInterrupt) or getattr(end, "code", None):
            recording.metadata["interrupted"] = "true"
        list(recorder.finish())
        if path is not None and recording.calls:
            recording.save(path, notes)
        raise
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
