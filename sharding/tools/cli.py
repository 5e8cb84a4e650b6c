"""The `shardweave` command."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence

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
    comfy = workbench.comfyui(options.comfyui)
    if os.environ.pop(_INSIDE, None):
        from .bench import run

        return run(comfy, options.rounds, options.only)
    interpreter = options.python or workbench.python(comfy)
    command = [str(interpreter), str(workbench.ROOT / "__main__.py"), *argv]
    return subprocess.call(command, env={**os.environ, _INSIDE: "1"})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardweave", description="FLUX and Wan on several GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, rounds, parts, summary in (
        ("demo", 3, _PARTS[:2], "sample small random models with stock and on two workers"),
        ("bench", 9, _PARTS, "measure speed and memory, over enough rounds to quote them"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--comfyui", metavar="DIR", help="your ComfyUI (default: fetch one)")
        command.add_argument(
            "--python",
            metavar="FILE",
            help="an interpreter that already runs that ComfyUI and has Ray (default: make one)",
        )
        command.add_argument(
            "--rounds", type=_positive, default=rounds, help=f"timed rounds (default: {rounds})"
        )
        command.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    summary = "report a model file's dtypes, formats and memory, from its header"
    command = commands.add_parser("inspect", help=summary, description=summary)
    command.add_argument("file", metavar="FILE", help="a safetensors or GGUF file")
    command.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
