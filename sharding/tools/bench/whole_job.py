"""The jobs in which the text encoder and the VAE run on the workers too, and their figures."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ...checkpoint.containers import read_header
from ...checkpoint.inspection import unit_bytes
from ..harness import synthetic
from ..harness.graph import Graph, Output
from ..harness.server import Server
from . import memory
from .figures import Figures
from .speed import Rig, Settings

_MIB = 1 << 20
_PROMPT = "a wooden boat drifts down a misty river at dawn, past reeds and old pine trees. " * 12
_T5 = {"clip_name": "t5_base.safetensors", "type": "stable_audio"}
_QWEN = {"clip_name": "qwen3_06b.safetensors", "type": "stable_diffusion"}
_FLUX2 = "flux2_for_t5.safetensors"
_FLUX2_VAE = "flux2_decoder.safetensors"
_TOKENS = 100
_AUTOENCODER: dict[str, Any] = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128,
    "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [],
}  # fmt: skip


def load(graph: Graph, kind: str, layout: Settings | None, **inputs: Any) -> Output:
    """A `layout` of None takes the stock loader."""
    if layout is None:
        return graph.add(kind, **inputs)
    return graph.add(f"Shardweave{kind}", layout=graph.layout(layout), **inputs)


@dataclass(frozen=True)
class WholeJob:
    title: str = "A whole FLUX.2 job: encode, 4 steps, decode 640 x 640"

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        model = graph.stock(_FLUX2) if layout is None else graph.sharded(_FLUX2, layout)
        clip = load(graph, "CLIPLoader", layout, **_T5)
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value(_PROMPT))
        latent = graph.latent((1, 128, 40, 40))
        inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
        samples = graph.sample(model=model, steps=steps * steps, **inputs)
        vae = load(graph, "VAELoader", layout, vae_name=_FLUX2_VAE)
        return graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))


@dataclass(frozen=True)
class Untiled:
    title: str
    vae: str
    shape: tuple[int, ...]
    """That of a latent to decode, or of pictures to encode, which have their channels last."""

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        vae = load(graph, "VAELoader", layout, vae_name=self.vae)
        shape = (max(steps - 1, 1) * self.shape[0], *self.shape[1:])
        if shape[-1] == 3:
            return graph.save(graph.add("VAEEncode", pixels=graph.value({"rand": shape}), vae=vae))
        return graph.save_image(graph.add("VAEDecode", samples=graph.latent(shape), vae=vae))


UNTILED = (
    # Wan's has a real video's rows: below some size, torch convolves volumes by a far slower path.
    Untiled("Wan VAE, decode 5 frames of 96 x 480", "wan_96.safetensors", (1, 16, 2, 60, 12)),
    Untiled("Wan VAE, encode them", "wan_96.safetensors", (5, 480, 96, 3)),
    Untiled("Wan VAE of half the width, encode them", "wan_48.safetensors", (5, 480, 96, 3)),
    Untiled("FLUX.1 VAE, decode 256 x 256", "flux1.safetensors", (1, 16, 32, 32)),
    Untiled("FLUX.1 VAE, encode 320 x 320", "flux1.safetensors", (1, 320, 320, 3)),
)


def write_models(models: Path, parts: list[str], width: int, blocks: int) -> None:
    """The text encoders, and the VAEs of Wan and FLUX.1, have their published sizes."""
    if {"job", "text"}.intersection(parts):
        t5 = synthetic.t5("base")
        synthetic.write_checkpoint(models / "text_encoders" / _T5["clip_name"], t5, "fp16")
    if "job" in parts:
        flux2 = synthetic.flux2(width, blocks // 2, blocks // 2, context_in_dim=768)
        synthetic.write_checkpoint(models / "diffusion_models" / _FLUX2, flux2, "mixed")
        narrow = autoencoder(z_channels=32, batch_norm_latent=True, decoder_width=32)
        synthetic.write_checkpoint(models / "vae" / _FLUX2_VAE, narrow, "fp32")
    if "vae" in parts:
        for channels in (96, 48):
            file = models / "vae" / f"wan_{channels}.safetensors"
            synthetic.write_checkpoint(file, synthetic.wan_vae(channels), "fp32")
        flux1 = {k: v for k, v in autoencoder(z_channels=16).items() if "quant_conv" not in k}
        synthetic.write_checkpoint(models / "vae" / UNTILED[-1].vae, flux1, "fp32")
    if "text" in parts:  # in float32, which a CPU need not widen for each token
        qwen = synthetic.shapes_of("comfy.text_encoders.llama.Qwen3_06B", config_dict={})
        synthetic.write_checkpoint(models / "text_encoders" / _QWEN["clip_name"], qwen, "fp32")


def autoencoder(decoder_width: int = 128, **changes: Any) -> synthetic.Shapes:
    config = {**_AUTOENCODER, **changes}
    network = importlib.import_module("comfy.ldm.models.autoencoder").AutoencoderKL(
        ddconfig=config,
        decoder_ddconfig={**config, "ch": decoder_width},
        embed_dim=config["z_channels"],
    )
    return {key: tuple(value.shape) for key, value in network.state_dict().items()}


def vae_peaks(rig: Rig, fresh: Server, figures: Figures) -> None:
    """Stock runs in the `fresh` server, with the workers' allocator settings from the start.
    Otherwise the holes in its heap would count as the split's gain."""
    fresh.request("/keep_tensors_apart", {})
    titles = ("Job", "Stock", "The larger worker's", "Of stock's")
    figures.table("Private memory that a warm, untiled job adds at its peak.", *titles)
    for case in UNTILED:
        [stock] = _growth(fresh, case, None)
        worker = max(_growth(rig.ours, case, rig.layout())[1:])
        sizes = (f"{size / _MIB:,.0f} MiB" for size in (stock, worker))
        figures.row(case.title, *sizes, f"{worker / stock:.2f}")


def _growth(server: Server, case: Untiled, layout: Settings | None) -> list[int]:
    """Of ComfyUI's process, and then of each worker. Free memory is given back first, or a job
    would grow into what the one before has left."""
    server.run(case.graph(layout))
    graph = case.graph(layout)
    server.request("/trim_heap", {})
    pids = [server.pid, *(worker["pid"] for worker in server.status()["workers"])]
    before = [memory.private_bytes(pid) for pid in pids]
    _, peaks = memory.peaks_during(lambda: server.run(graph), pids)
    return [peak - start for peak, start in zip(peaks, before, strict=True)]


def text(rig: Rig, models: Path, rounds: int, figures: Figures) -> None:
    def encoding(layout: Settings | None) -> Graph:
        graph = Graph()
        clip = load(graph, "CLIPLoader", layout, **_T5)
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value(_PROMPT * 2))
        graph.add("PreviewAny", source=prompt)
        return graph

    def generating(layout: Settings | None, tokens: int = _TOKENS) -> Graph:
        graph = Graph()
        clip = load(graph, "CLIPLoader", layout, **_QWEN)
        inputs = {"prompt": graph.value("a boat"), "max_length": tokens, "sampling_mode": "off"}
        graph.add("PreviewAny", source=graph.add("TextGenerate", clip=clip, **inputs))
        return graph

    def timed(server: Server, graph: Graph) -> float:
        rig.settle()
        return server.run(graph).seconds

    titles = ("Job", "Stock", "Shardweave", "Over stock's")
    figures.table(f"With the text encoder resident. Medians of {rounds} rounds.", *titles)
    layout = rig.layout()
    for title, job, warming in (
        ("T5-base encodes a prompt", encoding, encoding),
        (f"Qwen3 0.6B generates {_TOKENS} tokens", generating, lambda each: generating(each, 2)),
    ):
        rig.stock.run(warming(None))
        rig.ours.run(warming(layout))
        times = [(timed(rig.stock, job(None)), timed(rig.ours, job(layout))) for _ in range(rounds)]
        stock, ours = (f"{median(column):.2f} s" for column in zip(*times, strict=True))
        figures.row(title, stock, ours, f"{median(b / a for a, b in times):.2f}")

    file = models / "text_encoders" / _QWEN["clip_name"]
    layers, outside = unit_bytes(read_header(str(file)))
    pids = memory.unload(rig.ours)
    before = memory.private_bytes(pids[0])
    rig.ours.run(generating(layout, 2))
    figures.table(f"Qwen3 0.6B's {file.stat().st_size / _MIB:,.0f} MiB.", "", "MiB", "Of the file")
    for title, size in {
        "A worker's weights": max(w["weight_bytes"] for w in rig.ours.status()["workers"]),
        "Its share, a layer and the embedding": sum(layers) / len(rig.devices)
        + max(layers)
        + outside,
        "ComfyUI's private memory grows by": memory.private_bytes(pids[0]) - before,
    }.items():
        figures.row(title, f"{size / _MIB:,.0f}", f"{size / file.stat().st_size:.3f}")
