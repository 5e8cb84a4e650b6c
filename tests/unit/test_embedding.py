"""Whatever a model does with a video's patch embedding, it gets one device's values."""

import pytest
import torch

from shardweave.sharding.split.embedders import Embedders
from shardweave.sharding.split.tensor import is_split, whole
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from support.split_calls import new_call

pytestmark = pytest.mark.quick

FRAMES = 12
VIDEO = (2, 3, 2 * FRAMES + 1, 7, 10)
"""It has a frame and a row that no patch covers, and 15 tokens in a frame."""


def written_through_the_tokens(grid, video):
    grid.flatten(2).mul_(2)
    return grid


def written_through_the_grid(grid, video):
    tokens = grid.flatten(2)
    grid[:, :, 1:] += 1
    return tokens


def cast_and_then_written(grid, video):
    cast = grid.to(torch.float64)
    grid.zero_()
    return cast.flatten(2)


def after_the_input_has_changed(grid, video):
    video.zero_()
    return grid.flatten(2)


STAYS_SPLIT = {
    "flatten": lambda grid, _: grid.flatten(2).transpose(1, 2),
    "cast": lambda grid, _: grid.double().to(grid.device).float().flatten(2),
    "reshape": lambda grid, _: grid.reshape(*grid.shape[:2], -1) + 1,
    "cast_and_then_written": cast_and_then_written,
    "after_the_input_has_changed": after_the_input_has_changed,
}
NEEDS_NO_GATHER = {
    "plus": lambda grid, _: (torch.ones(grid.shape) + grid).flatten(2),
    "by_frame": lambda grid, _: grid.flatten(3),
    "permuted": lambda grid, _: grid.permute(0, 2, 3, 4, 1),
    "unsqueezed": lambda grid, _: grid.unsqueeze_(0).flatten(2),
    "listed": lambda grid, _: torch.tensor(grid.tolist()),
    "joined": lambda grid, _: torch.cat([grid, grid], 2),
}
USES = {
    **STAYS_SPLIT,
    **NEEDS_NO_GATHER,
    "written_through_the_tokens": written_through_the_tokens,
    "written_through_the_grid": written_through_the_grid,
}


def use_in_every_way(mesh):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv3d(3, 8, (2, 2, 2), stride=(2, 2, 2)))
    embedders = Embedders(network, blocks={}, of_prompts=())
    embedders.splits_video = True
    video = torch.randn(VIDEO)
    frames = []
    convolve = network[0]._conv_forward
    network[0]._conv_forward = lambda x, *more: frames.append(x.shape[2] // 2) or convolve(x, *more)
    for shares, frame in (((1, 1, 1), 0), ((5, 1, 2), 0), ((1, 1, 1), 15)):
        for name, use in USES.items():
            embedders.call = None
            expected = use(network(given := video.clone()), given)
            call = new_call(mesh, shares, frame)
            embedders.call = call
            frames.clear()
            result = use(network(given := video.clone()), given)
            assert is_split(result) == (name in STAYS_SPLIT), name
            assert not (call.gathers and name in {*STAYS_SPLIT, *NEEDS_NO_GATHER}), name
            torch.testing.assert_close(whole(result, ""), expected, msg=name)
            if name == "flatten":
                assert max(frames) <= FRAMES // 3 + 2
                assert frame or sum(frames) <= 1 + FRAMES * shares[mesh.rank] / sum(shares) + 2


def test_a_worker_embeds_only_its_own_frames_unless_the_model_needs_the_grid():
    run_on_workers(use_in_every_way, 3)


def embed_under_a_hook(mesh):
    network = torch.nn.Sequential(torch.nn.Conv3d(3, 8, 2, stride=2))
    embedders = Embedders(network, blocks={}, of_prompts=())
    embedders.splits_video = True
    embedders.call = new_call(mesh)
    seen = []
    network[0].register_forward_hook(lambda _, args, __: seen.append(tuple(args[0].shape)))
    return type(network(torch.randn(VIDEO))), seen


def test_another_packs_hook_on_the_embedding_sees_all_of_the_video():
    assert run_on_workers(embed_under_a_hook, 2) == [(torch.Tensor, [VIDEO])] * 2
