"""The nodes of `one_of_n`. This file is copied into a scratch ComfyUI's `custom_nodes`."""

from __future__ import annotations

import itertools
import time
from importlib import import_module
from typing import Any

import cloudpickle
import comfy.model_management
import comfy.sample
import torch


def _pool() -> Any:
    return import_module("shardweave.nodes.runtime").RUNTIME.pool


class OneOfN:
    """A layout with ComfyUI's own device for all workers, of which only the first is real."""

    RETURN_TYPES = ("*",)
    FUNCTION = "make"
    CATEGORY = "shardweave/stand-ins"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"ulysses": ("INT", {}), "ring": ("INT", {})}}

    def make(self, ulysses: int, ring: int) -> tuple[Any]:
        import_module("shardweave.sharding.tools.bench.lone_worker").play_all_ranks(_pool())
        devices = (str(comfy.model_management.get_torch_device()),) * (ulysses * ring)
        layout = import_module("shardweave.sharding.layout").Layout
        # Unsharded, since the other ranks' weights cannot be made up.
        return (layout(devices, ulysses=ulysses, ring=ring, shard=1),)


class TimeSteps:
    """Samples, and reports the seconds of each step but the first. On a CPU they are processor
    time, ComfyUI's and the worker's together, on which other programs have little effect."""

    RETURN_TYPES = ()
    FUNCTION = "sample"
    CATEGORY = "shardweave/stand-ins"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        kinds = {"model": "MODEL", "positive": "CONDITIONING", "latent_image": "LATENT"}
        kinds |= {"steps": "INT", "on_workers": "BOOLEAN"}
        return {"required": {name: (kind, {}) for name, kind in kinds.items()}}

    def sample(
        self, model: Any, positive: Any, latent_image: Any, steps: int, on_workers: bool
    ) -> dict[str, Any]:
        device = comfy.model_management.get_torch_device()
        read_clock = cloudpickle.dumps(lambda _: time.process_time())
        readings = []

        def after_step(*_: object) -> None:
            if device.type != "cpu":
                torch.get_device_module(device).synchronize(device)
                readings.append(time.perf_counter())
            else:
                workers = _pool().run_function(read_clock)[0] if on_workers else 0
                readings.append(time.process_time() + workers)

        latent = latent_image["samples"]
        noise = comfy.sample.prepare_noise(latent, 1)
        comfy.sample.sample(
            model, noise, steps, 1.0, "euler", "simple", positive, positive, latent,
            callback=after_step, seed=1,
        )  # fmt: skip
        return {"ui": {"seconds": [end - start for start, end in itertools.pairwise(readings)]}}


NODE_CLASS_MAPPINGS = {"OneOfN": OneOfN, "TimeSteps": TimeSteps}
