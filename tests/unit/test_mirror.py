"""Whatever code at one end does to a patch's state, code at the other end finds done."""

import collections
import gc
import itertools
import random
import sys
import threading
import types
import weakref

import comfy.model_patcher
import comfy.ops
import numpy
import pytest
import torch

from shardweave.sharding.changes.mirror import watch
from shardweave.sharding.changes.mirror.watch import checksum
from shardweave.sharding.errors import PatchError
from shardweave.sharding.models.diffusion import state as run_state
from shardweave.sharding.models.diffusion.cache import CacheReceiver
from shardweave.sharding.models.diffusion.messages import ForwardOutputs, ModelCall
from shardweave.sharding.protocol import rejections

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
LARGE = 20_000
TOTAL = 0


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """As on a worker, or each end of a run would walk all that torch and ComfyUI have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Pair:
    """A run's state and one worker's. It stands for the weights and the snapshot too."""

    layout = types.SimpleNamespace(workers=1)
    is_loaded = True

    def __init__(self, here=(), there=()):
        self.worker = CacheReceiver(CPU, dict(there))
        self.state = run_state.RunState(self, self, CPU, dict(here), {})
        self.fetched = []
        self.sent = 0
        self.rejections = ()

    def kept(self, _, question):
        self.fetched += getattr(question, "numbers", [])
        return self.worker.answer(question)

    def apply(self, edits):
        assert not edits

    def forget_replaced(self):
        pass

    def call(self, patch, others=(), is_dropped=False):
        """Runs the patch on the worker."""
        [call], update = self.state.pack(
            [ModelCall(arguments={"patches": [patch, *others]})], [0], True
        )
        self.worker.update(update)
        result = self.worker.open(call).arguments["patches"][0]()
        changes = self.worker.mirror.write({})
        self.rejections = rejections.take()
        if not (is_dropped or self.rejections):
            self.state.take_changes({0: ForwardOutputs(state=changes)}, 0)
            assert self.state._cache.mirror.count == self.worker.mirror.count
        self.sent = update.patches.nbytes + len(changes)
        return result

    def end_run(self):
        self.state.close(is_lazy=True)
        self.worker.end_run()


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
    generator = torch.Generator().manual_seed(0)
    boxes = (dice, generator, numpy.random.default_rng(0), numpy.random.RandomState(0))
    counters = (itertools.count(), iter(range(999)), bytearray(), numpy.zeros(LARGE))
    layer = torch.nn.LayerNorm(LARGE)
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
        elif kind == 10:
            dice.seed(number)
            generator.manual_seed(number)
        elif kind == 11:
            items.extend([boxes[0].random(), torch.rand(1, generator=boxes[1]).item()])
            items.extend([boxes[2].random(), boxes[3].randn()])
        elif kind == 12:
            counters[2].extend([next(counters[0]), next(counters[1])])
            counters[3][number] += 1
        elif kind == 13:
            layer.weight.data[number] += 1
            layer.eps = number
        elif kind == 14:
            layer.to(torch.float64 if number % 2 else torch.float32)
        elif kind == 15:
            for tensor in recent:
                tensor[:number] += 1
        else:
            step.calls = getattr(step, "calls", 0) + 1

    def read():
        sums = [int(tensor.sum()) for tensor in recent]
        state = (count, items, table, sums, sorted(space.seen), getattr(space, "extra", None))
        more = (slotted.value, Slotted.shared, small.tolist(), getattr(step, "calls", 0))
        inside = (counters[2], counters[3].sum(), layer.weight.sum().item(), layer.eps)
        return repr((state, more, inside, layer.bias.dtype, table["inner"] is items))

    return orders, step, read


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_at_either_end_give_the_state_of_one_process(seed):
    rng = random.Random(seed)
    pair = Pair()
    orders, step, read = machine()
    alone_orders, alone_step, alone_read = machine()
    for _ in range(60):
        order = (rng.randrange(17), rng.randint(1, 9))
        orders.append(order)
        alone_orders.append(order)
        alone_step()
        if rng.random() < 0.1 and order[0] != 7:  # in one process, both ends have the same class
            pair.call(step, [read], is_dropped=True)
        if rng.random() < 0.6:
            pair.call(step, [read])
        else:
            step()
        assert (pair.call(read, [step]) if rng.random() < 0.5 else read()) == alone_read()
        if rng.random() < 0.1:
            pair.end_run()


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


def test_a_nodes_own_kind_of_dict_has_its_attributes_mirrored_too():
    class Bank(dict):
        mode = "write"

    bank = Bank()

    def fill():
        bank[bank.mode] = 1
        bank.filled = len(bank)

    pair = Pair()
    pair.call(fill)
    bank.mode = "read"
    pair.call(fill)
    assert (bank, bank.filled) == ({"write": 1, "read": 1}, 2)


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
    held = [tensor for name, tensor in pair.worker.mirror.objects.items() if name[0] == "kept"]
    assert len(held) == 2  # the one before the last goes with the next call
    gc.collect()
    pair.end_run()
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


def cache_with_a_view():
    state = {}

    def keep():
        if not state:
            state["all"] = torch.zeros(LARGE, 4).T
            state["half"] = state["all"][2:]
        state["all"].add_(1)
        return state["half"].sum().item()

    return state, keep


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.zero_(),
        lambda tensor: tensor[3].fill_(5),
        lambda tensor: torch.neg(torch.ones(4, LARGE), out=tensor),
        lambda tensor: tensor.data.mul_(3),
        lambda tensor: tensor.numpy().fill(7),
    ],
    ids=["itself", "a_view", "out", "data", "numpy"],
)
@torch.inference_mode()
def test_a_write_here_to_a_kept_tensor_reaches_the_worker_and_its_views(write):
    state, keep = cache_with_a_view()
    alone_state, alone_keep = cache_with_a_view()
    pair = Pair()
    for _ in range(3):
        assert pair.call(keep) == alone_keep()
        write(state["all"])
        write(alone_state["all"])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_after_a_dropped_call_kept_tensors_are_ordinary_and_as_they_were_before_it(mode):
    state, keep = cache_with_a_view()
    pair = Pair()
    with mode():
        pair.call(keep)
        held = state["all"]
        pair.call(keep, is_dropped=True)
        pair.state.close()
        assert (type(held), vars(held), held.stride()) == (torch.Tensor, {}, (1, 4))
        assert state["all"] is held
        assert keep() == 2 * 2 * LARGE


def test_reading_a_lost_tensor_is_an_error():
    state, keep = residual_cache()
    pair = Pair()
    pair.call(keep)
    pair.state.abandon()
    with pytest.raises(PatchError, match="lost when they stopped"):
        state["residual"].sum()
    Pair().call(keep)
    assert 0 < state["residual"].sum() < LARGE


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Event])
def test_a_lock_that_a_patch_makes_is_mirrored_and_serves_the_next_run(make):
    locks = []

    def patch():
        locks.append(make())
        return len(locks)

    pair = Pair()
    pair.call(patch)
    pair.end_run()
    assert (pair.call(patch), pair.rejections) == (2, ())
    assert [type(lock) for lock in locks] == [type(make())] * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda held: held.append(number for number in range(3)), "cannot pickle 'generator'"),
        (lambda held: next(held[0]), "an iterator (cycle)"),
        (lambda held: held.append(weakref.ref(torch.nn.Tanh)), "weak reference to Tanh"),
    ],
    ids=["generator", "cycle", "weakref"],
)
def test_what_would_be_lost_is_rejected_and_none_of_the_calls_changes_arrive(change, reason):
    held = [itertools.cycle("ab")]
    calls = []
    pair = Pair()
    pair.call(lambda: (calls.append(1), change(held)))
    [rejection] = pair.rejections
    assert reason in rejection.reason
    assert (calls, len(held), next(held[0])) == ([], 1, "a")


def test_id_gives_what_it_gives_here_and_an_object_that_hashes_by_it_is_still_found():
    class Key:
        def __hash__(self):
            return id(self)

    module = torch.nn.Tanh()
    key = Key()
    table = {key: 1}
    made = []

    def patch():
        made.append([])
        return [id(each) for each in (module, key, *made[:-1])], table[key]

    pair = Pair({"module": module}, {"module": torch.nn.Tanh()})
    pair.call(patch)
    assert pair.call(patch) == ([id(module), id(key), id(made[0])], 1)


def test_weak_references_follow_their_targets():
    module = torch.nn.Tanh()
    strong = [torch.nn.ReLU()]
    references = (weakref.ref(strong[0]), weakref.proxy(module), weakref.WeakMethod(module.forward))
    counts = weakref.WeakKeyDictionary({module: 0})

    def patch():
        counts[module] += 1
        plain, proxy, method = references
        return plain() is (strong or [None])[0], proxy.training, method().__self__ is module

    pair = Pair({"module": module}, {"module": torch.nn.Tanh().eval()})
    assert pair.call(patch) == (True, False, True)
    strong.clear()
    assert pair.call(patch) == (True, False, True)
    assert (references[0](), dict(counts)) == (None, {module: 2})
    with pytest.raises(PatchError, match="weak reference to Tanh, which no patch holds"):
        Pair().call(references[2])


def managed_model():
    layers = torch.nn.Sequential(comfy.ops.manual_cast.Linear(200, 200, bias=False))
    layers[0].weight = torch.nn.Parameter(torch.ones(200, 200), requires_grad=False)
    patcher = comfy.model_patcher.ModelPatcher(layers, CPU, CPU)
    patcher.add_patches({"0.weight": (torch.ones(200, 200),)})

    def read():
        return patcher.model[0].weight[0, 0].item()

    return patcher, read


def test_a_managed_model_loads_by_itself_on_a_worker_and_a_write_there_is_rejected():
    patcher, read = managed_model()
    pair = Pair()
    pair.call(lambda: patcher.patch_model(CPU), [read])
    assert (pair.rejections, pair.call(read), read(), pair.sent) == ((), 2, 1, 0)
    pair.call(lambda: patcher.model[0].weight.data.zero_())
    assert "changes the weight of a layer in Sequential" in pair.rejections[0].reason


def test_a_change_here_to_a_managed_model_reaches_the_worker():
    patcher, read = managed_model()
    pair = Pair()
    assert pair.call(read) == 1
    patcher.model[0].weight.data.add_(2)
    assert pair.call(read) == 3
    patcher.patch_model(CPU)
    assert pair.call(read) == 4
    patcher.model.gain = 5
    assert pair.call(lambda: patcher.model.gain) == 5


def test_large_values_are_read_here_only_after_a_nodes_code_has_run(monkeypatch):
    node = types.ModuleType("/pack/nodes")
    exec("def write(tensor): tensor.data.add_(1)", vars(node))  # noqa: S102
    monkeypatch.setattr(run_state, "_QUICKLY_READ", 0)
    weights = torch.zeros(LARGE)
    reads = []
    fingerprint = watch.fingerprint
    monkeypatch.setattr(
        watch, "fingerprint", lambda tensor: reads.append(tensor) or fingerprint(tensor)
    )

    def read():
        return weights[0].item()

    pair = Pair()
    try:
        pair.call(read)
        reads.clear()
        pair.call(read)
        assert not any(tensor is weights for tensor in reads)
        node.write(weights)
        assert pair.call(read) == 1
    finally:
        pair.end_run()
    assert sys.getprofile() is None


@pytest.mark.parametrize("make", [torch.ones, lambda *shape: numpy.ones(shape).T])
def test_a_large_value_stays_from_run_to_run_unless_it_is_written_to_or_left_out(make):
    values = make(2, LARGE)
    twin = make(2, LARGE)

    def read():
        return float(values.sum()), float(twin.sum())

    def write():
        values[0] += 1
        return read()

    pair = Pair()
    pair.call(read)
    pair.end_run()
    assert pair.call(write, is_dropped=True)[1] == 2 * LARGE
    assert pair.call(write, is_dropped=True)[1] == 2 * LARGE
    pair.call(read)
    pair.end_run()
    assert (pair.call(read), pair.sent < 2000) == (read(), True)
    [stored] = pair.worker.store.tensors()
    pair.end_run()
    pair.call(lambda: None)
    pair.end_run()
    assert (stored.nbytes, pair.worker.store.tensors()) == (values.nbytes, [])


def test_a_stored_value_that_a_dropped_call_wrote_to_is_sent_again():
    values = torch.zeros(LARGE)
    pair = Pair()
    pair.call(lambda: values.data.add_(1), is_dropped=True)
    pair.end_run()
    assert pair.call(lambda: values.sum().item()) == 0


@pytest.mark.parametrize("size", [1, 100, 1 << 14, 200_001])
def test_a_checksum_shows_signs_places_and_shapes_at_any_size(size):
    values = torch.arange(1, size + 2, dtype=torch.float64)
    others = [-values, values.roll(1), values[None], values.view(torch.int64), values[:0]]
    assert len({checksum(tensor) for tensor in (values, *others)}) == 1 + len(others)
    unaligned = values.float()[1:]
    assert checksum(unaligned) == checksum(torch.nn.Parameter(unaligned.clone()))
