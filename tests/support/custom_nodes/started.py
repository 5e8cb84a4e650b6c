"""`GET /started` tells how ComfyUI and each worker have their allocator and their GPUs set."""

import importlib
import os

import cloudpickle
from aiohttp import web
from server import PromptServer

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "HIP_VISIBLE_DEVICES")


@PromptServer.instance.routes.get("/started")
async def started(_):
    def settings(_):
        args = importlib.import_module("comfy.cli_args").args
        return [args.cuda_malloc, *map(os.environ.get, _VARIABLES)]

    pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
    workers = pool.run_function(cloudpickle.dumps(settings))
    return web.json_response({"comfyui": settings(None), "workers": workers})


NODE_CLASS_MAPPINGS = {}
