"""Gives the real host code real workers, each a forked process with a simulated card.

It takes the place of Ray, and is the one file of the simulation that knows the pack's internals.
"""

import contextlib
import logging
import math
import multiprocessing
import pickle
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from shardweave.sharding import activations, planner
from shardweave.sharding.brake import Brake
from shardweave.sharding.cluster.pool import POOL
from shardweave.sharding.cluster.status import WorkerStatus
from shardweave.sharding.costs import Sizes, Work
from shardweave.sharding.described import Described
from shardweave.sharding.protocol import Meeting

from .cards import GIB
from .faults import Crash, Fault, OverReservation
from .network import Network

FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Usage:
    """One worker's, in one call of the pool, in bytes."""

    peak: int
    held: int
    """On the card, when the call ends."""
    pinned: int
    sent: int
    weights: int = 0
    """Reserved for the weights, and the buffers that they are gathered in."""
    reserved: float = math.inf
    """With `weights`."""


@dataclass
class Report:
    calls: list[tuple[str, list[Usage]]] = field(default_factory=list)
    decisions: list[planner.Decision] = field(default_factory=list)
    """The planner's, for each model call."""
    transfers: Counter = field(default_factory=Counter)
    """How often the first worker issued each operation, by back end and name."""
    warnings: list[str] = field(default_factory=list)
    """Of all processes. ComfyUI only logs it when a LoRA fails to merge."""
    result: object = None

    def of(self, method):
        return [workers for name, workers in self.calls if name == method]


@dataclass(frozen=True)
class _Reply:
    value: object
    usage: Usage
    transfers: Counter
    warnings: list[str]


class _Warnings(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record):
        self._messages.append(record.getMessage())


class SimulatedPool:
    def __init__(self, gpu, machine, folder):
        """Forks the workers now, so that they inherit nothing of what the host goes on to do."""
        self.report = Report()
        self._gpu = gpu
        self._machine = machine
        self._meeting = Meeting(file=str(folder / "meeting"))
        self._reservations = {}
        """By the call that needs them: each worker's bytes for weights, and beside them."""
        self._decision = None
        self._fault = None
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

    def install(self):
        from shardweave.sharding.host import decoding

        logging.root.handlers = [_Warnings(self.report.warnings)]
        POOL.ensure = self._ensure
        POOL.call = self._call
        planner.plan = self._noting_decision(planner.plan)
        decoding.make_room = self._noting_room(decoding.make_room)

    def close(self):
        POOL.lock.acquire()  # for good, or the thread that unloads a dropped model would call
        for process in self._processes:
            process.kill()
            process.join()

    def _ensure(self, devices, launch, interrupt=None):
        if POOL.devices:
            assert devices == POOL.devices, "A simulated machine starts its workers once."
            return
        cards = self._machine.cards
        assert len(devices) == len(cards)
        self._call("boot", devices, self._meeting, launch)
        POOL.workers = [
            WorkerStatus(
                rank, 0, device, total_bytes=found.total_bytes, free_bytes=found.free_bytes
            )
            for rank, (device, found) in enumerate(zip(devices, self._call("survey"), strict=True))
        ]
        # The survey has run, but its timings are those of the simulation.
        sizes = tuple(card.gibibytes for card in cards)
        speeds = tuple(card.teraflops for card in cards)
        POOL.machine = Described(sizes, speeds, link=self._machine.link).machine
        POOL._devices = devices

    def _call(self, method, *arguments, **_):
        if self._fault:  # the host tidies up after an error, which must not hide the first one
            raise self._fault
        try:
            with POOL.lock:
                replies = self._replies(method, arguments)
            self._check_peaks(method, [reply.usage for reply in replies])
        except Fault as fault:
            self._fault = fault
            raise
        self.report.transfers = replies[0].transfers
        self.report.warnings += [warning for reply in replies for warning in reply.warnings]
        return [reply.value for reply in replies]

    def _replies(self, method, arguments):
        request = pickle.dumps((method, arguments))
        for pipe in self._pipes:
            pipe.send_bytes(request)
        replies = {}
        while len(replies) < len(self._pipes):
            for pipe in wait([pipe for pipe in self._pipes if pipe not in replies]):
                try:
                    replies[pipe] = pipe.recv()
                except EOFError:
                    raise Crash(f"worker {self._pipes.index(pipe)} died in {method}") from None
                if isinstance(replies[pipe], Fault):
                    raise replies[pipe]
        return [replies[pipe] for pipe in self._pipes]

    def _check_peaks(self, method, usages):
        if method in self._reservations:
            usages = [
                replace(usage, weights=weights, reserved=weights + beside)
                for usage, (weights, beside) in zip(usages, self._reservations[method], strict=True)
            ]
        self.report.calls.append((method, list(usages)))
        if method == "forward":
            self.report.decisions.append(self._decision)
        for rank, usage in enumerate(usages):
            if usage.peak > usage.reserved and self._machine.holds_to_reservations:
                raise OverReservation(
                    f"in {method}, worker {rank} took {usage.peak / GIB:.2f} GiB, but "
                    f"{usage.reserved / GIB:.2f} were reserved, {usage.weights / GIB:.2f} of "
                    "them for weights"
                )

    def _noting_decision(self, plan):
        def noting(*arguments, **options):
            given = {type(value): value for value in (*arguments, *options.values())}
            decision = self._decision = plan(*arguments, **options)
            placement = decision.placement
            alone = decision.round.alone(placement)
            weights = [placement.sampling_bytes(rank, alone) for rank in range(len(self._pipes))]
            peaks = activations.peak_bytes(given[Sizes], given[Work], decision.round)
            self._reservations["forward"] = list(zip(weights, peaks, strict=True))
            # While weights are merged or moved, a worker may still hold the last placement's.
            _, latest = self.report.calls[-1]
            self._reservations["store"] = self._reservations["place"] = [
                (max(size, usage.held), max(peak, given[planner.Room].reserve))
                for size, usage, peak in zip(weights, latest, peaks, strict=True)
            ]
            return decision

        return noting

    def _noting_room(self, make_room):
        def noting(size):
            make_room(size)
            weights = (worker.weight_bytes - worker.offloaded_bytes for worker in POOL.workers)
            self._reservations["decode"] = [(held, size) for held in weights]

        return noting


def _work(gpu, machine, on_cards, rank, mailboxes, pipe, hosts_ends):
    from shardweave.sharding.rank.boot import boot

    for end in hosts_ends:  # so that this process ends with the host
        end.close()
    gpu.join(machine.cards, on_cards, process=rank)
    network = Network(gpu, rank, mailboxes, machine.backends)
    network.install()
    if machine.plant:
        machine.plant(rank)
    worker = None
    warnings = []
    logging.root.handlers = [_Warnings(warnings)]
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pickle.loads(pipe.recv_bytes())
            gpu.peak = gpu.allocated
            network.sent = 0
            warnings.clear()
            value = None
            try:
                if method == "boot":
                    worker = boot(rank, *arguments, Brake())
                else:
                    value = worker.handle(method, arguments)
                network.end_call()
                gpu.raise_late_faults()
            except (Exception, Fault) as error:
                pipe.send(as_fault(error, f"Worker {rank}, in {method}"))
            else:
                pinned = sum(size for size, _ in gpu.registered.values())
                usage = Usage(gpu.peak, gpu.allocated, pinned, network.sent)
                pipe.send(_Reply(value, usage, network.log, warnings))


def as_fault(error, where):
    """With the traceback in its text, since it goes to another process."""
    kind = type(error) if isinstance(error, Fault) else Crash
    return kind(f"{where}: {error}\n\n{''.join(traceback.format_exception(error))}")
