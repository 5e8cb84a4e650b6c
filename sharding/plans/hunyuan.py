"""HunyuanVideo, 1.5 and HunyuanImage. They cut a reference's tokens off before the final layer."""

from .flux import DOUBLE, SINGLE
from .vocabulary import Plan

PLANS = (Plan("HunyuanVideo", ("comfy.ldm.hunyuan_video.model.HunyuanVideo",), (DOUBLE, SINGLE)),)
