"""The `shardweave` command."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from ..checkpoint.markdown import render
from ..checkpoint.report import inspect_file
from ..errors import ShardweaveError
from . import hardware, workbench

_INSIDE = "SHARDWEAVE_IN_WORKBENCH"
_PARTS = ("speed", "memory", "weights")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    try:
        return _inspect(options) if options.command == "inspect" else _measure(options, argv)
    except (ShardweaveError, OSError) as error:
        print(f"shardweave: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _inspect(options: argparse.Namespace) -> int:
    report = inspect_file(options.file, hardware.memories())
    text = json.dumps(dataclasses.asdict(report), indent=2) if options.json else render(report)
    encoding = sys.stdout.encoding or "utf-8"  # a file's name may be in any script
    print(text.rstrip().encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _measure(options: argparse.Namespace, argv: Sequence[str]) -> int:
    interpreter = options.python
    if options.command == "doctor":  # it examines the user's own set-up, where there is one
        options.comfyui = options.comfyui or workbench.surrounding_comfyui()
        if options.comfyui and importlib.util.find_spec("torch"):
            interpreter = interpreter or sys.executable
    comfy = workbench.comfyui(options.comfyui)
    if os.environ.pop(_INSIDE, None):
        from . import bench, doctor

        if options.command == "doctor":
            return doctor.run(comfy, options.devices)
        return bench.run(comfy, options.rounds, options.only)
    interpreter = interpreter or workbench.python(comfy)
    command = [str(interpreter), str(workbench.ROOT / "__main__.py"), *argv]
    return subprocess.call(command, env={**os.environ, _INSIDE: "1"})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardweave", description="FLUX and Wan on several GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, rounds, parts, summary in (
        ("demo", 3, _PARTS[:2], "sample small random models with stock and on two workers"),
        ("bench", 9, _PARTS, "measure speed and memory, over enough rounds to quote them"),
    ):
        command = _with_comfyui(commands, name, summary)
        command.add_argument(
            "--rounds", type=_positive, default=rounds, help=f"timed rounds (default: {rounds})"
        )
        command.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    command = _with_comfyui(commands, "doctor", "check this machine's devices against stock")
    command.add_argument("--devices", default="auto", help="as on the layout node")
    summary = "report a model file's dtypes, formats and memory, from its header"
    command = commands.add_parser("inspect", help=summary, description=summary)
    command.add_argument("file", metavar="FILE", help="a safetensors or GGUF file")
    command.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    return parser


def _with_comfyui(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("--comfyui", metavar="DIR", help="your ComfyUI (default: fetch one)")
    command.add_argument(
        "--python",
        metavar="FILE",
        help="an interpreter that already runs that ComfyUI and has Ray (default: make one)",
    )
    return command


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
