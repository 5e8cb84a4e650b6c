"""A pack that brings plans of its own for AuraFlow. `POST /plan/NAME` chooses one."""

from dataclasses import replace

from aiohttp import web
from server import PromptServer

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
    classes = ("comfy.ldm.aura.mmdit.MMDiT",)
    heads = "double_layers.0.attn.n_heads"
    return [Plan("AuraFlow", classes, blocks[name], final, heads) for name in chosen]


@PromptServer.instance.routes.post("/plan/{name}")
async def choose(request):
    chosen[:] = [request.match_info["name"]]
    return web.json_response(None)


NODE_CLASS_MAPPINGS = {}
