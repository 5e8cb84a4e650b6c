"""The bytes in which workers describe values to each other.

torch's sockets take no token, so any local user can reach them, and a pickle can run any code. A
pool's workers therefore sign their pickles, with a secret that never crosses those sockets, and
open no others. Processes that share no secret exchange plain data, and unpickle nothing.
"""

from __future__ import annotations

import hmac
import pickle
from typing import Any

from ..errors import WorkerError
from . import plain_data

_HASH = "sha256"
_SIGNATURE_BYTES = 32

_secret = b""


def use_secret(secret: bytes) -> None:
    """All processes that exchange descriptions must be given the same one, or none."""
    global _secret
    _secret = secret


def dumps(value: object) -> bytes:
    if not _secret:
        return plain_data.dumps(value)
    data = pickle.dumps(value)
    return hmac.digest(_secret, data, _HASH) + data


def loads(message: bytes) -> Any:
    if not _secret:
        return plain_data.loads(message)
    signature = message[:_SIGNATURE_BYTES]
    data = message[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(_secret, data, _HASH)):
        raise WorkerError(
            "A message between the workers lacks their signature, so it was not opened: it was "
            "damaged on its way, or another program sent it."
        )
    return pickle.loads(data)
