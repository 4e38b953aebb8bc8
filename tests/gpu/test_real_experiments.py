"""What the experiments say of a real GPU, where the simulator cannot vouch for it."""

import pytest
from measured import Slabs

import gpumemlab
from gpumemlab.model.sizes import GiB, MiB

pytestmark = pytest.mark.gpu


def test_a_loop_of_your_own_and_launch_cost_agree_on_what_can_be_had():
    def halving(gpu, block):
        while block:
            try:
                gpu.allocate(block)
            except gpumemlab.OutOfMemory:
                block //= 2

    filled = gpumemlab.decreasing_block(starts=GiB, loops=halving)
    launch = gpumemlab.launch_cost(fft_lengths=[])
    parts = launch.tables["waterfall"].set_index("part").size_bytes
    allocated = filled.tables["outcome"].allocated_bytes.item()
    assert allocated == launch.findings["allocatable_bytes"] + parts["first kernel"]
    assert abs(parts["unexplained"]) <= 4 * MiB


def test_a_pattern_of_your_own_strands_the_pages_that_it_touches():
    def thirds(gpu):
        blocks = [gpu.allocate("256 KiB") for _ in range(96)]
        gpu.free(blocks[:64:3] + blocks[64:])

    result = gpumemlab.fragmentation(patterns=thirds, allocators="malloc")
    page, blocks = result.tables["outcome"].page_bytes.item(), result.tables["blocks"]
    live = blocks[blocks.died == blocks.died.max()]
    held = (live.offset_bytes // page).nunique() * page
    assert result.findings["malloc"]["stranded_bytes"] == held - live.size_bytes.sum() > 0


def test_an_allocator_of_your_own_and_a_retained_pool_are_swept():
    result = gpumemlab.allocation_sweep(allocators=[Slabs, "malloc", "async-retained"], sizes="400, 20 MiB")
    costs = result.tables["sweep"].set_index(["allocator", "size_bytes"]).cost_bytes
    assert costs["slabs", 400] == 400 < costs["malloc", 400] and costs["async-retained", 20 * MiB] == 20 * MiB
