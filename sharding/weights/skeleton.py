"""A *skeleton*: ComfyUI's own model, built by its own loader, with every weight still in the file.

It is to us what a model on the meta device is to FSDP, but it also knows where each weight lies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

from ..checkpoint.dtypes import is_narrow, stored_dtype
from ..layout import XFUSER_KERNELS, Layout
from ..monkeypatch import comfyui
from ..planner.inputs import ModelSizes, aside_parameters_of, width_of
from ..planner.projections import attention_width_of, projections_of
from ..plans.plan import Blocks, Plan, reach
from ..protocol.messages import OUTSIDE, Dtypes
from ..tensors import ggml
from ..tensors.deferred import Deferred, DeferredAllocations, gguf_formats, undeferred
from ..tensors.encoded import MISSING, Encoded, Encoding
from ..tensors.weights import Part, Recipe, Weight, slots_of, take_apart
from . import dynamic_vram
from .mapped import MappedFile
from .structure import find_blocks, find_heads, is_transformer, quantizes_input

LOADER_ERRORS = (
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
)
"""What ComfyUI's loaders raise for a file that does not fit the model that they take it for."""


@contextmanager
def deferring_weights(files: Sequence[MappedFile]) -> Iterator[None]:
    """Inside, a loader of ComfyUI's that is given deferred tensors takes no memory for weights,
    and puts nothing on a GPU. `files` are those that it has opened by then."""
    with (
        comfyui.keeping_models_in_ram(),
        comfyui.wrapping_noise_schedule(undeferred),
        comfyui.judging_the_disk_by(lambda: sorted({mapped.path for mapped in files})),
        DeferredAllocations(),
    ):
        yield


@contextmanager
def loading_without_weights(*files: MappedFile, lazy_layers: bool = False) -> Iterator[None]:
    """Inside, one of ComfyUI's loaders builds a skeleton's model from these files' state."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _reading(files),
        comfyui.without_dynamic_vram(lazy_layers),
        deferring_weights(files),
    ):
        yield


@contextmanager
def _reading(files: Sequence[MappedFile]) -> Iterator[None]:
    with ExitStack() as stack:
        for mapped in files:
            stack.enter_context(mapped.reading())
        yield


class Skeleton:
    """Takes over a model from `loading_without_weights`. All of its slots are then clear, and
    `weights` says what belongs in each."""

    def __init__(
        self,
        mapped: MappedFile,
        model: Any,
        dtypes: Dtypes,
        network_path: str = "",
        plan: Plan | None = None,
        blocks: Sequence[str] | None = None,
        follows_dynamic_vram: bool = False,
        more_files: Sequence[MappedFile] = (),
    ) -> None:
        """`model` is what stock's patcher would hold, and `network_path` leads from it to the
        module whose weights the workers take. Unless the `plan` or `blocks` name its blocks, they
        are found by their structure. What lies outside them is whole on every worker."""
        self.mapped = mapped
        self.files = (mapped, *more_files)
        self.model = model
        self.dtypes = dtypes
        self.network = model.get_submodule(network_path)
        self.prefix = f"{network_path}." if network_path else ""
        """What the keys of ComfyUI's patches have in front of ours."""
        self.plan = plan
        self.unusable_plans: dict[str, str] = {}
        """What is wrong with entries of the shard registry, by their packs or families."""
        self.follows_dynamic_vram = follows_dynamic_vram
        self.modules = dict(model.named_modules())

        self.weights: dict[str, Weight] = {}
        self.assigned: dict[str, Weight] = {}
        """Under dynamic VRAM, the weights that stock's loader leaves in another dtype."""
        self.preloaded: set[torch.nn.Module] = set()
        """The layers that are so small that dynamic VRAM keeps them in the file's dtype."""
        self.read_directly: set[torch.nn.Module] = set()
        """Larger layers that are never called, so dynamic VRAM neither casts nor patches them."""
        self.missing: list[str] = []
        """The weights that the files lack, such as a vision tower's. They take no memory."""
        formats: set[str] = set()
        with torch.inference_mode(False), torch.no_grad(), self.reading():
            self.slots = slots_of(self.network)
            if follows_dynamic_vram:
                self._follow_dynamic_vram()
            for key, slot in self.slots.items():
                recipe, inner = take_apart(slot.get())
                self.weights[key] = _as_stored(Weight(recipe, tuple(map(_part, inner))))
                formats |= gguf_formats(inner)
                if _is_unfilled(slot.get()):
                    self.missing.append(key)
                    self.weights[key] = _as_missing(recipe)
                slot.clear()
        for file in self.files:
            file.check_decodable(formats)
        self.slow_formats = sorted(formats - ggml.FORMATS.keys())
        """The GGUF formats among its weights that only the CPU decodes."""

        self.blocks: Mapping[str, Blocks] = {}
        if plan:
            self.blocks = plan.block_order(self.network)
        else:
            paths = find_blocks(self.network) if blocks is None else blocks
            self.blocks = {path: Blocks(path) for path in paths}
        modules = [self.network.get_submodule(path) for path in self.blocks]
        self.splits_tokens = plan is not None or is_transformer(modules)
        self.heads: int | None = reach(self.network, plan.heads) if plan else find_heads(modules)
        self.units: dict[str, list[str]] = {unit: [] for unit in (OUTSIDE, *self.blocks)}
        """The keys of the weights in each block, and of those outside."""
        for key in self.slots:
            self.units[self.unit_of(key)].append(key)

    def reading(self) -> AbstractContextManager[None]:
        """Encloses each read of the weights. See `MappedFile.reading`."""
        return _reading(self.files)

    def lacks(self, unit: str) -> bool:
        """Whether all of the unit's matrices are missing."""
        matrices = (self.weights[key] for key in self.units[unit])
        return not any(weight.nbytes for weight in matrices if len(weight.recipe.shape) > 1)

    def unit_of(self, key: str) -> str:
        """The block that holds a weight, module or attribute, or else `OUTSIDE`."""
        while key and key not in self.blocks:
            key = key.rpartition(".")[0]
        return key

    def unit_bytes(self, unit: str) -> int:
        return sum(self.weights[key].nbytes for key in self.units[unit])

    def has_narrow_weights(self) -> bool:
        return any(
            weight.recipe.subclass or is_narrow(weight.recipe.dtype)
            for weight in self.weights.values()
        )

    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the blocks' weights, by key."""
        return {k: self.weights[k].recipe.shape for path in self.blocks for k in self.units[path]}

    def sizes(self, layout: Layout) -> ModelSizes:
        """The model in the planner's terms."""
        itemsize = self.dtypes.compute.itemsize
        rounds_coarsely = itemsize < 4 or any(map(quantizes_input, self.network.modules()))
        by_key = self.block_shapes()
        shapes = by_key.values()
        return ModelSizes(
            blocks=tuple(map(self.unit_bytes, self.blocks)),
            outside=self.unit_bytes(OUTSIDE),
            parameters=sum(map(math.prod, shapes)) or 1,
            width=width_of(shapes),
            heads=self.heads or max(1, width_of(shapes) // 128),
            wire_itemsize=1 if layout.wire == "fp8" else itemsize,
            compute_itemsize=itemsize,
            ring_merges=layout.attention in XFUSER_KERNELS or not rounds_coarsely,
            largest_layer=max(math.prod(weight.recipe.shape) for weight in self.weights.values()),
            aside_parameters=aside_parameters_of(by_key),
            attention_width=attention_width_of(by_key),
            projections=projections_of(by_key),
            matrices=sum(len(shape) > 1 for key, shape in by_key.items() if key.endswith("weight")),
        )

    def _follow_dynamic_vram(self) -> None:
        """Dynamic VRAM assigns the file's tensors that our load copies, and casts at each use."""
        layers = filter(dynamic_vram.casts, self.network.modules())
        sizes = {layer: comfy.model_management.module_size(layer) for layer in layers}
        for key, slot in self.slots.items():
            tensor = slot.get()
            source = tensor.filled_from() if isinstance(tensor, Deferred) else None
            if source is None or source.dtype == tensor.dtype:
                continue
            if slot.is_parameter and slot.module in sizes:
                recipe = replace(take_apart(tensor)[0], dtype=source.dtype)
                self.assigned[key] = Weight(recipe, (Part(source, source.dtype),))
                sizes[slot.module] += source.nbytes - tensor.nbytes
                if slot.name == "weight":
                    dynamic_vram.multiply_as_assigned(slot, source)
        for layer, size in sizes.items():
            vars(layer)["comfy_cast_weights"] = True
            if size <= dynamic_vram.PRELOADED_BYTES:
                self.preloaded.add(layer)
        tables = (
            self.modules[path] for path in self.modules if path.endswith(dynamic_vram.READ_DIRECTLY)
        )
        self.read_directly = set(tables) - self.preloaded


def _part(tensor: torch.Tensor) -> Part:
    """Where the contents of a tensor that the loader made are to be read from."""
    return Part(tensor.origin() if isinstance(tensor, Deferred) else tensor, tensor.dtype)


def _is_unfilled(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.is_floating_point() and not tensor.notes.writes


def _as_missing(recipe: Recipe) -> Weight:
    nothing = torch.empty(0, dtype=torch.uint8)
    encoded = Encoded(nothing, recipe.shape, Encoding(recipe.dtype, MISSING))
    return Weight.of(encoded).keeping(recipe.attributes)


def _as_stored(weight: Weight) -> Weight:
    """Where stock would widen a weight for good, ours stays as it is, and is widened for each use.
    The parts of a quantized weight are left to its own format."""
    source = weight.parts[0].source
    wanted = weight.parts[0].dtype
    if isinstance(source, Encoded):
        encoded = source.but(dtype=wanted)
    elif weight.recipe.subclass or is_narrow(wanted):
        return weight
    elif stored_dtype(source.dtype, wanted) != wanted:
        encoded = Encoded(source, source.shape, Encoding(wanted))
    else:
        return weight
    return Weight.of(encoded).keeping(weight.recipe.attributes)
