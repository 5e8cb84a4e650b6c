"""Spreads the tiles of a VAE that always works in tiles, as MiniMax H3's does.

The network's method runs twice. The first run, on every worker, only notes the tiles. In the
second, the first worker is handed the computed ones, and blends them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...monkeypatch import on_instance
from ...monkeypatch.comfyui import adjust_free_memory
from ...parallel.group import Group
from ...worker.sharded import ShardedModel

_META = torch.device("meta")
_TILE_METHODS = {"decode": "_decode_pixels", "encode": "_encode_moments"}


def has_own_tiles(network: torch.nn.Module, method: str) -> bool:
    return hasattr(network, _TILE_METHODS[method])


def run(
    model: ShardedModel,
    method: str,
    compute: Callable[[Tensor], Any],
    whole: Tensor,
    workers: Group,
) -> tuple[list[Tensor], bool]:
    """Only the first worker gets a result. All learn whether there were any tiles."""
    network = model.skeleton.network
    name = _TILE_METHODS[method]
    compute_tile = getattr(network, name)
    tiles: list[Tensor] = []
    firsts: dict[torch.Size, tuple[int, Tensor]] = {}
    """The first tile of each shape, and its result. All compute it, to learn the result's shape."""

    def note_tile(tile: Tensor) -> Tensor:
        if tile.shape not in firsts:
            model.stop_if_cancelled()
            firsts[tile.shape] = (len(tiles), compute_tile(tile))
        tiles.append(tile)
        return torch.empty_like(firsts[tile.shape][1], device=_META)

    def in_turns(waiting: Sequence[Tensor]) -> Iterator[Tensor]:
        for start in range(0, len(waiting), workers.size):
            model.stop_if_cancelled()
            turn = waiting[start : start + workers.size]
            if workers.rank == 0:
                own = compute_tile(turn[0])
                likes = (firsts[tile.shape][1] for tile in turn[1:])
                others = {r: like.new_empty(like.shape) for r, like in enumerate(likes, 1)}
                workers.exchange({}, others).wait()
                yield from (own, *others.values())
            elif workers.rank < len(turn):
                workers.exchange({0: compute_tile(turn[workers.rank])}, {}).wait()

    # It batches tiles by the free memory. Both runs and all workers must cut the same ones.
    [free] = min(workers.numbers([int(comfy.model_management.get_free_memory(workers.device))]))
    with adjust_free_memory(lambda *_: (free, 0)):
        with on_instance(network, **{name: note_tile}), _StaysMeta():
            output = compute(whole)
        if not tiles:
            return [output] if workers.rank == 0 else [], False
        del output
        known = dict(firsts.values())
        computed = in_turns([tile for index, tile in enumerate(tiles) if index not in known])
        if workers.rank > 0:
            return list(computed), True
        results = (known[n] if n in known else next(computed) for n in range(len(tiles)))
        with on_instance(network, **{name: lambda _: next(results)}):
            return [compute(whole)], True


class _StaysMeta(TorchFunctionMode):
    """What a meta tensor goes into becomes one too, as where a tile is written to a real buffer."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _has_meta(args) or (kwargs and _has_meta(kwargs.values())):
            if func is Tensor.cpu:
                return args[0]
            devices = (torch.device, str) if func is Tensor.to else (torch.device,)
            args = _as_meta(args, devices)
            kwargs = dict(zip(kwargs, _as_meta(tuple(kwargs.values()), devices), strict=True))
        return func(*args, **kwargs)


def _has_meta(values: Iterable[Any]) -> bool:
    """It runs for each of torch's calls, where a pytree would cost many times the network."""
    for value in values:
        if type(value) in (list, tuple):
            if _has_meta(value):
                return True
        elif isinstance(value, Tensor) and value.is_meta:
            return True
    return False


def _as_meta(value: Any, devices: tuple[type, ...]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_as_meta(inner, devices) for inner in value])
    if isinstance(value, Tensor):
        return value if value.is_meta else value.to(_META)
    return _META if type(value) in devices else value
