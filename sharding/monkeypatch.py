"""Changes another package's globals for a moment, where its code takes no parameter for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from .errors import SetupError


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _Called(BaseException):
    """No `Exception`, so that the caller cannot swallow it."""


def arguments_of(owner: Any, name: str, run: Callable[[], object]) -> dict[str, Any]:
    """Runs `run` until it calls that function of `owner`. Returns the arguments that it gives."""
    signature = inspect.signature(getattr(owner, name))

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Called(signature.bind(*args, **kwargs).arguments)

    try:
        with overridden(owner, **{name: stop}):
            run()
    except _Called as call:
        return dict(call.args[0])
    raise SetupError(
        f"This ComfyUI's loader does not call {owner.__name__}.{name}, as Shardweave expects. "
        "Update Shardweave, or use the stock loader."
    )
