"""A pack that brings plans of its own for AuraFlow. `POST /plan/NAME` chooses one, or `none`."""

import importlib
import sys

from aiohttp import web
from server import PromptServer

_CLASS = "comfy.ldm.aura.mmdit.MMDiT"
_LISTS = {
    "right": ("double_layers", "single_layers"),
    "renamed_list": ("double_layers", "layers"),
    "wrong_order": ("single_layers", "double_layers"),
}
chosen = []


def shardweave_plans():
    plans = importlib.import_module("shardweave.sharding.plans")
    if chosen == ["of_an_older_release"]:
        return [plans.Blocks("single_layers", {"cx": plans.Tokens("txt+img")})]
    lists = (tuple(map(plans.Blocks, _LISTS[name])) for name in chosen)
    heads = "double_layers.0.attn.n_heads"
    return [plans.Plan("AuraFlow", (_CLASS,), blocks, heads=heads) for blocks in lists]


@PromptServer.instance.routes.post("/plan/{name}")
async def choose(request):
    name = request.match_info["name"]
    chosen[:] = [] if name == "none" else [name]
    vars(sys.modules["shardweave.sharding.plans"])["_registered"].pop(_CLASS, None)
    return web.json_response(None)


NODE_CLASS_MAPPINGS = {}
