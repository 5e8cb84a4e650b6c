"""This machine's memory, found without torch, whose import alone takes seconds."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from ..checkpoint.inspection import Device


def memories() -> list[Device]:
    """NVIDIA's or AMD's GPUs, or else the RAM. The inspector node asks torch, and sees Intel's."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
        lines = subprocess.check_output(query, text=True, timeout=5, stderr=subprocess.DEVNULL)
        if rows := [line.rsplit(",", 1) for line in lines.splitlines()]:
            return [Device(name, int(mebibytes) << 20) for name, mebibytes in rows]
    with contextlib.suppress(OSError, ValueError):
        if files := sorted(Path("/sys/class/drm").glob("renderD*/device/mem_info_vram_total")):
            return [Device("AMD GPU", int(file.read_text())) for file in files]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return [
            Device("no GPU found, RAM", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        ]
    return []
