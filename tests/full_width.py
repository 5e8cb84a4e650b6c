"""Each family once from an FP8 file that ComfyUI detects, at its real width if detection needs it.

It takes about ten minutes, 16 GB of RAM and 9 GB of disk: python tests/run.py tests/full_width.py
"""

import json
import math

import pytest
import torch

from shardweave.sharding.tensors.views import as_bytes
from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.harness import synthetic
from support.comfy import BOUND, ULYSSES
from support.families import CONVOLVING, PLANNED
from support.small_models import MODELS

SCENES = {**PLANNED, **{name: CONVOLVING[name] for name in ("SD1.5", "SDXL")}}
_PROMPTS = {"qwen": 3584, "ltxv": 4096, "sd15": 768, "sdxl": 2048}
_STOCK = 1 << 24
"""So many random values serve for all matrices, each from its own offset."""


def write(path, shapes, metadata):
    """Tensor by tensor, since the largest would not fit in RAM twice."""
    generator = torch.Generator().manual_seed(0)
    values = as_bytes(torch.randn(_STOCK, generator=generator).to(torch.float8_e4m3fn))
    header = {}
    layers = {}
    pieces = []
    end = 0

    def add(key, dtype, shape, size, make):
        nonlocal end
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        pieces.append(make)
        end += size

    def matrix(count):
        start = int(torch.randint(_STOCK, (), generator=generator))
        return values.repeat((start + count) // _STOCK + 1)[start : start + count]

    for key, shape in shapes.items():
        count = math.prod(shape)
        layer = key.removesuffix(".weight")
        if synthetic.is_quantized(key, shape, "mixed"):
            layers[layer] = {"format": "float8_e4m3fn"}
            add(key, "F8_E4M3", shape, count, lambda n=count: matrix(n))
            add(f"{layer}.weight_scale", "F32", (), 4, lambda s=shape: torch.tensor(s[1] ** -0.5))
        else:
            add(
                key,
                "F32",
                shape,
                4 * count,
                lambda k=key, s=shape: synthetic.random_weight(k, s, generator),
            )
    header["__metadata__"] = {**metadata, "_quantization_metadata": json.dumps({"layers": layers})}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for make in pieces:
            file.write(as_bytes(make()).numpy())


@pytest.mark.parametrize("name", SCENES)
def test_a_family_from_its_file_is_stocks(comfy, library, name):
    scene = SCENES[name]
    path = library.path("full.safetensors")
    model = MODELS[scene.model]
    # As the real files of LTX-2 do, this one carries its sizes.
    metadata = {"config": json.dumps({"transformer": model.config})} if name == "LTX-2" else {}
    path = path.with_stem(f"full_{scene.model}")
    write(path, model.shapes(**model.full), metadata)
    prompt = (*scene.prompt[:2], _PROMPTS.get(scene.model, scene.prompt[2]))
    try:
        result = comfy.compare(scene.but(model=path.name, prompt=prompt, steps=1), ULYSSES)
        print(f"\n{name}: {path.stat().st_size / 1e9:.2f} GB, error {result.error:.1e}")
    finally:
        comfy.forget()
        memory.unload(comfy)
        path.unlink()
    assert result.error <= BOUND
    assert result.degrees == ({"ulysses": 2} if name in PLANNED else {})
    assert result.call["gathered_bytes"] > 0
