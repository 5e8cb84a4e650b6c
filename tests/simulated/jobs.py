"""What a workflow does, node by node. All of this runs in the simulated ComfyUI's process."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from . import files
from .cards import GIB


@dataclass(frozen=True)
class Host:
    """What a job is given."""

    runtime: object
    folder: Path
    gpu: object
    report: object
    """As far as the job has come."""

    def devices(self):
        from shardweave.sharding.host import machine

        return machine.devices("auto", self.runtime.pool)


@dataclass(frozen=True)
class Job:
    """Loads a model, samples, and perhaps decodes. It returns the shape of what it made."""

    shapes: Callable
    form: str
    latent: tuple[int, ...]
    prompt: tuple[int, ...]
    vae: Callable | None = None
    sound: tuple[int, ...] | None = None
    cfg: float = 1.0
    steps: int = 1
    lora: bool = False
    decoder: str = ""
    """`stock` in ComfyUI's process, `parallel` on the workers, or none."""
    weight_dtype: str = "default"
    stem: str = "model"
    traces: bool = False
    """Whether the planner is to trace the blocks, even where that would not pay."""
    layout: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def on(self, **layout):
        return replace(self, layout=layout)

    def __call__(self, host):
        from shardweave.sharding.planner import python_time

        if self.traces:
            python_time.tracing_pays = lambda *_: True
        latent = self.sample(self.load(host))
        return tuple((self.decode(host, latent) if self.decoder else latent["samples"]).shape)

    def load(self, host):
        import folder_paths
        import nodes

        from shardweave.sharding.layout import Layout
        from shardweave.sharding.loading.loaders import load

        shapes = _without_lazy_layers(self.shapes)
        if self.form == "gguf":
            path = files.write_gguf(host.folder / f"{self.stem}.gguf", shapes)
        else:
            path = files.write_model(host.folder / f"{self.stem}.safetensors", shapes, self.form)
        folder_paths.add_model_folder_path("diffusion_models", str(host.folder))
        stock = partial(nodes.UNETLoader().load_unet, path.name, self.weight_dtype)
        [model] = load(host.runtime, stock, Layout(**{"devices": host.devices(), **self.layout}))
        return self.with_lora(host, model) if self.lora else model

    def with_lora(self, host, model):
        import comfy.sd
        import comfy.utils

        path = files.write_lora(host.folder / "lora.safetensors", _without_lazy_layers(self.shapes))
        lora = comfy.utils.load_torch_file(str(path))
        model, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)
        assert len(model.patches) == len(lora) // 2
        return model

    def sample(self, model):
        import nodes
        from comfy.nested_tensor import NestedTensor

        positive, negative = ([[torch.zeros(self.prompt), {}]] for _ in range(2))
        latent = {"samples": torch.zeros(self.latent)}
        if self.sound:
            latent["samples"] = NestedTensor([latent["samples"], torch.zeros(self.sound)])
        settings = (self.steps, self.cfg, "euler", "simple")
        [latent] = nodes.KSampler().sample(model, 0, *settings, positive, negative, latent)
        return latent

    def decode(self, host, latent):
        import folder_paths
        import nodes

        from shardweave.sharding.loading.stock_vae import decode

        shapes = _without_lazy_layers(self.vae)
        path = files.write_model(host.folder / "vae.safetensors", shapes, "bf16")
        folder_paths.add_model_folder_path("vae", str(host.folder))
        [vae] = nodes.VAELoader().load_vae(path.name)
        if self.decoder == "stock":
            return nodes.VAEDecode().decode(vae, latent)[0]
        return decode(host.runtime, vae, latent, {"tile_size": 512, "overlap": 64}, host.devices())


def load_vae(host, shapes):
    """As Load VAE (Shardweave) does."""
    import nodes

    return _load(host, "vae", shapes, lambda name: nodes.VAELoader().load_vae(name))


def load_clip(host, shapes, kind, devices=()):
    """As Load CLIP (Shardweave) does."""
    import nodes

    return _load(host, "clip", shapes, lambda n: nodes.CLIPLoader().load_clip(n, kind), devices)


def _load(host, loader, shapes, stock, devices=()):
    import folder_paths

    from shardweave.sharding.layout import Layout
    from shardweave.sharding.loading import loaders

    name = f"{loader}.safetensors"
    files.write_model(host.folder / name, _without_lazy_layers(shapes), "bf16")
    folder_paths.add_model_folder_path(loader, str(host.folder))
    return loaders.load(host.runtime, partial(stock, name), Layout(devices or host.devices()))[0]


def encode_prompt(gibibytes):
    """Loads a text encoder of that size on the first card, as stock does, and runs its layers.
    Returns its patcher, which must be kept for it to stay loaded."""
    import comfy.model_management as memory
    import comfy.model_patcher
    import comfy.ops

    width = 8192
    weight = torch.zeros(width, width, dtype=torch.float16)
    count = gibibytes * GIB // weight.nbytes
    layers = (
        comfy.ops.manual_cast.Linear(width, width, False, dtype=weight.dtype) for _ in range(count)
    )
    encoder = torch.nn.Module()
    encoder.layers = torch.nn.Sequential(*layers)
    encoder.layers.load_state_dict({f"{index}.weight": weight for index in range(count)})
    device = memory.get_torch_device()
    patcher = comfy.model_patcher.CoreModelPatcher(encoder, device, torch.device("cpu"))
    memory.load_models_gpu([patcher])
    encoder.layers(torch.zeros(512, width, dtype=weight.dtype, device=device))
    memory.reset_cast_buffers()
    return patcher


def _without_lazy_layers(shapes):
    """Under dynamic VRAM, a layer has no weights until it is loaded."""
    with mock.patch("comfy.memory_management.aimdo_enabled", False):
        return shapes()


FLUX2_DEV = Job(files.flux2_dev, "mixed", (1, 128, 64, 64), (1, 512, 15360), files.flux2_vae)
"""At 1024 x 1024."""
WAN_14B = Job(files.wan_14b, "scaled", (1, 16, 21, 60, 104), (1, 512, 4096), files.wan_vae)
"""At 832 x 480, with 81 frames."""
WAN_720P = (1, 16, 21, 90, 160)
H3 = Job(files.minimax_h3, "mixed", (1, 24, 37, 48, 84), (1, 256, 5120), sound=(1, 32, 2, 207))
"""Five seconds at 1344 x 768."""
KREA2 = Job(files.krea2, "mixed", (1, 16, 1, 128, 128), (1, 512, 12 * 2560))
"""At 1024 x 1024."""

SHORT_FLUX2 = FLUX2_DEV.but(shapes=partial(files.flux2_dev, double=2, single=2))
SHORT_WAN = WAN_14B.but(shapes=partial(files.wan_14b, blocks=3))
"""Real widths and sizes of the picture, with enough blocks to use both gather buffers twice."""
