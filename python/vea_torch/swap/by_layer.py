"""A variant for each layer, from the dict that `swap` takes."""

from collections.abc import Mapping

from ..dispatch import auto
from ..interception.layers import Layer, LayerChoice, LayerName
from ..problem.types import Request


class ByLayer:
    def __init__(self, requests: Mapping[LayerName, Request]) -> None:
        if any(request.variant == auto.NAME for request in requests.values()):
            raise ValueError('"auto" chooses for all the layers, so a dict cannot hold it')
        self.requests, self.named = dict(requests), LayerChoice(requests.keys())
        self._chosen: dict[int, Request | None] = {}

    def request_for(self, layer: Layer) -> Request | None:
        if layer.number not in self._chosen:
            names = (
                [name for name in self.requests if layer.is_named(name)] if self.named.holds(layer) else []
            )
            if len(names) > 1:
                raise ValueError(f"the dict names {layer.full_path} twice, as {names[0]!r} and {names[1]!r}")
            self._chosen[layer.number] = self.requests[names[0]] if names else None
        return self._chosen[layer.number]
