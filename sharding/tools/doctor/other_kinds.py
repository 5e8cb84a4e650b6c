"""Runs a random text encoder and two random VAEs with the stock loaders and with ours."""

from __future__ import annotations

from dataclasses import dataclass

from ..bench.speed import Settings, Timed
from ..bench.whole_job import Untiled, autoencoder, load
from ..harness import synthetic
from ..harness.graph import Graph
from ..harness.server import relative_error
from .sampling import FP32_BOUND
from .session import Session

_NARROW_BOUND = 5e-2
"""For a VAE on a GPU. It computes in 16 bits there, and a strip may get another kernel."""

_T5 = "doctor_t5.safetensors"
_WAN_VAE = "doctor_wan_vae.safetensors"
_FLUX2_VAE = "doctor_flux2_vae.safetensors"
_ROWS = 5
"""Of the latent, for each worker. One more makes the strips uneven."""


@dataclass(frozen=True)
class _Encoding:
    title: str = "T5-base in scaled FP8 encodes a prompt"

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        clip = load(graph, "CLIPLoader", layout, clip_name=_T5, type="stable_audio")
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value("a boat on a river"))
        return graph.save(graph.add("PromptAsLatent", prompt=prompt))


def compare_with_stock(session: Session) -> None:
    _write_models(session)
    _compare(session, _Encoding(), FP32_BOUND)
    rows = _ROWS * len(session.devices) + 1
    for case in (
        Untiled("Wan's VAE decodes", _WAN_VAE, (1, 16, 2, rows, 4)),
        Untiled("Wan's VAE encodes", _WAN_VAE, (5, 8 * rows, 24, 3)),
        Untiled("FLUX.2's VAE decodes", _FLUX2_VAE, (1, 128, rows, 4)),
    ):
        _compare(session, case, FP32_BOUND if session.on_cpu else _NARROW_BOUND)


def _compare(session: Session, case: Timed, bound: float) -> None:
    server = session.server
    stock = server.run(case.graph(None)).latent
    ours = server.run(case.graph({"devices": ",".join(session.devices)})).latent
    error = relative_error(ours, stock)
    session.report.say(f"{case.title}: {error:.1e} from stock, with a bound of {bound:.0e}")
    if not error < bound:
        session.report.fail("That is over the bound. Use the stock loader, and please report this.")
    for notice in server.status()["notices"]:
        session.report.fail(f"It did not run as it should: {notice['slowdown']}")


def _write_models(session: Session) -> None:
    models = session.models
    if (models / "text_encoders" / _T5).exists():
        return
    flux2 = autoencoder(z_channels=32, batch_norm_latent=True, decoder_width=32)
    synthetic.write_checkpoint(models / "vae" / _FLUX2_VAE, flux2, "fp16")
    synthetic.write_checkpoint(models / "vae" / _WAN_VAE, synthetic.wan_vae(16), "fp16")
    synthetic.write_checkpoint(models / "text_encoders" / _T5, synthetic.t5("base"), "scaled")
