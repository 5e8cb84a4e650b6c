"""Reads the layout node's `devices` input."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..errors import LayoutError

MOST_DEVICES = 64
"""Each is a process of about a gigabyte."""


def parse_devices(text: str, gpus: Sequence[str], cpu_mode: bool) -> tuple[str, ...]:
    """Turns the `devices` input into one device name for each worker.

    `gpus` are the ones that exist, such as `cuda:0`. `cpu_mode` is ComfyUI's `--cpu`.
    """
    entries = [entry for entry in re.split(r"[\s,;]+", re.sub(r"\s*:\s*", ":", text)) if entry]
    if len(entries) > MOST_DEVICES:
        raise LayoutError(
            f"devices has {len(entries)} entries, over the limit of {MOST_DEVICES}. Name fewer."
        )
    entries = [entry.lower() for entry in entries]
    known = f"This machine has: {', '.join([*gpus, 'cpu'])}."
    if entries in ([], ["auto"]):
        if cpu_mode:
            return ("cpu", "cpu")
        if not gpus:
            raise LayoutError(f"devices=auto found no CUDA, ROCm or Intel GPU. {known}")
        return tuple(gpus)

    by_index = {name.partition(":")[2]: name for name in gpus}
    devices = tuple(by_index.get(entry, entry) for entry in entries)
    for entry, device in zip(entries, devices, strict=True):
        if device != "cpu" and device not in gpus:
            raise LayoutError(f"devices names {entry!r}, which does not exist. {known}")
        if device != "cpu" and devices.count(device) > 1:
            raise LayoutError(f"devices names {device} twice, but a GPU takes one worker. {known}")
    if len({device.partition(":")[0] for device in devices}) > 1:
        raise LayoutError(f"devices mixes kinds in {text.strip()!r}. Use one kind. {known}")
    return devices
