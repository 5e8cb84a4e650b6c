"""The words in which a plan describes a model family.

A *stream* is a run of tokens that is split by itself, such as `txt` or `img`. `txt+img` is
both, joined in that order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Tokens:
    """A tensor with one entry for each token along `dim`."""

    streams: str
    dim: int = 1


@dataclass(frozen=True)
class Frames:
    """A tensor with one entry along dimension 1 for each equal run of tokens.

    With other than `ndim` dimensions, the argument holds for all tokens and is left alone.
    """

    streams: str
    ndim: int


@dataclass(frozen=True)
class Positions:
    """Token offsets: `(start, stop, ...)`, or a list of those."""

    streams: str


Rule = Tokens | Frames | Positions


@dataclass(frozen=True)
class Stage:
    """A kind of module that runs on this worker's tokens alone."""

    path: str
    arguments: Mapping[str, Rule] = field(default_factory=dict)
    """A rule for each argument that follows tokens. A stream's first rule gives its length."""
    returns: tuple[str, ...] = ()
    """The streams of each returned tensor."""
    options: Mapping[str, Rule] = field(default_factory=dict)
    """Rules for entries of `transformer_options`."""
    attention: str | None = None
    """The submodule that runs self-attention, or "" for the module itself."""
    sequence: str = ""
    """The streams that self-attention runs over."""
    full_length: tuple[str, ...] = ()
    """Submodules that group their first argument by frame, and so need its full length."""


@dataclass(frozen=True)
class Blocks(Stage):
    """A list of blocks, each sharded by itself. Without `arguments`, only the weights are split,
    and the block must treat each token by itself."""

    after: Callable[[Any], Mapping[int, int]] | None = None
    """For a list that is interleaved with the plan's first: given the model, which of these
    blocks (value) runs after which of those (key)."""


@dataclass(frozen=True)
class Plan:
    family: str
    classes: tuple[str, ...]
    """Exact classes, as `module.Name`: a subclass has another forward."""
    blocks: tuple[Blocks, ...]
    final: Stage
    """The last layer that follows tokens. Its output is gathered."""
    heads: str = "num_heads"
    """The model's attribute that holds the number of attention heads."""

    def schedule(self, model: Any) -> dict[str, Blocks]:
        """Each block's path and kind, in the order in which a forward runs them."""
        places = []
        for number, kind in enumerate(self.blocks):
            if kind.after is None:
                count = len(model.get_submodule(kind.path))
                places += [((number, i, 0), i, kind) for i in range(count)]
            else:
                places += [((0, main, number), i, kind) for main, i in kind.after(model).items()]
        places.sort(key=lambda place: place[0])
        return {f"{kind.path}.{i}": kind for _, i, kind in places}
