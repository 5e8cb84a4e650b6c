"""Gives a group its shared memory. Its members find each other over another back end."""

from __future__ import annotations

import logging
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol import loopback, segment
from ...tensors.pinned import pin
from .. import collectives, descriptions
from ..group import Group
from .backend import SLOT_BYTES, SLOTS, Peer, SharedMemory


class _Offer(NamedTuple):
    outbox: str
    """Empty if the member could make none."""
    addresses: dict[int, loopback.Address]
    """Where it listens for each other member."""


def join(group: Group, may_pin: bool) -> SharedMemory | None:
    """All members must call this. All get None if any of them cannot have it.

    Keep the result until the process ends: the driver must not see pinned pages unmapped.
    """
    size = SLOTS * SLOT_BYTES[group.device.type]
    listeners = {rank: loopback.Listener() for rank in group.others}
    outboxes: dict[int, mmap.mmap] = {}
    name = ""
    try:
        outboxes[group.rank], name = segment.create(size)
    except OSError as error:
        _say_unavailable(error)
    offers = _everyones(_Offer(name, {r: each.address for r, each in listeners.items()}), group)
    try:
        if all(offer.outbox for offer in offers):
            outboxes |= {rank: segment.attach(offers[rank].outbox, size) for rank in group.others}
    except OSError as error:
        _say_unavailable(error)
    if group.any(len(outboxes) < group.size):
        for listener in listeners.values():
            listener.close()
        return None

    slots = {rank: _slots(outbox, group.device, may_pin) for rank, outbox in outboxes.items()}
    sending = {r: loopback.connect(offers[r].addresses[group.rank]) for r in group.others}
    peers = {r: Peer(slots[r], sending[r], receiving=listeners[r].accept()) for r in group.others}
    return SharedMemory(group.rank, slots[group.rank], peers, group.device)


def _everyones(offer: _Offer, group: Group) -> list[_Offer]:
    own = torch.frombuffer(bytearray(descriptions.dumps(offer)), dtype=torch.uint8)
    return [descriptions.loads(bytes(each.tolist())) for each in collectives.all_gather(own, group)]


def _slots(outbox: mmap.mmap, device: torch.device, may_pin: bool) -> Sequence[Tensor]:
    data = torch.frombuffer(outbox, dtype=torch.uint8)
    if may_pin and device.type == "cuda":  # torch has no such call for Intel
        pin(data, device)
    return data.chunk(SLOTS)


def _say_unavailable(error: OSError) -> None:
    logging.warning("the workers cannot share memory (%s), so torch's back end is used.", error)
