"""Nodes that stand in for text encoders and VAEs, whose weights the demo and tests do not have.

This file is copied into a scratch ComfyUI's `custom_nodes`. It is not part of the pack's nodes.
"""

from __future__ import annotations

import gc
import json
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from aiohttp import web
from comfy.nested_tensor import NestedTensor
from server import PromptServer


def build(spec: Any, generator: torch.Generator) -> Any:
    """At any depth, replaces `{"randn": shape}`, `{"rand": shape}`, `{"tensor": values}`,
    `{"nested": tracks}` and `{"object": fields}`."""
    if isinstance(spec, list):
        return [build(inner, generator) for inner in spec]
    if not isinstance(spec, dict):
        return spec
    for name in ("randn", "rand"):
        if name in spec:
            return getattr(torch, name)(spec[name], generator=generator)
    if "tensor" in spec:
        return torch.tensor(spec["tensor"])
    if "nested" in spec:
        return NestedTensor(build(spec["nested"], generator))
    if "object" in spec:
        return SimpleNamespace(**build(spec["object"], generator))
    return {key: build(inner, generator) for key, inner in spec.items()}


class RandomValue:
    """Gives a value of any type, described in JSON. A new `nonce` defeats ComfyUI's cache."""

    RETURN_TYPES = ("*",)
    FUNCTION = "make"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"spec": ("STRING", {}), "seed": ("INT", {}), "nonce": ("STRING", {})}}

    def make(self, spec: str, seed: int, nonce: str) -> tuple[Any]:
        return (build(json.loads(spec), torch.Generator().manual_seed(seed)),)


class LoadOnly:
    """Loads a model as a sampler would, and computes nothing."""

    RETURN_TYPES = ()
    FUNCTION = "load"
    CATEGORY = "shardweave/stand-ins"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {})}}

    def load(self, model: Any) -> tuple[()]:
        with import_module("shardweave.sharding.loading.entry_points").sampling(model):
            comfy.model_management.load_models_gpu([model])
        return ()


class Allocated:
    """Reports the bytes that ComfyUI and each worker have in use."""

    RETURN_TYPES = ()
    FUNCTION = "count"
    CATEGORY = "shardweave/stand-ins"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"nonce": ("STRING", {})}}

    def count(self, nonce: str) -> dict[str, Any]:
        import cloudpickle  # the other stand-ins must load without the pack's requirements

        allocated = import_module("shardweave.sharding.tensors.heap").allocated
        pool = import_module("shardweave.nodes.runtime").RUNTIME.pool
        gc.collect()
        workers = pool.run_function(cloudpickle.dumps(lambda _: allocated()))
        return {"ui": {"bytes": [allocated(), *workers]}}


class ImageAsLatent:
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wrap"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"image": ("IMAGE", {})}}

    def wrap(self, image: torch.Tensor) -> tuple[Any]:
        return ({"samples": image},)


class PromptAsLatent:
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wrap"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"prompt": ("CONDITIONING", {})}}

    def wrap(self, prompt: Any) -> tuple[Any]:
        return ({"samples": prompt[0][0]},)


class PackedLatent:
    """Joins a video and its sound in one tensor, which SaveLatent can write."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "pack"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {})}}

    def pack(self, latent: dict[str, Any]) -> tuple[Any]:
        return ({"samples": comfy.utils.pack_latents(latent["samples"].unbind())[0]},)


@PromptServer.instance.routes.post("/trim_heap")  # type: ignore[untyped-decorator]
async def trim_heap(_: web.Request) -> web.Response:
    """A route and no node, since a job would drop the loaded models from ComfyUI's cache."""
    import_module("shardweave.sharding.tensors.heap").trim()
    return web.json_response(None)


@PromptServer.instance.routes.post("/keep_tensors_apart")  # type: ignore[untyped-decorator]
async def keep_tensors_apart(_: web.Request) -> web.Response:
    """From then on, this process allocates as a CPU worker does."""
    import_module("shardweave.sharding.tensors.heap").keep_tensors_apart()
    return web.json_response(None)


NODE_CLASS_MAPPINGS = {
    kind.__name__: kind
    for kind in (RandomValue, LoadOnly, Allocated, ImageAsLatent, PromptAsLatent, PackedLatent)
}
