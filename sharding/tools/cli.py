"""The `shardweave` command."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

from ..errors import ShardweaveError
from . import workbench

_INSIDE = "SHARDWEAVE_IN_WORKBENCH"


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    try:
        comfy = workbench.comfyui(options.comfyui)
        if os.environ.pop(_INSIDE, None):
            from .bench import run

            return run(comfy, options.rounds)
        interpreter = options.python or workbench.python(comfy)
        command = [str(interpreter), str(workbench.ROOT / "__main__.py"), *argv]
        return subprocess.call(command, env={**os.environ, _INSIDE: "1"})
    except (ShardweaveError, OSError) as error:
        print(f"shardweave: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardweave", description="FLUX and Wan on several GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, rounds, summary in (
        ("demo", 3, "sample small random models with the stock loader and on two workers"),
        ("bench", 9, "the same measurements, over enough rounds to quote them"),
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
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
