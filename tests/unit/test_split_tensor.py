"""Any program gives on split tensors what it gives on whole ones, and gathers only if it must."""

import random

import pytest
import torch
from torch.nn import functional

from shardweave.sharding.layout import Degrees
from shardweave.sharding.split.batch import RowCall
from shardweave.sharding.split.call import SplitCall, nobody
from shardweave.sharding.split.rules import trials
from shardweave.sharding.split.tensor import is_split, whole
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers

pytestmark = pytest.mark.quick

PROGRAMS = 120
STEPS = 14


def new_call(mesh, shares=None, frame=0):
    groups = mesh.token_groups(Degrees(1, 1, mesh.workers), shares or (1,) * mesh.workers)
    return SplitCall(groups, {}, frame)


def random_step(rng, tensors):
    """A function of the tensors so far. It returns another, or writes to one."""
    at = rng.randrange(len(tensors))
    shape = tensors[at].shape
    like = rng.choice([n for n, other in enumerate(tensors) if other.shape == shape])
    dim = rng.randrange(len(shape))
    other_dim = rng.randrange(len(shape))
    size = shape[dim]
    start = rng.randrange(size)
    length = rng.randint(1, size - start)
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    plain = torch.randn([rng.choice([1, n]) for n in shape][rng.randrange(len(shape)) :])
    weight = torch.randn(rng.randint(1, 6), shape[-1]) / shape[-1]
    new_place = rng.randint(0, len(shape))

    def attend(x, y):
        q, k = (t.flatten(2)[:, None] if t.ndim > 2 else t.reshape(1, 1, -1, 1) for t in (x, y))
        return functional.scaled_dot_product_attention(q, k, k)

    step = rng.choice([
        lambda x, y: x + y,
        lambda x, y: plain * x,
        lambda x, y: torch.where(x > plain, x, y),
        lambda x, y: x.double().sin().float(),
        lambda x, y: x.contiguous(),
        lambda x, y: x.transpose(dim, other_dim),
        lambda x, y: x.narrow(dim, start, length),
        lambda x, y: x.chunk(2, dim)[-1],
        lambda x, y: x.select(dim, start) if x.ndim > 1 else x,
        lambda x, y: x.unsqueeze(new_place),
        lambda x, y: x.squeeze(dim) if x.ndim > 1 else x,
        lambda x, y: x.unflatten(dim, (factor, -1)),
        lambda x, y: x.flatten(min(dim, other_dim), max(dim, other_dim)),
        lambda x, y: x.reshape(-1, shape[-1]),
        lambda x, y: x.repeat_interleave(2, dim),
        lambda x, y: x.repeat([1 + (d == dim) for d in range(x.ndim)]),
        lambda x, y: torch.cat([x, y], dim),
        lambda x, y: torch.cat([plain.expand(shape), x], dim),
        lambda x, y: torch.stack([x, y], new_place),
        lambda x, y: functional.linear(x, weight),
        lambda x, y: functional.layer_norm(x, shape[-1:], eps=0.1),
        lambda x, y: functional.pad(x, (1, 2)),
        lambda x, y: x.softmax(dim),
        lambda x, y: x.mean(dim, keepdim=True),
        lambda x, y: x.cumsum(dim),
        lambda x, y: x.roll(start, dim),
        lambda x, y: x.flip(dim),
        lambda x, y: x.tril(start) if x.ndim > 1 else x,
        lambda x, y: x @ weight.T if x.ndim > 1 else x,
        lambda x, y: x.index_select(dim, torch.tensor([start, 0])),
        lambda x, y: x + torch.randn_like(x.contiguous()),
        attend,
        lambda x, y: x.mul_(0.5),
        lambda x, y: x.add_(y.clone()),
        lambda x, y: x.narrow(dim, start, length).add_(1),
        lambda x, y: x.narrow(dim, 0, length).copy_(y.narrow(dim, start, length).clone()),
    ])  # fmt: skip
    return lambda given: step(given[at], given[like])


def by_tokens(mesh, rng):
    """Gives a tensor, the same one split, and its calls."""
    shares = tuple(rng.choice([1, 1, 1, 2]) for _ in range(mesh.workers))
    call = new_call(mesh, shares, frame=rng.choice([0, 0, 6]))
    tokens = rng.choice([6, 7, 12, 18, 25])
    first = torch.randn(rng.randint(1, 2), tokens, rng.choice([4, 6, tokens]))
    return first, call.split(first, 1), [call]


def by_rows(mesh, rng):
    """On two replicas. With four workers, the tokens are split too."""
    degrees = Degrees(2, 1, mesh.workers // 2)
    first = torch.randn(rng.randint(2, 3), rng.choice([6, 7, 18]), rng.choice([2, 4, 6]))
    call = SplitCall(mesh.token_groups(degrees), {})
    rows = RowCall(mesh.row_group(degrees, (0, 1)), {}, len(first), nobody)
    split = rows.split(first, 0)
    if degrees.tokens > 1:
        split.local = call.split(split.local, 1)
        split.source.local = split.local
    return first, split, [rows, call]


def wrong_programs(mesh, begin=by_tokens):
    """Returns the seeds that fail, and the part of all results that was still split."""
    wrong = []
    stayed = []
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        first, split, calls = begin(mesh, rng)
        expected = [first.clone()]
        found = [split]
        for number in range(STEPS):
            step = random_step(rng, expected)
            for tensors in (expected, found):
                with torch.random.fork_rng([]):
                    torch.default_generator.manual_seed(number)
                    tensors.append(step(tensors))
            stayed.append(is_split(found[-1]))
            if expected[-1].numel() > 5000 or expected[-1].ndim > 5:
                break
        found[0].source.leave_original()
        pairs = zip([first, *whole(found, "")], [expected[0], *expected], strict=True)
        if not all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4) for a, b in pairs):
            wrong.append(seed)
        for call in calls:
            call.finish()
    return wrong, sum(stayed) / len(stayed)


@pytest.mark.parametrize("workers", [2, 3])
def test_random_programs_give_the_values_of_whole_tensors(workers):
    for wrong, part_split in run_on_workers(wrong_programs, workers):
        assert wrong == []
        assert part_split > 0.4


@pytest.mark.parametrize("workers", [2, 4])
def test_they_do_so_with_the_rows_split_and_with_both_rows_and_tokens(workers):
    for wrong, part_split in run_on_workers(lambda mesh: wrong_programs(mesh, by_rows), workers):
        assert wrong == []
        assert part_split > 0.4


def by_token(x, gains):
    return functional.silu(x * gains.unsqueeze(-1))


def by_width(x, gains):
    return functional.silu(x * gains)


KERNELS = {
    # each with the dimension of its gains that follows the tokens, or False if it mixes them
    by_token: 0,
    by_width: None,
    lambda x, gains: x + 0.02 * x.roll(1, 1): False,
    lambda x, gains: x - x.mean(1, keepdim=True): False,
    lambda x, gains: x / x.abs().amax(): False,
    lambda x, gains: x.cumsum(1): False,
    lambda x, gains: x * torch.linspace(1, 1.1, x.shape[1]).to(x.dtype).unsqueeze(-1): False,
    lambda x, gains: x + gains.mean() * x.flip(1): False,  # the real gains are all zero
}


def guesses_that_hold(mesh, dtype):
    """With as many tokens as they are wide, so that shapes cannot tell the two apart."""
    found = []
    for kernel in KERNELS:
        call = new_call(mesh)
        x = call.split(torch.randn(1, 48, 48).to(dtype), 1)
        trials.run(kernel, (x, torch.zeros(48, dtype=dtype)), {})
        [rule] = call.rules.values()
        found.append(rule.guess[1] if rule else False)
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_trial_keeps_only_the_right_guess(dtype):
    for found in run_on_workers(lambda mesh: guesses_that_hold(mesh, dtype), 2):
        assert list(map(repr, found)) == list(map(repr, KERNELS.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_guess_fails_by_its_values_where_its_shapes_fit(dtype):
    def holds(mesh):
        def tiled(x, gains):
            """It takes gains of any length, as a fused kernel that checks no shapes does."""
            return x * gains[torch.arange(x.shape[1]) % len(gains)].unsqueeze(-1)

        x = new_call(mesh).split(torch.randn(1, 48, 48).to(dtype), 1)
        trial = trials.Trial(tiled, (x, torch.ones(48, dtype=dtype)), {}, ())
        return [trial.try_guess(guess) is not None for guess in ((1, None), (1, 0))]

    assert run_on_workers(holds, 2) == [[False, True]] * 2


def test_a_trial_leaves_no_trace_and_runs_once():
    def traces(mesh):
        calls = []

        def doubling(x):
            calls.append(x.shape[1])
            return x.mul_(2)

        call = new_call(mesh)
        x = call.split(torch.ones(1, 1000, 4), 1)
        generator = torch.get_rng_state()
        for _ in range(2):
            trials.run(doubling, (x,), {}, [x])
        is_untouched = torch.equal(generator, torch.get_rng_state())
        return calls, len(call.gathers), whole(x, "").unique().tolist(), is_untouched

    assert run_on_workers(traces, 2) == [([37, 24, *[37] * 5, 500, 500], 0, [4.0], True)] * 2
