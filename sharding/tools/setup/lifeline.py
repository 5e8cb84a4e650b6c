"""Ties a process, and all that it starts, to the parent that runs it by `children.call`.

The parent holds our standard input open. It closes when the parent is told to stop, and also when
the parent is killed outright, which is all that SIGTERM means on Windows. Raising an exception
would not do: the main thread may be waiting for a job that runs for minutes.
"""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import threading
from typing import NoReturn

from ...cluster import client, processes
from .children import SCRATCH


def hold() -> None:
    """Call this before anything is started."""
    # The pipe moves to a private descriptor. On Windows, a library that looks at standard input
    # while it loads would wait for our read.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    ending = threading.Lock()
    atexit.register(ending.acquire)  # the main thread fails with its servers, and must wait for us
    threading.Thread(target=_watch, args=[pipe, os.environ[SCRATCH], ending], daemon=True).start()


def _watch(pipe: int, scratch: str, ending: threading.Lock) -> NoReturn:
    os.read(pipe, 1)
    ending.acquire()
    with open(os.devnull, "wb") as nowhere:  # or the main thread would report its servers' deaths
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    sys.setswitchinterval(1e-4)  # the main thread may be busy, and each file takes several calls
    while frozen := processes.freeze_descendants():
        # A pool's folder is outside `scratch` where Ray's sockets need a shorter path.
        folders = [folder for process in frozen if (folder := client.folder_of(process))]
        processes.end(frozen)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
