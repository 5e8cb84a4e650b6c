"""Links an installed package into a ComfyUI."""

from __future__ import annotations

from pathlib import Path

from ..errors import SetupError
from .setup.workbench import ROOT

_NAME = "shardweave"
_MARKS = ("sharding/planner/search.py", "sharding/planner.py")
"""A copy of the pack has one of these files. The second is that of 0.2.0 and older."""


def install(comfyui: str) -> str:
    """Returns what to tell the user."""
    nodes = Path(comfyui).expanduser().absolute() / "custom_nodes"
    if not nodes.is_dir():
        raise SetupError(f"{nodes.parent} holds no custom_nodes folder. Name ComfyUI's own folder.")
    link = nodes / _NAME
    for other in nodes.iterdir():
        if other.resolve() == ROOT:
            return f"Shardweave is in {other} already."
        is_a_copy = any((other / mark).is_file() for mark in _MARKS)
        if is_a_copy and not other.name.endswith(".disabled"):
            raise SetupError(f"{other} is another copy of Shardweave. Remove it first.")
    if link.is_symlink() and not link.exists():  # to an installation that is gone
        link.unlink()
    if link.exists():
        raise SetupError(f"{link} is in the way. Move it first.")
    try:
        link.symlink_to(ROOT, target_is_directory=True)
    except OSError as error:
        raise SetupError(
            f"The link {link} cannot be made ({error.strerror}). On Windows, turn on Developer "
            f'Mode, or run: mklink /J "{link}" "{ROOT}"'
        ) from error
    return f"Linked {link} to {ROOT}. Restart ComfyUI, with the Python that has this package."
