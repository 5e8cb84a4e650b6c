"""Whatever code at one end does to a patch's state, code at the other end finds done."""

import collections
import gc
import random
import threading
import types

import pytest
import torch

from shardweave.sharding.changes import serialize
from shardweave.sharding.changes.mirror.ends import HostEnd, WorkerEnd
from shardweave.sharding.changes.mirror.watch import checksum
from shardweave.sharding.errors import PatchError

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
LARGE = 20_000
TOTAL = 0


class Pair:
    def __init__(self):
        self.worker = WorkerEnd(CPU, {})
        self.fetched = []
        self.host = HostEnd(CPU, {}, self._fetch)
        self.sent = 0

    def _fetch(self, numbers):
        self.fetched += numbers
        return self.worker.kept(numbers)

    def call(self, patch, others=()):
        """Runs the patch on the worker."""
        update = self.host.write([patch, *others])
        self.worker.read(update)
        result = serialize.loads(
            serialize.dumps(patch, CPU, self.host.names), CPU, self.worker.objects
        )()
        changes = self.worker.write({})
        if changes:
            self.host.read(changes)
        assert self.host.count == self.worker.count
        self.sent = len(update.data) + len(changes)
        return result


def machine():
    """A step that changes one of many kinds of state, and a function that reads them all."""

    class Slotted:
        __slots__ = ("value",)
        shared = 0

    count = 0
    items = []
    table = {"inner": items}
    recent = collections.deque(maxlen=2)
    space = types.SimpleNamespace(seen=set())
    slotted = Slotted()
    slotted.value = 0
    small = torch.zeros(3)
    dice = random.Random(0)
    orders = []

    def step():
        nonlocal count, table
        kind, number = orders.pop()
        if kind == 0:
            count += number
        elif kind == 1:
            table["inner"].append(number)
        elif kind == 2:
            table = {"inner": items, number: [number]}
        elif kind == 3:
            recent.append(torch.full([LARGE], number))
        elif kind == 4:
            space.seen.add(number)
        elif kind == 5:
            vars(space).pop("extra", None) or vars(space).update(extra=[number])
        elif kind == 6:
            slotted.value += number
        elif kind == 7:
            Slotted.shared += number
        elif kind == 8:
            small.add_(number)
        elif kind == 9:
            items.append(dice.random())
        else:
            step.calls = getattr(step, "calls", 0) + 1

    def read():
        sums = [int(tensor.sum()) for tensor in recent]
        state = (count, items, table, sums, sorted(space.seen), getattr(space, "extra", None))
        more = (slotted.value, Slotted.shared, small.tolist(), getattr(step, "calls", 0))
        return repr((state, more, table["inner"] is items))

    return orders, step, read


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_at_either_end_give_the_state_of_one_process(seed):
    rng = random.Random(seed)
    pair = Pair()
    orders, step, read = machine()
    alone_orders, alone_step, alone_read = machine()
    for _ in range(40):
        order = (rng.randrange(11), rng.randint(1, 9))
        orders.append(order)
        alone_orders.append(order)
        alone_step()
        if rng.random() < 0.6:
            pair.call(step, [read])
        else:
            step()
        assert (pair.call(read, [step]) if rng.random() < 0.5 else read()) == alone_read()
        if rng.random() < 0.1:  # the run ends
            pair.host.close(can_fetch=True)
            pair = Pair()


def test_a_files_variable_is_one_for_all_of_its_functions():
    def add():
        global TOTAL
        TOTAL += 1

    def read():
        return TOTAL

    pair = Pair()
    before = TOTAL
    pair.call(add)
    add()
    assert (pair.call(read, [add]), TOTAL) == (before + 2, before + 2)


def residual_cache():
    state = {}

    def keep():
        state["residual"] = torch.rand(LARGE)

    return state, keep


def test_a_large_tensor_stays_on_the_worker_until_the_run_ends_and_old_ones_are_freed():
    state, keep = residual_cache()
    pair = Pair()
    for _ in range(5):
        pair.call(keep)
        assert (state["residual"].shape, pair.fetched) == ((LARGE,), [])
    assert pair.sent < 1000
    held = [tensor for name, tensor in pair.worker.objects.items() if name[0] == "kept"]
    assert len(held) == 2  # the one before the last goes with the next call
    gc.collect()
    pair.host.close(can_fetch=True)
    assert len(pair.fetched) == 1
    assert torch.equal(state["residual"], held[-1])


@pytest.mark.parametrize(
    "write",
    [
        lambda mask: mask.mul_(2),
        lambda mask: mask[5].fill_(-1),
        lambda mask: mask[-1].fill_(-1),
        lambda mask: mask[:8].copy_(mask[:8].flip(0)),
    ],
    ids=["all", "one_value", "the_last", "a_move"],
)
@torch.inference_mode()
def test_a_write_here_to_a_large_tensor_reaches_the_worker(write):
    mask = torch.arange(3.0 * LARGE)[1:]
    pair = Pair()

    def read():
        return mask.clone()

    pair.call(read)
    write(mask)
    assert torch.equal(pair.call(read), mask)
    pair.call(read)
    assert pair.sent == 0


def test_nothing_is_sent_while_nothing_changes():
    weights = torch.rand(LARGE)

    def patch():
        return weights.sum()

    pair = Pair()
    pair.call(patch)
    assert pair.sent > weights.nbytes
    assert pair.call(patch) == patch()
    assert pair.sent == 0


def test_writing_here_to_a_kept_tensor_or_reading_a_lost_one_is_an_error():
    state, keep = residual_cache()
    pair = Pair()
    pair.call(keep)
    with pytest.raises(PatchError, match="calls zero_"):
        state["residual"].zero_()
    pair.host.close(can_fetch=False)
    with pytest.raises(PatchError, match="lost when the workers stopped"):
        state["residual"].sum()
    Pair().call(keep)
    assert 0 < state["residual"].sum() < LARGE


def test_what_cannot_be_pickled_stays_on_the_worker_and_the_rest_comes_back():
    locks = []
    calls = []

    def patch():
        locks[:] = locks or [threading.Lock()]
        calls.append(len(locks))

    pair = Pair()
    pair.call(patch)
    pair.call(patch)
    assert (locks, calls) == ([], [1, 1])


@pytest.mark.parametrize("size", [1, 100, 1 << 14, 200_001])
def test_a_checksum_shows_signs_places_and_shapes_at_any_size(size):
    values = torch.arange(1, size + 2, dtype=torch.float64)
    others = [-values, values.roll(1), values[None], values.view(torch.int64), values[:0]]
    assert len({checksum(tensor) for tensor in (values, *others)}) == 1 + len(others)
    unaligned = values.float()[1:]
    assert checksum(unaligned) == checksum(torch.nn.Parameter(unaligned.clone()))
