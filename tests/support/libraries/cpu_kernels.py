"""Kernels that torch lacks on a CPU. Each process imports them, so that all have the same code."""

import comfy_kitchen
import torch


def nvfp4_product(a, b, tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b, **options):
    dtype = options["out_dtype"]
    a = comfy_kitchen.dequantize_nvfp4(a, tensor_scale_a, block_scale_a, dtype)
    b = comfy_kitchen.dequantize_nvfp4(b, tensor_scale_b, block_scale_b, dtype)
    return torch.nn.functional.linear(a, b, options["bias"])
