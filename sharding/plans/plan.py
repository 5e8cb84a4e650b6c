"""What the registry says of a model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Blocks:
    """A list of blocks, each of which is sharded by itself."""

    path: str
    _: KW_ONLY
    splits: bool = True
    """False where the blocks' first input is not worth splitting, as a short prompt is not."""
    after: Callable[[Any], Mapping[int, int]] | None = None
    """For a list that is interleaved with the plan's first: given the model, which of these
    blocks (value) runs after which of those (key)."""


@dataclass(frozen=True)
class Plan:
    family: str
    classes: tuple[str, ...]
    """Exact classes, as `module.Name`: a subclass has another forward."""
    blocks: tuple[Blocks, ...]
    _: KW_ONLY
    heads: str = "num_heads"
    """The path from the model to the number of attention heads."""
    embedders: tuple[str, ...] = ()
    """Layers before the blocks that take the prompt. Each worker computes a share of its tokens."""

    def block_order(self, model: Any) -> dict[str, Blocks]:
        """Each block's path and kind, in the order in which a forward runs them."""
        places = []
        for number, kind in enumerate(self.blocks):
            names = [name for name, _ in _children(reach(model, kind.path))]
            if kind.after is None:
                places += [((number, i, 0), name, kind) for i, name in enumerate(names)]
            else:
                places += [((0, at, number), names[i], kind) for at, i in kind.after(model).items()]
        places.sort(key=lambda place: place[0])
        return {f"{kind.path}.{name}": kind for _, name, kind in places}

    def mismatch(self, model: Any) -> str:
        """How the model differs from the plan, if it does."""
        try:
            int(reach(model, self.heads))
            for path in (*self.block_order(model), *self.embedders):
                model.get_submodule(path)
        except Exception as error:  # `after` is another pack's code
            return str(error)
        return ""


def reach(root: Any, path: str) -> Any:
    """Follows a path of attributes, which includes the entries of torch's lists of modules."""
    for name in filter(None, path.split(".")):
        root = getattr(root, name)
    return root


def _children(module: Any) -> Any:
    return () if module is None else module.named_children()
