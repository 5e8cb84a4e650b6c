"""The `shardweave` command."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.containers import read_header
from ..checkpoint.inspection import Device, inspect_file, sizes_of
from ..checkpoint.markdown import render
from ..errors import ShardweaveError
from ..planner.what_if import HypotheticalMachine
from ..protocol.messages import HUGE_PAGES
from . import hardware
from .install import install
from .setup import children, workbench

_INSIDE = "SHARDWEAVE_IN_WORKBENCH"
_PARTS = (
    "job",
    "speed",
    "memory",
    "weights",
    "overhead",
    "vae",
    "decode",
    "text",
    "patches",
    "exchange",
    "calls",
    "one_of_n",
)
_BENCH_PACKAGES = ("diffusers==0.43.0", "matplotlib>=3.7")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any script
    try:
        if options.command not in ("inspect", "install"):
            return _measure(options, argv)
        text = _inspect(options) if options.command == "inspect" else install(options.comfyui)
    except (ShardweaveError, OSError) as error:
        print(f"shardweave: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except children.Stopped as stop:
        print(f"\nshardweave: stopped by {stop}. Nothing is left running.", file=sys.stderr)
        return stop.exit_code
    print(text.rstrip())
    return 0


def _inspect(options: argparse.Namespace) -> str:
    described = [Device("described GPU", int(size * 2**30)) for size in options.gpus or ()]
    report = inspect_file(options.file, described or hardware.memories())
    data = dataclasses.asdict(report)
    text = render(report)
    if described:
        machine = HypotheticalMachine(
            gibibytes=options.gpus,
            teraflops=options.tflops,
            link=options.link,
            hosts=options.hosts,
            network=options.network,
        )
        sizes = sizes_of(read_header(options.file))
        if not sizes.parameters:
            raise ShardweaveError(f"{report.file} has no blocks, so there is no layout to choose.")
        data["prediction"] = machine.predict(sizes, options.tokens, options.rows)[1]
        text += f"\n### The planner's choice, a prediction\n\n{data['prediction']}"
    return json.dumps(data, indent=2) if options.json else text


def _measure(options: argparse.Namespace, argv: Sequence[str]) -> int:
    """Sets up ComfyUI and an interpreter, and runs the same command again in that."""
    interpreter = options.python
    if options.command == "doctor":  # it examines the user's own set-up, where there is one
        options.comfyui = options.comfyui or workbench.surrounding_comfyui()
        if options.comfyui and importlib.util.find_spec("torch"):
            interpreter = interpreter or sys.executable
    if os.environ.pop(_INSIDE, None):
        return _measure_inside(options)
    environment = {**os.environ, _INSIDE: "1"}
    if options.command != "doctor":  # else what huge pages give our workers counts as the split's
        environment.setdefault(HUGE_PAGES, "1")
    with children.stopping_on_signals():
        comfy = workbench.comfyui(options.comfyui)
        extras = _BENCH_PACKAGES if options.command == "bench" else ()
        interpreter = interpreter or workbench.python(comfy, extras)
        command = [str(interpreter), str(workbench.ROOT / "__main__.py"), *argv]
        return children.call(command, environment)


def _measure_inside(options: argparse.Namespace) -> int:
    from .setup import lifeline  # these need packages, which only this interpreter has

    lifeline.hold()
    comfy = workbench.comfyui(options.comfyui)
    if options.command == "doctor":
        from . import doctor

        return doctor.run(comfy, options.devices, options.report)
    from .bench.command import run

    return run(comfy, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardweave", description="ComfyUI's models on several GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, rounds, parts, summary in (
        ("demo", 3, _PARTS[:3], "run small random models with stock and on two workers"),
        ("bench", 9, _PARTS, "measure speed and memory, over enough rounds to quote them"),
    ):
        option = _with_comfyui(commands, name, summary).add_argument
        option("--rounds", type=_count, default=rounds, help=f"timed rounds (default: {rounds})")
        option("--only", nargs="+", choices=parts, default=parts, help="these parts")
    option("--out", metavar="DIR", default="shardweave-bench", help="for the table and the plot")
    option("--checkpoint", metavar="FILE", help="time your own model, and nothing else")
    option("--latent", type=_counts, metavar="C,[T,]H,W", help="its latent's shape")
    option("--prompt", type=_counts, metavar="WORDS,WIDTH", help="its prompt's shape")
    option("--compile", choices=("inductor", "cudagraphs"), help="both sides of one_of_n")
    option = _with_comfyui(commands, "doctor", "check this machine against stock").add_argument
    option("--report", type=Path, metavar="FILE", help="the file to write (shardweave-doctor.md)")

    summary = "report a model file's dtypes, formats and memory, from its header"
    option = commands.add_parser("inspect", help=summary, description=summary).add_argument
    option("file", metavar="FILE", help="a safetensors or GGUF file")
    option("--json", action="store_true", help="print JSON in place of Markdown")
    option("--gpus", type=_amounts, metavar="GIB", help="plan for these cards: 4x24, or 24,12")
    option(
        "--tflops", type=_amounts, default=HypotheticalMachine.teraflops, help="their speeds (100)"
    )
    option("--link", type=_amount, default=HypotheticalMachine.link, help="GB/s between them (12)")
    option("--hosts", type=_count, default=1, help="how many machines they are in (1)")
    option(
        "--network",
        type=_amount,
        default=HypotheticalMachine.network,
        help="GB/s between those (1.2)",
    )
    option("--tokens", type=_count, default=4608, help="of a model call (4608)")
    option("--rows", type=_count, default=1, help="of its batch: 2 with CFG (1)")

    summary = "link this package into a ComfyUI's custom_nodes"
    option = commands.add_parser("install", help=summary, description=summary).add_argument
    option("comfyui", metavar="COMFYUI_DIR", help="the folder that holds custom_nodes")
    return parser


def _with_comfyui(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("--comfyui", metavar="DIR", help="your ComfyUI (default: fetch one)")
    command.add_argument(
        "--python",
        metavar="FILE",
        help="an interpreter that already runs that ComfyUI and has Ray (default: make one)",
    )
    command.add_argument("--devices", default="auto", help="as on the layout node")
    return command


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(_count(part.strip()) for part in text.split(","))


def _amount(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _amounts(text: str) -> tuple[float, ...]:
    parts = (part.strip().lower().removesuffix("gb").rpartition("x") for part in text.split(","))
    return tuple(
        _amount(n.strip()) for times, _, n in parts for _ in range(_count(times.strip() or "1"))
    )
