"""For the experiments' tests: a measurement without worker processes, and two allocators as users write them."""

from collections import Counter

from support import H100, InProcess

import gpumemlab
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.devices import resolve
from gpumemlab.device.saving import measured_profile
from gpumemlab.experiments import find
from gpumemlab.experiments.definition import Measurement
from gpumemlab.model.profile import Profile


class Measured(Measurement):
    calls: int  # to worker processes
    whole_profile: Profile


def measure(name, profile=H100, make=Simulator, **values):
    experiment = find(name)
    session = InProcess(resolve(profile).profile if isinstance(profile, str) else profile, make)
    if "allocators" in experiment.parameters.model_fields:
        values.setdefault("allocators", session.device.safe_allocators())
    parameters = experiment.parse(values)
    session.allocators = getattr(parameters, "allocators", [])
    found = experiment.measure(session, parameters)
    return Measured(**dict(found), calls=session.calls, whole_profile=measured_profile(session, found.profile))


class Slabs(gpumemlab.Allocator):
    """Offsets into 2 MiB slabs, each of which is freed with its last block."""

    def __init__(self):
        self.slab, self.offset, self.slab_of, self.blocks_in = None, 0, {}, Counter()

    def allocate(self, size):
        size = (size + 15) // 16 * 16
        if not self.blocks_in[self.slab] or self.offset + size > self.slab.size:
            self.slab, self.offset = self.gpu.allocate(max(size, 2**21)), 0
        address = self.slab.address + self.offset
        self.offset += size
        self.slab_of[address] = self.slab
        self.blocks_in[self.slab] += 1
        return address

    def free(self, address):
        slab = self.slab_of.pop(address)
        self.blocks_in[slab] -= 1
        if not self.blocks_in[slab]:
            self.gpu.free(slab)


def wrapping(inner, padding=0, frees=True):
    class Wrapper(gpumemlab.Allocator):
        blocks = {}

        def allocate(self, size):
            block = self.gpu.allocate(size + padding, inner)
            self.blocks[block.address] = block
            return block.address

        def free(self, address):
            if frees:
                self.gpu.free(self.blocks.pop(address))

    return Wrapper
