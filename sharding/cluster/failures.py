"""Finds in Ray's logs why it has failed, and what the user can do about it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
from pathlib import Path

from ..pack import requirements_command
from .privacy import ray_files

_NO_THREAD = (
    r"pthread_create failed|can't start new thread|Thread creation failed"
    r"|(what\(\)|BlockingIOError|Failed to start).*Resource temporarily unavailable"
)
_LIMITS = {
    _NO_THREAD: (
        "The system's limit on processes and threads is too low. Raise it with `ulimit -u 4096` "
        "before you start ComfyUI, or with `--pids-limit` in Docker."
    ),
    r"Too many open files": (
        "The system's limit on open files is too low. Raise it with `ulimit -n 4096` before you "
        "start ComfyUI."
    ),
}
_DEAD_PROCESS = r'^Traceback.*\n  File ".*default_worker\.py"|one Ray agent failed'
_ERROR = r"^[\w.]*(?:Error|Exception): .*|Check failed: .*"
_ROUTINE = r"(?m)^\[[^\]]* I \d+ \d+\].*\n"


def logs(folder: Path) -> str:
    """What the processes of the Ray in that folder have complained of, each under its name."""
    texts = []
    for log in ray_files(folder, "logs/*.err"):
        with contextlib.suppress(OSError):  # the broker may be removing them
            text = re.sub(_ROUTINE, "", log.read_text(encoding="utf-8", errors="replace"))
            if text.strip():
                texts.append(f"In {log.name}:\n{text}")
    return "\n".join(texts)


def dooms_a_start(said: str) -> bool:
    """Ray would wait for minutes after these. Not every traceback counts, since a broken package
    may print one whenever Python starts."""
    return bool(limit_reached(said) or re.search(_DEAD_PROCESS, said, re.M))


def limit_reached(said: str) -> str:
    """Sentences that name the system's limit which these logs show, or nothing."""
    return next((advice for sign, advice in _LIMITS.items() if re.search(sign, said)), "")


def cause(said: str) -> str:
    """Sentences that name the likeliest cause, or nothing."""
    if known := limit_reached(said):
        return known
    if not (errors := re.findall(_ERROR, said, re.M)):
        return ""
    remedy = _unmet_requirement() or "The next job tries again."
    return f'The last error in Ray\'s logs is "{errors[-1].strip()}". {remedy}'


def install_advice() -> str:
    return f"Run this, then restart ComfyUI: {requirements_command()}"


def _unmet_requirement() -> str:
    from packaging.requirements import Requirement  # the pack loads without its requirements

    for needed in map(Requirement, importlib.metadata.requires("ray") or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        try:
            version = importlib.metadata.version(needed.name)
        except importlib.metadata.PackageNotFoundError:
            return f"Ray needs {needed.name}, which is not installed. {install_advice()}"
        if not needed.specifier.contains(version, prereleases=True):
            return (
                f"Ray needs {needed.name}{needed.specifier}, but {version} is installed, perhaps "
                f"by another node pack. {install_advice()}"
            )
    return ""
