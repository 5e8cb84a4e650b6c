"""Each internal of Dynamo, torch's tracer, that we set, and why no public switch will do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch._dynamo
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

Function = TypeVar("Function", bound=Callable[..., Any])

VERSIONS = 64
"""The traces of one function, for all kinds of block, paths and sizes. torch's own limit is 8."""


def configure(never_traced: str) -> None:
    """For a worker. Code whose file has that name is left to Python, since patches are checked as
    they run. So is a piece of a block at which Dynamo itself fails. A float stays a constant, where
    Dynamo would read it from a tensor at each call."""
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, VERSIONS)
    config.specialize_float = True
    config.suppress_errors = True
    config.skip_nnmodule_hook_guards = False  # a later job's patch may add one
    rules = torch._dynamo.trace_rules
    if never_traced not in rules.SKIP_DIRS:
        rules.SKIP_DIRS.append(never_traced)
        rules._recompile_re()


def untraced(function: Function) -> Function:
    """Dynamo ends its graph at a call of the result, and looks at nothing that it does."""
    disabled: Function = torch.compiler.disable(function)
    return disabled


def never_start_at(*functions: Callable[..., Any], but_beneath: bool = False) -> None:
    """Dynamo may follow a caller into these, but starts no trace at them, nor at what they call.
    `untraced` would break the caller's trace, and costs six calls of its own."""
    beneath = FrameAction.DEFAULT if but_beneath else FrameAction.SKIP
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, beneath))
