"""Has the files that the job will need read while it waits for the workers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import comfy.utils

from ..monkeypatch.comfyui import reporting_progress_to
from ..protocol.messages import FilesAhead
from ..settings import cluster_address
from ..weights.read_ahead import Reader

log = logging.getLogger("shardweave")

_NOTHING = FilesAhead()


class Ahead:
    def __init__(self) -> None:
        self.reader = Reader()
        self._find: Callable[[], FilesAhead] = FilesAhead
        self._wanted: FilesAhead | None = None

    def begin_node(self, find: Callable[[], FilesAhead]) -> None:
        """`find` is called only if the node waits for the workers."""
        self._find = find
        self._wanted = None

    def waiting(self) -> AbstractContextManager[None]:
        """Encloses a wait in which the job needs nothing from the disk."""
        return nullcontext() if cluster_address() else self.reader.reading(self._files())

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Encloses the generating of a text. Dynamic VRAM reads the encoder's weights as it first
        computes with them, so the disk is idle only from the first token on."""
        show = comfy.utils.PROGRESS_BAR_HOOK
        with ExitStack() as stack:
            begin = functools.cache(lambda: stack.enter_context(self.waiting()))

            def note(*args: Any, **kwargs: Any) -> None:
                begin()
                if show:
                    show(*args, **kwargs)

            stack.enter_context(reporting_progress_to(note))
            yield

    def loading(self) -> AbstractContextManager[None]:
        """Encloses a request that may load or unload weights."""
        self._wanted = None
        return self.reader.paused()

    def for_workers(self) -> FilesAhead:
        """A cluster's workers read their own machines' copies, during a call."""
        return self._files() if cluster_address() else _NOTHING

    def _files(self) -> FilesAhead:
        if (wanted := self._wanted) is None:
            try:
                wanted = self._find()
            except Exception:  # it looks at other packs' nodes, and must never fail a job
                log.debug("Shardweave cannot tell which models come next.", exc_info=True)
                wanted = _NOTHING
            self._wanted = wanted
        return wanted
