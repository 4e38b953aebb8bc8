"""The allocators, one class each. A new class in this file is offered everywhere under its name.

Each imports its library when it is first needed, which happens only in a process that uses the GPU.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import psutil
from pydantic import BeforeValidator

from ..model.errors import InputError, OutOfMemory, Skipped
from ..model.schema import known_name

CUDA_OUT_OF_MEMORY = 2
HEAP = "heap"  # the allocator of a block that a kernel took
ALLOCATORS: dict[str, type[Allocator]] = {}


class Allocator(ABC):
    """An allocator to measure. Subclass it with `allocate` and `free`, and give the class wherever a name goes.

    It is made without arguments, in the worker process. `self.gpu` is a handle to take memory from, also in `__init__`.
    """

    gpu: Any
    name: ClassVar[str]  # by default the class's own, in lower case

    module: ClassVar[str] = "cupy"  # must be installed
    environment: ClassVar[dict[str, str]] = {}  # must be set before its first use in a process
    attribute: ClassVar[str | None] = None  # the CUDA device attribute that says whether a GPU has it
    pool: ClassVar[Literal["cupy", "torch"] | None] = None  # the library whose pool it is in a user's program
    host: ClassVar[bool] = False  # it takes the host's memory, not the GPU's
    may_fill: ClassVar[bool] = True  # taking all that it gives harms nothing
    frees_at_sync: ClassVar[bool] = True  # free memory may show a free only after the GPU is synchronised
    only_when_named: ClassVar[bool] = False  # experiments on a real GPU leave it out by default
    has_model: ClassVar[bool] = False  # a profile can hold its rules, for the simulator and for predictions

    def __init_subclass__(cls, has_model: bool = False) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())
        cls.has_model = has_model  # not inherited, as a subclass follows rules of its own
        if cls.__module__ == __name__ and not cls.name.startswith("_"):
            ALLOCATORS[cls.name] = cls

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Return the address of a new block, or raise `gpumemlab.OutOfMemory`."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Take back a block."""

    def trim(self) -> None:  # noqa: B027
        """Give back what is cached."""


class _CudaAllocator(Allocator):
    frees_at_sync = False

    @cached_property
    def cuda(self) -> Any:
        from cupy import cuda

        return cuda

    @cached_property
    def runtime(self) -> Any:
        return self.cuda.runtime


class Malloc(_CudaAllocator, has_model=True):
    """cudaMalloc."""

    def allocate(self, size: int) -> int:
        return self.runtime.malloc(size)

    def free(self, address: int) -> None:
        self.runtime.free(address)


class Managed(Malloc, has_model=True):
    """cudaMallocManaged. Oversubscribing it can hang a GPU, so half of what was free stays free."""

    attribute = "ManagedMemory"
    may_fill = False
    only_when_named = True

    def __init__(self) -> None:
        self._half = self.runtime.memGetInfo()[0] // 2
        self._budget = _Budget(self._half)

    def allocate(self, size: int) -> int:
        if self.runtime.memGetInfo()[0] - size < self._half:  # rounding costs more than the budget sees
            raise OutOfMemory(size)
        address = self._budget.spend(self.runtime.mallocManaged, size)
        self.runtime.memset(address, 0, size)  # untouched managed memory may have no pages behind it
        self.runtime.deviceSynchronize()
        return address

    def free(self, address: int) -> None:
        self._budget.refund(address)
        super().free(address)


class Async(_CudaAllocator, has_model=True):
    """cudaMallocAsync, whose pool gives its cache back at each synchronisation."""

    attribute = "MemoryPoolsSupported"
    frees_at_sync = True

    def __init__(self) -> None:
        self.memory_pool = self.runtime.deviceGetDefaultMemPool(self.runtime.getDevice())
        self._streams: dict[int, Any] = {}

    def allocate(self, size: int) -> int:
        stream = self.cuda.get_current_stream()
        address = self.runtime.mallocFromPoolAsync(size, self.memory_pool, stream.ptr)
        self._streams[address] = stream
        return address

    def free(self, address: int) -> None:
        self.runtime.freeAsync(address, self._streams.pop(address).ptr)

    def trim(self) -> None:
        self.runtime.deviceSynchronize()
        self.runtime.memPoolTrimTo(self.memory_pool, 0)


class AsyncRetained(Async):
    """cudaMallocAsync from a pool of its own, which keeps up to `release_threshold` bytes at a synchronisation."""

    name = "async-retained"
    only_when_named = True
    release_threshold = 2**64 - 1

    def __init__(self) -> None:
        super().__init__()
        runtime = self.runtime
        properties = runtime.MemPoolProps(
            runtime.cudaMemAllocationTypePinned,
            runtime.cudaMemHandleTypeNone,
            runtime.cudaMemLocationTypeDevice,
            runtime.getDevice(),
        )
        self.memory_pool = runtime.memPoolCreate(properties)
        weakref.finalize(self, runtime.memPoolDestroy, self.memory_pool)
        runtime.memPoolSetAttribute(self.memory_pool, runtime.cudaMemPoolAttrReleaseThreshold, self.release_threshold)


class Pinned(_CudaAllocator, has_model=True):
    """cudaHostAlloc. Page-locked memory cannot be swapped out, so it takes at most a quarter of what is available."""

    host = True
    may_fill = False

    def __init__(self) -> None:
        self._budget = _Budget(psutil.virtual_memory().available // 4)

    def allocate(self, size: int) -> int:
        return self._budget.spend(self.runtime.hostAlloc, size, 0)

    def free(self, address: int) -> None:
        self._budget.refund(address)
        self.runtime.freeHost(address)


class CupyPool(_CudaAllocator, has_model=True):
    """CuPy's memory pool."""

    name = "cupy-pool"
    pool = "cupy"

    def __init__(self) -> None:
        self.memory_pool = self.cuda.MemoryPool()
        self._blocks: dict[int, Any] = {}

    def allocate(self, size: int) -> int:
        block = self.memory_pool.malloc(size)
        self._blocks[block.ptr] = block
        return block.ptr

    def free(self, address: int) -> None:
        del self._blocks[address]  # a block goes back to the pool with its last reference

    def trim(self) -> None:
        self.memory_pool.free_all_blocks()


class Torch(_CudaAllocator, has_model=True):
    """PyTorch's caching allocator, with its default settings."""

    module = "torch"
    pool = "torch"
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}

    def __init__(self) -> None:
        self._ordinal = self.runtime.getDevice()
        try:
            import torch

            torch.cuda.set_device(self._ordinal)
        except Exception as error:  # a build without CUDA raises AttributeError or AssertionError
            raise Skipped(f"this PyTorch cannot use the GPU ({error})") from None
        self.torch = torch.cuda

    def allocate(self, size: int) -> int:
        return self.torch.caching_allocator_alloc(size, self._ordinal, self.cuda.get_current_stream().ptr)

    def free(self, address: int) -> None:
        self.torch.caching_allocator_delete(address)

    def trim(self) -> None:
        self.torch.empty_cache()


class TorchExpandable(Torch, has_model=True):
    """PyTorch's caching allocator with expandable segments."""

    name = "torch-expandable"
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

    def __init__(self) -> None:
        super().__init__()
        # Where PyTorch has no expandable segments it only warns, and goes on with ordinary ones.
        self.free(self.allocate(1))
        expands = any(segment.get("is_expandable") for segment in self.torch.memory_snapshot())
        self.trim()
        if not expands:
            raise Skipped("this PyTorch has no expandable segments on this system, or was started without them")


class RmmPool(_CudaAllocator):
    """RMM's pool over cudaMalloc. It starts empty, and gives memory back only when none of its blocks is allocated."""

    name = "rmm-pool"
    module = "rmm"
    only_when_named = True

    def __init__(self) -> None:
        import rmm

        self._rmm = rmm
        self._blocks: dict[int, tuple[int, Any]] = {}
        self.trim()

    def allocate(self, size: int) -> int:
        stream = self._rmm.pylibrmm.stream.Stream(self.cuda.get_current_stream())
        address = self.memory_pool.allocate(size, stream)
        self._blocks[address] = size, stream
        return address

    def free(self, address: int) -> None:
        self.memory_pool.deallocate(address, *self._blocks.pop(address))

    def trim(self) -> None:
        if not self._blocks:
            self.memory_pool = self._rmm.mr.PoolMemoryResource(self._rmm.mr.CudaMemoryResource(), initial_pool_size=0)


class _Budget:
    """A limit on the bytes that are allocated at once."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._sizes: dict[int, int] = {}

    def spend(self, allocate: Callable[..., int], size: int, *flags: int) -> int:
        """Return the address that `allocate` gives, if the block is within the limit."""
        if size > self._left:
            raise OutOfMemory(size)
        address = allocate(size, *flags)
        self._sizes[address] = size
        self._left -= size
        return address

    def refund(self, address: int) -> None:
        self._left += self._sizes.pop(address)


def is_failed_allocation(error: Exception) -> bool:
    """Whether this is how CuPy, RMM, PyTorch or CUDA itself reports a failed allocation."""
    from_a_library = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return from_a_library or getattr(error, "status", None) == CUDA_OUT_OF_MEMORY


Choice = str | type[Allocator]


def allocator_class(choice: object) -> type[Allocator]:
    """Return the class for one of our names, or the user's own class."""
    if isinstance(choice, str):
        return ALLOCATORS[known_name("allocator", choice, ALLOCATORS)]
    if not (isinstance(choice, type) and issubclass(choice, Allocator)):
        raise InputError(f"an allocator is a name, or a subclass of gpumemlab.Allocator itself, not {choice!r:.60}")
    if ALLOCATORS.get(choice.name, choice) is not choice or choice.name == HEAP:
        raise InputError(f"gpumemlab has an allocator named {choice.name}: give {choice.__name__} another `name`")
    return choice


def allocator_name(choice: object) -> str:
    """Return the name of an allocator for a prediction, which only one with a model can have."""
    allocator = allocator_class(choice)
    if not allocator.has_model:
        raise InputError(
            f"cannot predict: there is no model of {allocator.name}. Measure it instead, with gpumemlab.gpu() "
            "or the allocator-comparison notebook"
        )
    return allocator.name


AllocatorName = Annotated[str, BeforeValidator(allocator_name)]


def process_groups(choices: Iterable[Choice]) -> list[list[Any]]:
    """Divide allocators among processes, by the environment that each needs."""
    groups = defaultdict(list)
    for choice in choices:
        groups[str(allocator_class(choice).environment)].append(choice)
    return list(groups.values())
