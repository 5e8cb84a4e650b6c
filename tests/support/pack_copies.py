"""A server with copies of other packs, changed only so that they import and run on a CPU."""

import re
import shutil

from .comfy import Comfy

_PREAMBLE = """\
import comfy.ldm.lightricks.model as _ltx; vars(_ltx).setdefault("precompute_freqs_cis", None)
"""
"""TeaCache imports that name, which ComfyUI has removed, for LTX-Video alone."""
_ON_A_GPU = re.compile(r"""(?<=[(=]["'])cuda(?=["'][,)])|(?<=\.)cuda(?=\(\))""")
"""RES4LYF names that device in its source. The copy names the CPU in its place."""
_LARGE = shutil.ignore_patterns(".git", "*workflows", "assets")
_NO_DOWNLOADS = {"PIP_NO_INDEX": "1", "PIP_DRY_RUN": "1", "HF_HUB_OFFLINE": "1"}
"""Easy-Use runs pip as it is imported, if it misses a package."""
_NO_ROUNDING = """\
import comfy.utils, torch
from comfy_api.latest import InputImpl
def save_to(video, to, *args, encode=InputImpl.VideoFromComponents.save_to, **kwargs):
    if not isinstance(to, str):
        return encode(video, to, *args, **kwargs)
    torch.save(video.get_components().images, to)
InputImpl.VideoFromComponents.save_to = save_to
comfy.utils.lanczos = lambda images, w, h: comfy.utils.common_upscale(images, w, h, "bicubic", "")
NODE_CLASS_MAPPINGS = {}
"""
"""A video's codec and Lanczos scaling round to 8 bits, which turns a difference in a last bit into
a large one. So a saved video holds its frames as a tensor, and scaling is bicubic."""


def server_with(packs, folder, library):
    """Two kernels that run on no CPU get stand-ins."""
    (folder / "sageattention.py").write_text("from pointer_kernels import sageattn\n")
    (folder / "flash_attn.py").write_text("from pointer_kernels import flash_attn_func\n")
    environment = {"PYTHONPATH": str(folder), **_NO_DOWNLOADS}
    (folder / "no_rounding.py").write_text(_NO_ROUNDING)
    copies = [folder / "no_rounding.py", *(_copy(pack, folder) for pack in packs)]
    return Comfy("0.30", folder / "base", library, environment, packs=copies)


def _copy(pack, folder):
    copy = shutil.copytree(pack, folder / pack.name, ignore=_LARGE)
    for file in copy.rglob("*.py"):
        preamble = _PREAMBLE if file == copy / "__init__.py" else ""
        file.write_text(preamble + _ON_A_GPU.sub("cpu", file.read_text("utf-8")), "utf-8")
    return copy
