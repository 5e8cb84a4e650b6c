"""Shardweave Layout: which devices work, and how they are grouped."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..sharding.errors import LayoutError
from ..sharding.host import machine
from ..sharding.layout import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, Layout
from .runtime import RUNTIME

LayoutType = io.Custom("SHARDWEAVE_LAYOUT")


def checked(layout: Any) -> Layout:
    """What another node got as its optional layout."""
    if not isinstance(layout, Layout | None):
        raise LayoutError("layout must come from a Shardweave Layout node.")
    return layout or Layout(machine.devices("auto", RUNTIME.pool))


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
                _degree("ulysses", "Workers that split the tokens and exchange them for heads."),
                _degree("ring", "Groups that split the tokens and pass keys and values round."),
                _degree("replicas", "Groups that take different rows: prompts, images or jobs."),
                _degree(
                    "shard", "Workers that share one copy of the weights (FSDP). 1 is no sharding."
                ),
                io.Combo.Input(
                    "offload",
                    options=list(OFFLOAD_MODES),
                    default="auto",
                    tooltip="cpu keeps the blocks in RAM and streams them in. auto does so only "
                    "for those that do not fit.",
                ),
                io.Combo.Input(
                    "attention",
                    options=list(ATTENTION_MODES),
                    default="default",
                    optional=True,
                    tooltip="default is ComfyUI's own kernel. The others need the xfuser package.",
                ),
                io.Combo.Input(
                    "wire",
                    options=list(WIRE_MODES),
                    default="exact",
                    optional=True,
                    tooltip="fp8 halves attention's traffic, and changes the picture slightly.",
                ),
            ],
            outputs=[LayoutType.Output(display_name="layout")],
        )

    @classmethod
    def execute(
        cls,
        devices: str,
        ulysses: int,
        ring: int,
        replicas: int,
        shard: int,
        offload: str,
        attention: str = "default",
        wire: str = "exact",
    ) -> io.NodeOutput:
        machine.check_versions()
        layout = Layout(
            devices=machine.devices(devices, RUNTIME.pool),
            ulysses=ulysses,
            ring=ring,
            replicas=replicas,
            shard=shard,
            offload=offload,
            attention=attention,
            wire=wire,
        )
        machine.require_kernel(attention)
        return io.NodeOutput(layout)
