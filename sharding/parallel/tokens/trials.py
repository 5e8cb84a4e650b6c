"""Finds out by trial whether an operation treats each token by itself, as a fused kernel may.

A guess says which of the operation's tensors follow the tokens, and along which dimension. It is
tried on a few dozen made-up tokens, so a trial needs no gather, little memory and none of the
call's data, and it draws on no generator. A guess holds if a token's result
- stays the same, bit for bit, when other tokens change, and
- stays the same, but for rounding, in another place of a shorter sequence.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .tensor import (
    Order,
    SplitTensor,
    in_order,
    is_split,
    of_one_call,
    order_of,
    own_part,
    resized,
    tensors_in,
    whole,
)

T = TypeVar("T")
Guess = tuple[int | None, ...]
"""For each of an operation's tensors, the dimension that follows the tokens."""

_MOST_GUESSES = 16
_LOUDER = 8.0
_FEW_TOKENS = 13
_NOISE = torch.randn(4093, generator=torch.Generator().manual_seed(0))
"""Made-up values repeat these. Their number is prime, so that no two tokens are alike."""


@dataclass(frozen=True)
class Rule:
    """A guess that has held."""

    guess: Guess
    results: tuple[tuple[int, Order], ...]
    """For each tensor that the operation returns, its tokens' dimension and its layout."""


Rules = dict[Any, Any]
"""What trials have found, by the operation and the form of its arguments."""


def run(
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    written: Sequence[Tensor] = (),
    kind: type[Trial] | None = None,
) -> Any:
    """Runs `func` on this worker's tokens, or returns NotImplemented if no guess holds.
    `written` are the arguments that it changes."""
    tensors = tensors_in(args, kwargs)
    lead = of_one_call(tensors)[0]
    call = lead.source.call
    are_alike = all(t.partition == lead.partition for t in tensors if is_split(t))
    # An index into the tokens would point past a trial's few, which on a GPU ends the process.
    has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
    if not are_alike or has_indices or not all(map(is_split, written)):
        return NotImplemented

    key = (func, form_of(args), form_of(tuple(kwargs.items())))
    rule = call.agreed(key, lambda: (kind or Trial)(func, args, kwargs, written).find_rule())
    if rule is None:
        return NotImplemented

    parts = [own_part(t, dim, lead) for t, dim in zip(tensors, rule.guess, strict=True)]
    with call.computing_alone():
        result = call_with(func, args, kwargs, parts)
    for tensor in filter(is_split, written):
        tensor.source.writes += 1
        tensor.source.copies = None
    originals = {id(part): tensor for part, tensor in zip(parts, tensors, strict=True)}
    forms = iter(rule.results)

    def wrap(local: Tensor) -> Any:
        axis, order = next(forms)
        if id(local) in originals:
            return originals[id(local)]
        return call.wrap(local, axis, lead.partition, order)

    return _mapped(result, wrap)


class Trial:
    fewest_tokens = 37

    def __init__(
        self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], written: Sequence[Tensor]
    ) -> None:
        self._func = func
        self._args = args
        self._kwargs = kwargs
        self.tensors = tensors_in(args, kwargs)
        self._written = [at for at, t in enumerate(self.tensors) if any(t is w for w in written)]
        self.total = next(filter(is_split, self.tensors)).partition.total
        # An integer may be a position, and the trial must have tokens on both sides of it.
        positions = (abs(n) for n in _integers([*args, *kwargs.values()]) if abs(n) < self.total)
        self._tokens = max(positions, default=0) + self.fewest_tokens

    def find_rule(self) -> Rule | None:
        for guess in itertools.islice(self.guesses(), _MOST_GUESSES):
            if rule := unless_it_raises(functools.partial(self.try_guess, guess)):
                return rule
        return None

    def try_guess(self, guess: Guess) -> Rule | None:
        device = self.tensors[0].device
        # In no pattern, which a kernel's own might fit.
        kept = random.Random(0).sample(range(self._tokens), self._tokens * 2 // 3)
        index = torch.tensor(kept, device=device)
        gains = torch.full([self._tokens], -_LOUDER, device=device).index_fill(0, index, 1.0)

        def amplified(tensor: Tensor, dim: int) -> Tensor:
            return tensor * gains.to(tensor.device).view(resized([1] * tensor.ndim, dim, -1))

        plain, results = self._run(guess, lambda tensor, _: tensor)
        louder, _ = self._run(guess, amplified)
        fewer, _ = self._run(guess, lambda tensor, dim: tensor.index_select(dim, index))
        forms = []
        for full, loud, short in zip(plain, louder, fewer, strict=True):
            [axis] = [d for d in range(full.ndim) if full.shape[d] != short.shape[d]]
            if (full.shape[axis], short.shape[axis]) != (self._tokens, len(kept)):
                return None
            wanted = _comparable(full).index_select(axis, index)
            if not torch.equal(wanted, _comparable(loud).index_select(axis, index)):
                return None
            rounding = max(torch.finfo(full.dtype).eps / 4, 1e-5) if full.is_floating_point() else 0
            if not ((_comparable(short) - wanted).norm() <= rounding * wanted.norm()).all():
                return None
            forms.append((axis, order_of(full)))
        return Rule(guess, tuple(forms[:results])) if forms else None

    def guesses(self) -> Iterator[Guess]:
        """A dimension as long as the tokens may be a width all the same. Those guesses that cut
        least go first, since a kernel may read past a tensor that is cut wrongly."""
        choices: list[list[int | None]] = [
            [tensor.axis]
            if is_split(tensor)
            else [None, *(d for d, size in enumerate(tensor.shape) if size == self.total)]
            for tensor in self.tensors
        ]
        some = itertools.islice(itertools.product(*choices), _MOST_GUESSES**2)
        return iter(sorted(some, key=lambda guess: -guess.count(None)))

    def shape_of(self, tensor: Tensor) -> Sequence[int]:
        """That of the made-up tensor in its place, but for the tokens."""
        return tensor.shape

    def _run(
        self, guess: Guess, change: Callable[[Tensor, int], Tensor]
    ) -> tuple[list[Tensor], int]:
        """Gives the tensors that are returned and then those that are written, and how many are
        returned. Other tensors are made up too: a gate that is zero now would hide a path."""
        given = []
        for number, (tensor, dim) in enumerate(zip(self.tensors, guess, strict=True)):
            if dim is None and (tensor.itemsize < 2 or type(tensor) not in _ORDINARY):
                given.append(whole(tensor, ""))  # a quantized weight
                continue
            shape = self.shape_of(tensor)
            noise = _NOISE.roll(101 * number).to(tensor.device)
            if dim is None:
                values = _filled(shape, noise.to(tensor.dtype))
            else:
                values = change(_filled(resized(shape, dim, self._tokens), noise), dim)
            given.append(in_order(values.to(tensor.dtype), order_of(tensor)))
        returned = tensors_in([call_with(self._func, self._args, self._kwargs, given)], {})
        return [*returned, *(given[at] for at in self._written)], len(returned)


class ShortTrial(Trial):
    """For a split of rows or heads. One may take gigabytes, so the made-up ones have few tokens."""

    def shape_of(self, tensor: Tensor) -> Sequence[int]:
        lead = next(filter(is_split, self.tensors))
        inner = (size for dim, size in enumerate(lead.shape[:-1]) if dim != lead.axis)
        longest = max(inner, default=0)
        return [min(size, _FEW_TOKENS) if size == longest else size for size in tensor.shape]


def unless_it_raises(attempt: Callable[[], T]) -> T | None:
    try:
        return attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the operation is anyone's, and a wrong guess gives it wrong shapes
        return None


def made_up(shape: Sequence[int], like: Tensor, number: int) -> Tensor:
    """Values that differ with the `number`."""
    return _filled(shape, _NOISE.roll(101 * number).to(like.device, like.dtype))


_ORDINARY = (Tensor, torch.nn.Parameter, SplitTensor)
_KEYS = (int, float, complex, str, enum.Enum, torch.dtype, torch.device, torch.Size)


def _filled(shape: Sequence[int], noise: Tensor) -> Tensor:
    count = math.prod(shape)
    return noise.repeat(count // len(noise) + 1)[:count].view(tuple(shape))


def _comparable(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_complex() else tensor.float()).nan_to_num(0.0, 0.0, 0.0)


def call_with(func: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    """Calls `func` with `tensors` in place of those among its arguments."""
    others = iter(tensors)

    def swapped(value: Any) -> Any:
        return _mapped(value, lambda _: next(others))

    return func(*map(swapped, args), **{name: swapped(value) for name, value in kwargs.items()})


def _mapped(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(convert(v) if isinstance(v, Tensor) else v for v in value)
    return convert(value) if isinstance(value, Tensor) else value


def form_of(value: Any) -> Any:
    """What a trial's finding may depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.axis if is_split(value) else None
    if type(value) in (list, tuple):
        return tuple(map(form_of, value))
    # Any other object would be kept alive, and may be made anew for each call.
    return value if isinstance(value, _KEYS) or callable(value) else type(value)


def _integers(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) in (list, tuple):
            yield from _integers(value)
