"""Every GGUF format has the package's values."""

import contextlib

import gguf
import numpy as np
import pytest
import torch

from shardweave.sharding.tensors import ggml
from shardweave.sharding.tensors.encoded import Encoded, Encoding


def package_decodes(kind):
    with contextlib.suppress(NotImplementedError):
        size = gguf.GGML_QUANT_SIZES[kind][1]
        return gguf.quants.dequantize(np.zeros(size, np.uint8), kind).size > 0
    return False


BLOCK_FORMATS = [kind for kind, (values, _) in gguf.GGML_QUANT_SIZES.items() if values > 1]


@pytest.mark.parametrize("kind", BLOCK_FORMATS, ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_gguf_format_that_the_package_decodes_gives_its_values(kind):
    assert ggml.can_decode(kind.name) == package_decodes(kind)
    if not package_decodes(kind):
        return
    size = gguf.quant_shape_to_byte_shape((5, 512), kind)
    data = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    wanted = torch.tensor(gguf.quants.dequantize(data.numpy(), kind))
    weight = Encoded(data.flatten(), wanted.shape, Encoding(torch.float32, kind.name))
    rows = torch.tensor([[3, 0]])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(weight.decode(), wanted, **exactly)
    torch.testing.assert_close(torch.nn.functional.embedding(rows, weight), wanted[rows], **exactly)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["IQ4_NL", "MXFP4"])
def test_decoding_by_a_table_or_by_the_package_can_be_compiled(name):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 64, generator=generator)
    size = gguf.quant_shape_to_byte_shape(x.shape, gguf.GGMLQuantizationType[name])
    data = torch.randint(50, 120, size, dtype=torch.uint8, generator=generator)
    weight = Encoded(data.flatten(), x.shape, Encoding(torch.float32, name))
    linear = torch.compile(torch.nn.functional.linear, backend="aot_eager", fullgraph=True)
    assert torch.equal(linear(x, weight), torch.nn.functional.linear(x, weight.decode()))
