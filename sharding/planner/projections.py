"""Finds the layers that make self-attention's queries, keys and values, by their weights' keys.

A worker can compute its own heads of those for all tokens, and so needs only the hidden state from
the others. The names are a guess, which decides only the speed.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_ATTENTION = r"(?P<module>(?P<block>.*\.\d+)\.(?!cross)[^.]*(attn|attention)1?)\."
_PROJECTION = re.compile(_ATTENTION + r"(to_|add_|w)?(?P<parts>qkv|q|k|v)(_proj)?\.weight")
_QUERY_NORM = re.compile(_ATTENTION + r"(norm_q|q_norm|norm\.query_norm)\.(weight|scale)")
_AFTER_ATTENTION = re.compile(r"(attn|attention)1?\.(o|wo|out|out_proj|proj|to_out\.0)\.weight$")

Shapes = Mapping[str, Sequence[int]]
"""The shapes of the blocks' weights, by key."""


class Projection(NamedTuple):
    block: str
    parts: int
    """Three where one layer makes queries, keys and values, and else one."""
    heads: int
    head_width: int


class Projections(NamedTuple):
    """What the planner needs to know of all of a model's projections."""

    blocks: int = 0
    leading_parameters: int = 0
    """The size of the blocks' first projections, which run while the hidden state travels."""


def attention_width_of(shapes: Shapes) -> int:
    """The input width of attention's last layer. In MiniMax H3 it exceeds the model's width."""
    widths = Counter(shape[-1] for key, shape in shapes.items() if _AFTER_ATTENTION.search(key))
    return max(widths, key=widths.__getitem__, default=0)


def find_projections(shapes: Shapes) -> dict[str, Projection]:
    """Returns the projections by their layers' paths. Wan's and LTX's are left out, since their
    norm spans all heads. So are those with fewer heads for keys than for queries, which cost little
    to send as they are."""
    width = attention_width_of(shapes)
    head_widths = {}
    by_module = defaultdict(list)
    for key, shape in shapes.items():
        if norm := _QUERY_NORM.fullmatch(key):
            head_widths[norm["module"]] = math.prod(shape)
        elif layer := _PROJECTION.fullmatch(key):
            by_module[layer["module"]].append(layer)

    found = {}
    for module, layers in by_module.items():
        head_width = head_widths.get(module, width)
        has_all_heads = all(tuple(shapes[m[0]][:1]) == (len(m["parts"]) * width,) for m in layers)
        is_complete = {part for layer in layers for part in layer["parts"]} == set("qkv")
        if has_all_heads and is_complete and 0 < head_width < width and width % head_width == 0:
            for layer in layers:
                found[layer[0].removesuffix(".weight")] = Projection(
                    layer["block"], len(layer["parts"]), width // head_width, head_width
                )
    return found


def projections_of(shapes: Shapes) -> Projections:
    found = find_projections(shapes).items()
    leading = {each.block: math.prod(shapes[f"{path}.weight"]) for path, each in found}
    return Projections(blocks=len(leading), leading_parameters=sum(leading.values()))
