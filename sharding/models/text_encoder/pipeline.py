"""Pipeline parallelism with no copy of the model's forward.

Note [Pipeline replay]: every worker runs the whole forward, but computes only the blocks that it
holds. For another's block it waits for the result's metadata, which has each tensor's shape and
dtype, and goes on with a `Held` in place of each tensor. The holder goes on with a `Held` too. So
all workers reach the first real use of a tensor at the same line, and only there is it broadcast. A
hidden state thus crosses a link where the holder changes, and a key cache, which only its own block
reads, never does. A holder sends the metadata of all its blocks together, before it next waits.

A key cache may also be an object that blocks write to, as Gemma 4's is. Each worker keeps its own
such *state*, and takes the numbers that a block has set in it. Its tensors are right only on the
worker whose block had it last, and are broadcast before another worker's block gets it.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES, tree_map

from ...parallel import descriptions
from ...parallel.group import Group
from ...protocol.cancel import Cancelled
from ...protocol.in_step import StoppedInStep

_WORD_BYTES = 8
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__")),
}


@dataclass(frozen=True)
class _TensorMetadata:
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_in_ram: bool


@dataclass(frozen=True)
class _StateIndex:
    """Stands for one of a block's states, where the block returns that."""

    index: int


class Held(Tensor):
    """A result that only the worker that computed it has, until something else needs it."""

    pipeline: Pipeline
    holder: int | None
    """None once all workers have it."""
    value: Tensor | None

    @staticmethod
    def __new__(
        cls: type[Held], pipeline: Pipeline, holder: int, like: Any, device: torch.device
    ) -> Held:
        """`like` is the tensor on its holder, and its metadata elsewhere."""
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        self.pipeline = pipeline
        self.holder = holder
        self.value = like if isinstance(like, Tensor) else None
        return self

    def shared(self) -> Tensor:
        """All workers must call this together."""
        if self.holder is not None:
            self.value = self.pipeline.broadcast(self, self.holder)
            self.holder = None
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = shared((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = shared((args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Held({tuple(self.shape)}, {self.dtype}, holder={self.holder})"


def shared(value: Any) -> Any:
    """`value` with plain tensors. All workers must call this together."""
    return _mapped(lambda leaf: leaf.shared() if isinstance(leaf, Held) else leaf, value)


class Pipeline:
    """One worker's side of one forward. See Note [Pipeline replay]."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unsent: list[Any] = []
        self._received: deque[Any] = deque()
        self._last_users: dict[int, tuple[object, int]] = {}
        """By its id, each state and the worker whose block had it last."""
        self.is_in_block = False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._send_metadata()  # after a cancel or an error, the others have yet to come so far

    def run_on(self, holder: int, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """All workers call this. Only `holder` calls `block`."""
        group = self._group
        if group.size == 1:
            return self._compute(block, args, kwargs)

        states: list[Any] = []

        def bring(value: Any) -> Any:
            if isinstance(value, Held):
                return value.value if value.holder == holder else value.shared()
            if _is_state(value):
                self._hand_over(value, holder)
                states.append(value)
            return value

        args, kwargs = _mapped(bring, (args, kwargs))
        if holder != group.rank:
            return self._after_others_block(holder, states)
        try:
            result = self._compute(block, args, kwargs)
        except Exception as error:
            self._unsent.append(None)  # the others stop where they wait for this result
            raise StoppedInStep from error
        return self._after_own_block(result, states)

    def broadcast(self, held: Held, holder: int) -> Tensor:
        self._send_metadata()
        group = self._group
        if held.value is not None:
            group.broadcast(held.value.to(group.device), holder).wait()
            return held.value
        value = torch.empty(held.shape, dtype=held.dtype, device=group.device)
        group.broadcast(value, holder).wait()
        return value.to(held.device)

    def _after_own_block(self, result: Any, states: list[Any]) -> Any:
        """Queues the result's metadata for the others, and returns it with `Held` tensors."""
        given = {id(state): _StateIndex(index) for index, state in enumerate(states)}

        def describe(value: Any) -> Any:
            if isinstance(value, Tensor):
                return _TensorMetadata(tuple(value.shape), value.dtype, is_in_ram=value.is_cpu)
            return given.get(id(value), value)

        def held(value: Any) -> Any:
            is_tensor = isinstance(value, Tensor)
            return Held(self, self._group.rank, value, value.device) if is_tensor else value

        numbers = [_fields(state, (int, float)) for state in states]
        self._unsent.append((_mapped(describe, result), numbers))
        return _mapped(held, result)

    def _after_others_block(self, holder: int, states: list[Any]) -> Any:
        """Waits for the result's metadata, and returns it with `Held` tensors."""

        def stand_in(value: Any) -> Any:
            if isinstance(value, _TensorMetadata):
                device = torch.device("cpu") if value.is_in_ram else self._group.device
                return Held(self, holder, value, device)
            return states[value.index] if isinstance(value, _StateIndex) else value

        if not self._received:
            self._send_metadata()
            self._received.extend(descriptions.loads(self._bytes_from(holder)))
        if (received := self._received.popleft()) is None:
            raise Cancelled
        metadata, numbers = received
        for state, fields in zip(states, numbers, strict=True):
            vars(state).update(fields)
        return _mapped(stand_in, metadata)

    def _hand_over(self, state: object, holder: int) -> None:
        """Brings a state's tensors up to date, if another worker's block had it last."""
        _, last = self._last_users.get(id(state), (state, holder))
        self._last_users[id(state)] = (state, holder)
        if last == holder:
            return
        fields = shared(self.run_on(last, lambda: _fields(state, (Tensor, list, tuple, dict))))
        for name, value in fields.items():
            own = vars(state).get(name)
            if not _are_alike(own, value):
                vars(state)[name] = value
            elif own is not value:
                own.copy_(value)  # other states may share it

    def _compute(self, block: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.is_in_block = True
        try:
            return block(*args, **kwargs)
        finally:
            self.is_in_block = False

    def _send_metadata(self) -> None:
        if self._unsent:
            self._bytes_from(self._group.rank, descriptions.dumps(self._unsent))
            self._unsent = []

    def _bytes_from(self, sender: int, data: bytes = b"") -> bytes:
        """They travel as a group's numbers, for which no worker waits on its device."""
        size = self._group.numbers([len(data)])[sender][0]
        words = array("q", data.ljust(size + -size % _WORD_BYTES))
        return array("q", self._group.numbers(words.tolist())[sender]).tobytes()[:size]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map`, with a short way for plain containers. It runs for each block of each generated
    token, while the other workers wait."""
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, inner) for inner in value])
    if type(value) is dict:
        return {key: _mapped(function, inner) for key, inner in value.items()}
    if isinstance(value, tuple) or type(value) in SUPPORTED_NODES:
        return tree_map(function, value)
    return function(value)


def _is_state(value: Any) -> bool:
    """A dataclass counts before it holds a tensor, so that all workers agree."""
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__dict__"):
        return False
    return is_dataclass(value) or bool(_fields(value, (Tensor,)))


def _are_alike(one: Any, other: Any) -> TypeGuard[Tensor]:
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return are_tensors and (one.shape, one.dtype) == (other.shape, other.dtype)


def _fields(state: object, kinds: tuple[type, ...]) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if isinstance(value, kinds)}
