"""Has workers that an exception has stopped prove that they may stay. See Note [Errors in step]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..protocol.messages import NO_CALLBACKS, TimeLimits
from ..protocol.request import Reply, Request, pack
from ..worker.interface import WorkerApi
from .transport.base import Transport

_PROOF_SECONDS = 20
"""The proof takes milliseconds, but a GPU first ends the kernels that it has been given."""


def after_a_stop(
    transport: Transport, ranks: Sequence[int], replies: dict[int, Reply], silence: float
) -> dict[int, Reply]:
    """Gives a request's replies as they are, unless the proof fails. Then it gives the exception
    as a fault, since that is the likelier cause of whatever has spoilt the proof."""
    for rank, reply in replies.items():
        if reply.stop:
            request = pack(Request(WorkerApi.recover, ranks))
            limits = TimeLimits(silence, total=_PROOF_SECONDS)
            proofs = transport.deliver(request, ranks, limits, NO_CALLBACKS)
            if proofs and all(proof.result for proof in proofs.values()):
                break
            return {rank: replace(reply, fault=reply.stop.fault, stop=None)}
    return replies
