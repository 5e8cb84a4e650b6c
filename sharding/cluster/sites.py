"""Checks that the machines of a cluster are set up as ours is."""

from __future__ import annotations

import hashlib
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from ..errors import SetupError
from ..protocol.messages import Site


def software(comfyui: str) -> dict[str, str]:
    digest = hashlib.sha256()
    root = Path(comfyui)
    for file in sorted(root.glob("comfy/**/*.py")):
        digest.update(file.read_bytes())
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = "none"
    there = (root / "comfy").is_dir()
    return {"torch": torch, f"ComfyUI in {root}": digest.hexdigest()[:12] if there else "none"}


def check_alike(sites: Sequence[Site], comfyui: str) -> None:
    for name, ours in software(comfyui).items():
        for site in sites:
            if (theirs := site.software[name]) != ours:
                raise SetupError(
                    f"The machine {site.host} has another {name} ({theirs}) than this one "
                    f"({ours}). Every machine needs the same one, at the same path."
                )
