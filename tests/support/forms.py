"""Runs a scene in one of the split's three forms, and shows that it really ran so."""

import contextlib
import zlib
from collections import Counter

from .comfy import BOUND

FORMS = ("cached", "traced", "compiled")
_PLANNER = "shardweave.sharding.planner.python_time"


@contextlib.contextmanager
def tracing(comfy):
    """The planner traces the tests' small models too."""
    with (
        comfy.setting(f"{_PLANNER}:LEAST_TRACING_SECONDS", -1.0),
        comfy.setting(f"{_PLANNER}:LEAST_TRACING_SHARE", -1e9),
    ):
        yield


def with_compile_node(scene, backend="aot_eager"):
    def rewire(wires):
        wires.patch("CompileWith", backend=backend)
        return scene.rewire and scene.rewire(wires)

    return scene.but(rewire=rewire)


def compare_in_form(comfy, scene, layout, form, backend="aot_eager"):
    """Gives the comparison with stock, which is within its bound, and each worker's reports."""
    comfy.start_workers(layout["devices"].count(",") + 1)
    comfy.probe("split_reports")
    # Another seed for each case, or ComfyUI's cache would answer for the workers.
    scene = scene.but(seed=zlib.crc32(f"{form}{backend}{layout}".encode()))
    ours = with_compile_node(scene, backend) if form == "compiled" else scene
    with tracing(comfy) if form == "traced" else contextlib.nullcontext():
        result = comfy.compare(ours, layout, oracle=scene)
    assert result.error <= BOUND, result.error
    return result, comfy.probe("split_reports")


def total(reports):
    counts = Counter()
    for report in reports:
        counts.update({name: n for name, n in report.items() if isinstance(n, int)})
    return counts


def refusals(workers):
    return [refusal for reports in workers for report in reports for refusal in report["refusals"]]


def assert_ran_in_form(workers, form):
    """No record was refused, and the last call ran in that form."""
    assert not refusals(workers), refusals(workers)
    for reports in workers:
        last = total(reports[-1:])
        if form == "cached":
            assert last["replayed"] > last["by the rules"], last
            assert not last["traced"]
        else:
            assert last["traced"], reports[-1]["breaks"]
            assert bool(last["compiled"]) == (form == "compiled"), reports
