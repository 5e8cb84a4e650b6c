"""A `ModelPatcher` whose weights are on the workers."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import comfy.model_management
import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP

from ..errors import PatchError
from ..weights.merge import WeightPatches, stock_merges
from .remote import Remote


class WorkerPatcher(comfy.model_patcher.ModelPatcher):  # type: ignore[misc]
    """Collects patches as stock does. Wherever stock would touch a weight, the workers do.

    Methods take unknown arguments, since ComfyUI adds some with most releases.
    """

    remote: Remote[Any, Any]
    current_hooks: Any

    @classmethod
    def in_place_of(cls, stock: Any, remote: Remote[Any, Any]) -> Any:
        """Turns the patcher that stock's loader made, with all that it set on it, into ours."""
        stock.__class__ = cls
        stock.remote = remote
        stock.load_device = remote.device
        return stock

    def clone(self, *args: Any, force_deepcopy: bool = False, **kwargs: Any) -> Any:
        if force_deepcopy:
            _refuse_copy()
        clone = super().clone(*args, **kwargs)
        clone.remote = self.remote
        return clone

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise PatchError(
            f"A node makes a deep copy of {self.remote.skeleton.mapped.name} to change its "
            "weights, which are on the workers. Use the stock loader with that node."
        )

    def deepclone_multigpu(self, *_: Any, **__: Any) -> NoReturn:
        _refuse_copy()

    # Memory, as ComfyUI's manager sees it: that of the worker on its own device.

    def model_size(self) -> int:
        """No more than it has, or ComfyUI would evict the diffusion model for a new prompt."""
        return self.loaded_size()

    def loaded_size(self) -> int:
        if self._worker is None or not self.remote.weights.is_loaded:
            return 0
        return self.remote.weights.placement.resting_bytes(self._worker)

    def partially_unload(self, _: Any, memory_to_free: float = 0, *__: Any, **___: Any) -> int:
        """Where this frees too little, ComfyUI unloads the whole model."""
        before = self.loaded_size()
        workers = range(self.remote.layout.workers)
        self.remote.weights.give_up([memory_to_free if w == self._worker else 0 for w in workers])
        return before - self.loaded_size()

    @property
    def _worker(self) -> int | None:
        """The rank of the worker on ComfyUI's own device."""
        devices = self.remote.layout.devices
        own = str(self.remote.device)
        return devices.index(own) if own in devices else None

    def model_patches_models(self) -> list[Any]:
        return []  # patches run on the workers, and take their models along

    # Loading

    def partially_load(self, device_to: torch.device, *_: Any, **__: Any) -> int:
        before = self.loaded_size()
        self.unpatch_model(unpatch_weights=False)
        self.patch_model(device_to)
        return self.loaded_size() - before

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
        **_: Any,
    ) -> None:
        if self.load_device != self.remote.device:
            raise PatchError(
                "A node such as Select Model Device or Select CLIP Device moved "
                f"{self.remote.skeleton.mapped.name} to {self.load_device}. Choose its devices on "
                "a Shardweave Layout node instead."
            )
        self.remote.loaded_patcher = weakref.ref(self)
        self.remote.weights.layers.move_back()
        self.apply_hooks(self.forced_hooks, force_apply=True)
        self.before_first_call()
        self.model.device = device_to
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)

    def before_first_call(self) -> None:
        """Weights are loaded at the first call, whose size the planner then knows."""

    @property
    def follows_dynamic_vram(self) -> bool:
        """Whether stock would use it. For a run with hooks, it loads a second copy without."""
        return self.remote.skeleton.follows_dynamic_vram and not self.hook_patches

    def sync_weights(self, show_progress: bool = False) -> None:
        """Brings the workers' weights in line with this patcher's patches and active hooks."""
        self.remote.open()
        hooks = self.current_hooks.hooks if self.current_hooks else ()
        dtype = self.remote.compute_dtype() if self.follows_dynamic_vram else None
        version = (self.patches_uuid, [(hook.hook_ref, hook.strength) for hook in hooks], dtype)
        if self.remote.weights.patches_version != version:
            self.remote.weights.store(self._weight_patches(dtype), version, show_progress)

    def _weight_patches(self, dynamic_dtype: torch.dtype | None) -> WeightPatches:
        """The patches that stock would merge. The user is told where that is not all of them."""
        skeleton = self.remote.skeleton
        fixed = {
            key: patches[:]
            for key, patches in self.patches.items()
            if stock_merges(skeleton, key, self.follows_dynamic_vram)
        }
        if unused := sorted(self.patches.keys() - fixed.keys()):
            self.remote.say_once(
                f"the patches on {len(unused)} weight(s), such as {unused[0]}, have no effect, "
                "since the stock loader does not apply them either."
            )
        layers = (skeleton.slots[key].module for key in skeleton.assigned)
        if self.hook_patches and any(isinstance(layer, torch.nn.Linear) for layer in layers):
            self.remote.say_once(
                "with hooks and dynamic VRAM, the stock loader leaves most layers in the "
                "file's dtype. They are cast here, as with --disable-dynamic-vram."
            )
        hooked = self.get_combined_hook_patches(self.current_hooks)
        return WeightPatches(fixed=fixed, hooked=hooked, dynamic_dtype=dynamic_dtype)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.remote.weights.unload()
            self.model.device = self.offload_device
        super().unpatch_model(unpatch_weights=False)

    def cleanup(self) -> None:
        super().cleanup()
        self.remote.end_run()

    # Patches that stock applies to its own modules, and that travel with each call instead

    def inject_model(self) -> None:
        pass

    def patch_hooks(self, hooks: Any) -> None:
        if hooks and self.get_combined_hook_patches(hooks):
            slowdown = "A hook's LoRA is merged again whenever the active hooks change."
            self.remote.notify(slowdown, "Load LoRA merges it once, for all prompts and steps.")
        self.current_hooks = hooks

    # Nodes that take the weights out of a model: merging it into another, and saving

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_twin().get_key_patches(*args, **kwargs)

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
        if key not in self.patches and not kwargs.get("return_weight"):
            return super().patch_weight_to_device(key, *args, **kwargs)
        raise PatchError(
            "A node such as Extract and Save Lora takes the patched weights of "
            f"{self.remote.skeleton.mapped.name} one by one, but they are on the workers. Use the "
            "stock loader for that file."
        )

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        return self._loaded_twin().state_dict_for_saving(*args, **kwargs)

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        return self._loaded_twin().model_state_dict_for_saving(*args, **kwargs)

    def _loaded_twin(self) -> Any:
        """Stock's savers load a model first, which merges its patches."""
        twin = self.stock_twin()
        comfy.model_management.load_models_gpu([twin])
        return twin

    def stock_twin(self) -> Any:
        skeleton = self.remote.skeleton
        if any(mapped.container == "gguf" for mapped in skeleton.files):
            raise PatchError(
                "A node that merges or saves models needs whole weights, which ComfyUI cannot "
                "read from a GGUF file. Use a safetensors file with that node."
            )
        slowdown = "A node reads this model's weights, so ComfyUI loads a whole copy."
        self.remote.notify(slowdown, "Save the merged model once, and load that file.")
        for mapped in skeleton.files:
            mapped.check_path()
        twin = self.remote.load_stock()
        twin.patches = {key: patches[:] for key, patches in self.patches.items()}
        twin.patches_uuid = self.patches_uuid
        return twin


def _refuse_copy() -> NoReturn:
    raise PatchError(
        "A node such as MultiGPU CFG Split or Select Model Device copies the model to another "
        "device, which a sharded model cannot do. Use a Shardweave Layout node in its place."
    )
