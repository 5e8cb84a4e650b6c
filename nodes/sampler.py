"""Shardweave Sampler: several seeds or prompts side by side, one on each replica."""

from __future__ import annotations

import functools
from typing import Any

import nodes  # ComfyUI's
from comfy_api.latest import io

from ..sharding.host import machine
from .runtime import RUNTIME
from .stock import inputs_of


class ShardweaveSampler(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        count = io.Int.Input(
            "count", default=2, min=1, max=4096, tooltip="Seeds for each prompt, from seed on."
        )
        return io.Schema(
            node_id="ShardweaveSampler",
            display_name="KSampler (Shardweave)",
            category="shardweave",
            description="Samples several seeds, and each entry of a list of prompts, side by side.",
            inputs=[*inputs_of(nodes.KSampler), count],
            outputs=[
                io.Latent.Output(tooltip="Every job's latent in one batch, prompt by prompt.")
            ],
            is_input_list=True,
        )

    @classmethod
    def execute(cls, **lists: list[Any]) -> io.NodeOutput:
        machine.check_versions()
        from ..sharding.loading import comparison, entry_points
        from ..sharding.scheduler.sampler import jobs_of, sample

        side_by_side = functools.partial(sample, scheduler=entry_points.scheduler_of(RUNTIME))
        return io.NodeOutput(comparison.keeping_jobs(RUNTIME, jobs_of(lists), side_by_side))
