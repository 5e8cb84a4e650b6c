"""A VAE's strips give the whole picture's result, also in the cheaper form of a repeated size."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad
from torch.overrides import _get_current_function_mode

from shardweave.sharding.models.vae.messages import VAECall, Way
from shardweave.sharding.models.vae.strip_runner import NoStrips, StripRunner
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers

ROWS = (range(4), range(4, 7))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.GroupNorm(2, 4)
        )
        self.centres = (False,)

    def forward(self, x):
        if x.shape[-1] == 9:  # wider than a trial's input
            x = pad(x, (0, 0, 1, 0))[..., :-1, :]
        if self.centres[0]:
            x = x - x.mean(-2, keepdim=True)
        return self.layers(x)


def decoder_on(mesh):
    """Returns the network, and a function that tells whether a decode ran under a function mode."""
    network = Decoder()
    skeleton = SimpleNamespace(network=network, modules=dict(network.named_modules()))
    runner = StripRunner(
        SimpleNamespace(
            skeleton=skeleton, device=mesh.device, stores=0, stop_if_cancelled=lambda: None
        )
    )
    modes = []

    def compute(strip):
        modes.append(_get_current_function_mode())
        return network(strip)

    def decode(columns):
        whole = torch.randn(1, 4, 7, columns)
        own = (..., slice(ROWS[mesh.rank].start, ROWS[mesh.rank].stop), slice(None))
        call = VAECall("decode", Way.STRIPS, [], None, rows=ROWS)
        strip = runner.run(call, compute, whole[own], mesh.shard_group(2), ())
        torch.testing.assert_close(strip, network(whole)[own])
        return modes[-1] is not None

    return network, decode


def test_only_a_size_whose_run_has_met_no_alias_goes_without_the_function_mode():
    def work(mesh):
        _, decode = decoder_on(mesh)
        return [decode(columns) for columns in (5, 5, 9, 9, 5)]

    assert run_on_workers(work, 2) == [[True, False, True, True, False]] * 2


def test_a_changed_attribute_brings_a_new_trial():
    def work(mesh):
        network, decode = decoder_on(mesh)
        decode(5)
        network.centres = (True,)
        with pytest.raises(NoStrips, match="in a trial"):
            decode(5)

    run_on_workers(work, 2)
