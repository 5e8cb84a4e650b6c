"""The model files that the nodes offer: those of the stock loader, and GGUF."""

from __future__ import annotations

import os

import folder_paths
from comfy_api.latest import io

from ..sharding.checkpoint.header import stamp

_FOLDER = "diffusion_models"


def model_input() -> io.Combo.Input:
    names = set(folder_paths.get_filename_list(_FOLDER))
    for folder in filter(os.path.isdir, folder_paths.get_folder_paths(_FOLDER)):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        names.update(folder_paths.filter_files_extensions(files, [".gguf"]))
    return io.Combo.Input("unet_name", options=sorted(names), tooltip="The model file.")


def model_path(name: str) -> str:
    return os.path.abspath(str(folder_paths.get_full_path_or_raise(_FOLDER, name)))


def fingerprint(name: str | None) -> str:
    """Changes when a file is replaced under the same name, so that its node runs again."""
    path = name and folder_paths.get_full_path(_FOLDER, name)
    return str(path and stamp(path))
