"""The C++ that the experiments print."""

import shutil
import subprocess

import pytest
from measured import measure

from gpumemlab.model.sizes import GiB, MiB

WITH_CODE = {
    "allocation-sweep": {"allocators": "malloc", "sizes": 400},
    "buffer-sizing": {},
    "decreasing-block": {},
    "device-heap": {},
}
# A GPU that keeps back the end of its memory, and gives the rest in whole pages.
RUNTIME = """
#pragma once
#include <cstddef>
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaLimit { cudaLimitMallocHeapSize };
static size_t card_free, withheld = 2293760, page = 2 << 20, heap, taken, blocks;
static cudaError_t pending;
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = card_free; return cudaSuccess; }
inline cudaError_t cudaDeviceSetLimit(cudaLimit, size_t size) { heap = size; return cudaSuccess; }
inline cudaError_t cudaGetLastError() { cudaError_t last = pending; pending = cudaSuccess; return last; }
inline cudaError_t cudaFree(void*) { return cudaSuccess; }
inline cudaError_t cudaMalloc(void** pointer, size_t size) {
    size_t cost = (size + page - 1) / page * page;
    if (cost + withheld > card_free) return pending = cudaErrorMemoryAllocation;
    card_free -= cost, taken += size, blocks++;
    *pointer = reinterpret_cast<void*>(page);
    return cudaSuccess;
}
"""
MAIN = """
#include <cstdio>
#include <cstdlib>
int main(int, char** words) {
    card_free = strtoull(words[1], nullptr, 10);
    if (words[2]) {
        FlatBuffer flat(1000);
        for (size_t bytes : {400ul, 1ul, 600ul, ~0ul, 584ul, 1ul}) printf("%zu ", size_t(flat.allocate(bytes)));
        return 0;
    }
    size_t items[] = {4096, 12, 100};
    void* buffers[3] = {};
    size_t n = allocate_work_buffers(items, 3, buffers);
    printf("%zu %zu %zu %d", n, taken, blocks, pending);
    for (void* buffer : buffers) printf(" %zu", reinterpret_cast<size_t>(buffer));
    fill_gpu();
    set_heap_limit();
    printf(" %zu %zu", card_free, heap);
}
"""


@pytest.fixture(scope="module")
def snippets():
    return {name: measure(name, **values).code for name, values in WITH_CODE.items()}


@pytest.fixture(scope="module")
def program(snippets, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("snippets")
    (folder / "cuda_runtime.h").write_text(RUNTIME)
    (folder / "main.cpp").write_text("\n".join([*snippets.values(), MAIN]))
    subprocess.run(["g++", "-std=c++11", "-Wall", "-Wextra", "-Werror", "-I.", "main.cpp"], cwd=folder, check=True)
    return lambda free, *more: list(map(int, subprocess.check_output([folder / "a.out", str(free), *more]).split()))


@pytest.mark.parametrize("free", [500 * MiB + 12_345, 5 * GiB, 84_465_090_560])
def test_the_buffers_take_nearly_all_in_one_block(program, free):
    n, taken, blocks, pending, first, second, third, left, heap = program(free)
    assert n * 4208 >= 0.99 * free and (blocks, pending) == (1, 0)
    assert second - first >= n * 4096 and third - second >= n * 12 and first + taken - third >= n * 100
    assert second % 256 == third % 256 == 0
    assert left < 2_293_760 + 2 * MiB and heap == 30_736_384


def test_nothing_fits_on_a_full_gpu(program):
    assert program(3 * MiB)[:4] == [0, 0, 0, 0]


def test_a_flat_buffer_hands_out_aligned_offsets_until_it_is_full(program):
    assert program(GiB, "flat") == [2 * MiB, 2 * MiB + 400, 0, 0, 2 * MiB + 416, 0]
    assert program(MiB, "flat") == [0] * 6


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_they_compile_against_cuda(snippets, tmp_path):
    (tmp_path / "all.cu").write_text(
        "\n".join([*snippets.values(), measure("fragmentation", allocators="malloc").code])
    )
    subprocess.run(["nvcc", "-c", "all.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "all.o").exists()
