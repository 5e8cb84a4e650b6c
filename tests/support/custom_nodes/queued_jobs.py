"""An unknown pack's nodes for `support/mixes.py`, and a diary of what each job has done."""

import importlib
import threading

import torch
from aiohttp import web
from server import PromptServer

SERVER = PromptServer.instance
RELEASED = threading.Semaphore(0)
DIARY = {"effects": [], "statuses": {}}


def running_id():
    [job] = SERVER.prompt_queue.currently_running.values()
    return job[1]


@SERVER.routes.post("/diary/open")
async def open_diary(_):
    """From now on the status is noted as each job ends, since the next one replaces it."""
    queue = SERVER.prompt_queue
    runtime = importlib.import_module("shardweave.nodes.runtime").RUNTIME
    DIARY.update(effects=[], statuses={})

    def task_done(*args, **kwargs):
        DIARY["statuses"][running_id()] = runtime.status()
        type(queue).task_done(queue, *args, **kwargs)

    queue.task_done = task_done
    return web.json_response(None)


@SERVER.routes.post("/diary/close")
async def close_diary(_):
    del SERVER.prompt_queue.task_done
    answer = web.json_response(DIARY)
    DIARY.update(effects=[], statuses={})
    return answer


@SERVER.routes.post("/release")
async def release(_):
    RELEASED.release()
    return web.json_response(None)


class Node:
    FUNCTION = "run"
    RETURN_TYPES = ("*",)
    INPUTS = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind, {}) for name, kind in cls.INPUTS}}


class SideEffect(Node):
    """It is no output node, so nothing tells that it does more than pass its value on."""

    INPUTS = (("value", "*"), ("name", "STRING"))

    def run(self, value, name):
        DIARY["effects"].append((running_id(), name))
        return (value,)


class Hold(Node):
    """Keeps its job running until `POST /release`."""

    INPUTS = (("value", "*"), ("name", "STRING"))

    def run(self, value, name):
        SERVER.send_sync("held", {"prompt_id": running_id()})
        assert RELEASED.acquire(timeout=120)
        return (value,)


class Grain(Node):
    """Draws from the global generator, which the latest sampler has seeded."""

    INPUTS = (("latent", "LATENT"), ("name", "STRING"))

    def run(self, latent, name):
        samples = latent["samples"]
        return ({"samples": samples + samples.std() * torch.randn(samples.shape)},)


class CountingPatch(Node):
    """Its count goes on from job to job while ComfyUI's cache holds it, so their order shows."""

    INPUTS = (("model", "MODEL"), ("inside", "BOOLEAN"))
    RETURN_TYPES = ("MODEL",)

    def run(self, model, inside):
        calls = []

        def counted(x):
            calls.append(None)
            return x * (1 + 0.02 * (len(calls) % 11) + 0.1 * torch.rand(()))

        def wans_block(args, extra):
            return {"img": counted(extra["original_block"](args)["img"])}

        model = model.clone()
        if inside:
            model.set_model_patch_replace(wans_block, "dit", "double_block", 0)
            model.set_model_input_block_patch(lambda x, _: counted(x))
        else:
            model.set_model_sampler_post_cfg_function(lambda args: counted(args["denoised"]))
        return (model,)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in Node.__subclasses__()}
