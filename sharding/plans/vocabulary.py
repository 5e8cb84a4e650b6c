"""The words in which a plan describes a model family.

A *stream* is a run of tokens that is split by itself, such as `txt` or `img`. `txt+img` is
both, joined in that order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Tokens:
    """A tensor with one entry for each token along `dim`, or along `grid` dimensions from there,
    of which the first is the frame."""

    streams: str
    dim: int = 1
    grid: int = 1


@dataclass(frozen=True)
class Frames:
    """A tensor with one entry along dimension 1 for each equal run of tokens.

    With other than `ndim` dimensions, the argument holds for all tokens and is left alone.
    """

    streams: str
    ndim: int


@dataclass(frozen=True)
class Positions:
    """Token offsets: one, or `(start, stop, ...)`, or a list of those."""

    streams: str


class Band(NamedTuple):
    """The mask of the queries from `start` to `stop`, over all keys."""

    start: int
    stop: int
    mask: Any


@dataclass(frozen=True)
class Mask:
    """Something from which the block would make self-attention's mask. The block gets None, and
    attention gets `whole(value, tokens)`: a mask over the full sequence, or a list of `Band`s."""

    streams: str
    whole: Callable[[Any, int], Any]


@dataclass(frozen=True)
class Custom:
    """Anything else. `cut(value, own)` gives its local form, with `parallel.rules.Own`."""

    streams: str
    cut: Callable[[Any, Any], Any]


Rule = Tokens | Frames | Positions | Mask | Custom


@dataclass(frozen=True)
class Stage:
    """A kind of module that runs on this worker's tokens alone."""

    path: str
    arguments: Mapping[str, Rule] = field(default_factory=dict)
    """A rule for each argument that follows tokens, or as `x.0` for one entry of a tuple. A
    stream's first `Tokens` gives its length, and the shape of what is returned for it."""
    returns: tuple[str, ...] = ()
    """The streams of each returned tensor, or "" for one that every worker has whole."""
    whole: str = ""
    """The other arguments, with spaces between. One that is in neither list stops the split."""
    options: Mapping[str, Rule] = field(default_factory=dict)
    """Rules for entries of `transformer_options`."""
    attention: str | None = None
    """The submodule that runs self-attention, or "" for the module itself."""
    sequence: str = ""
    """The streams that self-attention runs over."""
    repeats: str = ""
    """The attribute of `attention` that says how often it repeats each head of keys and values.
    They are then sent once."""
    split_keys: tuple[str, ...] = ()
    """Submodules in which whole queries attend to the keys of `sequence`."""
    full_length: tuple[str, ...] = ()
    """Submodules that group their first argument by frame, and so need its full length."""

    def layout_of(self, streams: str) -> Tokens:
        rules = (rule for rule in self.arguments.values() if isinstance(rule, Tokens))
        return next((rule for rule in rules if rule.streams == streams), Tokens(streams))


@dataclass(frozen=True)
class Blocks(Stage):
    """A list of blocks, each sharded by itself. Without `arguments`, only the weights are split:
    the block must run before the tokens are, or treat each token by itself."""

    after: Callable[[Any], Mapping[int, int]] | None = None
    """For a list that is interleaved with the plan's first: given the model, which of these
    blocks (value) runs after which of those (key)."""
    gather: bool = False
    """Whether the tokens are gathered after the list's last block."""


@dataclass(frozen=True)
class Plan:
    family: str
    classes: tuple[str, ...]
    """Exact classes, as `module.Name`: a subclass has another forward."""
    blocks: tuple[Blocks, ...]
    final: Stage | None = None
    """The last layer that follows tokens. Its output is gathered, or else the last block's."""
    heads: str = "num_heads"
    """The path from the model to the number of attention heads."""
    embedders: tuple[str, ...] = ()
    """Layers before the blocks that treat each token of their one argument by itself. Each worker
    computes its share, and they are gathered."""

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

    schedule = block_order  # its name in 0.2.0


def reach(root: Any, path: str) -> Any:
    """Follows a path of attributes, which includes the entries of torch's lists of modules."""
    for name in filter(None, path.split(".")):
        root = getattr(root, name)
    return root


def _children(module: Any) -> Any:
    return () if module is None else module.named_children()
