"""Following a plan that `vea report --plan` wrote: a setting for each layer of one model."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, get_type_hints

import torch

from .._core import find_variant, lib, variants
from ..backends import launch
from ..interception.layers import Layer, Place, recorded_number, unwrapped_path
from ..interception.model_id import digest, is_same_model, model_id
from ..problem.quantizer import Quantizer
from ..problem.types import Pattern, Problem, Request

FORMAT, VERSIONS = "vea-plan", (1, 2)
MOST_BYTES = 16 << 20
PYTORCH = "pytorch"
PLAN_FIELDS = ("format", "version", "vea", "bound", "recording", "layers")
LAYER_FIELDS = (
    *("name", "module", "call"),
    *("model", "model_id", "heads", "kv_heads", "head_dim"),
    *("variant", "options", "rel_l1", "reason"),
)

# Version 1 leaves out the options that had the defaults of vea 0.2, so these must never change.
SAGE_DEFAULTS = {"v_range": 2.25, "q_clip": 1.0, "k_clip": 1.0, "smooth_k": True, "granularity": "warp"}
VERSION_1_DEFAULTS = {
    "reference": SAGE_DEFAULTS,
    "pipelined": SAGE_DEFAULTS,
    "hopper": SAGE_DEFAULTS | {"v_range": 448.0, "granularity": "thread"},
    "hopper_qk16": SAGE_DEFAULTS | {"v_range": 448.0, "granularity": "block", "one_pass": True},
}
SWITCHES_OFF = {name: False for name, kind in get_type_hints(Quantizer).items() if kind == bool | None}
del SWITCHES_OFF["guard"]  # a plan comes from one recording, and other inputs may need the guard

PlanLike = str | os.PathLike[str] | Mapping[str, Any]


class Setting(NamedTuple):
    """One layer's line of a plan."""

    name: str
    module: str | None
    model: str | None
    model_id: str | None
    call: int
    head_dim: int | None
    variant: str
    quantizer: Quantizer


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"it gives the field {name!r:.40} twice in one object")
        fields[name] = value
    return fields


def _check_fields(entry: Mapping[str, Any], known: tuple[str, ...], owner: str) -> None:
    for name in entry:
        if name not in known:
            raise ValueError(f"{owner} has the unknown field {name!r:.40}; the fields are {', '.join(known)}")


def _read(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"it has more than {MOST_BYTES >> 20} MiB")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)  # which takes a BOM, and UTF-16
    except (json.JSONDecodeError, UnicodeError, RecursionError) as cause:
        raise ValueError(f"it is not JSON ({cause})") from None


def _field(entry: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = entry.get(name, default)
    if value is not None and type(value) is not kind:
        raise ValueError(f"a layer's {name} must be of type {kind.__name__}, not {value!r:.40}")
    if isinstance(value, str) and not value.isprintable():
        raise ValueError(f"a layer's {name} must be printable, not {value!r:.40}")
    return value


@functools.lru_cache
def _try_out(variant: str, quantizer: Quantizer) -> None:
    """The core checks options as it runs, and a model should not fail halfway."""
    one = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    launch.run(Problem(one, one, one, Pattern()), Request(variant, quantizer))


def _has_guard(variant: str) -> bool:
    return variant != PYTORCH and find_variant(variant).takes(lib.VEA_FEATURE_GUARD)


def _setting(entry: Any, version: int) -> Setting:
    if not isinstance(entry, Mapping):
        raise ValueError("each of its layers must be an object")
    name, variant = _field(entry, "name", str) or "", _field(entry, "variant", str)
    module, options = _field(entry, "module", str), _field(entry, "options", dict) or {}
    _check_fields(entry, LAYER_FIELDS, module or name or "a layer")
    if module is None and recorded_number(name) is None:
        raise ValueError(f'a layer needs a module, or a name such as "layers.0", not {name!r:.40}')
    if variant != PYTORCH and variant not in variants():
        raise ValueError(f"{module or name} has the unknown variant {variant!r:.40}")
    for option, value in options.items():
        if option not in Quantizer._fields or not isinstance(value, float | int | str):
            raise ValueError(f"{module or name} has the unknown option {option!r:.40} = {value!r:.40}")
    if version == 1 and variant in VERSION_1_DEFAULTS:
        options = SWITCHES_OFF | VERSION_1_DEFAULTS[variant] | options
    quantizer = Quantizer(**options)
    if quantizer.guard is not None and not quantizer.guard and _has_guard(variant):
        raise ValueError(f"{module or name} turns the guard off, which a plan may not do")
    if variant != PYTORCH:
        try:
            _try_out(variant, quantizer)
        except (ValueError, NotImplementedError) as cause:
            raise ValueError(f"in {module or name}, {cause}") from None
    model, identity = _field(entry, "model", str), _field(entry, "model_id", str)
    call, head_dim = _field(entry, "call", int) or 1, _field(entry, "head_dim", int)
    return Setting(name, module, model, identity, call, head_dim, variant, quantizer)


def _check_each_layer_once(settings: list[Setting]) -> None:
    names: set[int | str] = set()
    by_module: dict[tuple[str | None, str, int], list[Setting]] = {}
    for setting in settings:
        number = recorded_number(setting.name)
        name = setting.name if number is None else number
        if setting.name and name in names:
            raise ValueError(f"it names the layer {setting.name} twice")
        names.add(name)
        if setting.module is not None:
            earlier = by_module.setdefault((setting.model, setting.module, setting.call), [])
            if any(_is_repeat(other, setting) for other in earlier):
                raise ValueError(f"it names the module {setting.module or setting.model} twice")
            earlier.append(setting)


def _is_repeat(one: Setting, other: Setting) -> bool:
    """Of one module path. Two copies of a model in one recording rightly give it equal lines."""
    is_copy = one.name != other.name and one == other._replace(name=one.name)
    return not is_copy and is_same_model(one.model_id or "", other.model_id or "")


def _settings(plan: Any) -> list[Setting]:
    if not isinstance(plan, Mapping) or plan.get("format") != FORMAT:
        raise ValueError(f'its format is not "{FORMAT}": write one with vea report FILE --plan PLAN')
    if type(plan.get("version")) is not int or plan["version"] not in VERSIONS:
        raise ValueError(f"it has version {plan.get('version')!r:.40}, and this vea_torch reads 1 and 2")
    _check_fields(plan, PLAN_FIELDS, "it")
    if not isinstance(plan.get("layers"), list) or not plan["layers"]:
        raise ValueError("it has no layers")
    settings = [_setting(entry, plan["version"]) for entry in plan["layers"]]
    _check_each_layer_once(settings)
    return settings


class Plan:
    def __init__(self, given: PlanLike) -> None:
        self._name = "the plan" if isinstance(given, Mapping) else os.fspath(given)
        try:
            self.settings = _settings(given if isinstance(given, Mapping) else _read(given))
        except (ValueError, OverflowError) as cause:
            raise ValueError(f"cannot follow {self._name}: {cause}") from None
        self._of_layers: dict[int, Setting | None] = {}
        self._of_models: dict[object, list[Setting]] = {}

    def digest(self) -> str:
        return digest(repr(self.settings))

    def _mismatch(self, how: str) -> ValueError:
        return ValueError(f"{self._name} is for another model: {how}")

    def _for_model(self, place: Place) -> list[Setting]:
        """The settings for the module that a place is seen from."""
        settings = [setting for setting in self.settings if setting.model == place.model]
        if not settings or place.holder is None:
            return settings
        if place.holder not in self._of_models:
            running = model_id(place.holder)
            settings = [setting for setting in settings if is_same_model(setting.model_id or "", running)]
            if not settings:
                raise self._mismatch(f"this {place.model} has other weights than the one that was recorded")
            paths = {unwrapped_path(path) for path, _ in place.holder.named_modules()}
            if missing := [s.module for s in settings if s.module is not None and s.module not in paths]:
                raise self._mismatch(f"this {place.model} has no module {missing[0]}")
            self._of_models[place.holder] = settings
        return self._of_models[place.holder]

    def _find(self, layer: Layer) -> Setting | None:
        by_class = [(setting, place.path) for place in layer.places for setting in self._for_model(place)]
        others = [(setting, layer.path) for setting in self.settings if setting.model is None]
        for setting, path in by_class + others:
            if setting.module is None and recorded_number(setting.name) == layer.number:
                return setting
            if setting.module == path and setting.call == layer.call:
                return setting
        return None

    def setting(self, layer: Layer, head_dim: int) -> Setting | None:
        """None for a layer that the plan does not name."""
        if layer.number not in self._of_layers:
            self._of_layers[layer.number] = self._find(layer)
        setting = self._of_layers[layer.number]
        if setting is not None and setting.head_dim not in (None, head_dim):
            raise self._mismatch(f"{layer.full_path} has head size {head_dim}, not {setting.head_dim}")
        return setting

    def check_use(self) -> None:
        if self._of_layers and not any(self._of_layers.values()):
            first = self.settings[0]
            wanted = f"{first.model or ''}:{first.module}".lstrip(":") if first.module else first.name
            raise self._mismatch(f"no attention call came from any of its layers, such as {wanted}")
