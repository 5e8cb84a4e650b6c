"""A pipeline gives what one worker would, whatever form a model's key cache has."""

from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch

from shardweave.sharding.models.text_encoder.pipeline import Pipeline, shared
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from support.outputs import Output

pytestmark = pytest.mark.quick


@dataclass
class Cache:
    keys: torch.Tensor
    position: torch.Tensor
    index: int = 0
    uses: int = 0
    history: torch.Tensor | None = None


def writing(x, cache):
    cache.keys.index_copy_(0, cache.position, x[None, :4])
    cache.uses += 1
    cache.history = x if cache.history is None else torch.cat([cache.history, x])
    return Output(x.roll(1) + cache.keys.sum().sin(), OrderedDict(cache=cache))


def reading(x, cache):
    return x * cache.keys[: cache.index + 1].mean().cos() + cache.history.mean()


def generate(run_on, capacity, borrows):
    """As in Gemma 4, the caches share their position, and a last layer reads the first one's."""
    position = torch.tensor([-1])
    caches = [Cache(torch.zeros(capacity, 4), position) for _ in range(3)]
    x = torch.linspace(0, 1, 8)
    for _ in range(4):
        caches[0].position.add_(1)
        returned = []
        for holder, cache in enumerate(caches):
            x, extras = run_on(holder, writing, x, cache=cache)
            returned.append(extras["cache"])
        if borrows:
            x = run_on(2, reading, x, caches[0])
        for cache in caches:
            cache.index += 1
        caches = returned
        x = x + sum(cache.index * cache.uses for cache in caches)
    return shared(x)


def on_three(mesh, capacity, borrows):
    group = mesh.shard_group(3)
    before = group.sent
    pipeline = Pipeline(group)
    with pipeline.running():
        return generate(pipeline.run_on, capacity, borrows), group.sent - before


@pytest.mark.parametrize("borrows", [False, True])
def test_a_cache_that_is_an_object_is_right_and_crosses_only_to_a_layer_that_reads_it(borrows):
    wanted = generate(lambda _, block, *args, **kwargs: block(*args, **kwargs), 4, borrows)
    found = run_on_workers(lambda mesh: [on_three(mesh, n, borrows) for n in (4, 10_000)], 3)
    assert all(torch.equal(small, wanted) for (small, _), _ in found)
    assert (sum(large - small for (_, small), (_, large) in found) > 0) == borrows
