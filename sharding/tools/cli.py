"""The `shardweave` command."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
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
from ..pack import ROOT, version
from ..planner.what_if import HypotheticalMachine
from ..protocol.messages import HUGE_PAGES
from . import hardware, installation
from .install import install, uninstall
from .setup import children

_INSIDE = "SHARDWEAVE_IN_WORKBENCH"
_PARTS = (
    "job",
    "speed",
    "memory",
    "weights",
    "overhead",
    "vae",
    "decode",
    "upscale",
    "text",
    "patches",
    "queue",
    "exchange",
    "calls",
    "one_of_n",
    "day",
)
_LINKING = {
    "install": (install, "link this package into a ComfyUI's custom_nodes"),
    "uninstall": (uninstall, "remove that link, before you remove this package"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any script
    try:
        if options.command == "inspect":
            text = _inspect(options)
        elif options.command in _LINKING:
            text = _LINKING[options.command][0](options.comfyui)
        else:
            return _measure(options, argv)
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
    """Runs the same command again, in the Python that has ComfyUI's packages."""
    if comfy_folder := os.environ.pop(_INSIDE, None):
        return _measure_inside(options, Path(comfy_folder))
    with children.stopping_on_signals():
        comfy, python = _comfyui_and_python(options)
        environment = {**os.environ, _INSIDE: str(comfy)}
        if options.command != "doctor":  # or what huge pages gain would count as the split's
            environment.setdefault(HUGE_PAGES, "1")
        print(f"Using the ComfyUI in {comfy}, with {python[0]}.", flush=True)
        return children.call([*python, str(ROOT / "__main__.py"), *argv], environment)


def _comfyui_and_python(options: argparse.Namespace) -> tuple[Path, list[str]]:
    """The user's own. Only in a clone do the demo and the benchmark set up what is not named."""
    if options.command == "doctor" or not (ROOT / "tests/support/workbench.py").is_file():
        comfy = installation.comfyui(options.comfyui)
        return comfy, installation.python(comfy, options.python)
    sys.path.append(str(ROOT / "tests"))
    workbench = importlib.import_module("support.workbench")
    comfy = workbench.comfyui(options.comfyui)
    extras = workbench.BENCH_PACKAGES if options.command == "bench" else ()
    return comfy, installation.python(comfy, options.python or str(workbench.python(comfy, extras)))


def _measure_inside(options: argparse.Namespace, comfy: Path) -> int:
    installation.require_packages()
    from .setup import lifeline  # these need packages, which only this interpreter has

    lifeline.hold()
    if options.command == "doctor":
        from . import doctor

        return doctor.run(comfy, options.devices, options.report)
    from .bench.command import run

    return run(comfy, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardweave", description="ComfyUI's models on several GPUs.")
    parser.add_argument("--version", action="version", version=f"Shardweave {version()}")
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

    for name, (_, summary) in _LINKING.items():
        option = commands.add_parser(name, help=summary, description=summary).add_argument
        option("comfyui", metavar="COMFYUI_DIR", help="the folder that holds custom_nodes")
    return parser


def _with_comfyui(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    default = "yours" if name == "doctor" else "yours, or in a git clone a new one"
    command.add_argument("--comfyui", metavar="DIR", help=f"ComfyUI's folder (default: {default})")
    command.add_argument("--python", metavar="FILE", help=f"its Python (default: {default})")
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
