"""Samples random models with the stock loader and with ours, and compares latents and times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from ...errors import SetupError
from ..bench.speed import Case
from ..harness import synthetic
from ..harness.graph import Graph
from ..harness.server import Job, JobFailed, relative_error
from .report import Report
from .session import Session

AnyCase = TypeVar("AnyCase")

FP32_BOUND = 1e-4
"""The bound where stock itself computes in fp32, and so equals its fp32 result."""

_AS_EXACT = 1.25
"""How many times stock's distance from the fp32 result still counts as being as exact as stock."""

_DEGREES = ("ulysses", "ring", "replicas")
_TIMED_STEPS = 4

FLUX2 = Case(
    title="FLUX.2 fp8mixed with a LoRA",
    checkpoint="doctor_flux2.safetensors",
    lora="doctor_flux2_lora.safetensors",
    latent=(1, 128, 13, 11),
    prompt=(1, 24, 512),
    # bf16 holds 1000 times this exactly. With the usual 3.5, random weights end far from fp32.
    conditions={"guidance": 4.0},
)
"""Its layers multiply in FP8 where the device can."""

WAN = Case(
    title="Wan scaled FP8 with a LoRA and CFG",
    checkpoint="doctor_wan.safetensors",
    lora="doctor_wan_lora.safetensors",
    latent=(1, 16, 3, 18, 14),
    prompt=(1, 12, 4096),
    cfg=3.0,
)
"""Its layers never multiply in FP8."""

_WIDE_WAN = Case(
    title="4 blocks of Wan 14B in FP8, 33 frames of 832 x 480",
    checkpoint="doctor_wan_14b.safetensors",
    lora=None,
    latent=(1, 16, 9, 60, 104),
    prompt=(1, 512, 4096),
)
"""It has the real width and length, which decide whether the links keep up with the compute."""

_NARROW_WAN = replace(WAN, title="A small Wan, 768 tokens", latent=(1, 16, 3, 32, 32), cfg=1.0)


@dataclass(frozen=True)
class Oracle(Generic[AnyCase]):
    """What stock makes of a case."""

    case: AnyCase
    latent: Tensor
    exact: Tensor
    """Stock's latent with the compute in fp32."""

    @property
    def from_exact(self) -> float:
        return relative_error(self.latent, self.exact)

    @property
    def bound(self) -> float:
        return max(self.from_exact, FP32_BOUND)

    def is_within_bound(self, latent: Tensor) -> bool:
        return relative_error(latent, self.latent) < self.bound

    def is_as_exact(self, latent: Tensor) -> bool:
        """A GPU may tile a product of fewer rows in another way. In 16 bits the two runs then round
        independently, and end up to 1.41 times the bound apart though neither is the worse."""
        return relative_error(latent, self.exact) < _AS_EXACT * self.from_exact


def compare_with_stock(session: Session) -> None:
    compare(session, ask_stock(session))


def ask_stock(session: Session) -> list[Oracle[Case]]:
    _write_small_models(session)
    return [_oracle(session, case) for case in (FLUX2, WAN)]


def compare(session: Session, oracles: Sequence[Oracle[Case]]) -> None:
    for oracle in oracles:
        _compare(session, oracle)


def _oracle(session: Session, case: Case) -> Oracle[Case]:
    """Under dynamic VRAM, the pass in which stock merges a LoRA may compute with the weights before
    they are rounded to FP8, and all later passes with the rounded ones. The workers always use the
    rounded ones, so they are held to stock's second run."""
    first, warm = (sample(session, case, None).latent for _ in range(2))
    _, exact = (session.server.run(_in_fp32(case.graph(None))).latent for _ in range(2))
    if not (warm.isfinite().all() and exact.isfinite().all()):
        raise SetupError(
            f"Stock ComfyUI's own latent of {case.title} is not finite here. Update the GPU's "
            "driver and torch."
        )
    oracle = Oracle(case=case, latent=warm, exact=exact)
    session.report.say(
        f"{case.title}: stock is {oracle.from_exact:.1e} from its fp32 result, and "
        f"{relative_error(warm, first):.1e} from its first run"
    )
    return oracle


def _compare(session: Session, oracle: Oracle[Case]) -> None:
    case = oracle.case
    report = session.report
    report.say(f"{case.title}, with a bound of {oracle.bound:.1e}:")
    for number, layout in enumerate(_layouts(len(session.devices), case)):
        name = " ".join(f"{key}={value}" for key, value in layout.items())
        try:
            job = sample(session, case, {"shard": len(session.devices), **layout})
        except JobFailed as error:
            report.fail(f"{name}: {error}")
            continue
        status = session.server.status()
        if number == 0:
            _describe_arithmetic(session, case)
        judge(report, name, job.latent, oracle)
        if ignored := _ignored(layout, status):
            report.fail(f"The job ran without {ignored}, so that went untested.")


def judge(report: Report, name: str, latent: Tensor, oracle: Oracle[Any]) -> None:
    report.say(
        f"   {name}: {relative_error(latent, oracle.latent):.1e} from stock, "
        f"{relative_error(latent, oracle.exact):.1e} from fp32"
    )
    if oracle.is_within_bound(latent):
        return
    if oracle.is_as_exact(latent):
        report.say("      That is over the bound, but as near to fp32 as stock: it is rounding.")
    else:
        report.fail(f"That is over the bound. Avoid {name}, and please report this.")


def time_against_stock(session: Session) -> None:
    """Speed never fails the check: a slow link is the machine's, and the planner allows for it."""
    say = session.report.say
    if session.on_cpu:
        case = _NARROW_WAN
        _write_small_models(session)
    else:
        case = _WIDE_WAN
        say("Writing a random model of 1.7 GB...")
        _write(session, case, synthetic.wan(5120, 4, ffn_dim=13824), "scaled")

    def seconds(layout: dict[str, Any] | None) -> float:
        sample(session, case, layout, steps=1)  # loads the model
        return min(sample(session, case, layout, _TIMED_STEPS).seconds for _ in range(2))

    alone = seconds(None)
    say(f"{case.title}, {_TIMED_STEPS} steps, the better of two warm jobs:")
    say(f"   stock on one device: {alone:.2f} s")
    count = len(session.devices)
    layouts = {f"ulysses={count} shard={count}": {"ulysses": count, "shard": count}}
    for name, layout in {**(layouts if count > 1 else {}), "the planner's choice": {}}.items():
        took = seconds(layout)
        run = session.server.status()["last_run"]
        say(
            f"   {name}: {took:.2f} s, {alone / took:.2f}x (compute {run['compute_seconds']:.2f}, "
            f"exchange {run['exchange_seconds']:.2f}, weights {run['weights_seconds']:.2f}, "
            f"transport {run['transport_seconds']:.2f})"
        )
    say(f"Its reason: {session.server.status()['last_call']['reason']}")


def _describe_arithmetic(session: Session, case: Case) -> None:
    found = session.ask("arithmetic", file=case.checkpoint)[0]
    session.report.say(
        f"   the workers compute in {found['dtype']}, with FP8 matmul in "
        f"{found['fp8_layers']} layers"
    )


def _layouts(workers: int, case: Case) -> Iterator[dict[str, Any]]:
    if workers == 1:
        yield {"offload": "off"}
    else:
        yield {"ulysses": workers}
        yield {"ring": workers}
    if workers > 2 and workers % 2 == 0:
        yield {"ulysses": workers // 2, "ring": 2}
    if workers % 2 == 0 and case.cfg > 1:
        yield {"replicas": 2}
    yield {"ulysses": workers, "offload": "cpu"}


def _ignored(layout: dict[str, Any], status: Any) -> str:
    """The part of `layout` that the latest job did not follow, if any."""
    for name in _DEGREES:
        if name in layout and status["last_call"][name] != layout[name]:
            return f"{name}={layout[name]} ({status['last_call']['reason']})"
    offloaded = all(worker["offloaded_bytes"] for worker in status["workers"])
    return "offloading" if layout.get("offload") == "cpu" and not offloaded else ""


def sample(session: Session, case: Case, layout: dict[str, Any] | None, steps: int = 2) -> Job:
    """A `layout` of None takes the stock loader."""
    if layout is not None:
        layout = {"devices": ",".join(session.devices), **layout}
    job = session.server.run(case.graph(layout, steps))
    for line in job.log.splitlines():
        if warning := line.partition("Shardweave worker: ")[2]:
            session.report.say(f"   A worker warns: {warning}")
    return job


def _in_fp32(graph: Graph) -> Graph:
    """Without dynamic VRAM, stock's node for the compute dtype also turns FP8 matmul off. With it,
    the LoRA is merged anew in fp32, and that rounding is part of the distance."""
    [sampler] = (n["inputs"] for n in graph.nodes.values() if n["class_type"] == "KSampler")
    sampler["model"] = graph.add("ModelComputeDtype", model=sampler["model"], dtype="fp32")
    return graph


def _write_small_models(session: Session) -> None:
    width = synthetic.HEAD_WIDTH * (2 if session.on_cpu else 8)
    _write(session, FLUX2, synthetic.flux2(width, double=2, single=2), "mixed")
    _write(session, WAN, synthetic.wan(width, blocks=4), "scaled")


def _write(session: Session, case: Case, shapes: synthetic.Shapes, form: str) -> None:
    checkpoint = session.models / "diffusion_models" / case.checkpoint
    if checkpoint.exists():
        return
    synthetic.write_checkpoint(checkpoint, shapes, form)
    if case.lora:
        synthetic.write_lora(session.models / "loras" / case.lora, shapes, seed=1)
