"""What the parts of one run share: the models, the servers and the table of speed-ups."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from ..harness.server import Server
from .figures import Figures
from .speed import Case, Rig, Settings, Timed

MIB = 1 << 20


@dataclass
class Bench:
    """Each server starts when a part first needs it, and ends with the `stack`."""

    comfyui: Path
    scratch: Path
    stack: contextlib.ExitStack
    devices: tuple[str, ...]
    gpus: Sequence[str]
    """All that were found."""
    rounds: int
    figures: Figures
    checkpoint: Path | None = None
    """The user's own model."""
    nodes: list[Path] = field(default_factory=list)
    """Files of further nodes, for every server."""

    @property
    def models(self) -> Path:
        return self.scratch / "models"

    @property
    def on_cpu(self) -> bool:
        return self.devices[0] == "cpu"

    @cached_property
    def ours(self) -> Server:
        return self.start("cpu" if self.on_cpu else "", "the workers")

    @cached_property
    def pair(self) -> Rig:
        """Our server and stock's, for a part that needs no ceiling."""
        return Rig(self.ours, self.start(self.devices[0], "the stock loader"), (), self.devices)

    @cached_property
    def rig(self) -> Rig:
        pair = self.pair
        return replace(pair, others=[self.start(each, "the ceiling") for each in self.devices[1:]])

    def start(self, device: str, purpose: str) -> Server:
        return self.stack.enter_context(self.server(device, purpose))

    def server(self, device: str, purpose: str, *flags: str) -> Server:
        """With no `device`, it sees all GPUs."""
        given = ["--cpu"] if device == "cpu" else on_gpu(device, self.gpus)
        if device != "cpu" and not self.checkpoint:
            given.append("--force-fp32")  # so that the error shows the split and not rounding
        print(f"Starting a ComfyUI for {purpose}.", flush=True)
        return Server(
            self.comfyui,
            Path(tempfile.mkdtemp(dir=self.scratch)),
            self.models,
            [*given, *flags],
            {"OMP_NUM_THREADS": "1"},
            self.nodes,
            self.checkpoint and self.checkpoint.parent,
        )

    def time(
        self,
        cases: Sequence[tuple[Timed, Settings]],
        rivals: Mapping[str, Callable[[], float]] | None = None,
    ) -> None:
        """Prints a table of speed-ups. `rivals` give another library's, by a case's title."""
        figures = self.figures
        rig = self.rig
        is_first = not figures.speeds
        precision = "" if self.checkpoint else ", in fp32"
        figures.table(
            f"Warm jobs{precision}, of two steps unless named. Medians of {self.rounds} rounds.",
            "Job", "Stock", "Shardweave", "Speed-up", "Of the ceiling", "Weights on a worker",
            "Error",
        )  # fmt: skip
        for case, layout in cases:
            speed = rig.measure(case, layout, self.rounds, (rivals or {}).get(case.title))
            held = max(worker["weight_bytes"] for worker in rig.ours.status()["workers"]) / MIB
            figures.speeds.append(speed)
            figures.row(
                case.title,
                f"{speed.stock_seconds:.2f} s",
                f"{speed.seconds:.2f} s",
                f"{speed.speed_up:.2f}x",
                "{:.0%} ({:.0%} to {:.0%})".format(speed.of_ceiling, *speed.spread),
                f"{held:,.1f} MiB" if isinstance(case, Case) else "",
                f"{speed.error:.1e}",
            )
        if is_first:
            figures.say(
                "\nThe ceiling is stock's time while stock jobs load the other devices, over their"
                "\nnumber. The error is the result's relative L2 distance from stock's."
            )
        for speed in figures.speeds[-len(cases) :]:
            if speed.rival:
                figures.say(
                    f"diffusers' context parallelism gave {speed.rival:.2f}x on a Wan of these "
                    f"sizes. Our speed-up is {speed.speed_up / speed.rival:.2f} times that."
                )


def on_gpu(device: str, found: Sequence[str]) -> list[str]:
    """ComfyUI's flags for one of the GPUs that were found, or with no `device`, for all of them.
    Each must then keep its number, also where one before it is left out."""
    last = torch.device(device or found[-1]).index
    indices = [last] if device else list(range(last + 1))
    if not device and found[0] == "cuda:0":
        return []
    if found[0].startswith("xpu"):
        return ["--oneapi-device-selector", f"level_zero:{indices[0]}"] if device else []
    # The flag replaces the user's own list, within which torch has counted.
    listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [listed.split(",")[index] if listed else str(index) for index in indices]
    return ["--cuda-device", ",".join(names)]
