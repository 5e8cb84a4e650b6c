"""Gives the real pool real workers, each a forked process with a simulated card.

A transport takes the place of Ray. This is the one file of the simulation that knows the pack's
internals.
"""

import contextlib
import logging
import math
import multiprocessing
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import torch

from shardweave.sharding.cluster.actor import Actor, reply_to
from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.cluster.transport import Transport
from shardweave.sharding.layout.seats import carried_over
from shardweave.sharding.planner import activations, search
from shardweave.sharding.planner.what_if import HypotheticalMachine
from shardweave.sharding.protocol.in_step import StoppedInStep
from shardweave.sharding.protocol.messages import Rendezvous
from shardweave.sharding.protocol.request import Reply, pack, unpack
from shardweave.sharding.split.rules.trials import Trial

from .cards import GIB
from .faults import Crash, Fault, LeftToStock, OverReservation
from .kernels import SMALL
from .network import Network

FORK = multiprocessing.get_context("fork")
_CALL_NAMES = {"diffusion": "forward", "text_encoder": "encode", "vae": "decode"}


@dataclass(frozen=True)
class Usage:
    """One worker's, in one request, in bytes."""

    peak: int
    held: int
    """On the card, when the call ends."""
    pinned: int
    sent: int
    stalls: tuple[str, ...]
    """See Note [Stalls]."""
    blind_waits: int
    streams: int
    """How many it has asked torch for, since it started."""
    weights: int = 0
    """Reserved for the weights, and the buffers that they are gathered in."""
    reserved: float = math.inf
    """With `weights`."""


@dataclass
class Report:
    calls: list[tuple[str, list[Usage]]] = field(default_factory=list)
    decisions: list[search.Decision] = field(default_factory=list)
    """The planner's, for each model call."""
    splits: list = field(default_factory=list)
    """The first worker's report of each model call."""
    transfers: Counter = field(default_factory=Counter)
    """How often the first worker issued each operation, by back end and name."""
    warnings: list[str] = field(default_factory=list)
    """Of all processes. ComfyUI only logs it when a LoRA fails to merge."""
    left_to_stock: list[str] = field(default_factory=list)
    """The notices that say so, which are not among the `warnings`."""
    result: object = None

    def of(self, method):
        return [workers for name, workers in self.calls if name == method]


@dataclass(frozen=True)
class _Reply:
    result: list[bytes]
    usage: Usage
    transfers: Counter
    warnings: list[str]


class _Warnings(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record):
        self._messages.append(record.getMessage())


class SimulatedPool(Pool):
    def __init__(self, transport):
        super().__init__(lambda: transport)
        self._simulated = transport.machine

    def _profile_devices(self):
        """They are profiled, but the timings are those of the simulation."""
        super()._profile_devices()
        cards = self._simulated.cards[: len(self.workers)]
        self.machine = HypotheticalMachine(
            gibibytes=tuple(card.gibibytes for card in cards),
            teraflops=tuple(card.teraflops for card in cards),
            link=self._simulated.link,
        ).machine


class SimulatedTransport(Transport):
    def __init__(self, gpu, machine, folder):
        """Forks the workers now, so that they inherit nothing of what the host goes on to do."""
        self.report = Report()
        self.machine = machine
        self._rendezvous = Rendezvous(file=str(folder / "rendezvous"))
        self._has_spawned = False
        self._reservations = {}
        """By the request that needs them: each worker's bytes for weights, and beside them."""
        self._held = {}
        """By rank, after that worker's latest request."""
        self._devices = ()
        self._decision = None
        self._call_name = None
        """What the next component's call is reported as."""
        count = len(machine.cards)
        on_cards = FORK.RawArray("q", (count + 1) * count)
        mailboxes = [FORK.Queue() for _ in range(count)]
        self._pipes = []
        self._processes = []
        for rank in range(count):
            ours, theirs = FORK.Pipe()
            self._pipes.append(ours)
            arguments = (gpu, machine, on_cards, rank, mailboxes, theirs, self._pipes)
            self._processes.append(FORK.Process(target=_work, args=arguments))
            self._processes[-1].start()
            theirs.close()
        gpu.join(machine.cards, on_cards, process=count)

    def watch_host(self):
        """Notes its warnings, what it leaves to stock, and what the planner reserves."""
        from shardweave.sharding.host.job import Job
        from shardweave.sharding.host.run import Run

        logging.root.handlers = [_Warnings(self.report.warnings)]
        search.choose = self._noting_decision(search.choose)
        Run.reserve = self._noting_component(Run.reserve)
        Job.notify = self._noting_way_out(Job.notify)

    def spawn(self, devices, variables):
        assert not self._has_spawned, "A simulated machine starts its workers once."
        assert len(devices) == len(self._pipes)
        self._has_spawned = True

    def can_regroup(self):
        return True

    def regroup(self, former):
        assert list(former) == list(range(len(former))), "Only the last workers can leave."
        for process in self._processes[len(former) :]:
            process.kill()

    def attach(self, sites, devices, launch):
        self._devices = devices
        return devices, self._rendezvous

    def deliver(self, request, ranks, limits, callbacks):
        name = unpack(request).name
        name = self._call_name if name == "call" else name
        replies = self._replies(name, request, ranks)
        if stops := {r: s for r, s in zip(ranks, replies, strict=True) if isinstance(s, Reply)}:
            return stops
        self._check_peaks(name, ranks, [reply.usage for reply in replies])
        if name == "forward":
            self.report.splits.append(unpack(replies[0].result).outputs.split)
        self.report.transfers = replies[0].transfers
        self.report.warnings += [warning for reply in replies for warning in reply.warnings]
        return {rank: Reply(reply.result) for rank, reply in zip(ranks, replies, strict=True)}

    def stop(self):
        pass

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def _replies(self, name, request, ranks):
        pipes = [self._pipes[rank] for rank in ranks]
        for pipe in pipes:
            pipe.send((request, ranks))
        replies = {}
        while len(replies) < len(pipes):
            for pipe in wait([pipe for pipe in pipes if pipe not in replies]):
                try:
                    replies[pipe] = pipe.recv()
                except EOFError:
                    raise Crash(f"worker {self._pipes.index(pipe)} died in {name}") from None
                # A worker that fails hangs up, and its peer may be the first to report.
                if isinstance(replies[pipe], Fault) and "closed by peer" not in str(replies[pipe]):
                    raise replies[pipe]
        for reply in replies.values():
            if isinstance(reply, Fault):
                raise reply
        return [replies[pipe] for pipe in pipes]

    def _check_peaks(self, name, ranks, usages):
        if name in self._reservations:
            reserved = [self._reservations[name][rank] for rank in ranks]
            usages = [
                replace(usage, weights=weights, reserved=weights + beside)
                for usage, (weights, beside) in zip(usages, reserved, strict=True)
            ]
        self.report.calls.append((name, list(usages)))
        self._held |= {rank: usage.held for rank, usage in zip(ranks, usages, strict=True)}
        if name == "forward":
            self.report.decisions.append(self._decision)
        for rank, usage in zip(ranks, usages, strict=True):
            if usage.peak > usage.reserved and self.machine.holds_to_reservations:
                raise OverReservation(
                    f"in {name}, worker {rank} took {usage.peak / GIB:.2f} GiB, but "
                    f"{usage.reserved / GIB:.2f} were reserved, {usage.weights / GIB:.2f} of "
                    "them for weights"
                )

    def _noting_way_out(self, notify):
        def noting(job, notice):
            if not notice.left_to_stock:
                notify(job, notice)
            elif self.machine.may_leave:
                self.report.left_to_stock.append(str(notice))
            else:
                raise LeftToStock(notice)

        return noting

    def _noting_decision(self, choose):
        def noting(**given):
            decision = choose(**given)
            self._decision = decision
            own = given["layout"].devices
            ranks = range(len(own))
            weights = [decision.placement.sampling_bytes(r, decision.lone_worker) for r in ranks]
            peaks = activations.peak_bytes(given["sizes"], given["work"], decision.schedule)
            weights, peaks = (carried_over(sizes, own, self._devices) for sizes in (weights, peaks))
            self._reservations["forward"] = list(zip(weights, peaks, strict=True))
            # While weights are merged or moved, a worker may still hold the last placement's.
            self._reservations["store"] = self._reservations["place"] = [
                (max(size, self._held[rank]), max(peak, given["room"].reserve))
                for rank, (size, peak) in enumerate(self._reservations["forward"])
            ]
            return decision

        return noting

    def _noting_component(self, reserve):
        import comfy.model_management

        def noting(run, work, *more):
            reserved = reserve(run, work, *more)
            self._call_name = _CALL_NAMES[run.weights.component.kind]
            # The other kinds run beside the diffusion model's weights.
            beside = work.piece_bytes + comfy.model_management.extra_reserved_memory()
            held = (w.weight_bytes - w.offloaded_bytes for w in run.runtime.pool.workers)
            self._reservations["decode"] = [(size, beside) for size in held]
            self._reservations["encode"] = self._reservations["decode"]
            return reserved

        return noting


def _work(gpu, machine, on_cards, rank, mailboxes, pipe, hosts_ends):
    for end in hosts_ends:  # so that this process ends with the host
        end.close()
    gpu.join(machine.cards, on_cards, process=rank)
    network = Network(gpu, rank, mailboxes, machine.backends)
    network.install()
    Trial.must_show_a_change = False  # a large result reads as zeros: see Note [Values]
    if machine.plant:
        machine.plant(rank)
    backend = "shared_memory" if machine.shares_memory else "torch"
    actor = Actor(rank, environment={"SHARDWEAVE_BACKEND": backend})
    warnings = []
    logging.root.handlers = [_Warnings(warnings)]
    with contextlib.suppress(EOFError):
        while True:
            frames, ranks = pipe.recv()
            request = unpack(frames)
            gpu.peak = gpu.allocated
            gpu.host.waits = []
            gpu.host.stalls = []
            gpu.blind_waits = 0
            network.sent = 0
            warnings.clear()
            try:
                result = pack(actor.answer(request))
                network.end_call(ranks)
                gpu.raise_late_faults()
            except StoppedInStep as stopped:
                fault = as_fault(stopped.__cause__, f"Worker {rank}, in {request.name}")
                pipe.send(reply_to(stopped) if machine.may_raise else fault)
            except (Exception, Fault) as error:
                pipe.send(as_fault(error, f"Worker {rank}, in {request.name}"))
            else:
                pinned = sum(size for size, _ in gpu.registered.values())
                streams = sum(map(len, gpu.handed_out.values()))
                waits = (tuple(gpu.host.stalls), gpu.blind_waits)
                usage = Usage(gpu.peak, gpu.allocated, pinned, network.sent, *waits, streams)
                pipe.send(_Reply(result, usage, network.log, warnings))


def leave_large_tensors_unread():
    """The files hold only zeros, and reading those would take most of the time."""
    from shardweave.sharding.weights.mapped import _OpenFile

    read = _OpenFile.read

    def read_if_small(file, start, like):
        if like.numel() <= SMALL:
            return read(file, start, like)
        with torch.inference_mode(False):
            return torch.zeros(like.shape, dtype=like.dtype)

    _OpenFile.read = read_if_small


def as_fault(error, where):
    """With the traceback in its text, since it goes to another process."""
    kind = type(error) if isinstance(error, Fault) else Crash
    return kind(f"{where}: {error}\n\n{''.join(traceback.format_exception(error))}")
