"""Shardweave Loader: takes the place of Load Diffusion Model."""

from __future__ import annotations

import functools
from typing import Any

import nodes  # ComfyUI's
from comfy_api.latest import io

from ..sharding.cluster.client import require_ray
from ..sharding.host import machine
from ..sharding.layout import Layout
from . import files
from .layout import WITHOUT_ONE, LayoutType, chosen, devices_of_job
from .runtime import RUNTIME


class ShardweaveLoader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ShardweaveLoader",
            display_name="Load Diffusion Model (Shardweave)",
            category="shardweave",
            description="Loads a diffusion model on several GPUs, in place of the stock loader.",
            inputs=[
                files.model_input(),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    default="default",
                    tooltip="As in the stock loader, but default never widens an FP8 file.",
                ),
                LayoutType.Input("layout", optional=True, tooltip=WITHOUT_ONE),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **inputs: Any) -> str:
        devices = [] if "layout" in inputs else devices_of_job()
        return str((files.fingerprint(unet_name), devices))

    @classmethod
    def execute(
        cls, unet_name: str, weight_dtype: str, layout: Layout | None = None
    ) -> io.NodeOutput:
        machine.check_versions()
        require_ray()
        from ..sharding.loading.loaders import load

        stock = functools.partial(nodes.UNETLoader().load_unet, unet_name, weight_dtype)
        return io.NodeOutput(*load(RUNTIME, stock, chosen(layout)))
