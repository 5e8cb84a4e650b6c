"""The benchmark's part on a working day: what an artist waits for besides sampling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import median

from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.shared_setup import Bench
from shardweave.sharding.tools.bench.speed import Case, Rig, Settings
from shardweave.sharding.tools.harness.server import JobFailed

from . import start_and_idle
from .first_step import first_step

_BLOCKS = 22
"""They make a file of 1 GB."""


def run(bench: Bench) -> None:
    """Each row is a function, which gets the job with that file."""
    case = replace(memory.SMALL, checkpoint=memory.write_large(bench.models, _BLOCKS).name)
    caption = f"A working day, with a Wan of 1 GB. Medians of {bench.rounds} rounds."
    bench.figures.table(caption, "Figure", "Stock", "Shardweave", "Target")
    first_step(bench, case)
    after_a_mistake(bench, case)
    after_a_change_of_degrees(bench, case)
    start_and_idle.pools_start(bench)
    start_and_idle.idle_use(bench)


def over_usual(
    bench: Bench, case: Case, layout: Settings | None, upset: Callable[[], object]
) -> float:
    """How many times longer a job of one step takes after `upset` than just before it."""
    rig = bench.pair
    rig.run(case, layout, steps=1)
    ratios = []
    for _ in range(bench.rounds):
        usual = rig.run(case, layout, steps=1).seconds
        upset()
        ratios.append(rig.run(case, layout, steps=1).seconds / usual)
    return median(ratios)


def after_a_mistake(bench: Bench, case: Case) -> None:
    wrong = replace(case, prompt=(*case.prompt[:-1], 768))
    rig = bench.pair
    ratios = [
        over_usual(bench, case, layout, lambda layout=layout: _fail(rig, wrong, layout))
        for layout in (None, rig.layout(ulysses=len(bench.devices)))
    ]
    cells = (f"{ratio:.2f}" for ratio in ratios)
    bench.figures.row("The job after a mistake, over a usual one", *cells, "1.1")


def after_a_change_of_degrees(bench: Bench, case: Case) -> None:
    """A job with the other degrees comes between the two that are compared."""
    rig = bench.pair
    usual, other = (rig.layout(**{degree: len(bench.devices)}) for degree in ("ulysses", "ring"))
    ratio = over_usual(bench, case, usual, lambda: rig.run(case, other, steps=1))
    title = "The job after a change of degrees, over a usual one"
    bench.figures.row(title, "", f"{ratio:.2f}", "1.1")


def _fail(rig: Rig, wrong: Case, layout: Settings | None) -> None:
    try:
        rig.run(wrong, layout)
    except JobFailed as error:
        if "mat1 and mat2" in str(error):
            return
        raise
    raise AssertionError("A prompt of the wrong width has given a result.")
