"""Only standard floats are cast, and GGUF decodes as the gguf package does."""

import gguf
import pytest
import torch

from shardweave.sharding.checkpoint.dtypes import NARROW, STANDARD, stored_dtype
from shardweave.sharding.protocol import rejections
from shardweave.sharding.tensors import ggml
from shardweave.sharding.tensors.encoded import Encoded, Encoding
from shardweave.sharding.tensors.weights import Part, Weight, take_apart
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.synthetic_gguf import random_blocks
from support.quantized import QUANTIZED

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", [*sorted(NARROW), "int8", "uint8", "bool"])
def test_nothing_but_a_standard_float_is_cast(name):
    from shardweave.sharding.weights.skeleton import _as_stored

    dtype = getattr(torch, name)
    assert stored_dtype(dtype, torch.bfloat16) == dtype
    recipe, _ = take_apart(torch.empty(4, 4))
    weight = _as_stored(Weight(recipe, (Part(torch.ones(4, 4).byte().view(dtype), torch.float32),)))
    assert (weight.nbytes, weight.recipe.dtype) == (16, torch.float32)


@pytest.mark.parametrize("name", sorted(STANDARD))
def test_a_standard_float_takes_the_models_dtype(name):
    assert stored_dtype(getattr(torch, name), torch.float16) == torch.float16


def test_a_narrow_first_parameter_does_not_set_the_models_dtype(tmp_path):
    from shardweave.sharding.models.diffusion.component import DiffusionModel
    from shardweave.sharding.weights.mapped import ModelFile

    shapes = synthetic.wan(128, 1)
    tensors = {key: torch.ones(shape).bfloat16() for key, shape in shapes.items()}
    for key in (first := next(iter(shapes)), min(shapes)):  # in the model, and in the file
        tensors[key] = tensors[key].to(torch.float8_e5m2)
    path = str(synthetic.save(tmp_path / "model.safetensors", tensors))
    skeleton = DiffusionModel(ModelFile.as_it_is_now(path)).build()
    assert skeleton.model.get_dtype() == torch.float32
    assert skeleton.weights[first].parts[0].dtype == torch.float8_e5m2
    assert skeleton.weights["blocks.0.ffn.0.weight"].parts[0].dtype == torch.float32


def test_the_format_tests_cover_all_of_comfyuis_formats():
    from comfy.quant_ops import QUANT_ALGOS

    assert {"float8_e4m3fn", *(name for name, _ in QUANTIZED.values())} == set(QUANT_ALGOS)


@pytest.mark.parametrize("name", ggml.FORMATS)
def test_a_gguf_format_decodes_as_the_package_does(name, monkeypatch):
    monkeypatch.setattr(ggml, "_CHUNK", 4096)
    for values in (256, 256 * 33):
        blocks = random_blocks(name, values, 1.0, torch.Generator().manual_seed(values))
        wanted = torch.tensor(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name]))
        for dtype in (torch.float32, torch.bfloat16):
            got = ggml.decode(torch.tensor(blocks).flatten(), name, dtype)
            assert torch.equal(got, wanted.flatten().to(dtype))


def test_a_write_to_an_encoded_weight_is_not_lost_in_silence():
    weight = Encoded(torch.ones(2).to(torch.float8_e4m3fn), [2], Encoding(torch.float32))
    assert (weight * 2).tolist() == [2, 2]
    assert not rejections.take()
    weight.mul_(2)
    [rejection] = rejections.take()
    assert "writes to a weight" in rejection.reason


def test_a_dynamic_activation_scale_is_that_of_all_workers_rows():
    import comfy.ops
    from comfy.quant_ops import QuantizedTensor

    from shardweave.sharding.parallel.group import Pending
    from shardweave.sharding.split.scales import with_common_scale

    torch.manual_seed(0)
    weight = QuantizedTensor.from_float(torch.randn(32, 64), "TensorCoreNVFP4Layout")
    description = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    layer = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(64, 32, bias=False)
    layer.load_state_dict({**weight.state_dict("weight"), "comfy_quant": description}, strict=False)
    layer._forward = lambda x, w, _: x.dequantize() @ w.dequantize().t()  # no CPU has the kernel
    x = torch.randn(2, 10, 64)
    x[:, 5:] *= 7

    class TwoWorkers:
        size = 2

        def all_gather(self, peaks, own):
            peaks.copy_(torch.stack([own, x[:, 5:].abs().amax((0, 1))]))
            return Pending()

    with torch.inference_mode():
        wanted = layer(x)[:, :5]
        alone = layer(x[:, :5])
        torch.testing.assert_close(with_common_scale(layer, layer, x[:, :5], TwoWorkers()), wanted)
    assert (alone - wanted).norm() > 0.01 * wanted.norm()
