import pytest
from support import H100

from gpumemlab.device.allocators import Malloc
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.devices import resolve
from gpumemlab.device.handle import GPU
from gpumemlab.device.probes.largest import measure_regions
from gpumemlab.device.probes.launch import measure_launch
from gpumemlab.device.probes.rules import find_rules
from gpumemlab.model.errors import OutOfMemory
from gpumemlab.model.sizes import MiB


class Flaky(Simulator):
    """Fails the first request for its largest block."""

    refused = False

    def before_taking(self, size):
        if size == H100.free_bytes - H100.withheld_bytes and not self.refused:
            self.refused = True
            raise OutOfMemory(size)


class Crowded(Simulator):
    """Another process holds a page from the first request until the `visit`-th."""

    requests = 0

    def before_taking(self, size):
        self.requests += 1
        if self.requests == 1:
            self.visitor = self.allocators[Malloc].allocate(2 * MiB)
        if self.requests == self.visit:
            self.allocators[Malloc].free(self.visitor)


@pytest.mark.parametrize(("make", "visit"), [(Flaky, None), *((Crowded, visit) for visit in range(2, 12))])
def test_a_passing_refusal_does_not_shorten_the_largest_block(make, visit):
    device = make(H100)
    device.visit = visit
    regions, fields = measure_regions(GPU(device), 2 * MiB)
    assert [region.size for region in regions] == [H100.free_bytes - H100.withheld_bytes]
    assert fields["withheld_bytes"] == H100.withheld_bytes


@pytest.mark.parametrize("device", ["sim:h100", "sim:rtx2070-windows", "sim:gtx690-windows"])
def test_the_rules_that_are_found_are_the_profiles(device):
    profile = resolve(device).profile
    for allocator, rules in profile.allocators.items():
        assert find_rules(GPU(Simulator(profile)), allocator) == rules.model_copy(update={"check": None}), allocator


@pytest.mark.parametrize(
    ("limit", "pages"), [(528, -64), (1040, 2), (1216, 24), (1232, 27), (2572, 200), (65_552, 8318)]
)
def test_a_stack_limit_costs_what_it_did_on_an_h100(limit, pages):
    measured = H100.model_copy(update={"launch": measure_launch(GPU(Simulator(H100)))})
    assert measured.stack_cost(limit) == H100.stack_cost(limit) == pages * 2 * MiB
