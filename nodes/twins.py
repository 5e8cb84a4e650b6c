"""Our twin of each further stock loader: its inputs and outputs, and then a layout."""

from __future__ import annotations

from typing import Any

import nodes  # ComfyUI's
from comfy_api.latest import io

from ..sharding.cluster.client import require_ray
from ..sharding.host import machine
from . import files
from .layout import WITHOUT_ONE, LayoutType, chosen, devices_of_job
from .runtime import RUNTIME
from .stock import inputs_of, outputs_of

_KINDS = {
    "CheckpointLoaderSimple": "checkpoint",
    "CLIPLoader": "clip",
    "DualCLIPLoader": "clip",
    "TripleCLIPLoader": "clip",
    "QuadrupleCLIPLoader": "clip",
    "LTXAVTextEncoderLoader": "clip",
    "VAELoader": "vae",
    "LTXVAudioVAELoader": "vae",
}
"""For each stock node, what it loads."""
_DESCRIPTIONS = {
    "checkpoint": "Loads a checkpoint's model, text encoder and VAE on several GPUs.",
    "clip": "Loads a text encoder with its layers spread over several GPUs.",
    "vae": "Loads a VAE that decodes and encodes on several GPUs at once, with no tiles.",
}


def twins() -> list[type[io.ComfyNode]]:
    """ComfyUI has loaded its own nodes by now. An older one lacks some."""
    return [_twin_of(name) for name in _KINDS if name in nodes.NODE_CLASS_MAPPINGS]


def _twin_of(name: str) -> type[io.ComfyNode]:
    stock = nodes.NODE_CLASS_MAPPINGS[name]
    kind = _KINDS[name]

    class Twin(io.ComfyNode):  # type: ignore[misc]
        @classmethod
        def define_schema(cls) -> io.Schema:
            gguf = files.text_encoder_ggufs() if kind == "clip" else []
            groups = stock.INPUT_TYPES()
            names = [*groups["required"], *groups.get("optional", ())]
            tooltips = dict.fromkeys(names, "As in the stock loader.")
            return io.Schema(
                node_id=f"Shardweave{name}",
                display_name=f"{nodes.NODE_DISPLAY_NAME_MAPPINGS.get(name, name)} (Shardweave)",
                category="shardweave",
                description=_DESCRIPTIONS[kind],
                inputs=[
                    *inputs_of(
                        stock, tooltips, more_options=dict.fromkeys(files.TEXT_ENCODER_INPUTS, gguf)
                    ),
                    LayoutType.Input("layout", optional=True, tooltip=WITHOUT_ONE),
                ],
                outputs=outputs_of(stock),
            )

        @classmethod
        def fingerprint_inputs(cls, **inputs: Any) -> str:
            devices = [] if "layout" in inputs else devices_of_job()
            return str((files.fingerprints(inputs), devices))

        @classmethod
        def execute(cls, layout: Any = None, **inputs: Any) -> io.NodeOutput:
            machine.check_versions()
            require_ray()
            from ..sharding.loading.loaders import load

            def run_stock() -> Any:
                outputs = getattr(stock(), stock.FUNCTION)(**inputs)
                return getattr(outputs, "args", outputs)

            return io.NodeOutput(*load(RUNTIME, run_stock, chosen(layout)))

    Twin.__name__ = f"Shardweave{name}"
    return Twin
