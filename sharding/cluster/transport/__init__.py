"""The ways from ComfyUI's process to its workers, behind one interface."""

from __future__ import annotations

import socket

from ..sites import cluster_address
from .base import Transport
from .brokered import ClusterTransport, EmbeddedTransport
from .direct import DirectTransport


def connect() -> Transport:
    """Starts the fastest transport that this set-up allows."""
    if address := cluster_address():
        return ClusterTransport(address)
    return DirectTransport() if hasattr(socket, "AF_UNIX") else EmbeddedTransport()
