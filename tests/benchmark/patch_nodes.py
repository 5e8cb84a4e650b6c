"""The benchmark's nodes: one patches Wan as three popular ones do, and one times our checks.

This file is copied into a scratch ComfyUI's `custom_nodes`. It is not part of the pack's nodes.
"""

from __future__ import annotations

import time
from importlib import import_module
from statistics import median
from types import MethodType
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.attention import optimized_attention
from torch import Tensor

_CHUNKS = 4
_SCALE = 5.0
_MOST_GROWTH = 2.5
_BLEND = 0.25
_RUNS = 21


def in_chunks(layers: Any, tokens: Tensor) -> Tensor:
    chunks = tokens.chunk(_CHUNKS, dim=1)
    return torch.cat([type(layers).forward(layers, chunk) for chunk in chunks], dim=1)


def other_kernel(_: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: Any) -> Tensor:
    q, k, v = (t.view(*t.shape[:2], heads, -1).transpose(1, 2) for t in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def guided_away_from(unwanted: Tensor) -> Any:
    """A cross-attention with normalized attention guidance (NAG) for the batch's first row."""

    def forward(layer: Any, x: Tensor, context: Tensor, transformer_options: Any, **_: Any) -> Any:
        def attend(q: Tensor, words: Tensor) -> Any:
            k = layer.norm_k(layer.k(words))
            return optimized_attention(
                q, k, layer.v(words), layer.num_heads, transformer_options=transformer_options
            )

        q = layer.norm_q(layer.q(x))
        plain = attend(q, context)
        first = plain[:1]
        guided = torch.lerp(attend(q[:1], unwanted), first, _SCALE)
        growth = guided.norm(1, -1, keepdim=True) / first.norm(1, -1, keepdim=True)
        guided = guided * (_MOST_GROWTH / growth).clamp(max=1)
        return layer.o(torch.cat([torch.lerp(first, guided, _BLEND), plain[1:]]))

    return forward


class PopularPatches:
    """A feed-forward in chunks, another attention kernel, and NAG."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {}), "unwanted": ("CONDITIONING", {})}}

    def patch(self, model: Any, unwanted: Any) -> tuple[Any]:
        model = model.clone()
        network = model.get_model_object("diffusion_model")
        device = comfy.model_management.get_torch_device()
        guided = guided_away_from(network.text_embedding.to(device)(unwanted[0][0].to(device)))
        for index, block in enumerate(network.blocks):
            path = f"diffusion_model.blocks.{index}"
            model.add_object_patch(f"{path}.ffn.forward", MethodType(in_chunks, block.ffn))
            model.add_object_patch(
                f"{path}.cross_attn.forward", MethodType(guided, block.cross_attn)
            )
        model.model_options["transformer_options"]["optimized_attention_override"] = other_kernel
        return (model,)


class TimeChecks:
    """Reports the median seconds that the checks take before a run, and in each further step."""

    RETURN_TYPES = ()
    FUNCTION = "measure"
    CATEGORY = "shardweave/stand-ins"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {}), "after": ("LATENT", {})}}

    def measure(self, model: Any, after: Any) -> dict[str, Any]:
        sampling = import_module("shardweave.sharding.loading.entry_points").sampling

        def checked(run: Any, since: float) -> float:
            run.find()
            code = run.runtime.code
            run.weights.requests.process_state(code.differing(code.changed()))
            return time.perf_counter() - since

        times = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            with sampling(model) as run:
                times.append((checked(run, began), checked(run, time.perf_counter())))
        return {"ui": {"seconds": list(map(median, zip(*times, strict=True)))}}


NODE_CLASS_MAPPINGS = {"PopularPatches": PopularPatches, "TimeChecks": TimeChecks}
