"""Says what may run side by side and still give stock's result. The planner says what should.

Samplers that take turns would mix up any state that a patch keeps for a run. Code on the workers is
watched for that as it runs. Code in ComfyUI's process cannot be, and is judged here.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import comfy.samplers
from comfy.patcher_extension import WrappersMP, get_all_wrappers

from ..changes.serialize import VALUES, opaque_objects
from ..host.origins import Origins
from ..models.diffusion.calls import HOST_ONLY
from ..models.diffusion.forward import SamplingRun
from ..models.diffusion.messages import PREFIX, SCHEDULE
from ..monkeypatch import StandIn
from ..split.attention_arguments import OPTIONS

OTHER_LORAS_ON_THE_PROMPT = "The jobs have different LoRAs on the layers that read the prompt"

_COMPILE_KEY = "torch.compile"
_AROUND_A_CALL = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
_STATEFUL_CONDITIONS = {"control": "a ControlNet", "hooks": "a hook", "gligen": "GLIGEN"}
_ALIKE = ("__class__", "force_cast_weights", "injections", "weight_wrapper_patches")
_COMFYUI = Path(comfy.samplers.__file__).resolve().parents[1]
_STOCKS_CODE = (_COMFYUI / "comfy", _COMFYUI / "comfy_extras", _COMFYUI / "nodes.py")


class Obstacle(BaseException):
    """Why a sampler must wait for its turn. No `Exception`, so that no patch swallows it."""

    def __init__(self, reason: str = "", cause: str = "") -> None:
        """With no `reason` there is no notice, and with no `cause` that names the model's file."""
        self.reason = reason
        self.cause = cause


def without_compiling(wrappers: dict[str, Any]) -> dict[str, Any]:
    """A compile node's wrapper swaps the model for the time of a call, which two calls must not do
    at once. It is not needed here, since the workers compile."""
    kind = WrappersMP.APPLY_MODEL
    if _COMPILE_KEY not in wrappers.get(kind, ()):
        return wrappers
    return {**wrappers, kind: {k: v for k, v in wrappers[kind].items() if k != _COMPILE_KEY}}


def prompts_may_overlap(
    patcher: Any, conditions: Iterable[dict[str, Any]], options: dict[str, Any]
) -> bool:
    """Whether no code in this process can notice that a call begins before another has ended."""
    wrappers = (get_all_wrappers(kind, options, is_model_options=True) for kind in _AROUND_A_CALL)
    return not (
        any(not isinstance(wrapper, StandIn) for some in wrappers for wrapper in some)
        or "model_function_wrapper" in options
        or patcher.callbacks
        or any(condition.get("hooks") or condition.get("gligen") for condition in conditions)
    )


def require_company(run: SamplingRun, patcher: Any) -> None:
    """Raises unless a sampler on `patcher` may run beside the `run`, which has the same model."""
    own = run.patcher
    for each in (own, patcher):
        _require_no_state(each, each.model_options)
    keys = (own.object_patches.keys() | patcher.object_patches.keys()) - {SCHEDULE}
    pairs = [(own.object_patches.get(k), patcher.object_patches.get(k)) for k in keys]
    if not all(a is b or (isinstance(a, VALUES) and a == b) for a, b in pairs) or any(
        getattr(own, name) != getattr(patcher, name) for name in _ALIKE
    ):
        raise Obstacle("The jobs change it in different ways")
    if run.weights_version(patcher) != run.weights_version(own):
        if run.skeleton.has_narrow_weights() and run.has_unlike_cards:  # see `merge_group`
            raise Obstacle("The jobs have different LoRAs, which these GPUs would round unalike")
        require_same_layers(run, patcher)


def require_same_layers(run: SamplingRun, patcher: Any) -> None:
    """The layers that stock calls in this process have the LoRAs of the `run`'s own patcher."""
    used = {run.skeleton.prefix + key for key in run.remote.layers.used}
    is_patched = any(key in patcher.patches or key in run.patcher.patches for key in used)
    if is_patched and run.weights_version(patcher) != run.weights_version(run.patcher):
        raise Obstacle(OTHER_LORAS_ON_THE_PROMPT)


def require_plain_sampling(guider: Any, sampler: Any) -> None:
    """Raises unless a copy of the `guider` can sample ahead of its turn, with no other effect."""
    for conditions in guider.original_conds.values():
        for name, words in _STATEFUL_CONDITIONS.items():
            if any(condition.get(name) for condition in conditions):
                raise Obstacle(f"A prompt has {words}, which serves one sampler at a time")
    _require_no_state(guider.model_patcher, guider.model_options)
    known = ("model_patcher", "model_options", "original_conds")
    if any(opaque_objects([v for k, v in vars(guider).items() if k not in known], "")):
        raise Obstacle("Its guider has a second model, or may keep state")
    code = (type(guider), type(sampler), getattr(sampler, "sampler_function", type(sampler)))
    if not all(map(is_stocks, code)):
        raise Obstacle("Its sampler or guider is another pack's, and may keep state")


def _require_no_state(patcher: Any, model_options: dict[str, Any]) -> None:
    functions = {key: value for key, value in model_options.items() if key != OPTIONS}
    functions.pop("torch_compile_kwargs", None)
    objects = {k: v for k, v in patcher.object_patches.items() if not k.startswith(PREFIX)}
    objects.pop(SCHEDULE, None)
    tables = [
        functions.pop("model_function_wrapper", None),
        [model_options[OPTIONS].get(key) for key in HOST_ONLY],
        without_compiling(patcher.wrappers),
        patcher.callbacks,
        [patcher.forced_hooks, patcher.hook_patches, patcher.additional_models],
        list(filter(callable, objects.values())),
        [value for _, value in opaque_objects(functions, "") if not _is_pure(value)],
    ]
    for _, value in opaque_objects(tables, ""):
        raise Obstacle("It may keep state from step to step", Origins(patcher).of_patch(value))


def _is_pure(function: Any) -> bool:
    """Whether it is one of ComfyUI's own, such as CFGNorm's, and holds nothing that can change."""
    if type(function) is not FunctionType or not is_stocks(function):
        return False
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    held += function.__defaults__ or ()
    writes = {*_writes_in(function.__code__)} & {*function.__code__.co_freevars, ""}
    return not writes and all(isinstance(value, (*VALUES, type)) for value in held)


def _writes_in(code: CodeType) -> Iterator[str]:
    """The variables of closures that it sets. An empty name stands for a global."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            yield instruction.argval if instruction.opname == "STORE_DEREF" else ""
        elif isinstance(instruction.argval, CodeType):
            yield from _writes_in(instruction.argval)


def is_stocks(code: Any) -> bool:
    """Whether ComfyUI itself has written that class or function."""
    if getattr(code, "__globals__", {}).get("__name__", "").startswith("torch."):
        code = getattr(code, "__wrapped__", code)  # as by `torch.no_grad`
    try:
        return _is_stocks_file(inspect.getfile(code))
    except (TypeError, OSError):
        return False


@functools.cache
def _is_stocks_file(path: str) -> bool:
    """ComfyUI follows links to its extra nodes, but not to its other files."""
    return any(map(Path(path).resolve().is_relative_to, _STOCKS_CODE))
