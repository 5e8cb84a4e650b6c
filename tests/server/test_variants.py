"""Every variant of FLUX and Wan gives stock's latent."""

import pytest

from shardweave.sharding.tools.harness.server import relative_error
from support.comfy import BOUND, RING, ULYSSES, cpus
from support.variants import MASKED, VARIANTS

_BATCHED_INPUTS = (
    "FLUX.2 references",
    "FLUX.1 ControlNet",
    "Wan VACE",
    "Wan 2.2 5B with a start frame",
)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_stocks_under_ulysses_and_ring(comfy, name):
    for layout, degrees in ((ULYSSES, {"ulysses": 2}), (RING, {"ring": 2})):
        result = comfy.compare(VARIANTS[name], layout)
        assert result.error <= BOUND
        assert result.degrees == degrees


@pytest.mark.workers(4)
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in _BATCHED_INPUTS else pytest.mark.thorough) for n in VARIANTS],
)
def test_a_variant_is_stocks_with_cfg_on_two_replicas_of_two(comfy, name):
    result = comfy.compare(VARIANTS[name].but(cfg=3.0), cpus(4))
    assert result.error <= BOUND
    assert result.call["replicas"] == 2
    assert result.call["ulysses"] * result.call["ring"] == 2


def test_the_attention_mask_counts(comfy):
    assert relative_error(comfy.stock(MASKED.but(conditions={})), comfy.stock(MASKED)) > 100 * BOUND
