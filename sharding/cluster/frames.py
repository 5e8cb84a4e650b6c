"""Messages between ComfyUI's process and the broker, or a worker."""

from __future__ import annotations

import pickle
from typing import Any

CANCEL = "cancel"
"""Sent while a call is running. All other messages are requests, each with one reply."""


def write(pipe: Any, message: object) -> None:
    data = pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL)
    pipe.write(len(data).to_bytes(8, "little"))
    pipe.write(data)
    pipe.flush()


def read(pipe: Any) -> Any:
    """Raises EOFError once the other side is gone."""
    return pickle.loads(_exactly(pipe, int.from_bytes(_exactly(pipe, 8), "little")))


def _exactly(pipe: Any, size: int) -> bytes:
    data: bytes = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data
