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
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..errors import SetupError, ShardweaveError, WorkerError
from ..pack import ROOT
from ..protocol.api import CANCEL, GREETING, BrokerApi, Deaths, Heartbeat
from ..protocol.messages import NO_CALLBACKS, Callbacks, Endpoint
from ..protocol.request import Request, Result, read, write
from ..settings import RAY_ADDRESS
from . import failures, privacy, processes, temporary, variables

_ENTRY = (
    # Started in the folder, the launcher of a Windows venv would keep it from being removed.
    "import os, sys; os.chdir(sys.argv[1]); sys.path.insert(0, sys.argv[1]);"
    "from shardweave.sharding.cluster.broker import main; main(sys.argv[1])"
)
_VITAL = ("raylet", "gcs_server")
_BROKER_PID = "SHARDWEAVE_BROKER_PID"
_NO_START = "the workers could not start"
_SHOWN_LETTERS = 4000
_POLL_SECONDS = 0.05
_POLLS_PER_CHECK = 10
_ANSWER_SECONDS = 10
_START_SECONDS = 120
"""For a request that may wait for Ray or the workers to start, or for a cluster's devices."""
_CANCELLED_SECONDS = 5
"""The most silence that is waited out after a cancel."""


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise SetupError(
            f"Shardweave needs Ray, which is not installed. {failures.install_advice()}"
        )


def reap_earlier_broker() -> None:
    """ComfyUI-Manager restarts ComfyUI by `execv`, which keeps its children and forgets them. The
    broker then ends by itself, and would stay as a zombie."""
    if pid := os.environ.pop(_BROKER_PID, ""):
        with contextlib.suppress(psutil.Error):
            broker = psutil.Process(int(pid))
            if broker.ppid() == os.getpid():
                processes.wait([broker], _ANSWER_SECONDS)  # it removes its folder
                processes.end_with_descendants(broker)


class BrokerClient:
    def __init__(self, address: str) -> None:
        """`address` is that of a cluster to join. Without one, the broker starts its own Ray."""
        require_ray()
        self.address = address
        self.deaths = Deaths(())
        """The workers of a cluster that the broker has last reported dead."""
        self._started: set[psutil.Process] = set()
        self._vital: dict[str, psutil.Process] = {}
        self._outgoing: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        """By the numbers of the requests that wait for them."""
        self._closing = threading.Lock()
        self._last_logs: str | None = None
        """What Ray's own logs held when it was closed."""
        self.folder = privacy.make_folder()
        try:
            self._launch()
        except (OSError, RuntimeError) as error:  # the system refuses a process or a thread
            if self._vital:
                self.close()
            shutil.rmtree(self.folder, ignore_errors=True)
            cause = failures.limit_reached(repr(error)) or error
            raise WorkerError(f"Shardweave: {_NO_START}. {cause}") from error

    def _launch(self) -> None:
        _provide_pack(self.folder, copy=bool(self.address))
        self._files = set(self.folder.iterdir())
        """The files without which no further worker can start."""
        self._log = tempfile.TemporaryFile(dir=self.folder.parent)  # noqa: SIM115 (it stays open)
        if self.address:
            environment = privacy.cluster_environment(_inherited())
        else:
            environment = privacy.environment(self.folder, _inherited())
        # On Windows, Ray cannot start its agent by a path that is not ASCII.
        python = temporary.ascii_name(sys.executable)
        self._process = psutil.Popen(
            [python, *processes.python_flags(), "-c", _ENTRY, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            # Ctrl+C is for ComfyUI, and the broker follows by the pipe. Windows ignores the first.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._vital["broker"] = self._process
        os.putenv(_BROKER_PID, str(self._process.pid))  # `execv` keeps it, and no node sees it
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def is_broken(self) -> bool:
        """Whether Ray has lost a process, or a cleaner of temporary folders has taken its files."""
        return bool(self._ended_process()) or not all(map(Path.exists, self._files))

    def require_running(self) -> None:
        if name := self._ended_process():
            raise self._failure(f"Ray's {name} process ended")

    def start_workers(self, devices: tuple[str, ...], more: Mapping[str, str]) -> None:
        """`more` are further variables for their environment."""
        temporary.require_space(self.folder.parent)
        inherited = variables.for_workers(
            os.environ, on_cpu=devices[0] == "cpu", on_cluster=bool(self.address)
        )
        self._ask_while_starting(Request(BrokerApi.start, devices, {**inherited, **more}))

    def regroup(self, former: Sequence[int | None]) -> None:
        temporary.require_space(self.folder.parent)
        self.ask(Request(BrokerApi.regroup, former), _ANSWER_SECONDS)

    def endpoints(self) -> list[Endpoint]:
        return self._ask_while_starting(Request(BrokerApi.endpoints))

    def stop_workers(self) -> None:
        self.ask_or_close(Request(BrokerApi.stop))

    def ask_or_close(self, request: Request[BrokerApi, Result]) -> Result | None:
        """Gives None if Ray is broken. One that is frozen is ended, and the pool starts another."""
        try:
            return None if self.is_broken() else self.ask(request, _ANSWER_SECONDS)
        except WorkerError:
            self.close()
            return None

    def disown(self) -> None:
        """Closes the pipe in a fork of ComfyUI's process, where it would keep the broker alive."""
        with contextlib.suppress(ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._process.stdin.fileno(), inheritable=False)

    def close(self) -> None:
        with self._closing:
            if self._last_logs is not None:
                return
            self._last_logs = failures.logs(self.folder)
            processes.end_with_descendants(self._process, self._started)
            os.unsetenv(_BROKER_PID)
            self._outgoing.put(None)
            shutil.rmtree(self.folder, ignore_errors=True)

    def ask(
        self,
        request: Request[BrokerApi, Result],
        silence: float = _START_SECONDS,
        callbacks: Callbacks = NO_CALLBACKS,
        check: Callable[[], None] = lambda: None,
        number: int = 0,
    ) -> Result:
        """Raises after `silence` seconds with neither a reply nor a heartbeat. `check` is called
        meanwhile, and may raise too. For `number`, see `BrokerApi.deliver`."""
        polls = itertools.count(1)
        silent_for = 0.0
        has_sent_cancel = False
        replies = self._replies[number] = queue.SimpleQueue()
        self._outgoing.put((number, request))
        while True:
            began = time.monotonic()
            try:
                reply: Result | Heartbeat | ShardweaveError = replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                silent_for += min(time.monotonic() - began, 1.0)  # a machine's sleep does not count
            else:
                if isinstance(reply, ShardweaveError):
                    raise reply
                if not isinstance(reply, Heartbeat):
                    return reply
                if reply.steps and callbacks.show:
                    callbacks.show(reply.steps)
                silent_for = 0.0
            if next(polls) % _POLLS_PER_CHECK == 0:
                check()
                self.require_running()
            if silent_for > silence:
                raise self._failure(f"Ray has not answered for {silence:g} s")
            if not has_sent_cancel and callbacks.has_cancelled():
                has_sent_cancel = True
                silence = min(silence, _CANCELLED_SECONDS)
                self._outgoing.put((number, CANCEL))

    def _ask_while_starting(self, request: Request[BrokerApi, Result]) -> Result:
        """Ray itself waits for minutes for a process that will never come."""

        def check() -> None:
            self._note_processes()
            if self._ended_process() or failures.dooms_a_start(failures.logs(self.folder)):
                raise self._failure(_NO_START)

        result = self.ask(request, check=check)
        self._note_processes()
        return result

    def _note_processes(self) -> None:
        """Records the processes below the broker, so that they can be ended should it die first."""
        found = processes.descendants(self._process)
        self._started = found.union(filter(processes.running, self._started))
        for process in found:
            with contextlib.suppress(psutil.Error):
                if (name := Path(process.name()).stem) in _VITAL:
                    self._vital = self._vital | {name: process}  # another thread may be reading it
        self._files.update(privacy.ray_files(self.folder, "sockets/*"))

    def _ended_process(self) -> str:
        """The name of a process that Ray cannot do without, and that has ended. Or nothing."""
        return next((name for name, p in self._vital.items() if not processes.running(p)), "")

    def _write(self) -> None:
        """Runs on a thread of its own, since a frozen broker takes no more than the pipe holds."""
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # `ask` finds it gone
            while (message := self._outgoing.get()) is not None:
                write(pipe, message)
                del message  # it may be large, and the next may be long in coming

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._process.stdout as pipe:
            while (line := pipe.readline()) and not line.endswith(GREETING):
                pass
            while True:
                self._receive(*read(pipe))
        self.close()  # at once, since a broker that was killed has not cleaned up

    def _receive(self, number: int, message: object) -> None:
        if isinstance(message, Deaths):
            self.deaths = message
        elif isinstance(message, Heartbeat):
            self._replies[number].put(message)
        else:
            self._replies.pop(number).put(message)

    def _failure(self, what: str) -> WorkerError:
        """Ends Ray, which is of no use after any of these."""
        self.close()
        self._log.seek(0)
        said = f"{self._log.read().decode(errors='replace')}\n{self._last_logs}".strip()
        if self.address:
            what += (
                f", with {RAY_ADDRESS}={self.address}. Check that the cluster runs, that this "
                "machine is one of its nodes, and that ComfyUI has its token"
            )
        cause = temporary.full_disk(self.folder.parent) or failures.cause(said)
        lead = f"Shardweave: {what}. {cause or 'Run the job again, which starts it afresh.'}"
        return WorkerError(f"{lead}\n\n{said[-_SHOWN_LETTERS:]}")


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
        shutil.copytree(ROOT / "sharding", folder / "shardweave/sharding", ignore=ignored)
        (folder / "shardweave/__init__.py").touch()
    else:
        (folder / "shardweave.py").write_text(f"__path__ = [{str(ROOT)!a}]\n")


def _inherited() -> dict[str, str]:
    """Our environment, mended so that the same packages import under another home and folder."""
    mended = {**os.environ, **variables.for_broker(os.environ)}
    mended["PYTHONUSERBASE"] = site.getuserbase()
    if paths := os.environ.get("PYTHONPATH"):
        mended["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return mended
