"""Shardweave Layout: which devices work, and how they are grouped."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ..sharding.errors import LayoutError
from ..sharding.host import machine
from ..sharding.host.default_devices import default_devices
from ..sharding.host.queue import running_job
from ..sharding.layout import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, Layout, workflow
from ..sharding.settings import cluster_address, current
from . import queued
from .runtime import RUNTIME

LayoutType = io.Custom("SHARDWEAVE_LAYOUT")
WITHOUT_ONE = "Without one, the devices of the diffusion model's layout, or of the GPUs panel."

_DEGREES = ("ulysses", "ring", "replicas", "shard")


def chosen(layout: Any) -> Layout:
    """What another node got as its optional layout. Without one, it takes the job's devices."""
    if not isinstance(layout, Layout | None):
        raise LayoutError("layout must come from a Shardweave Layout node.")
    job = RUNTIME.job  # from here on it is the panel's latest job
    if layout:
        return layout
    if named := workflow.shared_devices(job.graph):
        return Layout(machine.devices(named[0], RUNTIME.pool))
    return Layout(default_devices(RUNTIME.pool, job.notify))


def devices_of_job() -> list[str]:
    """The `devices` that the running job's loaders take if they have no layout. They are
    read from its graph, since ComfyUI may encode the prompt before it runs the layout node."""
    job = running_job()  # not ours, or a job that is all cached would count as the last one
    return workflow.shared_devices(job.graph if job else {}) or [current().devices]


def _check_queued(graph: workflow.Graph, node_id: str) -> None:
    """Raises what running the layout node would raise, as far as its inputs are known by now."""
    inputs = workflow.known_inputs(graph, graph[node_id])
    machine.require_kernel(str(inputs.get("attention")))
    if not isinstance(inputs.get("devices"), str) or cluster_address():
        return  # to count a cluster's GPUs, ComfyUI's event loop would have to wait for the pool
    devices = machine.devices(inputs["devices"], RUNTIME.pool)
    Layout(devices, **{name: inputs[name] for name in _DEGREES if type(inputs.get(name)) is int})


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
            "replicas x ring x ulysses is the number of GPUs.",
            inputs=[
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="auto for every GPU, or a list: "
                    "0,1,3 or 0-3 or cuda:1,cuda:0 or xpu:0,xpu:1 or cpu,cpu.",
                ),
                _degree("ulysses", "So many GPUs share one picture."),
                _degree("ring", "Like ulysses, but for models with few attention heads."),
                _degree("replicas", "So many pictures or prompts are made at once."),
                _degree("shard", "So many GPUs share one copy of the model. 1 gives each its own."),
                io.Combo.Input(
                    "offload",
                    options=list(OFFLOAD_MODES),
                    default="auto",
                    tooltip="cpu keeps the model in RAM, and fetches it at every step. auto does "
                    "so only for what does not fit.",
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
                    tooltip="fp8 halves what the GPUs exchange, and changes the picture slightly.",
                ),
            ],
            outputs=[LayoutType.Output(display_name="layout")],
        )

    @classmethod
    def validate_inputs(cls, devices: str | None = None) -> bool:
        """ComfyUI calls this only if it names an input, and leaves that input's checks to it.

        It raises, since the front end shows an exception's text in its pop-up, but hides a
        returned one behind a general sentence.
        """
        graph = queued.graph()
        node_id = get_executing_context().node_id
        if graph.get(node_id, {}).get("class_type") == workflow.LAYOUT_NODE:
            _check_queued(graph, node_id)
        return True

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
