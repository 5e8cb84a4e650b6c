"""Stock's TorchCompileModel offers only back ends that take minutes, or need a GPU."""

import torch
from comfy_extras.nodes_torch_compile import TorchCompileModel


class CompileWith:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "backend": ("STRING", {})}}

    def patch(self, model, backend):
        if backend not in torch.compiler.list_backends(()):  # the workers have their own
            torch._dynamo.register_backend(lambda graph, _: graph, name=backend)
        return TorchCompileModel.execute(model, backend).args


NODE_CLASS_MAPPINGS = {"CompileWith": CompileWith}
