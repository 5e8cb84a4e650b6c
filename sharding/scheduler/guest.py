"""Gives a sampler that runs ahead of its turn copies of all that sampling writes to.

Stock keeps a run's state on the guider, the patcher and the model around the network, and jobs
share those. The network itself is not copied: a run's stand-ins on it serve every sampler.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ..changes import serialize
from ..changes.ambient import read_flags
from ..models.diffusion.cache import shared_objects
from ..models.diffusion.forward import SamplingRun
from ..models.diffusion.messages import NETWORK, SCHEDULE
from ..monkeypatch import StandIn
from ..weights.structure import late_bound
from .judge import without_compiling

_SET_BY_A_RUN = (SCHEDULE, "current_patcher", "manual_cast_dtype", "latent_shapes")


def own_patcher(patcher: Any, present: Callable[[], SamplingRun]) -> Any:
    """`present` gives the run that the sampler is a guest of, which may be another at each step."""
    run = present()
    patcher.model_patches_to(run.device)
    patcher.model_patches_to(patcher.model_dtype())
    model = copy.copy(patcher.model)
    model._modules = {**model._modules, NETWORK: run.network}  # a compile node swaps it in a call
    setattr(model, SCHEDULE, patcher.get_model_object(SCHEDULE))
    del model.extra_conds  # the run's, which is bound to the first model
    model.extra_conds = StandIn(run.extra_conds, late_bound(model, "extra_conds"))
    own: Any = object.__new__(_passive(patcher.__class__))
    vars(own).update(
        vars(patcher),
        model=model,
        load_device=run.device,
        wrappers=without_compiling(patcher.wrappers),
        get_free_memory=lambda _: present().free_memory(),
    )
    return own


@contextlib.contextmanager
def as_between_calls(run: SamplingRun) -> Iterator[None]:
    """A compile node swaps modules for the time of a call. That changes the names of their
    weights, by which a LoRA's loader finds them."""
    snapshot = run.remote.detector.snapshot
    compiled = set(snapshot.differences().compiled)
    tables = [module._modules for module in snapshot.modules.values()] if compiled else []
    swapped = [(t, name, part) for t in tables for name, part in t.items() if part in compiled]
    for table, name, part in swapped:
        table[name] = serialize.uncompiled(part)
    try:
        yield
    finally:
        for table, name, part in swapped:
            table[name] = part


def circumstances(run: SamplingRun, patcher: Any) -> Hashable:
    """Stands for all that a sampler's result depends on, beside its node's inputs. A node may
    change any of it between the time when a sampler has run early, and its turn."""
    changes = run.find(with_code=False).changes
    snapshot = run.remote.detector.snapshot
    around = {
        path: value
        for path, value in snapshot.differences().values.items()
        if not path.startswith(NETWORK) and path not in _SET_BY_A_RUN
    }
    shared = shared_objects(snapshot.modules, None, None)
    names = {id(value): name for name, value in shared.items() if value is not None}
    ancestor = patcher
    while ancestor:
        names[id(ancestor)] = "patcher"
        ancestor = ancestor.parent
    state = (
        {**vars(changes), "only_in_comfyui": None},
        around,
        patcher.model_options,
        patcher.object_patches,
        vars(patcher.get_model_object(SCHEDULE)),
    )
    with serialize.node_code_by_value():
        digest = hash(serialize.dumps(state, run.device, names).data)
    environment = frozenset(os.environ.items())
    return digest, run.weights_version(patcher), run.layout, read_flags(), environment


@functools.cache
def _passive(kind: type) -> type:
    """A patcher's class that neither unloads nor resets what it shares with other samplers."""
    return type(kind.__name__, (kind,), dict.fromkeys(("__del__", "cleanup"), lambda _: None))
