"""Spreads the tiles of a VAE that always works in tiles, as MiniMax H3's does.

The network's method runs twice. The first run, on every worker, only notes the tiles. In the
second, the first worker is handed the computed ones, and blends them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...model.attributes import assigned
from ...parallel.group import Group
from ..sharded import ShardedModel

_TILE_METHODS = {"decode": "_decode_pixels", "encode": "_encode_moments"}


def has_own_tiles(network: torch.nn.Module, method: str) -> bool:
    return hasattr(network, _TILE_METHODS[method])


def run(
    model: ShardedModel,
    method: str,
    compute: Callable[[Tensor], Any],
    whole: Tensor,
    workers: Group,
) -> list[Tensor]:
    """Only the first worker gets a result."""
    network = model.skeleton.network
    path = f"network.{_TILE_METHODS[method]}"
    compute_tile = getattr(network, _TILE_METHODS[method])
    tiles: list[Tensor] = []
    firsts: dict[torch.Size, tuple[int, Tensor]] = {}
    """The first tile of each shape, and its result. All compute it, to learn the result's shape."""

    def note_tile(tile: Tensor) -> Tensor:
        if tile.shape not in firsts:
            model.stop_if_cancelled()
            firsts[tile.shape] = (len(tiles), compute_tile(tile))
        tiles.append(tile)
        return torch.empty_like(firsts[tile.shape][1], device="meta")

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

    with assigned(network, {path: note_tile}):
        compute(whole)
    known = dict(firsts.values())
    computed = in_turns([tile for index, tile in enumerate(tiles) if index not in known])
    if workers.rank > 0:
        return list(computed)
    results = (known[index] if index in known else next(computed) for index in range(len(tiles)))
    with assigned(network, {path: lambda _: next(results)}):
        return [compute(whole)]
