"""Cutting and joining by rows keeps every value, or says why it cannot."""

import random

import pytest
import torch

from shardweave.sharding.checkpoint.dtypes import NARROW
from shardweave.sharding.errors import FormatError
from shardweave.sharding.parallel import rows
from shardweave.sharding.tensors.views import as_bytes
from support.quantized import LAYOUTS, quantized

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", sorted(NARROW))
def test_a_narrow_tensor_is_cut_joined_and_zeroed_as_bytes(name):
    data = torch.randint(256, (5, 9), generator=torch.Generator().manual_seed(0)).byte().t()
    tensor = data.view(getattr(torch, name))
    pieces = rows.split(tensor, [2, 0, 7])
    assert torch.equal(pieces[2].view(torch.uint8), data[2:])
    joined = rows.join([*pieces, rows.zeros_like(tensor, 2)])
    assert joined.dtype == tensor.dtype
    assert torch.equal(joined.view(torch.uint8), torch.cat([data, data.new_zeros(2, 5)]))
    assert as_bytes(rows.zeros_like(tensor[0, 0])).tolist() == [0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_quantized_tensor_keeps_its_values(name):
    rng = random.Random(0)
    block = LAYOUTS[name][2]
    for seed in range(4):
        sizes = [block * rng.randint(1, 3), block, rng.randint(1, 150)]
        tensor = quantized(name, sum(sizes), seed)
        values = tensor.dequantize()
        pieces = rows.split(tensor, sizes)
        for piece, wanted in zip(pieces, values.split(sizes), strict=True):
            assert type(piece) is type(tensor)
            torch.testing.assert_close(piece.dequantize(), wanted, rtol=1e-5, atol=1e-5)
        assert torch.equal(rows.join(pieces).dequantize(), values)
        assert torch.equal(
            rows.take(tensor, sizes[0], sum(sizes[:2]))._qdata.view(torch.uint8),
            pieces[1]._qdata.view(torch.uint8),
        )
        assert rows.take(tensor, 1, 1).shape == (0, 256)
        padded = rows.join([rows.zeros_like(tensor, block), tensor]).dequantize()
        assert not padded[:block].any()
        torch.testing.assert_close(padded[block:], values, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [name for name, (*_, block) in LAYOUTS.items() if block > 1])
def test_a_cut_through_a_block_of_scales_is_refused(name):
    tensor = quantized(name, 256)
    message = f"blocks of {LAYOUTS[name][2]} rows.*at row 20"
    with pytest.raises(FormatError, match=message):
        rows.take(tensor, 20, 256)
    with pytest.raises(FormatError, match=message):
        rows.join([quantized(name, 20), tensor])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rows.join([quantized("fp8", 4, 0), quantized("fp8", 4, 1)]), "different scales"),
        (lambda: rows.join([quantized("int8", 4), quantized("w4a4", 4)]), "one dtype, format"),
        (lambda: rows.take(quantized("int8", 4).t(), 0, 1), "do not lie in rows"),
        (lambda: rows.take(torch.ones(3), 2, 5), "not within the 3"),
        (lambda: rows.split(torch.ones(3), [1, 1]), "add up to 2"),
        (lambda: rows.take(torch.ones(()), 0, 0), "has no rows"),
    ],
)
def test_what_would_change_values_is_refused(attempt, message):
    with pytest.raises(FormatError, match=message):
        attempt()
