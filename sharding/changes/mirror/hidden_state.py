"""Watches objects whose state is in no attribute: generators, arrays and iterators."""

from __future__ import annotations

import array
import io
import itertools
import operator
import pickle
import random
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from .. import serialize
from .watch import SMALL_BYTES, NotMirrored, Watch, checksum

Getter = Callable[[Any], Any]
Setter = Callable[[Any, Any], object]


def _advancing(position: Getter) -> tuple[Getter, Setter]:
    """An iterator cannot be set, but its copy can only have gone ahead. So it is advanced."""

    def advance(iterator: Iterator[Any], wanted: Any) -> None:
        while position(iterator) != wanted and next(iterator, iterator) is not iterator:
            pass

    return position, advance


_STATES: dict[Any, tuple[Getter, Setter]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (
        lambda obj: obj.get_state().numpy().tobytes(),
        lambda obj, state: obj.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
    numpy.random.RandomState: (
        lambda obj: obj.get_state(legacy=False),
        lambda obj, state: obj.set_state(state),
    ),
    numpy.random.Generator: (
        lambda obj: obj.bit_generator.__getstate__(),
        lambda obj, state: obj.bit_generator.__setstate__(state),
    ),
    (numpy.random.BitGenerator, io.BytesIO, io.StringIO): (
        lambda obj: obj.__getstate__(),
        lambda obj, state: obj.__setstate__(state),
    ),
    (bytearray, array.array): (
        lambda obj: obj,
        lambda obj, state: operator.setitem(obj, slice(None), state),
    ),
    itertools.count: _advancing(repr),
    (type(iter([])), type(iter(())), type(iter(range(0)))): _advancing(operator.length_hint),
}


class _ByGetter(Watch):
    """Sends all of an object's state, and sets it in place, so that all of its holders see it."""

    def __init__(self, obj: Any, getter: Getter, setter: Setter) -> None:
        self._getter = getter
        self._setter = setter
        super().__init__(obj)

    def reset(self) -> None:
        self._seen = pickle.dumps(self._getter(self.obj))

    def change(self) -> bytes | None:
        now = pickle.dumps(self._getter(self.obj))
        return None if now == self._seen else now

    def apply(self, change: bytes) -> None:
        self._setter(self.obj, pickle.loads(change))

    def parts(self) -> Iterable[Any]:
        return [self.obj.bit_generator] if isinstance(self.obj, numpy.random.Generator) else ()


class _Array(Watch):
    def reset(self) -> None:
        self._type = (self.obj.shape, self.obj.dtype)
        self._seen = self._fingerprint()
        self._alive = list(self.parts())  # the fingerprint has only their addresses
        self.ram_bytes = self.obj.nbytes if self.obj.nbytes > SMALL_BYTES else 0

    def change(self) -> Any:
        if self._type != (self.obj.shape, self.obj.dtype):
            raise NotMirrored("the shape of a numpy array")
        return None if self._fingerprint() == self._seen else self.obj.copy("K")

    def apply(self, change: Any) -> None:
        is_writeable = self.obj.flags.writeable  # a read-only view changes with its base
        self.obj.flags.writeable = True
        self.obj[...] = change
        self.obj.flags.writeable = is_writeable

    def parts(self) -> Iterable[Any]:
        return self.obj.flat if self.obj.dtype == object else ()

    def _fingerprint(self) -> Hashable:
        is_large = is_large_array(self.obj)
        return checksum(bytes_of(self.obj)) if is_large else self.obj.tobytes()


class _OtherIterator(Watch):
    """Any other of Python's own iterators. Its pickle shows that it has moved, but not how far."""

    def reset(self) -> None:
        self._seen = _position(self.obj)

    def change(self) -> None:
        if _position(self.obj) != self._seen:
            raise NotMirrored(f"an iterator ({type(self.obj).__name__})")


def hidden_state_watch(obj: Any) -> Watch | None:
    if isinstance(obj, numpy.ndarray):
        return _Array(obj)
    for kinds, (getter, setter) in _STATES.items():
        if isinstance(obj, kinds):
            return _ByGetter(obj, getter, setter)
    return _OtherIterator(obj) if _is_builtin_iterator(obj) else None


def is_large_array(obj: Any) -> bool:
    return type(obj) is numpy.ndarray and obj.nbytes > SMALL_BYTES and not obj.dtype.hasobject


def bytes_of(values: Any) -> Tensor:
    """A view of an array's bytes, in Fortran's order if they lie so. It must not be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values.ravel("A").view(numpy.uint8))


def array_from(data: Tensor, dtype: Any, shape: tuple[int, ...], is_fortran: bool) -> Any:
    return data.numpy().view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _is_builtin_iterator(obj: Any) -> bool:
    return isinstance(obj, Iterator) and type(obj).__module__ in ("builtins", "itertools")


def _position(value: Any) -> Any:
    if _is_builtin_iterator(value):
        return _position(value.__reduce__()[1:])
    if isinstance(value, tuple):
        return tuple(map(_position, value))
    if isinstance(value, list):
        return len(value)
    return value if isinstance(value, serialize.VALUES) else None
