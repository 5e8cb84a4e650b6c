"""The state that all of the pack's nodes in one ComfyUI share."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import comfy.model_management
from comfy_execution.utils import get_executing_context

from ..cluster.pool import Pool
from ..layout.seats import includes, union
from ..layout.workflow import devices_in
from ..weights.mapped import ModelFile
from . import machine
from .accounts import MemoryAccounts
from .ahead import Ahead
from .eviction import Residents
from .job import LAYOUT_TITLE, Job, Notice
from .job_devices import job_devices, kind_of
from .keeper import Keeper
from .progress import doing
from .queue import AHEAD_OF_TURN, Queued, latest_job_id, places_in_queue, running_job
from .status import CallStatus, RunStatus, SamplerStatus
from .switch import Switch
from .timeline import Card

if TYPE_CHECKING:
    from .replaced_code import ReplacedCode


class Runtime:
    """The nodes own the one instance, and hand it to what they make."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.accounts = MemoryAccounts(pool)
        self.residents = Residents(pool, self.accounts)
        self.ahead = Ahead()
        self.keeper = Keeper()
        self.last_job = Job(first_use=0)
        self._early_job = Job()
        self.switch = Switch(pool, lambda notice: self.job.notify(notice))
        self.jobs_by_rank: dict[int, str] | None = None
        """While samplers run side by side, the job that each busy worker computes for."""
        self._latest_devices: tuple[str, ...] = ()
        """Those that a job has last used. Workers may have started since with no job to tell."""
        self._last_call: CallStatus | None = None
        self._last_run: RunStatus | None = None
        self._splits: dict[ModelFile, str] = {}
        self.splits_noted = 0
        """It grows whenever `latest_split` has a new answer."""

    @functools.cached_property
    def code(self) -> ReplacedCode:
        from .replaced_code import ReplacedCode  # the pack loads without its requirements

        return ReplacedCode(self.pool)

    @property
    def job(self) -> Job:
        """The running job. Outside of one, a record that nobody reads."""
        if AHEAD_OF_TURN.get():
            return self._early_job
        if not (running := running_job()):
            return Job()
        if (comparison := self.last_job.comparison) and comparison.job.id == running.id:
            return comparison.job
        if running.id != self.last_job.id:
            self.last_job = Job(*running)
        return self.last_job

    @contextmanager
    def working_for(self, waiting: Queued) -> Iterator[Job]:
        """Inside, notices and figures go to a record of their own, and not to the running job."""
        self._early_job = Job(*waiting, devices=self.job.devices)
        token = AHEAD_OF_TURN.set(waiting)
        try:
            yield self._early_job
        finally:
            AHEAD_OF_TURN.reset(token)

    @property
    def compares_on_stock(self) -> bool:
        """Whether *Compare with one GPU* is timing stock just now."""
        return bool(self.last_job.comparison and self.last_job.comparison.is_on_stock)

    def start_workers(self, needed: tuple[str, ...]) -> None:
        """Starts those of all the job's models with the `needed` ones, unless they run already.
        The cancel button ends the wait."""
        interrupt = comfy.model_management.throw_exception_if_processing_interrupted
        job = self.job
        if job.devices and kind_of(job.devices) == kind_of(needed):
            devices = job.devices if includes(job.devices, needed) else union([job.devices, needed])
        else:
            devices = job_devices(job.graph, self.pool, self.switch.is_on, needed)
            if job.devices:
                slowdown = "One layout names the CPU, and one GPUs, so models are loaded in turn."
                job.notify(Notice(LAYOUT_TITLE, slowdown, "Name GPUs in all of them."))
        # A card that cannot help is told of once, and one that the user could add in each job.
        if not job.devices and (len(devices) == 1 or self._latest_devices != devices):
            for notice in machine.unused_cards(devices, has_layout=bool(devices_in(job.graph))):
                job.notify(notice)
        job.devices = self._latest_devices = devices
        with ExitStack() as stack:
            if self.pool.devices != devices:
                stack.enter_context(doing("Starting Shardweave"))
                stack.enter_context(job.timing("starting workers"))
                stack.enter_context(self.ahead.waiting())
            self.pool.ensure(devices, machine.launch(), interrupt)
        if words := self.pool.fallbacks[devices].take_notice():
            job.notify(Notice(*words))
        workers = zip(self.pool.workers, devices, strict=False)
        job.timeline.use([Card(worker.rank, device, worker.name) for worker, device in workers])

    def sampler_status(self, node: str, file: str) -> SamplerStatus:
        """The runs of one node in one job, such as the parallel sampler's, count as one."""
        key = (get_executing_context(), file)
        return self.job.samplers.setdefault(key, SamplerStatus(node, file))

    def note_call(self, sampler: SamplerStatus, call: CallStatus) -> None:
        self._last_call = sampler.call = call

    def note_run(self, sampler: SamplerStatus, run: RunStatus) -> None:
        """`last_run` covers all models of the node, as of a guider that has two."""
        sampler.run = sampler.run.joined(run)
        own = (each.run for each in self.job.samplers.values() if each.node == sampler.node)
        self._last_run = functools.reduce(RunStatus.joined, own, RunStatus())

    def note_split(self, file: ModelFile, verdict: str) -> None:
        if self._splits.get(file) != verdict:
            self._splits[file] = verdict
            self.splits_noted += 1

    def latest_split(self, path: str) -> str:
        """How the latest call of the model in that file split its tokens, if one has."""
        return self._splits.get(ModelFile.as_it_is_now(path), "")

    def status(self) -> dict[str, Any]:
        """Safe from any thread at any time: it waits for no request and asks no worker."""
        job = self.last_job
        own_ids = (job.id, job.comparison and job.comparison.job.id, "")
        is_latest = latest_job_id() in own_ids  # a later one may have used no workers
        return {
            "pool": {"state": self.pool.state},
            "workers": self._workers(),
            "last_call": self._last_call and asdict(self._last_call),
            "last_run": self._last_run and asdict(self._last_run),
            "models": [asdict(component) for component in self.residents.statuses()],
            "last_job": {**job.status(), "is_latest": is_latest},
            "notices": [asdict(notice) for notice in job.notices] if is_latest else [],
        }

    def _workers(self) -> list[dict[str, Any]]:
        places = places_in_queue()
        jobs = self.jobs_by_rank
        if jobs is None:
            jobs = dict.fromkeys(self.last_job.timeline.ranks_at_work(), self.last_job.id)
        workers = []
        for worker in self.pool.statuses():
            place = places.get(job_id := jobs.get(worker.rank, ""))
            own = {"job": "" if place is None else job_id, "place_in_queue": place}
            workers.append(asdict(worker) | own)
        return workers
