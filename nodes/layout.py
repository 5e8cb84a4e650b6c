"""Shardweave Layout: which devices work, and how they are grouped."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from ..sharding.errors import LayoutError
from ..sharding.host import machine
from ..sharding.layout import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, Layout
from ..sharding.settings import cluster_address
from . import queued
from .runtime import RUNTIME

LayoutType = io.Custom("SHARDWEAVE_LAYOUT")
WITHOUT_ONE = "Without one, the devices of the workflow's other layout, or every GPU."

Graph = dict[str, Any]
_DEGREES = ("ulysses", "ring", "replicas", "shard")
_TWIN = re.compile(r"Shardweave\w+Loader\w*")
"""The ids of the loaders whose layouts must agree."""


def chosen(layout: Any, must_agree: bool = False) -> Layout:
    """What another node got as its optional layout. Without one, it takes the job's devices."""
    if not isinstance(layout, Layout | None):
        raise LayoutError("layout must come from a Shardweave Layout node.")
    named = dict.fromkeys(machine.devices(text, RUNTIME.pool) for text in devices_of_job())
    if layout:
        named[layout.devices] = None
    if must_agree:
        _require_one(list(named))
    return layout or Layout(next(iter(named)) if named else machine.devices("auto", RUNTIME.pool))


def devices_of_job() -> list[str]:
    """The `devices` of the running job's connected layout nodes. They are read from its graph,
    since ComfyUI may encode the prompt before it runs the diffusion model's layout node."""
    return _devices_in(RUNTIME.job.graph)


def _require_one(named: Sequence[tuple[str, ...]]) -> None:
    if len(named) > 1:
        raise LayoutError(
            "This workflow's Shardweave Layout nodes name different devices: "
            f"{' and '.join(map(','.join, named))}. All models of a job share one set of workers. "
            "Give the layouts the same devices, or use one layout."
        )


def _connected(graph: Graph) -> list[dict[str, Any]]:
    """The nodes whose output another node takes."""
    links = (value for node in graph.values() for value in node.get("inputs", {}).values())
    sources = {link[0] for link in links if is_link(link)}
    return [node for key, node in graph.items() if key in sources]


def _known(graph: Graph, value: Any) -> Any:
    """An input's value, or None where only running tells it. A primitive's is known before."""
    if not is_link(value):
        return value
    inputs = graph.get(value[0], {}).get("inputs", {})
    return inputs["value"] if list(inputs) == ["value"] else None


def _devices_in(graph: Graph) -> list[str]:
    layouts = (node for node in _connected(graph) if node["class_type"] == "ShardweaveLayout")
    texts = (_known(graph, node.get("inputs", {}).get("devices")) for node in layouts)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str)))


def _check_queued(graph: Graph, node_id: str) -> None:
    """Raises what running the layout node would raise, as far as its inputs are known by now."""
    inputs = {name: _known(graph, value) for name, value in graph[node_id]["inputs"].items()}
    machine.require_kernel(str(inputs.get("attention")))
    if not isinstance(inputs.get("devices"), str) or cluster_address():
        return  # to count a cluster's GPUs, ComfyUI's event loop would have to wait for the pool
    devices = machine.devices(inputs["devices"], RUNTIME.pool)
    Layout(devices, **{name: inputs[name] for name in _DEGREES if type(inputs.get(name)) is int})
    if any(_TWIN.fullmatch(node["class_type"]) for node in _connected(graph)):
        try:
            first = machine.devices(_devices_in(graph)[0], RUNTIME.pool)
        except LayoutError:
            return  # that layout's own check names it
        _require_one(list(dict.fromkeys([first, devices])))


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
                    "0,1,3 or 0-3 or cuda:1,cuda:0 or xpu:0,xpu:1 or cpu,cpu.",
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
    def validate_inputs(cls, devices: str | None = None) -> bool:
        """ComfyUI calls this only if it names an input, and leaves that input's checks to it.

        It raises, since the front end shows an exception's text in its pop-up, but hides a
        returned one behind a general sentence.
        """
        graph = queued.graph()
        node_id = get_executing_context().node_id
        if graph.get(node_id, {}).get("class_type") == "ShardweaveLayout":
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
