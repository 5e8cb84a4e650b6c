"""What the user sets on a layout node."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..errors import LayoutError
from .degrees import Degrees, all_degrees, divisors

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
"""Each kernel's name in xfuser, and what it needs."""
ATTENTION_MODES = ("default", *XFUSER_KERNELS)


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
        given = Degrees(replicas=self.replicas, ring=self.ring, ulysses=self.ulysses)
        return [
            degrees
            for degrees in all_degrees(self.workers)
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
            f"{'; '.join(map(str, all_degrees(self.workers)))}."
        )
