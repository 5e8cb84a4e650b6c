"""Loading takes no memory for weights, and never reads a file that has changed."""

import copy
import os
import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from shardweave.sharding.errors import CheckpointError
from shardweave.sharding.tensors.deferred import Deferred, DeferredAllocations, plain
from shardweave.sharding.tools.harness import synthetic

pytestmark = pytest.mark.quick


def skeleton_of(path, hosts_dtype=None):
    from shardweave.sharding.models.diffusion.component import DiffusionModel
    from shardweave.sharding.weights.mapped import ModelFile

    return DiffusionModel(ModelFile.as_it_is_now(str(path)), hosts_dtype=hosts_dtype).build()


def random_program(seed, tensors):
    """What loaders and converters do, in any order, to tensors that share memory or not."""
    rng = random.Random(seed)
    for _ in range(12):
        one = rng.choice(tensors)
        other = rng.choice(tensors)
        at = rng.randrange(16)
        match rng.randrange(9):
            case 0:
                tensors.append(one.to(rng.choice([torch.float32, torch.bfloat16, torch.float16])))
            case 1:
                tensors.append(one.clone())
            case 2:
                tensors.append(one.t())
            case 3:
                one[at : at + 4] = other[:4].clone()
            case 4:
                one[:] = torch.cat(other.chunk(2)[::-1])
            case 5:
                one.mul_(1.5)
            case 6:
                tensors.append(torch.empty(20, 20).copy_(one))
            case 7:
                tensors.append(torch.nn.Parameter(one, requires_grad=False).data)
            case 8:
                one[at] = 3.0
    return tensors


def test_deferred_tensors_end_as_plain_ones_do_and_their_sources_are_never_written():
    for seed in range(150):
        sources = torch.randn(2, 20, 20, generator=torch.Generator().manual_seed(seed))
        before = sources.clone()
        wanted = random_program(seed, list(sources.clone()))
        with torch.inference_mode(seed % 2 == 0), DeferredAllocations():
            got = random_program(seed, [*map(Deferred.of, sources)])
        for one, other in zip(got, wanted, strict=True):
            assert torch.equal(plain(one), other), seed
            if isinstance(one, Deferred):
                assert torch.equal(plain(one.origin()).to(one.dtype), other), seed
        assert torch.equal(sources, before)


def test_a_module_of_deferred_weights_can_be_cast_copied_and_given_new_data():
    def build():
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        layer.bias.data = torch.arange(4.0)
        return layer.state_dict(), copy.deepcopy(layer).state_dict()

    with torch.no_grad(), DeferredAllocations():
        got, copied = build()
    for name, wanted in build()[0].items():
        assert isinstance(got[name], Deferred)
        torch.testing.assert_close(plain(got[name]), wanted, rtol=0, atol=0)
        torch.testing.assert_close(copied[name], wanted, rtol=0, atol=0)


def test_a_write_through_a_deferred_tensors_address_reaches_it_and_its_views():
    tensor = Deferred.of(torch.ones(2, 4))
    view = tensor[1]
    tensor.numpy()[1] = 3
    assert view.tolist() == [3, 3, 3, 3]


def test_torchs_own_kernels_keep_real_buffers():
    """As in TripoSplat's constructor."""
    with DeferredAllocations():
        points = torch.quasirandom.SobolEngine(3).draw(300)
    assert torch.equal(points, torch.quasirandom.SobolEngine(3).draw(300))


@pytest.mark.parametrize("form", ["fp8_e4m3fn", "bf16", "scaled"])
def test_building_a_model_allocates_nothing_for_its_weights(tmp_path, form):
    """Windows commits what is allocated, touched or not. So the allocator's own record counts."""
    path = synthetic.write_checkpoint(tmp_path / "wan.safetensors", synthetic.wan(512, 2), form)
    skeleton_of(path)  # for the imports
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        skeleton_of(path)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in record.events())
    assert 0 < allocated < 0.02 * path.stat().st_size


def test_a_noise_schedule_is_not_deferred():
    import comfy.model_base

    from shardweave.sharding.weights.skeleton import loading_without_weights

    with loading_without_weights():
        schedule = comfy.model_base.model_sampling(None, comfy.model_base.ModelType.STABLE_CASCADE)
        assert type(torch.empty(4)) is not torch.Tensor
    assert type(schedule.sigmas) is torch.Tensor


def test_a_worker_keeps_fp8_or_widens_it_as_comfyuis_own_card_does(tmp_path, monkeypatch):
    import comfy.model_management

    path = synthetic.write_checkpoint(tmp_path / "m.sft", synthetic.wan(128, 1), "fp8_e4m3fn")
    assert skeleton_of(path).model.get_dtype() == torch.float32
    assert skeleton_of(path, torch.float8_e4m3fn).model.get_dtype() == torch.float8_e4m3fn
    monkeypatch.setattr(comfy.model_management, "maximum_vram_for_weights", lambda _: 0)
    assert skeleton_of(path).model.get_dtype() == torch.float8_e4m3fn
    assert skeleton_of(path, torch.float32).model.get_dtype() == torch.float32


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nothing shorten a mapped file.")
@pytest.mark.parametrize("name", ["wan.safetensors", "wan.pt"])
def test_a_file_that_is_cut_off_during_a_read_or_before_it_is_named(tmp_path, name):
    path = tmp_path / name
    tensors = {key: torch.ones(shape) for key, shape in synthetic.wan(128, 1).items()}
    torch.save(tensors, path) if path.suffix == ".pt" else synthetic.save(path, tensors)
    mapped = skeleton_of(path).mapped
    with pytest.raises(CheckpointError, match=f"{name} changed on disk"), mapped.reading():
        os.truncate(path, 100)
    with pytest.raises(CheckpointError, match=f"{name} changed on disk"), mapped.reading():
        pytest.fail("The file would have been read.")
