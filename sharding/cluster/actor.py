"""The Ray actor: a thin shell that hands requests to a worker and reports how they went."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import re
import traceback
from dataclasses import dataclass
from typing import Any

_OUT_OF_MEMORY = re.compile(r"MemoryError|out.of.(device.)?memory|can't allocate memory", re.I)
"""By their words, since torch's CPU allocator, NCCL and XPU raise plain errors."""


@dataclass(frozen=True)
class Reply:
    value: bytes = b""
    """Pickled, so that the broker needs none of its classes."""
    failure: str = ""
    """A traceback, or what is known of the worker's death."""
    out_of_memory: bool = False
    warnings: tuple[str, ...] = ()
    """What ComfyUI's code logged meanwhile, such as a LoRA that does not fit its layer."""


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Actor:
    def __init__(self, rank: int, restored: dict[str, str | None]) -> None:
        """`restored` undoes what the broker and Ray changed in the environment for Ray's sake."""
        for name, value in restored.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        self._rank = rank
        self._worker: Any = None
        self._warnings = _Warnings()
        logging.getLogger().addHandler(self._warnings)

    def handle(self, request: bytes) -> Reply:
        self._warnings.messages.clear()
        try:
            method, arguments = pickle.loads(request)
            if self._worker is None:
                gc.disable()  # a fifth of the imports' time; the worker turns it on again
                from ..rank.boot import boot  # torch loads only now, in the restored environment

                self._worker = boot(self._rank, *arguments)
                return Reply(pickle.dumps(os.getpid()))
            value = pickle.dumps(self._worker.handle(method, arguments))
        except Exception as error:
            full = bool(_OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"))
            return Reply(failure=traceback.format_exc(), out_of_memory=full)
        return Reply(value, warnings=tuple(self._warnings.messages))
