"""The benchmark's results, as tables in Markdown and as a plot."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from pathlib import Path

from .speed import Speed


@dataclass
class Figures:
    """Prints each line as it comes, since a whole run takes long."""

    lines: list[str] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)

    def say(self, text: str = "") -> None:
        self.lines.append(text)
        print(text, flush=True)

    def table(self, caption: str, *titles: str) -> None:
        self.say(f"\n{caption}\n")
        self.row(*titles)
        self.say("|---" * len(titles) + "|")

    def row(self, *cells: object) -> None:
        self.say(f"| {' | '.join(map(str, cells))} |")

    def verdict(self, title: str, measured: str, target: str, met: bool) -> None:
        self.row(title, measured, target, "yes" if met else "NO")

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "bench.md").write_text("\n".join(self.lines) + "\n", encoding="utf-8")
        print(f"\nWrote {folder / 'bench.md'}")
        if self.speeds:
            try:
                self._plot(folder / "bench.png")
                print(f"Wrote {folder / 'bench.png'}")
            except ImportError:
                print("For a plot, install matplotlib.")

    def _plot(self, file: Path) -> None:
        figure = importlib.import_module("matplotlib.figure").Figure(
            figsize=(8, 1.2 + 0.9 * len(self.speeds)), layout="constrained"
        )
        axes = figure.subplots()
        series: dict[str, tuple[list[float | None], str]] = {
            "The ceiling": ([speed.ceiling for speed in self.speeds], "#c9ced6"),
            "Shardweave": ([speed.speed_up for speed in self.speeds], "#2f6fde"),
            "diffusers, over its own one device": ([s.rival for s in self.speeds], "#e8913a"),
        }
        for place, (label, (values, colour)) in enumerate(series.items()):
            if known := {row + 0.27 * (place - 1): v for row, v in enumerate(values) if v}:
                bars = axes.barh(list(known), list(known.values()), 0.25, color=colour, label=label)
                axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="#444", linewidth=0.8)
        axes.set_yticks(range(len(self.speeds)), [speed.title for speed in self.speeds])
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xlabel("Speed-up over stock ComfyUI on one device")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(file, dpi=100)
