"""Writes checkpoints and LoRAs with random weights, in the real file formats.

Shapes come from ComfyUI's own model classes, so call `import_comfyui` first.
"""

from __future__ import annotations

import importlib
import json
import math
import re
import sys
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]

PLAIN_FORMATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
"""Besides these there are `scaled`, which is legacy scaled FP8, and `mixed` and `mixed_inline`,
which are fp8mixed with its layers listed in the header or in tensors."""

HEAD_WIDTH = 128
"""ComfyUI's detection takes the number of heads to be the width over this."""

_FLUX2: dict[str, Any] = {
    "in_channels": 128, "out_channels": 128, "patch_size": 1, "context_in_dim": 512,
    "mlp_ratio": 3.0, "vec_in_dim": None, "guidance_embed": True,
    "axes_dim": [32] * 4, "theta": 2000, "txt_ids_dims": [3],
    "global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False,
}  # fmt: skip


def import_comfyui(folder: Path | str) -> None:
    """Makes that ComfyUI importable in this process, on the CPU."""
    sys.path.insert(0, str(folder))
    importlib.import_module("comfy.cli_args").args.cpu = True


def shapes_of(class_path: str, **config: Any) -> Shapes:
    module, _, name = class_path.rpartition(".")
    operations = importlib.import_module("comfy.ops").disable_weight_init
    kind = getattr(importlib.import_module(module), name)
    model = kind(**config, device="meta", dtype=torch.float32, operations=operations)
    return {key: tuple(value.shape) for key, value in model.state_dict().items()}


def flux2(width: int, double: int, single: int, **changes: Any) -> Shapes:
    sizes = {"hidden_size": width, "num_heads": width // HEAD_WIDTH}
    config = {**_FLUX2, **sizes, "depth": double, "depth_single_blocks": single, **changes}
    shapes = shapes_of(config.pop("kind", "comfy.ldm.flux.model.Flux"), **config)
    return {key.replace("_norm.weight", "_norm.scale"): shape for key, shape in shapes.items()}


def wan(width: int, blocks: int, kind: str = "model.WanModel", **changes: Any) -> Shapes:
    sizes = {"dim": width, "ffn_dim": 4 * width, "num_heads": width // HEAD_WIDTH}
    return shapes_of(f"comfy.ldm.wan.{kind}", **{**sizes, "num_layers": blocks, **changes})


def minimax_h3(width: int, blocks: int, **changes: Any) -> Shapes:
    sizes = {
        "hidden_size": width,
        "num_attention_heads": width // HEAD_WIDTH,
        "ffn_hidden_size": width * 8 // 3,
        "time_embed_hidden_size": width,
        "time_embed_dim": width // 2,
    }
    kind = "comfy.ldm.minimax.model.MiniMaxH3Model"
    return shapes_of(kind, **{**sizes, "num_layers": blocks, **changes})


def krea2(width: int, blocks: int, **changes: Any) -> Shapes:
    heads = width // HEAD_WIDTH
    sizes = {"features": width, "heads": heads, "kvheads": max(heads // 4, 1), "layers": blocks}
    return shapes_of("comfy.ldm.krea2.model.SingleStreamDiT", **{**sizes, **changes})


def t5(size: str) -> Shapes:
    """The encoder of that published size, such as `base`."""
    file = resources.files("comfy.text_encoders") / f"t5_config_{size}.json"
    config = json.loads(file.read_text(encoding="utf-8"))
    return shapes_of("comfy.text_encoders.t5.T5", config_dict=config)


def wan_vae(width: int) -> Shapes:
    kind = importlib.import_module("comfy.ldm.wan.vae").WanVAE
    vae = kind(dim=width, z_dim=16, temperal_downsample=[False, True, True])
    return {key: tuple(value.shape) for key, value in vae.state_dict().items()}


def write_checkpoint(path: Path, shapes: Shapes, form: str, seed: int = 0, **metadata: str) -> Path:
    tensors, own_metadata = random_state(shapes, form, seed)
    return save(path, tensors, {**metadata, **own_metadata})


def random_state(
    shapes: Shapes, form: str, seed: int = 0
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata."""
    metadata = {}
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, Tensor] = {}
    layers: dict[str, Any] = {}
    for key, shape in shapes.items():
        value = random_weight(key, shape, generator)
        layer = key.removesuffix(".weight")
        if form in PLAIN_FORMATS:
            tensors[key] = value.to(PLAIN_FORMATS[form])
        elif is_quantized(key, shape, form):
            scale = value.abs().max() / torch.finfo(torch.float8_e4m3fn).max
            tensors[key] = (value / scale).to(torch.float8_e4m3fn)
            tensors[f"{layer}.{'scale_weight' if form == 'scaled' else 'weight_scale'}"] = scale
            if form != "scaled":
                tensors[f"{layer}.input_scale"] = torch.tensor(0.05)
            layers[layer] = {"format": "float8_e4m3fn"}
        else:
            tensors[key] = value.bfloat16()

    if form == "scaled":
        tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.uint8).view(torch.float8_e4m3fn)
    elif form == "mixed":
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    elif form == "mixed_inline":
        for layer, config in layers.items():
            text = json.dumps(config).encode()
            tensors[f"{layer}.comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
    return tensors, metadata


def write_lora(
    path: Path,
    shapes: Shapes,
    seed: int,
    gain: float = 0.3,
    rank: int = 4,
    prefix: str = "diffusion_model.",
) -> Path:
    """A LoRA on every matrix in `shapes`, each changing its layer by about `gain`."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, shape in shapes.items():
        if key.endswith(".weight") and len(shape) == 2:
            layer = prefix + key.removesuffix(".weight")
            down = random_weight(key, (rank, shape[1]), generator)
            up = random_weight(key, (shape[0], rank), generator) * gain
            tensors[f"{layer}.lora_down.weight"] = down.bfloat16()
            tensors[f"{layer}.lora_up.weight"] = up.bfloat16()
    return save(path, tensors)


def save(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, dict(metadata) if metadata else None)
    return path


def random_weight(key: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Norms and modulations get real values too: at 1 and 0 they would hide mistakes."""
    noise = torch.randn(shape, generator=generator)
    if key.endswith("modulation"):
        return noise * 0.3
    if key.endswith("bias"):
        return noise * 0.05
    if len(shape) == 1:
        return 1 + noise * 0.1
    return noise / math.sqrt(math.prod(shape[1:]))


def is_quantized(key: str, shape: tuple[int, ...], form: str) -> bool:
    linear = key.endswith(".weight") and len(shape) == 2 and "embed_tokens" not in key
    if form == "scaled":
        return linear
    # As in fp8mixed files, some layers inside the blocks and all outside them stay bf16.
    inside = re.search(r"blocks\.|^(model\.|\w*)(layers|refiner)\.", key) is not None
    return linear and inside and not key.endswith(("attn.proj.weight", ".o.weight"))
