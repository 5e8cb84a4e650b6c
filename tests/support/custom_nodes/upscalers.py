"""Nodes that watch or change an upscale model."""

import json
import os
import threading

import folder_paths
import torch


class ChangeUpscaler:
    """Changes the loader's own model, since the class has no way to clone one."""

    RETURN_TYPES = ("UPSCALE_MODEL",)
    FUNCTION = "change"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"upscale_model": ("UPSCALE_MODEL", {}), "how": ("STRING", {})}}

    def change(self, upscale_model, how):
        from tile_log import TileLog

        network = upscale_model.model
        if how == "weight":
            next(network.parameters()).mul_(0.5)
        elif how == "hook":
            network.register_forward_hook(lambda _, __, output: output * 0.5)
        elif how == "class":
            stock = type(network).forward
            type(network).forward = lambda self, x: stock(self, x) * 0.5
        elif how == "pins":  # comfy-aimdo's own cannot be pickled either
            network.dynamic_pins["buffer"] = {"lock": threading.Lock()}
        elif how == "lock":
            network.lock = threading.Lock()
        else:
            path = os.path.join(folder_paths.get_temp_directory(), "tiles")
            network._forward_pre_hooks.clear()
            network.register_forward_pre_hook(TileLog(path, os.getpid(), **json.loads(how)))
        return (upscale_model,)


class PrepareFrames:
    """After 0.33, stock's upscale node drops the alpha in this way."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "prepare"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("IMAGE", {})}}

    def prepare(self, image):
        torch.manual_seed(0)
        return (image.expand(-1, -1, -1, 3) if image.shape[-1] == 1 else image[..., :3],)


NODE_CLASS_MAPPINGS = {"ChangeUpscaler": ChangeUpscaler, "PrepareFrames": PrepareFrames}
