"""Stock's TorchCompileModel offers only back ends that take minutes, or need a GPU."""

from comfy_extras.nodes_torch_compile import TorchCompileModel


class CompileWith:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "backend": ("STRING", {})}}

    def patch(self, model, backend):
        return TorchCompileModel.execute(model, backend).args


NODE_CLASS_MAPPINGS = {"CompileWith": CompileWith}
