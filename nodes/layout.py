"""Shardweave Layout: which devices work, and how they are grouped."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import is_link

from ..sharding.errors import LayoutError
from ..sharding.host import machine
from ..sharding.layout import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, Layout
from .runtime import RUNTIME

LayoutType = io.Custom("SHARDWEAVE_LAYOUT")
WITHOUT_ONE = "Without one, the devices of the workflow's other layout, or every GPU."


def chosen(layout: Any, must_agree: bool = False) -> Layout:
    """What another node got as its optional layout. Without one, it takes the job's devices."""
    if not isinstance(layout, Layout | None):
        raise LayoutError("layout must come from a Shardweave Layout node.")
    named = dict.fromkeys(machine.devices(text, RUNTIME.pool) for text in devices_of_job())
    if layout:
        named[layout.devices] = None
    if must_agree and len(named) > 1:
        raise LayoutError(
            "This workflow's Shardweave Layout nodes name different devices: "
            f"{' and '.join(map(','.join, named))}. All models of a job share one set of workers. "
            "Give the layouts the same devices, or use one layout."
        )
    return layout or Layout(next(iter(named)) if named else machine.devices("auto", RUNTIME.pool))


def devices_of_job() -> list[str]:
    """The `devices` of the running job's connected layout nodes. They are read from its graph,
    since ComfyUI may encode the prompt before it runs the diffusion model's layout node."""
    graph = RUNTIME.job.graph
    links = (value for node in graph.values() for value in node.get("inputs", {}).values())
    sources = {link[0] for link in links if is_link(link)}
    texts = []
    for node in (graph[key] for key in graph if key in sources):
        if node["class_type"] == "ShardweaveLayout":
            text = node["inputs"].get("devices")
            if is_link(text):  # a primitive's value is known before it runs
                text = graph.get(text[0], {}).get("inputs", {}).get("value")
            texts.append(text)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str)))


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
