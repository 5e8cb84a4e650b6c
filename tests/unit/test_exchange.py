"""What an exchange hands to its group."""

from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.parallel.sequence.exchange import exchange

pytestmark = pytest.mark.quick


def test_keys_that_go_to_several_workers_are_rounded_to_fp8_once():
    sent = {}
    group = SimpleNamespace(exchange=lambda outgoing, _: sent.update(outgoing), timed=None)
    keys, other = torch.randn(2, 5, 1, 3, 128)
    exchange(group, {1: keys, 2: keys, 3: other}, {}, fp8=True)
    assert sent[1] is sent[2]
    assert not torch.equal(sent[1], sent[3])
