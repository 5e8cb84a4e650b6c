"""GGUF files that the gguf package quantizes and writes, as converters have it do."""

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.synthetic_gguf import finish


def wan(library):
    return load_file(library.path(library.checkpoint("wan", "fp32")))


def write(path, tensors, formats, metadata=None, shapes=None):
    """The tensors that `formats` leaves out stay F32. `shapes` are those to write in place of
    their own. Gives the name of a safetensors file with the decoded weights."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # the architecture, which stable-diffusion.cpp leaves out
    for key, text in (metadata or {}).items():
        writer.add_string(key, text)
    decoded = {}
    for key, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[formats.get(key, "F32")]
        values = tensor.reshape((shapes or {}).get(key, tensor.shape)).numpy()
        if kind.name == "Q8_K":  # the package can neither encode nor decode it
            data = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        else:
            data = gguf.quants.quantize(values, kind)
            decoded[key] = torch.tensor(gguf.quants.dequantize(data, kind)).view(tensor.shape)
        writer.add_tensor(key, data, raw_dtype=kind)
    finish(writer)
    return synthetic.save(path.with_suffix(".decoded.safetensors"), decoded, metadata).name


def is_convolution_in_sd_cpp(key):
    return key.endswith((".proj_in.weight", ".proj_out.weight"))


def write_as_sd_cpp(path, tensors, metadata):
    shapes = {key: (*t.shape, 1, 1) for key, t in tensors.items() if is_convolution_in_sd_cpp(key)}
    assert shapes
    formats = {key: "Q8_0" for key in tensors if ".attn1." in key and key.endswith("weight")}
    return write(path, tensors, formats | dict.fromkeys(shapes, "F16"), metadata, shapes)
