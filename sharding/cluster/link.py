"""Starts the broker from ComfyUI's process, and talks to it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..errors import SetupError, WorkerError
from . import frames, privacy

_ROOT = Path(__file__).resolve().parents[2]
_ENTRY = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from shardweave.sharding.cluster.broker import main; main(sys.argv[1])"
)


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise SetupError(
            "Shardweave needs Ray, which is not installed. Run this, then restart ComfyUI: "
            f'"{sys.executable}" -m pip install -r "{_ROOT / "requirements.txt"}"'
        )


class BrokerLink:
    def __init__(self) -> None:
        require_ray()
        self.folder = privacy.make_folder()
        # Ray puts the broker's working directory on the workers' path. There, this one line
        # stands for the pack, whose own folder may have any name and must stay off the path.
        (self.folder / "shardweave.py").write_text(f"__path__ = [{str(_ROOT)!a}]\n")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (open until close)
        self._process = subprocess.Popen(
            [sys.executable, *["-s"] * sys.flags.no_user_site, "-c", _ENTRY, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=self.folder,
            env=privacy.environment(self.folder, _inherited()),
            start_new_session=True,  # Ctrl+C is for ComfyUI; the broker follows by the pipe
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, command: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            frames.write(self._process.stdin, (command, *arguments))
            return frames.read(self._process.stdout)
        except (EOFError, OSError) as error:
            self._log.seek(0)
            tail = self._log.read()[-3000:].decode(errors="replace")
            raise WorkerError(
                f"Shardweave's Ray process ended. The next job starts a new one. It said:\n{tail}"
            ) from error

    def close(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _inherited() -> dict[str, str]:
    """Our environment, mended so that the same packages import under another home and folder."""

    variables = {**os.environ, "PYTHONUSERBASE": site.getuserbase()}
    if paths := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return variables
