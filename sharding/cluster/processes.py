"""Watches and ends processes that we started. psutil checks that a pid is still that process."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_EXIT_SECONDS = 30
_CRASH = r"\*\*\* SIG\w+ received|Fatal Python error: |Windows fatal exception: "


def running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def end(processes: Sequence[psutil.Process]) -> None:
    """Returns once they are gone, and so their memory is free."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait(processes, _EXIT_SECONDS)


def wait(processes: Sequence[psutil.Process], seconds: float) -> None:
    """Waits until they are gone, or the time is up."""
    deadline = time.monotonic() + seconds
    while any(map(_holds_memory, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def freeze_descendants() -> list[psutil.Process]:
    """Suspends all processes below this one, to be ended. One that still ran could start another,
    which nothing would lead to once its parent is gone."""
    frozen: set[psutil.Process] = set()
    while found := {*filter(running, psutil.Process().children(recursive=True))} - frozen:
        frozen |= found
        for process in found:
            with contextlib.suppress(psutil.Error):  # Windows denies access to one that is ending
                process.suspend()
    return list(frozen)


def memory_kills() -> int:
    """How often Linux has ended a process for lack of RAM."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(found[1])
    return 0


def logs_of(pid: int, ray_folder: Path) -> list[Path]:
    return list(ray_folder.glob(f"session_2*/logs/**/*[-_]{pid}.*"))


def cause_of_death(pid: int, ray_folder: Path, earlier_memory_kills: int) -> str:
    if memory_kills() > earlier_memory_kills:
        return "the system ran out of RAM, and ended a process"
    for log in (log for log in logs_of(pid, ray_folder) if log.suffix == ".err"):
        text = log.read_text(encoding="utf-8", errors="replace")
        if crash := re.search(_CRASH, text):
            return f"it crashed.\nIts last words:\n{text[crash.start() :][-3000:]}"
    return "it was ended from outside, as by kill"


def _holds_memory(process: psutil.Process) -> bool:
    # Its main thread is a zombie before the last of the others has let go of the memory.
    with contextlib.suppress(psutil.NoSuchProcess):
        return running(process) or (process.is_running() and process.num_threads() > 1)
    return False
