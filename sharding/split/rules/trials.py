"""Finds out by trial whether an operation treats each token by itself, as a fused kernel may.

A guess says which of the operation's tensors follow the tokens, and along which dimension. It is
tried on a few dozen made-up tokens, so a trial needs no gather, little memory and none of the
call's data, and it draws on no generator. A guess holds if a token's result
- stays the same, bit for bit, when other tokens change,
- stays the same, but for rounding, in another place of a shorter sequence, and
- changes with the token itself, without which the other two would show nothing.

An operation may mix only beyond some size, as a clipped norm does, or only for one truth value. So
the tokens are also made very quiet among very loud ones, and the other way round. Where two
tensors follow the tokens, one is made loud and the other quiet, since a search of one in the other
would else find nearly any small integer.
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

from ..call import Level
from ..tensor import (
    Order,
    SplitTensor,
    gather_to_one_split,
    in_order,
    is_split,
    order_of,
    own_part,
    resized,
    tensors_in,
    whole,
    wrap,
)

T = TypeVar("T")
Guess = tuple[int | None, ...]
"""For each of an operation's tensors, the dimension that follows the tokens."""

_MOST_GUESSES = 16
_LOUDER = 8.0
_LOUD = 4096.0
_QUIET = 1 / _LOUD
_MEDIAN = 0.67
"""Of the size of normal noise."""
_DEEPEST_KEY = 4
_FEW_TOKENS = 13
_NOISE = torch.randn(4093, generator=torch.Generator().manual_seed(0))
"""Made-up values repeat these. Their number is prime, so that no two tokens are alike."""


@dataclass(frozen=True)
class Rule:
    """A guess that has held."""

    guess: Guess
    results: tuple[tuple[int, Order], ...]
    """For each tensor that the operation returns, its tokens' dimension and its layout."""


def run(
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    written: Sequence[Tensor] = (),
) -> Any:
    """Runs `func` on this worker's tokens, or returns NotImplemented if no guess holds.
    `written` are the arguments that it changes."""
    tensors = tensors_in(args, kwargs)
    lead = gather_to_one_split(tensors)[0]
    call = lead.source.call
    are_alike = all(t.partition == lead.partition for t in tensors if is_split(t))
    # An index into the tokens would point past a trial's few, which on a GPU ends the process.
    has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
    if not are_alike or has_indices or not all(map(is_split, written)):
        return NotImplemented

    key: Any = (func, form_of(args), form_of(kwargs))
    rule = call.agreed(key, lambda: _TRIALS[call.level](func, args, kwargs, written).find_rule())
    if rule is None:
        return NotImplemented

    parts = [own_part(t, dim, lead) for t, dim in zip(tensors, rule.guess, strict=True)]
    with call.computing_alone():
        result = call_with(func, args, kwargs, parts)
    for tensor in filter(is_split, written):
        tensor.source.note_write()
    originals = {id(part): tensor for part, tensor in zip(parts, tensors, strict=True)}
    forms = iter(rule.results)

    def split(local: Tensor) -> Any:
        axis, order = next(forms)
        if id(local) in originals:
            return originals[id(local)]
        return wrap(call, local, axis, lead.partition, order)

    return _mapped(result, split)


class Trial:
    fewest_tokens = 37
    must_show_a_change = True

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
        sizes = [abs(n) for n in _numbers([*args, *kwargs.values()]) if math.isfinite(n)]
        positions = (n for n in sizes if isinstance(n, int) and n < self.total)
        self._tokens = max(positions, default=0) + self.fewest_tokens
        # Any number may be a threshold, and the trial must have values on both sides of that.
        self._loud = max([_LOUD, *(_LOUDER * size for size in sizes)])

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
        is_kept = torch.zeros(self._tokens, dtype=torch.bool, device=device)
        is_kept = is_kept.index_fill(0, index, True)
        followers = [number for number, dim in enumerate(guess) if dim is not None]

        def among(own: float, others: float, first: float) -> tuple[list[Tensor], int]:
            """The kept tokens are scaled by `own`, and the rest by `others`. In the first tensor
            that has tokens, the kept ones are scaled by `first`."""

            def scaled(noise: Tensor, dim: int, number: int) -> Tensor:
                mask = is_kept.to(noise.device).view(resized([1] * noise.ndim, dim, -1))
                rest = noise if others == own else noise.roll(1, dim).neg()
                scale = first if number == followers[0] else own
                return torch.where(mask, scale * noise, others * rest)

            return self._run(guess, scaled)

        plain, results = among(1.0, 1.0, 1.0)
        fewer, _ = self._run(guess, lambda noise, dim, _: noise.index_select(dim, index))
        forms = []
        for full, short in zip(plain, fewer, strict=True):
            [axis] = [d for d in range(full.ndim) if full.shape[d] != short.shape[d]]
            if (full.shape[axis], short.shape[axis]) != (self._tokens, len(kept)):
                return None
            wanted = _comparable(full).index_select(axis, index)
            rounding = max(torch.finfo(full.dtype).eps / 4, 1e-5) if full.is_floating_point() else 0
            if not ((_comparable(short) - wanted).norm() <= rounding * wanted.norm()).all():
                return None
            forms.append((axis, order_of(full)))

        has_changed = not self.must_show_a_change
        loud = self._loud
        scales = [(1.0, _LOUDER, 1.0), (_QUIET, loud, _QUIET), (loud, _QUIET, loud)]
        if len(followers) > 1:
            scales += [(_QUIET, loud, loud), (loud, _QUIET, _QUIET)]
        for own, others, first in scales:
            alike = plain if own == 1 else among(own, own, first)[0]
            unlike = among(own, others, first)[0]
            for one, other, (axis, _) in zip(alike, unlike, forms, strict=True):
                differs = _comparable(one) != _comparable(other)
                if differs.index_select(axis, index).any():
                    return None
                has_changed = has_changed or bool(differs.any())
        return Rule(guess, tuple(forms[:results])) if forms and has_changed else None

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
        self, guess: Guess, change: Callable[[Tensor, int, int], Tensor]
    ) -> tuple[list[Tensor], int]:
        """Gives the tensors that are returned and then those that are written, and how many are
        returned. Other tensors are made up too: a gate that is zero now would hide a path."""
        given = []
        for number, (tensor, dim) in enumerate(zip(self.tensors, guess, strict=True)):
            if dim is None and _is_quantized_weight(tensor):
                given.append(whole(tensor, ""))
                continue
            shape = self.shape_of(tensor)
            noise = _NOISE.roll(101 * number).to(tensor.device)
            if dim is None:
                values = _filled(shape, _as(noise, tensor.dtype))
            else:
                values = change(_filled(resized(shape, dim, self._tokens), noise), dim, number)
                values = _as(values, tensor.dtype)
            given.append(in_order(values, order_of(tensor)))
        returned = tensors_in([call_with(self._func, self._args, self._kwargs, given)], {})
        return [*returned, *(given[at] for at in self._written)], len(returned)


class ShortTrial(Trial):
    """For a split of rows or heads. One may take gigabytes, so the made-up ones have few tokens."""

    def shape_of(self, tensor: Tensor) -> Sequence[int]:
        lead = next(filter(is_split, self.tensors))
        inner = (size for dim, size in enumerate(lead.shape[:-1]) if dim != lead.axis)
        longest = max(inner, default=0)
        return [min(size, _FEW_TOKENS) if size == longest else size for size in tensor.shape]


class _RowTrial(ShortTrial):
    fewest_tokens = 7

    def guesses(self) -> Iterator[Guess]:
        # A kernel would read past a tensor that had fewer rows than the trial's others.
        yield tuple(
            tensor.axis if is_split(tensor) else 0 if tensor.shape[:1] == (self.total,) else None
            for tensor in self.tensors
        )


_TRIALS = {Level.ROWS: _RowTrial, Level.TOKENS: Trial, Level.HEADS: ShortTrial}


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
_SEQUENCES = (list, tuple)
_BY_TEXT = (float, complex, slice)
_KEYS = (
    int, str, bytes, enum.Enum, range, torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


def _is_quantized_weight(tensor: Tensor) -> bool:
    is_narrow = tensor.itemsize < 2 and tensor.dtype != torch.bool and tensor.ndim > 1
    return is_narrow or type(tensor) not in _ORDINARY


def _as(noise: Tensor, dtype: torch.dtype) -> Tensor:
    """A plain cast would make every truth value true, and most small integers zero."""
    if dtype == torch.bool:
        return noise.abs() > _MEDIAN
    if dtype.is_complex:
        return torch.complex(noise, noise * noise.cos()).to(dtype)
    if dtype.is_floating_point:
        largest = min(torch.finfo(dtype).max, torch.finfo(noise.dtype).max)
        return noise.clamp(-largest, largest).to(dtype)
    limits = torch.iinfo(dtype)
    return (
        (_LOUDER * (noise if limits.min else noise.abs())).clamp(limits.min, limits.max).to(dtype)
    )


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

    args = [*map(swapped, args)]  # Python would unpack a lazy map only after the keywords
    return func(*args, **{name: swapped(value) for name, value in kwargs.items()})


def _mapped(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(convert(v) if isinstance(v, Tensor) else v for v in value)
    return convert(value) if isinstance(value, Tensor) else value


def form_of(value: Any, depth: int = _DEEPEST_KEY) -> Any:
    """What a trial's finding may depend on. It holds no object but code, since any other would be
    kept alive, and may be made anew for each call."""
    kind = type(value)
    if isinstance(value, Tensor):
        axis = value.axis if is_split(value) else None
        return kind, value.shape, value.stride(), value.dtype, value.is_cpu, axis
    if isinstance(value, _SEQUENCES):
        return tuple([form_of(inner, depth) for inner in value])
    if isinstance(value, _KEYS):
        return kind, value
    if isinstance(value, _BY_TEXT):  # NaN is not equal to itself
        return repr(value)
    if callable(value):
        return value
    contents = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not (contents and depth):
        return kind
    return kind, *[(name, form_of(inner, depth - 1)) for name, inner in contents.items()]


def _numbers(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in (int, float):
            yield value
        elif type(value) in (list, tuple):
            yield from _numbers(value)
