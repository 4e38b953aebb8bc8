"""What each allocator is and needs. Nothing else tells allocators apart by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator

from ..model.names import known_name
from . import calls


@dataclass(frozen=True)
class Allocator:
    name: str
    colour: str  # colour-blind-safe, and the same in every plot
    open: Callable[[], calls.Calls]  # in a worker, on its current GPU
    module: str = "cupy"  # must be installed
    environment: Mapping[str, str] = field(default_factory=dict)  # must be set before its first use in a process
    attribute: str | None = None  # the CUDA device attribute that says whether a GPU has it
    pool: Literal["cupy", "torch"] | None = None  # the library whose pool it is in a user's program
    host: bool = False  # it takes the host's memory, not the GPU's
    may_fill: bool = True  # taking all that it gives harms nothing
    only_when_named: bool = False  # on a real GPU

    def shares_process_with(self, other: Allocator) -> bool:
        return all(other.environment.get(variable, value) == value for variable, value in self.environment.items())


_TABLE = [
    Allocator("malloc", "#0072b2", calls.malloc),
    Allocator("managed", "#d55e00", calls.managed, attribute="ManagedMemory", may_fill=False, only_when_named=True),
    Allocator("async", "#009e73", calls.malloc_async, attribute="MemoryPoolsSupported"),
    Allocator("pinned", "#cc79a7", calls.pinned, host=True, may_fill=False),
    Allocator("cupy-pool", "#e69f00", calls.cupy_pool, pool="cupy"),
    Allocator(
        "torch",
        "#56b4e9",
        calls.torch_pool,
        module="torch",
        environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
        pool="torch",
    ),
    Allocator(
        "torch-expandable",
        "#332288",
        calls.torch_expandable,
        module="torch",
        environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        pool="torch",
    ),
]
ALLOCATORS = {allocator.name: allocator for allocator in _TABLE}


def allocator_name(name: object) -> str:
    return known_name("allocator", name, ALLOCATORS)


AllocatorName = Annotated[str, BeforeValidator(allocator_name)]


def modules_for(names: Iterable[str]) -> list[str]:
    """What a worker should import while it waits for its turn."""
    return list(dict.fromkeys(ALLOCATORS[name].module for name in names))


def process_groups(names: Iterable[str]) -> list[list[str]]:
    """The allocators, in as few processes as their environments allow."""
    groups: list[list[str]] = []
    for name in names:
        for group in groups:
            if all(ALLOCATORS[name].shares_process_with(ALLOCATORS[other]) for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups
