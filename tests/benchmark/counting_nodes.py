"""The routes and nodes with which `calls` counts. This file is copied into `custom_nodes`."""

import importlib
import pickle

import cloudpickle
import torch
from aiohttp import web
from server import PromptServer

from benchmark import profiler


def on_workers(function):
    pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
    return pool.run_function(cloudpickle.dumps(function)) if pool.workers else []


@PromptServer.instance.routes.post("/start_counting")
async def start_counting(_):
    on_workers(lambda _: profiler.start())
    profiler.start(on_this_thread=False)  # the web server's thread serves no step
    return web.json_response(None)


@PromptServer.instance.routes.post("/stop_counting")
async def stop_counting(_):
    own = profiler.stop()
    return web.Response(body=pickle.dumps([own, *on_workers(lambda _: profiler.stop())]))


def own_kernel(_, q, k, v, heads, mask=None, *__, skip_reshape=False, **options):
    if not skip_reshape:
        width = q.shape[-1] // heads
        q, k, v = (t.unflatten(-1, (-1, width)).transpose(1, 2) for t in (q, k, v))
    grouped = k.shape[1] != q.shape[1]
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=grouped)
    return output if options.get("skip_output_reshape") else output.transpose(1, 2).flatten(2)


class OverrideAttention:
    """Brings a kernel of its own, as the nodes for SageAttention do."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def patch(self, model):
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = own_kernel
        return (model,)


class DecodeRepeatedly:
    """Several of stock's nodes would add the executor's calls to both sides."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE", {}), "samples": ("LATENT", {}), "times": ("INT", {})}}

    def decode(self, vae, samples, times):
        images = [vae.decode(samples["samples"]) for _ in range(times)]
        return (images[-1],)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (OverrideAttention, DecodeRepeatedly)}
