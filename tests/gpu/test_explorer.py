"""An explorer on a real GPU."""

import os

import pytest
from support import all_gone, family, wait_for

import gpumemlab
from gpumemlab.device import driver, nvml
from gpumemlab.device.devices import resolve
from gpumemlab.model.sizes import MiB
from gpumemlab.widgets.page_map import PageView, sources_of

pytestmark = pytest.mark.gpu


def test_the_explorer_leaves_no_memory_in_its_kernel():
    explorer = gpumemlab.explore("buffer-sizing", static=False)
    explorer.run.click()
    wait_for(lambda: explorer.status.value and "starting" not in explorer.status.value, seconds=20)
    workers = family(os.getpid(), "device.worker")
    explorer.cancel.click()
    explorer.thread.join()
    assert "cancelled" in explorer.status.value and workers and all_gone(workers)

    explorer = gpumemlab.explore("fragmentation", static=False, allocators="malloc", patterns="pinning")
    assert {"malloc", "async"} <= set(explorer.form.controls["allocators"].options)
    explorer.run.click()
    explorer.thread.join()
    assert "(measured)" in explorer.result.value and "--device cuda:0" in explorer.result.value
    assert driver.current_ordinal() is None and nvml.usage(resolve().spec).used_bytes < 64 * MiB


def test_the_pages_from_real_addresses_strand_what_free_memory_says():
    result = gpumemlab.fragmentation(allocators="malloc, async, cupy-pool")
    drawn = [PageView(source, source.first_event).parts["stranded"] for source in sources_of(result, None)]
    assert len(drawn) == 12 and drawn == result.tables["outcome"].stranded_bytes.tolist()
