"""Running an unchanged model with vea's attention."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from .._core import find_variant
from .._pytorch import is_in_func_transform
from ..backends import external
from ..backends.external import VariantLike
from ..backends.recipe import Recipe
from ..dispatch import auto
from ..dispatch.counts import SwapReport
from ..dispatch.functional import attend, attend_if_faster, to_request
from ..interception import compiled
from ..interception.handlers import Handler
from ..interception.intercept import intercept
from ..interception.layers import Layer, LayerChoice, LayerName, LayerTracker
from ..problem.keywords import Keywords
from ..problem.quantizer import DEFAULTS, Quantizer, to_options
from ..problem.sdpa import Call
from ..problem.types import Backend, Request
from .by_layer import ByLayer
from .plans import PYTORCH, Plan, PlanLike

SKIPPED = "the layer is named in skip"
PLANNED = "the plan leaves the layer to PyTorch"
UNPLANNED = "the plan does not name the layer"
UNNAMED = "the dict does not name the layer"
TRANSFORMED = "the call is inside a transform of torch.func"
OTHER_THREADS = ". A thread that was running before the block needs a swap of its own"


def _needs_model(request: Request) -> bool:
    return isinstance(request.variant, Recipe) and request.variant.needs_model


def _fitted(request: Request, layer: Layer) -> Request:
    if isinstance(request.variant, Recipe) and layer.modules:
        return request._replace(variant=request.variant.for_module(layer.modules[-1]))
    return request


class Swap:
    """Decides where each of a model's calls goes, and counts them."""

    def __init__(
        self,
        request: Request,
        skip: Iterable[LayerName],
        plan: PlanLike | None,
        by_layer: ByLayer | None = None,
    ) -> None:
        self.report, self.skipped = SwapReport(), LayerChoice(skip)
        self.plan, self._by_layer = None if plan is None else Plan(plan), by_layer
        self._is_auto = request.variant == auto.NAME
        if self.plan and (
            by_layer or request.quantizer != DEFAULTS or not (self._is_auto or request.variant is None)
        ):
            raise ValueError(
                'a plan chooses each variant and quantizer: give it alone, or with variant="auto"'
            )
        self._request = auto.for_speed(request) if self._is_auto else request
        self._is_unnamed = request.variant is None and self.plan is None and by_layer is None
        self._requests = list(by_layer.requests.values()) if by_layer else [self._request]
        for each in self._requests:
            if isinstance(each.variant, Backend):
                external.check_request(each)
            else:
                to_options(each.quantizer, find_variant(each.variant))  # so a typo fails here
        tracks = self.skipped.names or self.plan or by_layer or _needs_model(request)
        self._tracker = LayerTracker() if tracks else None

    def settings(self) -> str:
        def label(value: object) -> object:
            return id(value) if isinstance(value, torch.nn.Module | Backend) else value

        names = [
            [*map(label, names)]
            for names in (self.skipped.names, self._by_layer.requests if self._by_layer else ())
        ]
        requests = [(label(request.variant), request[1:]) for request in self._requests]
        return repr((requests, self._is_auto, names, self.plan and self.plan.digest()))

    def _request_for(self, call: Call, site: str) -> Request | str:
        """Or why the call's layer is PyTorch's."""
        if self._tracker is None:
            return self._request
        layer = self._tracker.next_call(site)
        setting = self.plan.setting(layer, call.query.size(-1)) if self.plan else None
        if self.skipped.holds(layer):
            return SKIPPED
        if self.plan is None:
            request = self._by_layer.request_for(layer) if self._by_layer else self._request
            return UNNAMED if request is None else _fitted(request, layer)
        if setting is None or setting.variant == PYTORCH:
            return UNPLANNED if setting is None else PLANNED
        return self._request._replace(variant=setting.variant, quantizer=setting.quantizer)

    def _must_gain(self, query: Tensor) -> bool:
        """With no variant named, a model on a GPU wants speed, and one on the CPU is run to see the error."""
        return self._is_auto or (self._is_unnamed and query.is_cuda)

    def _result(self, call: Call, keywords: Keywords, site: str) -> Tensor | str:
        request = self._request_for(call, site)
        if isinstance(request, str):
            return request
        if is_in_func_transform():
            return TRANSFORMED
        if self._must_gain(call.query):
            return attend_if_faster(call, keywords, request)
        if request.variant is None and (reason := auto.missing_default(call.query)):
            return reason
        try:
            return attend(call, keywords, request)[0]
        except NotImplementedError as refusal:
            return str(refusal)

    def attend(self, call: Call, keywords: Keywords, site: str) -> Tensor | None:
        result = self._result(call, keywords, site)
        if isinstance(result, str):
            self.report.reasons[result] += 1
            return None
        self.report.to_vea += 1
        return result

    def _leaves(self, query: Tensor, key: Tensor) -> bool:
        if reason := auto.quick_reason(query, key) if self._must_gain(query) else None:
            self.report.reasons[reason] += 1
        return reason is not None

    def handler(self) -> Handler:
        return Handler(self.attend, self.settings(), None if self._tracker else self._leaves)

    def doubts(self) -> Iterator[str]:
        """What the user may not have meant."""
        choices = {"skip": self.skipped} | ({"the dict": self._by_layer.named} if self._by_layer else {})
        for place, choice in choices.items():
            if choice.unmatched:
                yield f"vea: no attention call came from {choice.unmatched}, named in {place}"
            if ambiguity := choice.ambiguity():
                yield f"vea: in {place}, {ambiguity}"
        is_meant = [
            reason in (SKIPPED, PLANNED) or reason.startswith("auto:") for reason in self.report.reasons
        ]
        if not self.report.to_vea and not (is_meant and all(is_meant)):
            yield f"vea took no part: {self.report}{'' if is_meant else OTHER_THREADS}"


@contextmanager
def swap(
    variant: VariantLike | Mapping[LayerName, VariantLike] = None,
    *,
    skip: Iterable[LayerName] = (),
    quantizer: Quantizer = DEFAULTS,
    plan: PlanLike | None = None,
    splits: int | str | None = None,
) -> Iterator[SwapReport]:
    """Sends the block's calls of scaled_dot_product_attention to vea, and counts them.

    That includes the threads that the block starts, and the tasks that it gives to a ThreadPoolExecutor.
    With no variant named, calls on a GPU stay with PyTorch where that is faster, as under "auto".
    PyTorch also keeps the calls that vea cannot take, and the layers in `skip`: each a module, a module's
    path, or a layer's number or name in a recording. `plan` is a file from `vea report --plan`.
    `variant` may be a dict from such layers to variants, and PyTorch then keeps the others.
    """
    by_layer = None
    if isinstance(variant, Mapping):
        by_layer = ByLayer({name: to_request(each, quantizer, splits) for name, each in variant.items()})
        variant = None
    state = Swap(to_request(variant, quantizer, splits), skip, plan, by_layer)
    compiled.teach_dynamo()
    with intercept(state.handler()):
        yield state.report
    if state.plan:
        state.plan.check_use()
    for doubt in state.doubts():
        warnings.warn(doubt, stacklevel=3)
