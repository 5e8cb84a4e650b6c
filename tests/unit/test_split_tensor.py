"""Any program gives on split tensors what it gives on whole ones, and gathers only if it must."""

import functools
import gc
import random
from collections import Counter

import pytest
import torch
from torch.nn import functional

from shardweave.sharding.layout import Degrees
from shardweave.sharding.split import tensor as tensor_module
from shardweave.sharding.split.call import MOST_KEPT, Decisions
from shardweave.sharding.split.records.record import Recording
from shardweave.sharding.split.rules import trials
from shardweave.sharding.split.tensor import cut, is_split, whole
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from support.split_calls import cut_by_rows, new_call

pytestmark = pytest.mark.quick

PROGRAMS = 120
STEPS = 14
SIGHTS = ("first", "recording", "replay")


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

    def run(given):
        return step(given[at], given[like])

    run.tensors = [plain, weight]
    run.draws = "randn_like" in step.__code__.co_names
    return run


def by_tokens(mesh, rng, decisions):
    """Gives a tensor, and the same one split."""
    shares = tuple(rng.choice([1, 1, 1, 2]) for _ in range(mesh.workers))
    call = new_call(mesh, shares, rng.choice([0, 0, 6]), decisions)
    tokens = rng.choice([6, 7, 12, 18, 25])
    first = torch.randn(rng.randint(1, 2), tokens, rng.choice([4, 6, tokens]))
    return first, cut(call, first, 1)


def by_rows(mesh, rng, decisions):
    """On two replicas. With four workers, the tokens are split too."""
    first = torch.randn(rng.randint(2, 3), rng.choice([6, 7, 18]), rng.choice([2, 4, 6]))
    return first, cut_by_rows(mesh, Degrees(2, 1, mesh.workers // 2), first, decisions)


def random_program(rng, first):
    """Gives its steps, and all tensors after it has run on whole ones."""
    steps = []
    tensors = [first.clone()]
    while len(steps) < STEPS and tensors[-1].numel() <= 5000 and tensors[-1].ndim <= 5:
        steps.append(random_step(rng, tensors))
        tensors.append(run_step(steps, tensors))
    return steps, tensors


def run_step(steps, tensors):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(len(tensors))
        return steps[len(tensors) - 1](tensors)


def run_program(steps, first):
    tensors = [first]
    for _ in steps:
        tensors.append(run_step(steps, tensors))
    return tensors


def is_right(first, found, expected):
    found[0].source.leave_original()
    pairs = zip([first, *whole(found, "")], [expected[0], *expected], strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


def wrong_programs(mesh, begin=by_tokens):
    """Each runs three times, on other values: at first sight, when it is recorded, and replayed.
    Returns those that fail, the part of all results that was still split, and the counts."""
    wrong = []
    stayed = []
    counts = [Counter() for _ in SIGHTS]
    for seed in range(PROGRAMS):
        decisions = Decisions()
        for number, sight in enumerate(SIGHTS):
            rng = random.Random(seed)
            torch.manual_seed(seed + PROGRAMS * number)
            first, split = begin(mesh, rng, decisions)
            context = split.source.call.context
            steps, expected = random_program(rng, first)
            found = [split]
            for _ in steps:
                found.append(run_step(steps, found))
                stayed.append(is_split(found[-1]))
            counts[number] += context.counts
            if not is_right(first, found, expected) or context.refusals:
                wrong.append((seed, sight, context.refusals))
            context.finish()
    return wrong, sum(stayed) / len(stayed), counts


def assert_all_right(results):
    for wrong, part_split, (first, second, third) in results:
        assert wrong == []
        assert part_split > 0.4
        assert second["recorded"] > 0.4 * first["by the rules"]
        assert third["replayed"] >= second["recorded"]
        assert third["recorded"] == 0


@pytest.mark.parametrize("workers", [2, 3])
def test_random_programs_give_the_values_of_whole_tensors(workers):
    assert_all_right(run_on_workers(wrong_programs, workers))


@pytest.mark.parametrize("workers", [2, 4])
def test_they_do_so_with_the_rows_split_and_with_both_rows_and_tokens(workers):
    assert_all_right(run_on_workers(lambda mesh: wrong_programs(mesh, by_rows), workers))


def wrong_whole_records(mesh, begin):
    """Each program is one record, as a block's trace is. The first worker replays it on other
    values while the others run by the rules, as Note [Same transfers] allows."""
    wrong = []
    for seed in range(PROGRAMS):
        decisions = Decisions()
        replay = None
        for number in range(2):
            rng = random.Random(seed)
            torch.manual_seed(seed + PROGRAMS * number)
            first, split = begin(mesh, rng, decisions)
            context = split.source.call.context
            steps, expected = random_program(rng, first)
            # A record must own its random numbers, and each step here seeds the generator anew.
            if any(step.draws for step in steps):
                break
            inputs = [split, *(tensor for step in steps for tensor in step.tensors)]
            if replay and mesh.rank == 0:
                found = replay(context, *inputs)
            else:
                recording = Recording(context, inputs)
                found = recording.run(functools.partial(run_program, steps, split))
                replay = recording.replay()
                wrong += [(seed, recording.recorder.refusal)] * bool(recording.recorder.refusal)
            wrong += [] if is_right(first, found, expected) else [(seed, number)]
            context.finish()
    return wrong


@pytest.mark.parametrize(("workers", "begin"), [(3, by_tokens), (4, by_rows)])
def test_a_whole_program_replays_on_one_worker_while_the_others_run_by_the_rules(workers, begin):
    assert run_on_workers(lambda mesh: wrong_whole_records(mesh, begin), workers) == [[]] * workers


def test_the_caches_stay_bounded_over_a_thousand_sizes():
    def sizes(mesh):
        decisions = Decisions()
        found = []
        for tokens in range(2, 1002):
            x = cut(new_call(mesh, decisions=decisions), torch.ones(1, tokens, 2), 1)
            for _ in range(3):
                y = (x * 2 + 1).transpose(1, 2)[:, 0].sin()
            assert y.source.call.context.counts["replayed"] >= 5
            if tokens in (901, 1001):
                gc.collect()
                found.append((len(decisions.records), len(tensor_module._SPECS)))
        return found

    for (records, specs), (later_records, later_specs) in run_on_workers(sizes, 2):
        assert later_records == records == MOST_KEPT
        assert later_specs <= specs + 10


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
        x = cut(call, torch.randn(1, 48, 48).to(dtype), 1)
        trials.run(kernel, (x, torch.zeros(48, dtype=dtype)), {})
        [rule] = call.context.decisions.trials[call.level].values()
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

        x = cut(new_call(mesh), torch.randn(1, 48, 48).to(dtype), 1)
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
        x = cut(call, torch.ones(1, 1000, 4), 1)
        generator = torch.get_rng_state()
        for _ in range(2):
            trials.run(doubling, (x,), {}, [x])
        is_untouched = torch.equal(generator, torch.get_rng_state())
        return calls, len(call.gathers), whole(x, "").unique().tolist(), is_untouched

    assert run_on_workers(traces, 2) == [([37, 24, *[37] * 5, 500, 500], 0, [4.0], True)] * 2
