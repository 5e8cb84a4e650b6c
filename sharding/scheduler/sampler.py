"""The parallel sampler's work: stock KSampler for each job, side by side where that is exact."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import comfy.utils
import nodes  # ComfyUI's
import torch
from comfy.nested_tensor import NestedTensor
from torch import Tensor

from ..errors import ShardweaveError
from ..host.origins import running_node
from ..host.queue import running_job
from ..monkeypatch.comfyui import reporting_progress_to
from .scheduler import Scheduler
from .tasks import Task

Job = dict[str, Any]
"""The arguments of stock KSampler."""


_SEEDS = 2**64


def entries_of(lists: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """A shorter list repeats its last entry, as everywhere in ComfyUI."""
    return [
        {name: values[min(index, len(values) - 1)] for name, values in lists.items()}
        for index in range(max(map(len, lists.values())))
    ]


def jobs_of(lists: dict[str, list[Any]]) -> list[Job]:
    """`lists` are the parallel sampler's inputs."""
    if empty := [name for name, values in lists.items() if not values]:
        raise ShardweaveError(f"There is nothing to sample: {empty[0]} is an empty list.")
    jobs = []
    for entry in entries_of(lists):
        seeds = range(entry["seed"], entry["seed"] + entry.pop("count"))
        jobs += [{**entry, "seed": seed % _SEEDS} for seed in seeds]
    return jobs


def sample(jobs: Sequence[Job], scheduler: Scheduler) -> dict[str, Any]:
    """One latent that holds every job's batch, in order. All report to one progress bar."""
    shapes = {_size(job["latent_image"]["samples"]) for job in jobs}
    if len(shapes) > 1:
        raise ShardweaveError(
            f"The latents have different sizes ({', '.join(sorted(shapes))}), and cannot be joined "
            "in one batch. Give latents of one size, or use a sampler for each."
        )
    bar = comfy.utils.ProgressBar(sum(job["steps"] for job in jobs))
    done = [0] * len(jobs)

    def report(index: int, value: int, total: int, preview: Any, **_: Any) -> None:
        if total == jobs[index]["steps"]:  # not the bar of a model that is loading
            done[index] = max(done[index], value)
        bar.update_absolute(sum(done), preview=preview)

    running = running_job()
    works = [functools.partial(nodes.KSampler().sample, **job) for job in jobs]
    tasks = scheduler.entries or [  # those have begun while an earlier job ran
        Task(work, job["model"], running.id if running else "", running_node())
        for job, work in zip(jobs, works, strict=True)
    ]
    for index, task in enumerate(tasks):
        task.report_to(functools.partial(report, index))
    latents = []
    with scheduler.running_beside(tasks):
        for task, work in zip(tasks, works, strict=True):
            with reporting_progress_to(task.report):
                latents.append((task.result if scheduler.take(task) else work())[0])
    return join(latents)


def _size(samples: Any) -> str:
    return " with ".join(str(tuple(track.shape[1:])) for track in _tracks(samples))


def _tracks(value: Any) -> list[Tensor]:
    """A latent with sound has two, and so may its mask."""
    return list(value.unbind()) if value.is_nested else [value]


def _concatenated(values: Sequence[Sequence[Tensor]]) -> Any:
    tracks = [torch.cat(parts) for parts in zip(*values, strict=True)]
    return tracks[0] if len(tracks) == 1 else NestedTensor(tracks)


def _masks(latent: dict[str, Any]) -> list[Tensor]:
    """One for each track, with a row for each of its rows. As in stock, a missing one is ones."""
    tracks = _tracks(latent["samples"])
    masks = _tracks(latent["noise_mask"]) if "noise_mask" in latent else []
    masks += [torch.ones(track.shape) for track in tracks[len(masks) :]]
    pairs = zip(masks, tracks, strict=False)
    return [comfy.utils.reshape_mask(mask, track.shape)[:, :1] for mask, track in pairs]


def join(latents: list[dict[str, Any]]) -> dict[str, Any]:
    if len(latents) == 1:
        return latents[0]
    batches = [_tracks(latent["samples"]) for latent in latents]
    joined = {**latents[0], "samples": _concatenated(batches)}
    if any("batch_index" in latent for latent in latents):
        pairs = zip(latents, batches, strict=True)
        joined["batch_index"] = [
            i for one, tracks in pairs for i in one.get("batch_index", range(len(tracks[0])))
        ]
    if any(latent.get("noise_mask") is not joined.get("noise_mask") for latent in latents):
        joined["noise_mask"] = _concatenated([_masks(latent) for latent in latents])
    return joined
