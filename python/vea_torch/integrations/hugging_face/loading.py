"""Deciding, as a model is built, whether vea can be its attention.

Transformers accepts any registered name for any model, and has no hook for a check. So this wraps the method
that checks its own names, and reads the model's source, as Transformers does for set_attn_implementation.
"""

import functools
import inspect
import re
import sys
import warnings
from typing import Any

import transformers
from packaging.version import Version
from transformers.modeling_utils import PreTrainedModel

from ...errors import UnsupportedError
from . import keywords

OLDEST_TRANSFORMERS = "5.4"  # as in pyproject.toml
INSTALLED = transformers.__version__

implementations: set[str] = set()
"""The names under which vea is registered."""

_ATTENTION_CLASS = re.compile(r"^class \w*Attention\w*\((torch\.)?nn\.Module\):", re.MULTILINE)
_CHOICE_BY_NAME = re.compile(
    r'_attn_implementation (not )?in \("eager", "sdpa"\)|_CLASSES\[\S*_attn_implementation\]'
)


def _source(module_name: str) -> str:
    try:
        return inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):  # typed into a notebook. Whatever it does with its mask is right
        return ""


@functools.cache
def hands_on_use_cache(module_name: str) -> bool:
    """OLMo 3 and others never give it to their layers, which then pass their default of False."""
    return bool(re.search(r"layer\w*\([^()]*use_cache=use_cache", _source(module_name)))


@functools.cache
def _obstacle(module_name: str) -> str | None:
    """Why the models of this Python module cannot call vea's attention function."""
    module, source = sys.modules.get(module_name), _source(module_name)
    if _ATTENTION_CLASS.search(source) and "ALL_ATTENTION_FUNCTIONS" not in source:
        return "computes attention itself, and calls no attention function"
    if _CHOICE_BY_NAME.search(source):
        return "has code only for the implementations that come with Transformers"
    if eager := getattr(module, "eager_attention_forward", None):
        optional = [p.name for p in inspect.signature(eager).parameters.values() if p.default is not p.empty]
        if unknown := set(optional) - keywords.TAKEN - keywords.HARMLESS - {"attention_mask"}:
            return f"passes its attention {' and '.join(sorted(unknown))}, which vea does not take"
    return None


def _implementation_for(model: Any, name: str) -> str:
    if Version(INSTALLED).release < Version(OLDEST_TRANSFORMERS).release:
        raise UnsupportedError(
            f'attn_implementation="{name}" needs Transformers {OLDEST_TRANSFORMERS} or newer, '
            f"and this is {INSTALLED}"
        )
    obstacle = _obstacle(type(model).__module__)
    if obstacle is None:
        return name
    cause = f"{type(model).__name__} {obstacle}"
    if not model._supports_sdpa:
        raise UnsupportedError(
            f'{cause}, so it cannot use attn_implementation="{name}": load it with "eager"'
        )
    warnings.warn(
        f'{cause}, so it uses "sdpa" for "{name}". vea_torch.swap sends those calls to vea', stacklevel=2
    )
    return "sdpa"


def other_implementation(config: Any) -> str | None:
    """The attention that a config names, unless that is vea's."""
    name: str | None = config._attn_implementation
    return None if name in implementations else name


def check_models_at_load() -> None:
    own_check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(own_check)
    def check(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = own_check(model, *args, **kwargs)
        return _implementation_for(model, name) if name in implementations else name

    PreTrainedModel.get_correct_attn_implementation = check  # type: ignore[method-assign, assignment, unused-ignore]
