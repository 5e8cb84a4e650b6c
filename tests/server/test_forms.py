"""A split model gives stock's latent cached, traced and compiled, and really runs in that form."""

import pytest

from support.families import CONVOLVING, FAMILIES, require
from support.forms import FORMS, assert_ran_in_form, compare_in_form
from support.splits import split_over

pytestmark = pytest.mark.serverless

SPLIT = [name for name in FAMILIES if name not in CONVOLVING]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("degree", ["ulysses", "ring"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_family_is_stocks_with_sharded_fp8_weights_and_a_lora(comfy, name, degree, form):
    scene = FAMILIES[name].but(loras=1, steps=3)
    require(comfy, scene)
    result, workers = compare_in_form(comfy, scene, split_over(2, degree), form)
    assert result.degrees == {degree: 2}
    assert result.call["gathered_bytes"] > 0
    print(workers[0])
    assert_ran_in_form(workers, form)
