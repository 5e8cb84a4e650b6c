"""Shardweave Loader: takes the place of Load Diffusion Model."""

from __future__ import annotations

import os
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..sharding.checkpoint.header import stamp
from ..sharding.cluster.link import require_ray
from ..sharding.host import machine
from ..sharding.layout import Layout
from .layout import LayoutType

_FOLDER = "diffusion_models"


def _model_names() -> list[str]:
    names = set(folder_paths.get_filename_list(_FOLDER))
    for folder in filter(os.path.isdir, folder_paths.get_folder_paths(_FOLDER)):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        names.update(folder_paths.filter_files_extensions(files, [".gguf"]))
    return sorted(names)


class ShardweaveLoader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ShardweaveLoader",
            display_name="Load Diffusion Model (Shardweave)",
            category="shardweave",
            description="Loads a diffusion model on several GPUs, in place of the stock loader.",
            inputs=[
                io.Combo.Input("unet_name", options=_model_names(), tooltip="The model file."),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    default="default",
                    tooltip="As in the stock loader, but default never widens an FP8 file.",
                ),
                LayoutType.Input("layout", optional=True, tooltip="Without one, every GPU works."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> str:
        """A file that is replaced under the same name is loaded again."""
        path = unet_name and folder_paths.get_full_path(_FOLDER, unet_name)
        return str(path and stamp(path))

    @classmethod
    def execute(
        cls, unet_name: str, weight_dtype: str, layout: Layout | None = None
    ) -> io.NodeOutput:
        machine.check_versions()
        require_ray()
        from ..sharding.host.patcher import load_model

        path = os.path.abspath(folder_paths.get_full_path_or_raise(_FOLDER, unet_name))
        return io.NodeOutput(
            load_model(path, weight_dtype, layout or Layout(machine.devices("auto")))
        )
