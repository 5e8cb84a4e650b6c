"""The layout: which devices work, and how they are grouped."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .errors import LayoutError

OFFLOAD_MODES = ("auto", "off", "cpu")
WIRE_MODES = ("exact", "fp8")

XFUSER_KERNELS = {
    "xfuser_sdpa": ("SDPA", "torch"),
    "xfuser_cudnn": ("CUDNN", "a CUDA build of torch"),
    "xfuser_flash_2": ("FLASH", "flash-attn"),
    "xfuser_flash_3": ("FLASH_3", "flash-attn-3"),
    "xfuser_flash_4": ("FLASH_4", "flash-attn-4"),
    "xfuser_sage": ("SAGE", "sageattention"),
    "xfuser_aiter": ("AITER", "AMD's aiter"),
}
"""Each one's name in xfuser, and what it needs."""
ATTENTION_MODES = ("default", *XFUSER_KERNELS)


class Degrees(NamedTuple):
    """How the workers are grouped for one model call. The product is the number of workers.

    Ranks count through `ulysses` fastest, so that its all-to-all stays among neighbours.
    """

    replicas: int
    ring: int
    ulysses: int

    @property
    def tokens(self) -> int:
        """How many workers share one replica's tokens."""
        return self.ring * self.ulysses

    def __str__(self) -> str:
        return f"ulysses={self.ulysses} ring={self.ring} replicas={self.replicas}"


@dataclass(frozen=True)
class Layout:
    """One device for each worker, and the user's degrees. A 0 is left to the planner."""

    devices: tuple[str, ...]
    ulysses: int = 0
    ring: int = 0
    replicas: int = 0
    shard: int = 0
    offload: str = "auto"
    attention: str = "default"
    wire: str = "exact"

    def __post_init__(self) -> None:
        for name in ("ulysses", "ring", "replicas", "shard"):
            if getattr(self, name) < 0:
                raise LayoutError(f"{name}={getattr(self, name)} is negative. Use 0 for automatic.")
        modes = {"offload": OFFLOAD_MODES, "attention": ATTENTION_MODES, "wire": WIRE_MODES}
        for name, known in modes.items():
            if (value := getattr(self, name)) not in known:
                raise LayoutError(f"{name}={value!r} is not one of {', '.join(known)}.")
        if not self.choices():
            raise LayoutError(self._why_no_choice())
        if self.shard and self.workers % self.shard:
            sizes = ", ".join(map(str, divisors(self.workers)))
            raise LayoutError(
                f"shard={self.shard} does not divide the {self.workers} workers that devices "
                f"names. These work: shard={sizes}."
            )

    @property
    def workers(self) -> int:
        return len(self.devices)

    @property
    def shard_size(self) -> int:
        """The most workers that may share one copy of the weights."""
        return self.shard or self.workers

    def choices(self) -> list[Degrees]:
        """Every grouping of the workers that keeps the given numbers."""
        given = Degrees(self.replicas, self.ring, self.ulysses)
        return [
            degrees
            for degrees in _groupings(self.workers)
            if all(want in (0, have) for want, have in zip(given, degrees, strict=True))
        ]

    def _why_no_choice(self) -> str:
        given = {"ulysses": self.ulysses, "ring": self.ring, "replicas": self.replicas}
        given = {name: value for name, value in given.items() if value}
        asked = " and ".join(f"{name}={value}" for name, value in given.items())
        amount = "" if len(given) == len(Degrees._fields) else "a multiple of "
        return (
            f"With {asked}, the layout needs {amount}{math.prod(given.values())} workers, but "
            f"devices names {self.workers}. Leave a number at 0, or use one of: "
            f"{'; '.join(map(str, _groupings(self.workers)))}."
        )


def parse_devices(text: str, gpus: Sequence[str], cpu_mode: bool) -> tuple[str, ...]:
    """Turns the `devices` input into one device name for each worker.

    `gpus` are the ones that exist, such as `cuda:0`. `cpu_mode` is ComfyUI's `--cpu`.
    """
    entries = [entry for entry in re.split(r"[\s,;]+", re.sub(r"\s*:\s*", ":", text)) if entry]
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


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _groupings(workers: int) -> list[Degrees]:
    return [
        Degrees(replicas, ring, workers // replicas // ring)
        for replicas in divisors(workers)
        for ring in divisors(workers // replicas)
    ]
