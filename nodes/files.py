"""The model files that the nodes offer: those of the stock loader, and GGUF."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import folder_paths
from comfy_api.latest import io

from ..sharding.checkpoint.header import stamp

_FOLDER = "diffusion_models"
_OTHER_FOLDERS = ("checkpoints", "text_encoders", "vae")

TEXT_ENCODER_INPUTS = ("text_encoder", "clip_name", *(f"clip_name{n}" for n in range(1, 5)))


def model_input() -> io.Combo.Input:
    names = {*folder_paths.get_filename_list(_FOLDER), *_ggufs(_FOLDER)}
    return io.Combo.Input("unet_name", options=sorted(names), tooltip="The model file.")


def text_encoder_ggufs() -> list[str]:
    return sorted(_ggufs("text_encoders"))


def model_path(name: str) -> str:
    return os.path.abspath(str(folder_paths.get_full_path_or_raise(_FOLDER, name)))


def fingerprint(name: str | None, folder: str = _FOLDER) -> str:
    """Changes when a file is replaced under the same name, so that its node runs again."""
    path = name and folder_paths.get_full_path(folder, name)
    return str(path and stamp(path))


def fingerprints(inputs: Mapping[str, object]) -> list[str]:
    """Those of the checkpoints, text encoders and VAEs that a loader's inputs may name."""
    names = (value for value in inputs.values() if isinstance(value, str))
    return [fingerprint(name, folder) for name in names for folder in _OTHER_FOLDERS]


def _ggufs(kind: str) -> Iterator[str]:
    for folder in filter(os.path.isdir, folder_paths.get_folder_paths(kind)):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        yield from folder_paths.filter_files_extensions(files, [".gguf"])
