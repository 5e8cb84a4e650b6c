"""A tensor that has the shape of all tokens, and holds only one worker's.

The model's code sees the sizes and positions that it sees on one device, and so needs no change.
Each operation on such a tensor either runs on the worker's own tokens, where that is known to give
the same values, or gathers the tokens first. Nothing else can happen, so a model or a patch that
nobody has seen before costs speed at worst.

Note [One program]: a gather is a collective, so all workers must come to the same ones. They run
the same code, and nothing that it can ask of a split tensor may differ among them. So shapes and
strides are those of the whole tensor, and are never derived from a worker's own part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from ..parallel.sequence.partition import Partition

if TYPE_CHECKING:
    from .call import SplitCall

Order = tuple[int, ...] | None
"""A tensor's dimensions from the outermost in memory to the innermost. None is contiguous."""
Step = tuple[Any, tuple[Any, ...]]
"""A view's operation, and its arguments after the tensor."""

SHARING = "setting a tensor's data"
_DATA = vars(torch._C.TensorBase)["data"]


class Source:
    """What one operation made. Any number of split tensors are views of it.

    It is gathered once and for all. Its views are then the same views of the whole, so that a
    write through one of them still shows in the others.
    """

    number = 0
    """Its place among those of its call."""

    def __init__(
        self, call: SplitCall, local: Tensor, axis: int, partition: Partition, order: Order
    ) -> None:
        self.call = call
        self.local: Any = local
        self.axis = axis
        self.partition = partition
        self.order = order
        self.shape = resized(local.shape, axis, partition.total)
        self.strides = dense_strides(self.shape, order)
        self.whole: Tensor | None = None
        self.original: Tensor | None = None
        """The tensor that it was cut from, for as long as a write must reach that one too."""
        self.writes = 0
        self.copies: tuple[int, int] | None = None
        """The stride and the size of a dimension along which all values are the same."""

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operation whose first split tensor is a view of this."""
        return self.call.compute(func, args, kwargs)

    def gather(self, cause: str) -> Tensor:
        if self.whole is None:
            original = self.original
            is_in_place = original is not None and original.stride() == self.strides
            if is_in_place and not self.writes:
                self.whole = original
            else:
                self.call.note_gather(cause, self.partition.total)
                gathered = self._exchange()
                if original is not None and self.writes:
                    original.copy_(gathered)
                self.whole = original if is_in_place else gathered
            self.local = None
            self.original = None
        assert self.whole is not None
        return self.whole

    def leave_original(self) -> None:
        """Gives the tensor that it was cut from all that has been written since."""
        if self.original is not None and self.writes:
            self.original.copy_(self._exchange())
        self.original = None

    def _exchange(self) -> Tensor:
        group = self.call.group
        # These may be a replica's rows, whose tokens are split too, and are to stay so.
        local = whole(self.local.clone() if is_split(self.local) else self.local, "")
        if self.order is None:
            return self.partition.gather(local, group, self.axis)
        dim = self.order.index(self.axis)
        gathered = self.partition.gather(local.permute(self.order), group, dim)
        return gathered.permute(inverse(self.order))


class _Whole(Source):
    """An ordinary tensor that a split one has been made to share."""

    def __init__(self, call: SplitCall, tensor: Tensor) -> None:
        self.call = call
        self.whole = tensor
        self.original = None


class SplitTensor(Tensor):
    source: Source
    local: Tensor
    """This worker's entries along `axis`, in their order. It is stale once `source` is gathered."""
    axis: int
    partition: Partition
    steps: tuple[Step, ...]
    """The views that lead from the source to this tensor."""
    stands_for: Callable[[], Tensor | None] | None = None
    """Gives the tensor in whose place it was handed on, as where it is a block's input."""

    @staticmethod
    def __new__(
        cls: type[SplitTensor],
        source: Source,
        local: Tensor,
        axis: int,
        partition: Partition,
        geometry: tuple[Sequence[int], Sequence[int]],
        steps: tuple[Step, ...] = (),
    ) -> SplitTensor:
        shape, strides = geometry
        self = Tensor._make_wrapper_subclass(
            cls, shape, strides=strides, dtype=local.dtype, device=local.device
        )
        vars(self).update(source=source, local=local, axis=axis, partition=partition, steps=steps)
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(t for t in tensors_in(args, kwargs) if type(t) is cls)
        return first.source.compute(func, args, kwargs)

    def gathered(self, cause: str) -> Tensor:
        tensor = self.source.gather(cause)
        vars(self).pop("local", None)
        for func, args in self.steps:
            tensor = func(tensor, *args)
        return tensor

    def become(self, value: Tensor) -> None:
        """From now on it is a view of all of `value`. Its own views keep the old values."""
        view: Any = value.detach()
        if type(view) is not SplitTensor:
            source = _Whole(self.source.call, view)
            view = SplitTensor(source, view, self.axis, self.partition, (view.shape, view.stride()))
        if self.stands_for and (original := self.stands_for()) is not None:
            self.source.whole = self.source.gather(SHARING).detach()  # it may be `original`
            original.data = whole(value, SHARING)
        self.take_form(view)
        vars(self).update(vars(view))

    def take_form(self, other: Tensor) -> None:
        """Gives torch's own part of this tensor the other's shape, dtype and memory."""
        with torch._C._DisableTorchDispatch():
            _DATA.__set__(self, other)

    # These reach a tensor's memory around torch's dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.become(value)

    def data_ptr(self) -> int:
        return self.gathered("a kernel that takes pointers").data_ptr()

    def untyped_storage(self) -> Any:
        return self.gathered("a kernel that takes pointers").untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.gathered("a kernel that takes pointers").__dlpack__(*args, **kwargs)

    def numpy(self, **kwargs: Any) -> Any:
        return self.gathered("numpy").numpy(**kwargs)

    def tolist(self) -> Any:
        return self.gathered("tolist").tolist()

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.gathered("pickling").__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"SplitTensor({tuple(self.shape)}, {self.dtype}, split along {self.axis})"


def is_split(value: Any) -> TypeGuard[SplitTensor]:
    return type(value) is SplitTensor and value.source.whole is None


def of_one_call(tensors: Sequence[Any]) -> list[SplitTensor]:
    """Those that are split, of which a rule is to meet only one kind. So the others are gathered
    first: tokens for the sake of rows, and heads for the sake of tokens."""
    split = [tensor for tensor in tensors if is_split(tensor)]
    if all(tensor.source.call is split[0].source.call for tensor in split):
        return split
    by_rows = [tensor for tensor in split if tensor.source.call.splits_rows]
    if by_rows:
        whole([tensor for tensor in split if not tensor.source.call.splits_rows], "a join of rows")
        return by_rows
    whole([tensor for tensor in split if tensor.source.call.splits_heads], "a join of tokens")
    return [tensor for tensor in split if is_split(tensor)]


def whole(value: Any, cause: str) -> Any:
    """Replaces split tensors by ordinary ones, in lists and tuples too."""
    if type(value) is SplitTensor:
        return value.gathered(cause)
    if type(value) in (list, tuple):
        return type(value)(whole(inner, cause) for inner in value)
    return value


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """An operation's tensors. torch's pytree would take most of the time."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [inner for inner in value if isinstance(inner, Tensor)]
    return found


def order_of(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    if 0 in strides:
        return None
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """The tensor itself if it lies densely in that order, or else a copy that does."""
    if order is None:
        return tensor.contiguous()
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse(order))


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def at_least_one(local: Tensor, axis: int) -> Tensor:
    """Few kernels take no tokens at all, so a worker that has none computes one and drops it."""
    return local if local.shape[axis] else local.new_zeros(resized(local.shape, axis, 1))


def own_part(tensor: Tensor, dim: int | None, lead: SplitTensor) -> Tensor:
    """What a kernel gets of an operand whose `dim`, if any, follows the tokens of `lead`."""
    if is_split(tensor):
        return at_least_one(tensor.local, tensor.axis)
    plain: Tensor = whole(tensor, "")
    if dim is None:
        return plain
    return at_least_one(lead.partition.take(plain, lead.source.call.group.rank, dim), dim)
