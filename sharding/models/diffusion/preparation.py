"""Sends the network's methods that prepare the conditioning to the workers, where they need to go.

Stock's `extra_conds` calls them once for each prompt, before the first step. Most use only the
small layers that this process can load. Those of MiniMax H3 and FLUX.3 run whole blocks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...errors import AbsentWeightError
from ...host.layers import HostLayers
from ...monkeypatch import StandIn
from ...weights.structure import other_methods

Send = Callable[[str, dict[str, Any]], Any]
"""Has the workers run the method of that name on those arguments."""


class Preparation:
    def __init__(self, network: torch.nn.Module, layers: HostLayers, remote: set[str]) -> None:
        """`remote` gathers the methods that have needed the workers."""
        self._network = network
        self._layers = layers
        self._remote = remote
        self._wrapped: list[str] = []

    @contextmanager
    def diverting(self, send: Send) -> Iterator[None]:
        self._wrap(send)
        try:
            yield
        finally:
            self._unwrap()

    def _call(self, send: Send, name: str, *args: Any, **kwargs: Any) -> Any:
        self._unwrap()  # what it calls in turn goes along with it
        try:
            method = getattr(self._network, name)
            if name not in self._remote:
                try:
                    with self._layers.without_leaving():
                        return method(*args, **kwargs)
                except AbsentWeightError:
                    self._remote.add(name)
            named = zip(inspect.signature(method).parameters, args, strict=False)
            return send(name, {**dict(named), **kwargs})
        finally:
            self._wrap(send)

    def _wrap(self, send: Send) -> None:
        attributes = vars(self._network)
        self._wrapped = [name for name in other_methods(self._network) if name not in attributes]
        attributes.update({n: StandIn(self._call, send, n) for n in self._wrapped})

    def _unwrap(self) -> None:
        while self._wrapped:
            del vars(self._network)[self._wrapped.pop()]
