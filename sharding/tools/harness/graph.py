"""Builds workflows in the form that ComfyUI's `/prompt` takes."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

Output = list[Any]
"""A node's id and the number of its output."""


def randn(*shape: int) -> dict[str, Sequence[int]]:
    """A tensor, as `stand_ins.RandomValue` is told of one."""
    return {"randn": shape}


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, /, **inputs: Any) -> Output:
        number = str(len(self.nodes) + 1)
        self.nodes[number] = {"class_type": kind, "inputs": inputs}
        return [number, 0]

    def value(self, spec: Any, seed: int = 0, cached: bool = False) -> Output:
        """Unless `cached`, whatever depends on this value runs again in each job."""
        nonce = "" if cached else uuid.uuid4().hex
        return self.add("RandomValue", spec=json.dumps(spec), seed=seed, nonce=nonce)

    def stock(self, name: str, weight_dtype: str = "default") -> Output:
        return self.add("UNETLoader", unet_name=name, weight_dtype=weight_dtype)

    def sharded(
        self, name: str, layout: Mapping[str, Any] | None, weight_dtype: str = "default"
    ) -> Output:
        """With a `layout` of None, there is no layout node."""
        inputs: dict[str, Any] = {"unet_name": name, "weight_dtype": weight_dtype}
        if layout is not None:
            inputs["layout"] = self.layout(layout)
        return self.add("ShardweaveLoader", **inputs)

    def layout(self, given: Mapping[str, Any]) -> Output:
        unset = dict.fromkeys(("ulysses", "ring", "replicas", "shard"), 0)
        return self.add(
            "ShardweaveLayout", **{"devices": "auto", **unset, "offload": "auto", **given}
        )

    def lora(self, model: Output, name: str, strength: float = 1.0) -> Output:
        return self.add("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)

    def prompt(self, shape: Sequence[int], seed: int, **extras: Any) -> Output:
        return self.value([[randn(*shape), extras]], seed)

    def latent(self, shape: Sequence[int], **extras: Any) -> Output:
        return self.value({"samples": randn(*shape), **extras}, seed=3)

    def sample(self, kind: str = "KSampler", /, **inputs: Any) -> Output:
        settings = {"seed": 1, "steps": 2, "cfg": 1.0, "denoise": 1.0}
        return self.add(
            kind, **{**settings, "sampler_name": "euler", "scheduler": "simple", **inputs}
        )

    def save(self, latent: Output) -> Graph:
        self.add("SaveLatent", samples=latent, filename_prefix=uuid.uuid4().hex)
        return self

    def save_image(self, image: Output) -> Graph:
        """Saves it as a latent, which keeps its exact values."""
        return self.save(self.add("ImageAsLatent", image=image))
