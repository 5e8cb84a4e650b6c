"""Samplers side by side, at real widths: no stream, collective or reservation is at fault."""

from dataclasses import dataclass, replace

import pytest
import torch

from simulated.cards import RTX_4090
from simulated.jobs import SHORT_FLUX2, Job
from simulated.machine import Machine


@dataclass(frozen=True)
class Seeds:
    """Samples so many, every other one with a LoRA if `has_loras`. Gives the early calls."""

    job: Job
    count: int
    has_loras: bool = False

    def __call__(self, host):
        import nodes

        from shardweave.sharding.loading.entry_points import scheduler_of
        from shardweave.sharding.scheduler.tasks import Task

        plain = self.job.load(host)
        models = [plain, self.job.with_lora(host, plain) if self.has_loras else plain]
        tasks = []
        for seed in range(self.count):
            model = models[seed % 2]
            prompt = [[torch.zeros(self.job.prompt), {}]]
            inputs = (model, seed, 2, 1.0, "euler", "simple", prompt, prompt)
            latent = {"samples": torch.zeros(self.job.latent)}

            def work(inputs=inputs, latent=latent):
                return nodes.KSampler().sample(*inputs, latent)

            tasks.append((Task(work, model, "", ""), work))
        scheduler = scheduler_of(host.runtime)
        with scheduler.running_beside([task for task, _ in tasks]):
            return [scheduler.take(task) or not work() for task, work in tasks]


@pytest.mark.by_default("2-sharded-nccl", "2-loras-nccl")
@pytest.mark.parametrize("shares_memory", [False, True], ids=["nccl", "shared"])
@pytest.mark.parametrize(
    ("cards", "layout", "has_loras", "team"),
    [
        pytest.param(2, {"shard": 2}, False, 2, id="2-sharded"),
        pytest.param(2, {"shard": 1}, True, 1, id="2-loras"),
        pytest.param(2, {"offload": "cpu", "shard": 2}, False, None, id="2-offloaded"),
        pytest.param(4, {"ulysses": 2, "shard": 2}, True, 2, id="4-pairs"),
    ],
)
def test_two_samplers_share_the_cards(simulate, cards, layout, has_loras, team, shares_memory):
    machine = replace(Machine((RTX_4090,) * cards), shares_memory=shares_memory)
    report = simulate(machine, Seeds(SHORT_FLUX2.on(**layout), 2, has_loras))
    assert (report.result, report.warnings) == ([False, True], [])
    assert len(report.decisions[0].schedule.parts) == 2
    assert team in (None, len(report.of("forward")[0]))
