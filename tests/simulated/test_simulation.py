"""The simulation's own rules, on small programs that run as ComfyUI's process."""

from functools import partial

import pytest
import torch

from simulated import faults
from simulated.cards import GIB, RTX_3090
from simulated.machine import Machine

ONE_CARD = Machine((RTX_3090,))


def gibibyte():
    return torch.zeros(GIB, dtype=torch.uint8, device="cuda:0")


def count_memory(_):
    view = gibibyte()[:2]
    held = torch.cuda.memory_allocated()
    values = (view + 3).tolist()
    del view
    return held, values, torch.cuda.memory_allocated()


def test_a_view_keeps_its_storage_and_a_small_tensor_has_values(simulate):
    assert simulate(ONE_CARD, count_memory).result == (GIB, [3, 3], 0)


def hand_over(guard, _):
    """A side stream reads a tensor, which is then dropped."""
    side = torch.cuda.Stream()
    tensor = gibibyte()
    side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        tensor.sum()
    if guard == "record_stream":
        tensor.record_stream(side)
    del tensor
    if guard == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    if guard == "synchronize":
        side.synchronize()
    return gibibyte().numel()


@pytest.mark.parametrize("guard", ["record_stream", "wait_stream", "synchronize"])
def test_each_of_torchs_guards_makes_a_handover_safe(simulate, guard):
    assert simulate(ONE_CARD, partial(hand_over, guard)).result == GIB


def test_a_handover_with_no_guard_is_an_early_reuse(simulate):
    with pytest.raises(faults.EarlyReuse, match="sum on side stream"):
        simulate(ONE_CARD, partial(hand_over, None))


def overwrite_pinned_ram_in_flight(_):
    pinned = torch.zeros(GIB, dtype=torch.uint8, pin_memory=True)
    gibibyte().copy_(pinned, non_blocking=True)
    pinned.fill_(1)


def test_the_host_races_with_a_copy_from_pinned_ram(simulate):
    with pytest.raises(faults.Race, match=r"fill_ on the host writes bytes that copy_ .* read"):
        simulate(ONE_CARD, overwrite_pinned_ram_in_flight)


def multiply_in_fp8(_):
    matrix = gibibyte().view(torch.float8_e4m3fn).view(1 << 15, -1)
    scale = torch.ones((), device=matrix.device)
    torch._scaled_mm(matrix, matrix.t(), scale, scale, out_dtype=torch.bfloat16)


def test_an_fp8_matmul_is_refused_before_sm89(simulate):
    with pytest.raises(faults.MissingKernel, match="no FP8 matmul"):
        simulate(ONE_CARD, multiply_in_fp8)
