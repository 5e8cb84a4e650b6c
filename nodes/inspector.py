"""Shardweave Inspector: what a model file holds, and what it takes to shard it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from comfy_api.latest import io

from ..sharding.checkpoint.markdown import render
from ..sharding.checkpoint.report import inspect_file
from ..sharding.host import machine
from . import files


class ShardweaveInspector(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ShardweaveInspector",
            display_name="Shardweave Inspector",
            category="shardweave",
            description="Reports a model file's dtypes, formats and memory, from its header.",
            inputs=[files.model_input()],
            outputs=[io.String.Output(display_name="report", tooltip="In Markdown.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> str:
        return files.fingerprint(unet_name)

    @classmethod
    def execute(cls, unet_name: str) -> io.NodeOutput:
        report = inspect_file(files.model_path(unet_name), machine.memories())
        text = render(report)
        return io.NodeOutput(text, ui={"text": [text], "shardweave_report": [asdict(report)]})
