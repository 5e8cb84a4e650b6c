"""A job that compiles a stock loader's model must not cost later jobs their workers."""

import torch
from comfy.ldm.wan import model as wan

from shardweave.sharding.changes.sweep import Sweep


def test_the_graphs_that_torch_leaves_in_a_models_file_are_no_replaced_code():
    sweep = Sweep()
    sweep.changed()
    before = set(vars(wan))
    try:
        torch.compile(wan.sinusoidal_embedding_1d, backend="eager")(8, torch.ones(2))
        assert any(callable(vars(wan)[name]) for name in vars(wan).keys() - before)
        assert [name for owner, name in sweep.changed() if owner == wan.__name__] == []
    finally:
        torch.compiler.reset()
