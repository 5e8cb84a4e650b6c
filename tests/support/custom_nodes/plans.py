"""A pack that brings plans of its own for AuraFlow. `POST /plan/NAME` chooses one, or `none`."""

import sys
from dataclasses import replace

from aiohttp import web
from server import PromptServer

_CLASS = "comfy.ldm.aura.mmdit.MMDiT"
chosen = []


def shardweave_plans():
    from shardweave.sharding.plans import Blocks, Plan, Stage, Tokens

    common = {"whole": "global_cond", "attention": "attn", "sequence": "txt+img"}
    double = Blocks(
        "double_layers", {"c": Tokens("txt"), "x": Tokens("img")}, ("txt", "img"), **common
    )
    single = Blocks("single_layers", {"cx": Tokens("txt+img")}, ("txt+img",), **common)
    final = Stage("final_linear", {"input": Tokens("img")}, ("img",))
    blocks = {
        "right": (double, single),
        "renamed_list": (double, replace(single, path="layers")),
        "new_argument": (double, replace(single, whole="")),
        "moved_attention": (double, replace(single, attention="mlp")),
        "mixing_between_blocks": (double, Blocks("single_layers")),
    }
    heads = "double_layers.0.attn.n_heads"
    return [Plan("AuraFlow", (_CLASS,), blocks[name], final, heads) for name in chosen]


@PromptServer.instance.routes.post("/plan/{name}")
async def choose(request):
    name = request.match_info["name"]
    chosen[:] = [] if name == "none" else [name]
    vars(sys.modules["shardweave.sharding.plans"])["_registered"].pop(_CLASS, None)
    return web.json_response(None)


NODE_CLASS_MAPPINGS = {}
