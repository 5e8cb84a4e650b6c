"""The ways from ComfyUI's process to its workers, behind one interface."""

from __future__ import annotations

from ..sites import cluster_address
from .base import Transport
from .brokered import ClusterTransport
from .direct import DirectTransport


def connect() -> Transport:
    address = cluster_address()
    return ClusterTransport(address) if address else DirectTransport()
