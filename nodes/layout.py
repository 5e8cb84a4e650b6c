"""Shardweave Layout: which devices work, and how they are grouped."""

from __future__ import annotations

from comfy_api.latest import io

from ..sharding.host import machine
from ..sharding.layout import OFFLOAD_MODES, Layout

LayoutType = io.Custom("SHARDWEAVE_LAYOUT")


def _degree(name: str, tooltip: str) -> io.Int.Input:
    return io.Int.Input(name, default=0, min=0, max=1024, tooltip=f"{tooltip} 0 is automatic.")


class ShardweaveLayout(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ShardweaveLayout",
            display_name="Shardweave Layout",
            category="shardweave",
            description="Chooses the devices and how they share the work. "
            "replicas x ring x ulysses is the number of workers.",
            inputs=[
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="auto for every GPU, or one entry for each worker: "
                    "0,1,3 or cuda:1,cuda:0 or xpu:0,xpu:1 or cpu,cpu.",
                ),
                _degree("ulysses", "Workers that split the tokens and trade them for heads."),
                _degree("ring", "Groups that split the tokens and pass keys and values round."),
                _degree("replicas", "Groups that take different rows: prompts, images or jobs."),
                _degree("shard", "Workers that share one copy of the weights. 1 is no sharding."),
                io.Combo.Input(
                    "offload",
                    options=list(OFFLOAD_MODES),
                    default="auto",
                    tooltip="cpu keeps the blocks in RAM and streams them in. auto does so only "
                    "for those that do not fit.",
                ),
            ],
            outputs=[LayoutType.Output(display_name="layout")],
        )

    @classmethod
    def execute(
        cls, devices: str, ulysses: int, ring: int, replicas: int, shard: int, offload: str
    ) -> io.NodeOutput:
        machine.check_versions()
        layout = Layout(machine.devices(devices), ulysses, ring, replicas, shard, offload)
        return io.NodeOutput(layout)
