"""Starts the broker from ComfyUI's process, and talks to it."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import queue
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from ..errors import SetupError, ShardweaveError, WorkerError
from . import frames, privacy, processes, variables
from .sites import SETTING, cluster_address

_ROOT = Path(__file__).resolve().parents[2]
_ENTRY = (
    # Started in the folder, the launcher of a Windows venv would keep it from being removed.
    "import os, sys; os.chdir(sys.argv[1]); sys.path.insert(0, sys.argv[1]);"
    "from shardweave.sharding.cluster.broker import main; main(sys.argv[1])"
)
_VITAL = ("raylet", "gcs_server")
_POLL_SECONDS, _POLLS_A_CHECK = 0.05, 10
_ANSWER_SECONDS = 90
"""For all but the workers' calls, which the broker itself watches."""


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise SetupError(
            "Shardweave needs Ray, which is not installed. Run this, then restart ComfyUI: "
            f'"{sys.executable}" -m pip install -r "{_ROOT / "requirements.txt"}"'
        )


class BrokerLink:
    def __init__(self) -> None:
        require_ray()
        self.address = cluster_address()
        self.folder = privacy.make_folder()
        _provide_pack(self.folder, copy=bool(self.address))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (open while the link lives)
        if self.address:
            environment = privacy.cluster_environment(_inherited())
        else:
            environment = privacy.environment(self.folder, _inherited())
        self._process = psutil.Popen(
            [sys.executable, *["-s"] * sys.flags.no_user_site, "-c", _ENTRY, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            # Ctrl+C is for ComfyUI, and the broker follows by the pipe. Windows ignores the first.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._started: set[psutil.Process] = set()
        self._vital = {"broker": self._process}
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closing = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def broken(self) -> str:
        """The name of a process that Ray cannot do without, and that has ended."""
        return next((name for name, p in self._vital.items() if not processes.running(p)), "")

    def ask(self, command: str, *arguments: object, cancelled: Callable[[], bool] = bool) -> Any:
        """Once `cancelled`, the broker is told, and still replies."""
        deadline, told = time.monotonic() + _ANSWER_SECONDS, False
        polls = itertools.count(1)
        self._send((command, *arguments))
        while True:
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
                break
            except queue.Empty:
                pass
            if next(polls) % _POLLS_A_CHECK == 0 and (name := self.broken):
                raise self._failure(f"Ray's {name} process ended")
            if command != "call" and time.monotonic() > deadline:
                raise self._failure(f"Ray did not answer within {_ANSWER_SECONDS} s")
            if not told and cancelled():
                told = True
                self._send(frames.CANCEL)
        if isinstance(reply, ShardweaveError):
            raise reply
        return reply

    def note_processes(self) -> None:
        """Records those below the broker, so that they can be ended should it die first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started = {*filter(processes.running, self._started)}
            self._started |= {*self._process.children(recursive=True)}
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                if (name := Path(process.name()).stem) in _VITAL:
                    self._vital[name] = process

    def close(self) -> None:
        with self._closing:
            self.note_processes()
            processes.end([self._process, *self._started])
            self._process.wait()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError, ValueError):  # `ask` goes on to find the broker gone
            frames.write(self._process.stdin, message)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._process.stdout as pipe:
            while True:
                self._replies.put(frames.read(pipe))
        self.close()  # at once, since a broker that was killed has not cleaned up

    def _failure(self, what: str) -> WorkerError:
        self._log.seek(0)
        said = self._log.read()[-3000:].decode(errors="replace")
        if self.address:
            what += (
                f", with {SETTING}={self.address}. Check that the cluster runs, that this machine "
                "is one of its nodes, and that ComfyUI has its token"
            )
        return WorkerError(f"Shardweave: {what}. The next job starts anew.\n\n{said}")


def folder_of(process: psutil.Process) -> Path | None:
    """The folder that a broker owns, and None for any other process."""
    with contextlib.suppress(psutil.Error):
        match process.cmdline():
            case [*_, entry, folder] if entry == _ENTRY:
                return Path(folder)
    return None


def _provide_pack(folder: Path, copy: bool) -> None:
    """Ray puts the broker's working directory on the workers' path. The pack's own folder may have
    any name and must stay off the path, so there one line stands for it, or a copy to ship."""
    if copy:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_ROOT / "sharding", folder / "shardweave/sharding", ignore=ignored)
        (folder / "shardweave/__init__.py").touch()
    else:
        (folder / "shardweave.py").write_text(f"__path__ = [{str(_ROOT)!a}]\n")


def _inherited() -> dict[str, str]:
    """Our environment, mended so that the same packages import under another home and folder."""
    mended = {**os.environ, **variables.for_broker(os.environ)}
    mended["PYTHONUSERBASE"] = site.getuserbase()
    if paths := os.environ.get("PYTHONPATH"):
        mended["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return mended
