"""A pretend process on two GPUs, with the parts of PyTorch and CuPy that the live tools call, over the model's pools."""

import os
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from weakref import WeakSet

from support import H100

from gpumemlab import OutOfMemory
from gpumemlab.device import devices, driver, nvml
from gpumemlab.model.memory import DeviceMemory
from gpumemlab.model.pool import build_pool
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.results.profiles import keep_profile

RESERVE = 480 * MiB


class Cache:
    """One library's pool on one GPU."""

    def __init__(self, allocator, card):
        self.pool, self.live, self.peak, self.limit = build_pool(H100.allocators, allocator, card), {}, 0, 0
        self.used = 0
        self.history, self._noted_segments = None, {}

    def allocate(self, size):
        if self.limit and self.used_bytes() + size > self.limit:
            raise OutOfMemory(size)
        address = self.pool.allocate(size)
        self.live[address] = size
        self.used += size
        self.peak = max(self.peak, self.used)
        self._note("alloc", address, size)
        return address

    def free(self, address):
        size = self.live.pop(address)
        self.used -= size
        self.pool.free(address)
        self._note("free_completed", address, size)

    def record_history(self, enabled=True, **options):
        self.history = [] if enabled else None
        self._noted_segments = dict(self.pool.segments.reserved)

    def _note(self, action, address, size):
        if self.history is None:
            return
        before, now = self._noted_segments, self.pool.segments.reserved
        if before != now:
            changes = [("segment_free", *each[:2]) for each in before.values() if now.get(each[0]) != each]
            changes += [("segment_alloc", *each[:2]) for each in now.values() if before.get(each[0]) != each]
            self.history += [{"action": action, "addr": start, "size": size} for action, start, size in changes]
            self._noted_segments = dict(now)
        self.history.append({"action": action, "addr": address, "size": size})

    def segments(self):
        """As PyTorch lists them."""
        for start, size, _, _ in self.pool.segments.reserved.values():
            blocks, end = [], start
            for address in sorted(address for address in self.live if start <= address < start + size):
                block = self.pool._blocks[address]
                blocks += [(address - end, "inactive"), (block.size, "active_allocated")]
                end = block.end
            blocks.append((start + size - end, "inactive"))
            blocks = [{"size": size, "state": state} for size, state in blocks if size]
            yield {"address": start, "total_size": size, "blocks": blocks}

    def used_bytes(self):
        return self.used

    def free_bytes(self):
        return self.pool.segments.total_bytes - self.used_bytes()

    def n_free_blocks(self):
        return sum(block["state"] == "inactive" for segment in self.segments() for block in segment["blocks"])

    def free_all_blocks(self):
        self.pool.trim()

    def get_limit(self):
        return self.limit


class Gpu:
    def __init__(self, size):
        self.card = DeviceMemory([size])
        self.torch, self.cupy = Cache("torch", self.card), Cache("cupy-pool", self.card)
        self.plans = Plans()
        self.others = {}  # what other processes hold, by id


class Plans(list):
    """CuPy's plan cache: the work area of each plan, or None for one of nvmath's."""

    get_curr_size = list.__len__

    def get_curr_memsize(self):
        return sum(area.size for area in self if area)


class Block:
    def __init__(self, cache, size):
        self.ptr = None
        self.cache, self.size, self.ptr = cache, size, cache.allocate(size)

    def __del__(self):
        if self.ptr is not None:
            self.cache.free(self.ptr)


class Tensor(Block):
    is_cuda, is_leaf, layout, grad = True, True, "strided", None
    is_meta = True  # it has no values for `fit` to save

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=lambda: self.ptr, nbytes=lambda: self.size)


class Array(Block):
    @property
    def data(self):
        return SimpleNamespace(mem=self)


class Process:
    """It works on GPU `home`. Its thread's current GPU is 0, on which any call to CuPy would make a context."""

    def __init__(self, monkeypatch, size=8 * GiB, home=1):
        self.gpus, self.home = [Gpu(size), Gpu(size)], home
        self.gpu, self.size = self.gpus[home], size
        self.contexts, self.current = {home}, 0
        self.fraction, self.settings, self.graphs, self.backend = 1.0, "", False, "native"
        self.step_hooks, self.workspace = [], None
        self._install(monkeypatch)

    def tensor(self, size):
        return Tensor(self.gpu.torch, size)

    def array(self, size):
        return Array(self.gpu.cupy, size)

    def _install(self, monkeypatch):
        gpus = [devices.DeviceInfo(f"GPU-{n}", "Pretend", n, f"GPU-{n}", n, "1") for n in range(2)]
        for gpu in gpus:
            keep_profile(H100.model_copy(update={"uuid": gpu.uuid, "driver": gpu.driver}))
        monkeypatch.setattr(devices, "_gpus", lambda *environment: gpus)
        monkeypatch.setattr(driver, "active_ordinals", lambda: sorted(self.contexts))
        monkeypatch.setattr(driver, "current_ordinal", lambda: min(self.contexts, default=None))
        monkeypatch.setattr(driver, "entered", self._entered)
        monkeypatch.setattr(driver, "own_context", self._context)
        monkeypatch.setattr(nvml, "usage", self._usage)
        monkeypatch.setitem(sys.modules, "cupy", self._cupy())
        monkeypatch.setitem(sys.modules, "torch", self._torch())
        hooks = SimpleNamespace(register_optimizer_step_pre_hook=self._step_hook)
        monkeypatch.setitem(sys.modules, "torch.optim.optimizer", hooks)

    @contextmanager
    def _entered(self, ordinal):
        previous, self.current = self.current, ordinal
        self.contexts.add(ordinal)
        yield
        self.current = previous

    def _current_gpu(self):
        self.contexts.add(self.current)
        return self.gpus[self.current]

    def _free_bytes(self, gpu):
        return sum(gpu.card.free) + H100.withheld_bytes - sum(gpu.others.values())

    def _context(self, ordinal, heap_made=False):
        if ordinal not in self.contexts:
            return None
        total = self.size + H100.withheld_bytes + H100.context_bytes
        free = self._free_bytes(self.gpus[ordinal])
        return {"free": free, "total": total, "stack": 1024, "heap": 0, "threads": 270_336}

    def _usage(self, uuid):
        ordinal = int(uuid[-1])
        processes = dict(self.gpus[ordinal].others)
        if ordinal in self.contexts:
            processes[os.getpid()] = H100.context_bytes + self.gpus[ordinal].card.used
        total, used = self.size + H100.withheld_bytes + H100.context_bytes, sum(processes.values())
        return nvml.Usage(RESERVE, used, total - used, total + RESERVE, processes)

    @contextmanager
    def _step_hook(self, hook):
        self.step_hooks.append(hook)
        try:
            yield
        finally:
            self.step_hooks.remove(hook)

    def _cupy(self):
        config = SimpleNamespace(get_plan_cache=lambda: self._current_gpu().plans)
        return SimpleNamespace(
            ndarray=Array,
            get_default_memory_pool=lambda: self._current_gpu().cupy,
            fft=SimpleNamespace(config=config),
            cuda=SimpleNamespace(MemoryHook=nullcontext, runtime=SimpleNamespace(getDevice=lambda: self.current)),
            random=SimpleNamespace(_generator=SimpleNamespace(_random_states={})),
        )

    def _torch(self):
        def segments():
            common = {"device": self.home, "stream": 0, "segment_type": "large"}
            pool = (0, 1) if self.graphs else (0, 0)
            return [common | {"segment_pool_id": pool} | segment for segment in self.gpu.torch.segments()]

        def snapshot():
            return {
                "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": self.settings},
                "segments": segments(),
                "device_traces": [gpu.torch.history or [] for gpu in self.gpus],
            }

        def reset_peak(ordinal):
            cache = cache_on(ordinal)
            cache.peak = cache.used_bytes()

        def cache_on(ordinal):
            if self.backend == "pluggable":
                raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
            return self.gpus[ordinal].torch

        cuda = SimpleNamespace(
            is_initialized=lambda: True,
            is_available=lambda: True,
            init=lambda: None,
            get_rng_state_all=list,
            set_rng_state_all=list,
            memory_allocated=lambda ordinal: cache_on(ordinal).used_bytes(),
            memory_reserved=lambda ordinal: cache_on(ordinal).pool.segments.total_bytes,
            memory_stats=lambda ordinal: {"requested_bytes.all.peak": cache_on(ordinal).peak},
            reset_peak_memory_stats=reset_peak,
            empty_cache=self.gpu.torch.free_all_blocks,
            memory_snapshot=segments,
            get_allocator_backend=lambda: self.backend,
            get_per_process_memory_fraction=lambda ordinal: self.fraction,
            get_device_properties=lambda ordinal: SimpleNamespace(total_memory=self.size),
            current_stream=lambda ordinal: SimpleNamespace(cuda_stream=0),
            memory=SimpleNamespace(_snapshot=snapshot, _record_memory_history=self.gpu.torch.record_history),
        )
        return SimpleNamespace(
            cuda=cuda,
            Tensor=Tensor,
            Generator=type("Generator", (), {}),
            jit=SimpleNamespace(ScriptModule=()),
            optim=SimpleNamespace(Optimizer=Training),
            strided="strided",
            backends=SimpleNamespace(cuda=SimpleNamespace(cufft_plan_cache=[[], []])),
            _C=SimpleNamespace(
                _cuda_clearCublasWorkspaces=lambda: setattr(self, "workspace", None),
                _cuda_isHistoryEnabled=lambda: self.gpu.torch.history is not None,
            ),
        )


class Training:
    """A language model's step in outline: activations, huge logits, gradients, and an optimizer's late state."""

    LAYERS, WEIGHT = 12, 24 * MiB
    alive = WeakSet()

    def __init__(self, process, accumulate=1):
        self.alive.add(self)
        self.process, self.state, self.gradients, self.param_groups = process, {}, [], []
        self.accumulate, self.calls = accumulate, 0
        self.weights = [process.tensor(self.WEIGHT) for _ in range(self.LAYERS)]

    def load_state_dict(self):
        """By this method `fit` knows an object whose state it must put back."""

    def zero_grad(self):
        self.gradients.clear()

    def step(self, n):
        tensor = self.process.tensor
        self.zero_grad()
        activations = [[tensor(n * MiB), tensor(4 * n * MiB)] for _ in self.weights]
        logits = [tensor(20 * n * MiB) for _ in range(3)]
        logits.clear()
        self.process.workspace = self.process.workspace or tensor(32 * MiB)
        while activations:
            self.gradients.append(tensor(self.WEIGHT))
            activations.pop()
        self.calls += 1
        if self.calls % self.accumulate:
            return
        for hook in self.process.step_hooks:
            hook(self, (), {})
        for layer in range(self.LAYERS):
            if layer not in self.state:
                self.state[layer] = [tensor(self.WEIGHT), tensor(self.WEIGHT)]

    def lasts(self, n):
        try:
            for _ in range(20):
                self.step(n)
        except OutOfMemory:
            return False
        return True
