"""Runs the commands' child processes so that a signal, at any stage, leaves nothing behind.

It needs the standard library alone. A child that starts processes of its own calls
`lifeline.hold`.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

SCRATCH = "SHARDWEAVE_SCRATCH"
"""The child's temporary folder. All of its children use that too."""

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_TIDY_SECONDS = 30


class Stopped(BaseException):
    """Like KeyboardInterrupt, for every signal that asks us to end."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raises `Stopped` once. A second Ctrl+C must not cut the tidying short."""

    def stop(number: int, _: object) -> None:
        for other in before:
            signal.signal(other, signal.SIG_IGN)
        raise Stopped(number)

    before = {number: signal.getsignal(number) for number in _SIGNALS}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def started(
    command: Sequence[str], environment: Mapping[str, str], **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """On leaving, the child, its process group and its temporary files are gone."""
    with tempfile.TemporaryDirectory(prefix="shardweave-", ignore_cleanup_errors=True) as scratch:
        child = subprocess.Popen(
            command,
            env={**environment, "TMPDIR": scratch, SCRATCH: scratch},
            # Ctrl+C is for this process, which then ends the others in the right order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            **options,
        )
        # `Stopped` can strike anywhere in the main thread. Inside `Popen.wait`, it may leave a lock
        # held, and every later wait would then hang.
        reaper = threading.Thread(target=child.wait, daemon=True)
        reaper.start()
        try:
            yield child
        finally:
            _kill_group(child)
            reaper.join()


def call(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs a child that calls `lifeline.hold`. Returns its exit code."""
    with started(command, environment, stdin=subprocess.PIPE) as child:
        assert child.stdin
        try:
            has_ended(child, seconds=math.inf)
        finally:
            child.stdin.close()
            has_ended(child, _TIDY_SECONDS)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def has_ended(child: subprocess.Popen[Any], seconds: float) -> bool:
    """Waits at most that long for a child from `started`."""
    deadline = time.monotonic() + seconds
    while child.returncode is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return child.returncode is not None


def _kill_group(child: subprocess.Popen[Any]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):  # none of it is left
            os.killpg(child.pid, signal.SIGKILL)
    elif child.returncode is None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
