"""The two ways from ComfyUI's process to its workers. A pool uses one of them, never both."""

from __future__ import annotations

from ...settings import cluster_address
from .base import Transport
from .brokered import BrokeredTransport
from .direct import DirectTransport


def connect() -> Transport:
    address = cluster_address()
    return BrokeredTransport(address) if address else DirectTransport()
