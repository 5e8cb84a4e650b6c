"""Borrowing and the way out, for each kind of model, with dynamic VRAM (NVIDIA) and without it."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import pytest
import torch

from simulated import faults, files
from simulated.cards import ARC_B60, GIB, RTX_3090
from simulated.jobs import SHORT_FLUX2, SHORT_WAN, WAN_14B, load_clip, load_vae
from simulated.machine import Machine

CARDS = pytest.mark.parametrize("card", [RTX_3090, ARC_B60], ids=["nvidia", "intel"])
SMALL = {"latent": (1, 16, 1, 12, 10), "steps": 2}
NOTHING = 1 << 20
"""The most bytes that count as no weights. Scales and small buffers are not in any file."""


@dataclass(frozen=True)
class Weights:
    """The bytes of a model's weights, in ComfyUI's process and on the workers' cards."""

    mapped: int
    """By stock's own reader, from which dynamic VRAM pages them in."""
    private: int
    on_comfyuis_card: int
    on_workers: int

    @classmethod
    def of(cls, patcher, host):
        from shardweave.sharding.tensors.weights import take_apart

        parts = (part for weight in patcher.model.parameters() for part in take_apart(weight)[1])
        sizes = {True: 0, False: 0}
        for tensor in (tensor for part in parts for tensor in in_memory(part)):
            sizes[hasattr(tensor.untyped_storage(), "_comfy_tensor_file_slice")] += tensor.nbytes
        return cls(sizes[True], sizes[False], *host.gpu.taken_bytes())

    @property
    def in_comfyui(self):
        return self.mapped + self.private + self.on_comfyuis_card


def in_memory(tensor):
    """The plain tensors that it is made of, but for those in our own mapping of the file."""
    from shardweave.sharding.tensors.deferred import READER, Deferred
    from shardweave.sharding.tensors.encoded import Encoded

    if isinstance(tensor, Encoded):
        return in_memory(tensor.payload)
    if not isinstance(tensor, Deferred):
        return [] if READER in vars(tensor) else [tensor]
    if tensor.notes.memory is not None:
        return [tensor.notes.memory]
    return [each for write in tensor.notes.writes for each in in_memory(write.source)]


def on_all_modules():
    """No worker can follow such a hook."""
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


class Diffusion:
    call = "forward"

    def __init__(self, job):
        self.job = job.but(**SMALL, lora=True).on(ulysses=2, shard=1)

    def load(self, host):
        model = self.job.load(host)
        return model, model

    def use(self, model):
        self.job.sample(model)

    def leave_in_mid_run(self, model):
        """At the second step."""
        hooks = iter([contextlib.nullcontext, on_all_modules])

        def wrapper(apply_model, args):
            with next(hooks)():
                return apply_model(args["input"], args["timestep"], **args["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(wrapper)
        self.use(model)


class OneCall:
    def load(self, host):
        from comfy.weight_adapter import LoRAAdapter

        owner = self.load_plain(host)
        for key, weight in owner.patcher.model.state_dict().items():
            if "attn" in key and weight.ndim > 1:
                factors = (torch.zeros(len(weight), 4), torch.zeros(4, weight.shape[1]))
                lora = LoRAAdapter(set(), (*factors, None, None, None, None))
                assert owner.patcher.add_patches({key: lora})
        assert owner.patcher.patches
        return owner, owner.patcher

    def leave_in_mid_run(self, owner):
        """Only as they compute do the workers find that the function matters."""
        with mock.patch("comfy.ops.run_every_op", lambda: None):
            self.use(owner)


class TextEncoder(OneCall):
    call = "encode"

    def load_plain(self, host):
        return load_clip(host, files.qwen3_4b, "lumina2")

    def use(self, clip):
        clip.encode_from_tokens_scheduled(clip.tokenize("a red fox"))


class Autoencoder(OneCall):
    call = "decode"

    def load_plain(self, host):
        return load_vae(host, SHORT_FLUX2.vae)

    def use(self, vae):
        vae.decode(torch.zeros(1, 128, 16, 16))


KINDS = {
    "wan": Diffusion(SHORT_WAN),
    "wan_14b": Diffusion(WAN_14B),
    "text": TextEncoder(),
    "vae": Autoencoder(),
}


def out_and_back(kind, when, host):
    """Three jobs with one model, of which the second is stock's. Gives where the weights were at
    each point, and how many calls the workers had got by the end of each job."""
    import comfy.model_management

    owner, patcher = kind.load(host)
    seen = {"loaded": Weights.of(patcher, host)}
    load = comfy.model_management.LoadedModel.model_load

    def watched_load(entry, *args, **kwargs):
        if entry.model.model is patcher.model:
            seen["given back"] = Weights.of(patcher, host)
        return load(entry, *args, **kwargs)

    def leave_before_the_run(owner):
        with on_all_modules():
            kind.use(owner)

    comfy.model_management.LoadedModel.model_load = watched_load
    leave = leave_before_the_run if when == "before" else kind.leave_in_mid_run
    calls = []
    for name, job in {"borrowed": kind.use, "left": leave, "back": kind.use}.items():
        job(owner)
        comfy.model_management.reset_cast_buffers()  # as after each node
        seen[name] = Weights.of(patcher, host)
        calls.append(len(host.report.of(kind.call)))
    return seen, calls, host.gpu.overflows


@pytest.mark.by_default(
    "wan-mid-nvidia", "wan-before-intel", "text-before-nvidia", "vae-mid-nvidia"
)
@CARDS
@pytest.mark.parametrize("when", ["before", "mid"])
@pytest.mark.parametrize("kind", KINDS)
def test_stock_and_the_workers_take_turns_and_only_one_holds_the_weights(
    simulate, kind, when, card
):
    if kind == "text":  # as with Wan 14B, stock's weights and a worker's do not fit on one card
        card = replace(card, gibibytes=11)
    machine = Machine((card,) * 2, may_leave=True)
    report = simulate(machine, partial(out_and_back, KINDS[kind], when))
    seen, (first, second, third), overflows = report.result
    assert (len(report.left_to_stock), report.warnings, overflows) == (1, [], 0)
    assert first and third - second == first
    assert second - first == (when == "mid")

    given = seen["given back"]
    size = given.mapped + given.private
    assert seen["borrowed"].on_workers >= size > GIB / 8
    assert given.on_workers < NOTHING
    assert (given.private if card.kind == "cuda" else given.mapped) < NOTHING
    assert seen["left"].on_comfyuis_card > size / 3  # a VAE's encoder has not run
    assert seen["back"].on_workers == seen["borrowed"].on_workers
    assert all(seen[point].in_comfyui < NOTHING for point in ("loaded", "borrowed", "back")), seen


def sample_under_a_hook(host):
    with on_all_modules():
        SHORT_WAN(host)


def test_a_way_out_that_no_test_expects_is_a_fault(simulate):
    with pytest.raises(faults.LeftToStock, match="a hook on all of torch's modules"):
        simulate(Machine((RTX_3090,) * 2), sample_under_a_hook)


def embed_a_prompt_and_sample(job, host):
    """As KJNodes' NAG does, twice, since its prompt may change."""
    import comfy.model_management

    model = job.load(host)
    device = comfy.model_management.get_torch_device()
    layer = model.get_model_object("diffusion_model").text_embedding
    for _ in range(2):
        prompt = torch.zeros(job.prompt).to(device, model.model.get_dtype_inference())
        where = str(layer.to(device)(prompt).device)
        del prompt
        job.sample(model)
    return where, Weights.of(model, host)


@pytest.mark.by_default("narrowed-nvidia")
@CARDS
@pytest.mark.parametrize(
    ("form", "weight_dtype"),
    [("scaled", "default"), ("bf16", "fp8_e4m3fn"), ("gguf", "default")],
    ids=["scaled", "narrowed", "gguf"],
)
def test_a_model_stays_on_the_workers_when_a_node_calls_a_layer_on_the_gpu(
    simulate, card, form, weight_dtype
):
    job = SHORT_WAN.but(latent=SMALL["latent"], form=form, weight_dtype=weight_dtype, lora=True)
    report = simulate(Machine((card,) * 2), partial(embed_a_prompt_and_sample, job))
    where, weights = report.result
    assert (where, report.warnings) == (f"{card.kind}:0", [])
    assert (len(report.of("forward")), len(report.of("store"))) == (2, 1 + 3)
    assert weights.in_comfyui < NOTHING
