"""Has the worker of One of N turn each speed trick on in turn, and time its calls.

This file is copied into `custom_nodes`.
"""

import dataclasses
import importlib
import sys
import time

import cloudpickle
from aiohttp import web
from server import PromptServer

TRICKS = ("none", "hidden state", "shared layers", "prompt embedders", "video")


def ours(name):
    return importlib.import_module(f"shardweave.{name}")


def on_the_worker(function):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return ours("nodes.runtime").RUNTIME.pool.run_function(cloudpickle.dumps(function))[0]


def cycle_through_tricks(worker):
    if hasattr(worker, "timings"):
        return
    worker.timings = []
    schedule = ours("sharding.planner.schedule")
    runner = ours("sharding.models.diffusion.runner").DiffusionRunner
    embedders = ours("sharding.split.embedders").Embedders
    run = runner.run

    def trick():
        return TRICKS[len(worker.timings) % len(TRICKS)]

    def run_with_one_trick(self, inputs, assignment):
        free = schedule.ExchangeCost(0, 0)
        has_ring = assignment.groups.ring.size > 1
        layers = schedule.LayerSplit(
            sends_hidden_state=trick() == "hidden state" and not has_ring,
            exchange=free if trick() == "shared layers" else schedule.ExchangeCost(),
        )
        inputs = dataclasses.replace(inputs, layers=layers)
        sent = worker.mesh.sent("tokens", "ulysses", "ring")
        began = time.process_time()
        outputs = run(self, inputs, assignment)
        sent = worker.mesh.sent("tokens", "ulysses", "ring") - sent
        worker.timings.append((trick(), time.process_time() - began, sent))
        return outputs

    def only_for(name, hook):
        return lambda *arguments: hook(*arguments) if trick() == name else None

    runner.run = run_with_one_trick
    embedders._before_prompt = only_for("prompt embedders", embedders._before_prompt)
    embedders._before_video = only_for("video", embedders._before_video)


@PromptServer.instance.routes.post("/cycle_through_tricks")
async def cycle(_):
    """It takes effect for the models that the worker opens from now on."""
    on_the_worker(cycle_through_tricks)
    return web.json_response(TRICKS)


@PromptServer.instance.routes.post("/take_timings")
async def take_timings(_):
    def take(worker):
        taken = worker.timings.copy()
        worker.timings.clear()
        return taken

    return web.json_response(on_the_worker(take))


NODE_CLASS_MAPPINGS = {}
