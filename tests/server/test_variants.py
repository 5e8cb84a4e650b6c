"""Every variant of FLUX and Wan gives stock's latent."""

import pytest

from shardweave.sharding.tools.harness.server import relative_error
from support.comfy import BOUND, cpus
from support.splits import on_each_split, split_over
from support.variants import MASKED, VARIANTS

pytestmark = pytest.mark.serverless

USUAL = [
    "FLUX.2 references",
    "FLUX.2 attention mask",
    "FLUX.1 ControlNet",
    "Wan 2.1 I2V",
    "FLUX.1 control LoRA",
]


@on_each_split(VARIANTS, USUAL)
def test_a_variant_is_stocks_under_ulysses_and_ring(comfy, name, workers, degree):
    result = comfy.compare(VARIANTS[name], split_over(workers, degree))
    assert result.error <= BOUND
    assert result.degrees == {degree: workers}


@pytest.mark.by_default("Wan 2.2 5B with a start frame")
@pytest.mark.workers(4)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_stocks_with_cfg_on_two_replicas_of_two(comfy, name):
    result = comfy.compare(VARIANTS[name].but(cfg=3.0), cpus(4))
    assert result.error <= BOUND
    assert result.call["replicas"] == 2
    assert result.call["ulysses"] * result.call["ring"] == 2


def test_the_attention_mask_counts(comfy):
    assert relative_error(comfy.stock(MASKED.but(conditions={})), comfy.stock(MASKED)) > 100 * BOUND
