"""Which nodes may run before their job's turn. The rules read a node's schema, and so hold for
nodes that ComfyUI adds later. A type or a flag that they do not know keeps a node in its turn."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import nodes  # ComfyUI's
from comfy_api.latest import io

from .judge import is_stocks

OUR_SAMPLER = "ShardweaveSampler"
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced", OUR_SAMPLER)
_FLAGS = ("OUTPUT_NODE", "API_NODE", "NOT_IDEMPOTENT", "HAS_INTERMEDIATE_OUTPUT")
_DATA = {
    "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "IMAGE", "MASK", "LATENT", "CONDITIONING",
    "SIGMAS", "SAMPLER", "NOISE", "CLIP_VISION_OUTPUT", "AUDIO", "AUDIO_ENCODER_OUTPUT", "TRACKS",
    "IC_LORA_PARAMETERS", "WAN_CAMERA_EMBEDDING",
}  # fmt: skip
_OF_ANY_TYPE = re.compile(r"\*|COMFY_\w+_V3")
_MAY_MAKE = {
    "MODEL": {"MODEL", "CLIP", "GUIDER", "SAMPLER", "SIGMAS", "FLOAT"},
    "CLIP": {"MODEL", "CLIP", "CONDITIONING", "LATENT"},
    "VAE": {"CONDITIONING", "LATENT", "IMAGE", "INT"},
    "CLIP_VISION": {"CONDITIONING", "LATENT", "CLIP_VISION_OUTPUT"},
}
"""What a node may make of each kind of model. To make anything else, it would sample, generate
text or train, which holds up the running job."""
_PATCHED = {"MODEL", "CLIP"}
_MAY_LOAD_A_MODEL = re.compile(r"experimental|multigpu|merg|hooks")
"""The menus of nodes that read a model's weights, or load a second copy of it."""


def kind_of(node: dict[str, Any]) -> Any:
    return nodes.NODE_CLASS_MAPPINGS.get(node.get("class_type"))


def is_stock_node(kind: Any) -> bool:
    """Whether it is one of ComfyUI's own nodes, and no pack has replaced its function."""
    return is_stocks(kind) and is_stocks(_function(kind))


def is_known(kind: Any) -> bool:
    """Whether it is one of ComfyUI's own nodes, or of ours."""
    return kind.__module__.startswith("shardweave.") or is_stock_node(kind)


def is_sampler(kind: Any) -> bool:
    return kind.__name__ in _SAMPLERS and is_known(kind)


def may_sample(kind: Any) -> bool:
    """Whether it is a sampler, or a node of another pack's that gives a latent."""
    return is_sampler(kind) or (not is_known(kind) and "LATENT" in _output_types(kind))


def is_lazy(kind: Any) -> bool:
    """Whether it chooses which of its inputs are computed."""
    check = inspect.getattr_static(kind, "check_lazy_status", None)
    return check not in (None, inspect.getattr_static(io.ComfyNode, "check_lazy_status"))


def lazy_inputs(kind: Any) -> set[str]:
    return {name for name, (_, *more) in _inputs(kind).items() if dict(*more).get("lazy")}


def may_run_early(kind: Any) -> bool:
    """For any node but a sampler."""
    return is_stock_node(kind) and _has_only_outputs(kind)


def is_handed_over(kind: Any) -> bool:
    """Whether its early result is used in its turn. Any other node runs again there: it is cheap,
    and it may read a file that changes meanwhile, or show something on screen."""
    return computes_with_a_model(kind) or not _PATCHED.isdisjoint(_output_types(kind))


def computes_with_a_model(kind: Any) -> bool:
    """Whether it loads a text encoder or a VAE, and does not just patch or read a model."""
    networks = _MAY_MAKE.keys() - {"MODEL"}
    return _PATCHED.isdisjoint(_output_types(kind)) and not networks.isdisjoint(_input_types(kind))


@functools.cache
def _has_only_outputs(kind: Any) -> bool:
    inputs = _input_types(kind)
    outputs = _output_types(kind)
    hidden = {name.lower() for name in kind.INPUT_TYPES().get("hidden", ())}
    if (
        any(getattr(kind, flag, False) for flag in _FLAGS)
        or inspect.iscoroutinefunction(_function(kind))
        or not inputs <= _DATA | _MAY_MAKE.keys()
    ):
        return False
    if inputs.isdisjoint(_MAY_MAKE):
        return outputs <= _DATA and hidden <= {"unique_id"}
    watches_a_file = hasattr(kind, "IS_CHANGED") or "fingerprint_inputs" in vars(kind)
    return (
        not (hidden or watches_a_file or _MAY_LOAD_A_MODEL.search(kind.CATEGORY))
        and all(outputs <= _MAY_MAKE[model] for model in inputs & _MAY_MAKE.keys())
        and outputs & _PATCHED <= inputs
    )


def _function(kind: Any) -> Any:
    return getattr(kind, "execute" if issubclass(kind, io.ComfyNode) else kind.FUNCTION)


@functools.cache
def _inputs(kind: Any) -> dict[str, Any]:
    groups = kind.INPUT_TYPES()
    return {**groups.get("required", {}), **groups.get("optional", {})}


def _input_types(kind: Any) -> set[str]:
    return _types([settings[0] for settings in _inputs(kind).values()])


def _output_types(kind: Any) -> set[str]:
    return _types(kind.RETURN_TYPES)


def _types(declared: Any) -> set[str]:
    """A list is a combo's choices, and a socket may take several types."""
    names = (name for each in declared if isinstance(each, str) for name in each.split(","))
    return {name for name in names if not _OF_ANY_TYPE.fullmatch(name)}
