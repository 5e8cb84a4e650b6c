"""A node that no worker can follow from the second step on. ComfyUI loads this file by path."""

import torch


class LateHook:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        def damp(module, args, output):
            return 0.9 * output if isinstance(module, torch.nn.GELU | torch.nn.SiLU) else None

        def wrapper(apply_model, args):
            inputs = (args["input"], args["timestep"])
            if args["timestep"][0] == args["c"]["transformer_options"]["sample_sigmas"][0]:
                return apply_model(*inputs, **args["c"])
            with torch.nn.modules.module.register_module_forward_hook(damp):
                return apply_model(*inputs, **args["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(wrapper)
        return (model,)


NODE_CLASS_MAPPINGS = {"LateHook": LateHook}
