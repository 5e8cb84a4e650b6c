"""Which of ComfyUI's and torch's code and settings differ between this process and the workers."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice

import comfy.model_management

from ..changes.sweep import Entries, Entry, Sweep, is_from_a_node
from ..cluster.pool import Pool
from ..protocol.rejections import Place
from ..protocol.request import Request
from ..worker.interface import WorkerApi


class ReplacedCode:
    """The workers are asked once about each name, and again when it changes here."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._sweep = Sweep()
        self._generation = -1
        self._asked = 0
        """How many of the sweep's first entries the running workers have compared."""
        self._from_the_start: dict[Place, Entry] = {}
        self._later: dict[tuple[Place, int], bool] = {}
        """For each checksum that a place has had since, whether the workers' is another."""
        self._latest: tuple[Entries | None, Entries] = (None, {})
        """The latest question to `differing`, and its answer."""

    def changed(self) -> Entries:
        """Gives what has changed in this process since it was first seen. It asks no worker."""
        return self._sweep.changed()

    def fingerprint(self) -> Hashable:
        """Gives a value that differs whenever the replaced code does. A node's function counts by
        its identity, since two with the same code may hold other values."""
        return frozenset(
            (place, entry.checksum, is_from_a_node(entry.value) and id(entry.value))
            for place, entry in self.changed().items()
        )

    def differing_now(self) -> Entries:
        return self.differing(self.changed())

    def differing(self, changed: Entries) -> Entries:
        """All in which the running workers differ from that state of this process. It is the
        same object until that changes."""
        if self._generation != self._pool.generation:
            self._generation = self._pool.generation
            self._asked = 0
            self._from_the_start = {}
            self._later = {}
        first = self._sweep.first
        if self._asked < len(first):
            found = self._compare(dict(islice(first.items(), self._asked, None)))
            # As it is imported, ComfyUI picks other kernels for CPU workers than for its own GPU.
            own_kind = comfy.model_management.get_torch_device().type
            is_alike = self._pool.devices[0].startswith(own_kind)
            self._from_the_start |= {
                p: entry for p, entry in found.items() if is_alike or is_from_a_node(entry.value)
            }
            self._asked = len(first)
        elif changed is self._latest[0]:
            return self._latest[1]
        if new := {
            p: entry for p, entry in changed.items() if (p, entry.checksum) not in self._later
        }:
            found = self._compare(new)
            self._later |= {(place, entry.checksum): place in found for place, entry in new.items()}
        since = {p: entry for p, entry in changed.items() if self._later[p, entry.checksum]}
        untouched = {p: entry for p, entry in self._from_the_start.items() if p not in changed}
        self._latest = (changed, untouched | since)
        return self._latest[1]

    def _compare(self, entries: Entries) -> dict[Place, Entry]:
        checksums = {place: entry.checksum for place, entry in entries.items()}
        replies = self._pool.call(Request(WorkerApi.differing_code, checksums))
        # A worker that has not imported a module yet would get the file's code.
        return {
            place: entries[place]
            for reply in replies
            for place, is_imported in reply.items()
            if is_imported or is_from_a_node(entries[place].value)
        }
