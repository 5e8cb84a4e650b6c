"""Checkpoints at their real shapes, as sparse files: a header, and then a hole."""

import json
import math
import os

import gguf
import numpy as np
import torch

from shardweave.sharding.tools.harness import synthetic

_ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
_LORA_RANK = 32


def flux2_dev(double=8, single=48):
    return synthetic.flux2(6144, double, single, context_in_dim=15360)


def wan_14b(blocks=40):
    return synthetic.wan(5120, blocks, ffn_dim=13824)


def minimax_h3(blocks=50):
    return synthetic.minimax_h3(5376, blocks, num_attention_heads=56)


def krea2(blocks=28):
    return synthetic.krea2(6144, blocks)


def flux2_vae():
    from comfy.ldm.models.autoencoder import AutoencoderKL

    sizes = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "z_channels": 32}
    image = {"resolution": 256, "in_channels": 3, "out_ch": 3, "attn_resolutions": []}
    config = {**sizes, **image, "double_z": True, "batch_norm_latent": True}
    with torch.device("meta"):
        vae = AutoencoderKL(ddconfig=config, embed_dim=32)
    return {key: tuple(value.shape) for key, value in vae.state_dict().items()}


def wan_vae():
    with torch.device("meta"):
        return synthetic.wan_vae(96)


def qwen3_4b():
    return synthetic.shapes_of("comfy.text_encoders.llama.Qwen3_4B", config_dict={})


def t5_xxl():
    return synthetic.t5("xxl")


def write_model(path, shapes, form):
    """`form` is `bf16`, plain `fp8`, the older `scaled` FP8, `mixed`, as in fp8mixed files, or
    `nvfp4`, with no scales for its inputs."""
    entries = {}
    layers = {}
    for key, shape in shapes.items():
        layer = key.removesuffix(".weight")
        entries[key] = ("F8_E4M3" if form == "fp8" else "BF16", shape)
        if form in ("scaled", "mixed") and synthetic.is_quantized(key, shape, form):
            entries[key] = ("F8_E4M3", shape)
            layers[layer] = {"format": "float8_e4m3fn"}
            scales = ["scale_weight"] if form == "scaled" else ["weight_scale", "input_scale"]
            entries.update({f"{layer}.{name}": ("F32", ()) for name in scales})
        if form == "nvfp4" and synthetic.is_quantized(key, shape, "mixed"):
            rows, columns = shape
            layers[layer] = {"format": "nvfp4"}
            entries[key] = ("U8", (rows, columns // 2))
            entries[f"{layer}.weight_scale"] = ("F8_E4M3", (rows, columns // 16))
            entries[f"{layer}.weight_scale_2"] = ("F32", ())
    if form == "scaled":
        entries["scaled_fp8"] = ("F8_E4M3", (2,))
    names_layers = form in ("mixed", "nvfp4")
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if names_layers else {}
    return _write(path, entries, metadata)


def write_gguf(path, shapes):
    """With its matrices in Q4_K, the most used of its formats."""
    writer = gguf.GGUFWriter(path, "zeros")
    end = 0
    for key, shape in shapes.items():
        is_quantized = len(shape) == 2 and shape[1] % 256 == 0
        kind = gguf.GGMLQuantizationType["Q4_K" if is_quantized else "F32"]
        values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // values * block_bytes
        writer.add_tensor_info(key, shape, np.dtype(np.float32), size, raw_dtype=kind)
        end += size + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + end)
    return path


def write_lora(path, shapes):
    """One that changes every matrix."""
    entries = {}
    for key, shape in shapes.items():
        if key.endswith(".weight") and len(shape) == 2:
            layer = f"diffusion_model.{key.removesuffix('.weight')}"
            entries[f"{layer}.lora_down.weight"] = ("BF16", (_LORA_RANK, shape[1]))
            entries[f"{layer}.lora_up.weight"] = ("BF16", (shape[0], _LORA_RANK))
    return _write(path, entries, {})


def _write(path, entries, metadata):
    header = {"__metadata__": metadata}
    end = 0
    # The widest first, as the safetensors package orders them, so that each is aligned.
    for key, (dtype, shape) in sorted(entries.items(), key=lambda item: -_ITEM_BYTES[item[1][0]]):
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    with path.open("a+b") as file:
        file.seek(0)
        if file.read(len(start)) != start:  # or a second loader would find it changed on disk
            file.truncate(0)
            file.write(start)
            file.truncate(len(start) + end)
    return path
