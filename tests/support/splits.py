"""The ways to split tokens that a matrix of models is tested on."""

import pytest

from .comfy import cpus

_SPLITS = [(2, "ring"), (3, "ulysses"), (2, "ulysses"), (3, "ring")]


def on_each_split(names, by_default=None):
    """Gives a test `name`, `workers` and `degree`.

    The default run takes each name of `by_default`, or every name, on one split, and the splits in
    turn. The other cases are thorough.
    """
    chosen = list(names if by_default is None else by_default)
    assert set(chosen) <= set(names)
    usual = {(name, _SPLITS[index % len(_SPLITS)]) for index, name in enumerate(chosen)}

    def case(name, split):
        rare = [] if (name, split) in usual else [pytest.mark.thorough]
        return pytest.param(name, *split, marks=[pytest.mark.workers(split[0]), *rare])

    cases = [case(name, split) for name in names for split in _SPLITS]
    return pytest.mark.parametrize(("name", "workers", "degree"), cases)


def split_over(workers, degree):
    """A layout that shards the weights too."""
    return cpus(workers, shard=workers, **{degree: workers})
