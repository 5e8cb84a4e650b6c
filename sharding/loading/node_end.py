"""Calls back when the executing node returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from comfy_execution.utils import get_executing_context

_WAITING: dict[Any, ExitStack] = {}


def at_nodes_end(callback: Callable[[], None]) -> bool:
    """Returns False, and never calls it, outside of a node."""
    if node := get_executing_context():
        _WAITING.setdefault(node, ExitStack()).callback(callback)
    return bool(node)


def end_node(stock: Callable[..., Any], node: Any, *error: Any) -> None:
    """Wraps the `__exit__` of stock's `CurrentNodeContext`."""
    try:
        _WAITING.pop(node.context, ExitStack()).close()
    finally:
        stock(node, *error)
