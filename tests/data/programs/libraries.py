"""Ordinary uses of GPU libraries, for `trace` to account for: python libraries.py CASE."""

import ctypes
import os
import sys
import time


def training():
    import torch

    nn = torch.nn
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(8), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(2048, 2048), nn.Linear(2048, 10)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    images = torch.randn(64, 3, 128, 128, device="cuda")

    def step():
        model(images).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return torch, step


def endless():
    _, step = training()
    while True:
        step()


def with_history():
    import torch

    torch.cuda.memory._record_memory_history(stacks="python")
    _, step = training()
    for _ in range(4):
        step()
    torch.cuda.memory._dump_snapshot("own.pickle")


def graphs():
    torch, step = training()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    torch.cuda.synchronize()


def profiled():
    torch, step = training()
    step()
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    assert any(event.device_type.name == "CUDA" for event in profile.events())


def ranks():
    """The first rank runs out of memory, and torchrun then ends the other."""
    torch, step = training()
    torch.distributed.init_process_group("gloo")
    step()
    torch.distributed.barrier()
    if os.environ["RANK"] == "0":
        torch.empty(200 << 30, dtype=torch.uint8, device="cuda")
    lock = ctypes.create_string_buffer(64)  # the second call waits outside Python, as a collective would
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)


def cufft():
    import cupy

    cupy.fft.fft(cupy.ones((16, 1_000_003), "complex64")).sum().get()


def cusolver():
    import cupy

    matrix = cupy.random.rand(2000, 2000)
    cupy.linalg.svd(matrix[:300, :300])
    cupy.linalg.solve(matrix, matrix).get()


def numba():
    import numpy

    numpy.row_stack = numpy.vstack  # numba-cuda uses this, and NumPy 2.5 lacks it
    from numba import cuda

    @cuda.jit
    def add(values):
        values[cuda.grid(1)] += 1

    kept = cuda.device_array(1 << 24)
    for _ in range(5):
        add[1024, 256](cuda.device_array(1 << 22))
    cuda.synchronize()
    return kept


def own_context():
    """A context that is not the primary one, and its end."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuInit(0)
    for _ in range(2):
        assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 64 << 20)
        time.sleep(0.1)
        driver.cuCtxDestroy_v2(context)


def jax():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".03"
    from jax import jit, numpy

    values = numpy.ones((2048, 2048))
    jit(lambda values: numpy.tanh(values @ values).sum())(values).block_until_ready()


kept = globals()[sys.argv[1]]()
