// Calls the C++ that gpumemlab prints, which the test puts in the included files, and prints what came of it.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "allocation-sweep.h"
#include "buffer-sizing.h"
#include "decreasing-block.h"
#include "device-heap.h"
#include "fragmentation.h"

size_t free_memory() {
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  return free;
}

// Prints what the data leaves and what the buffers take of it, with data that takes each share of the GPU.
int size_buffers() {
  const size_t item_bytes[] = {3, 1000, 8, 40961};
  for (double share : {0.0, 0.55, 0.93, 0.99}) {
    void *data, *buffers[4];
    if (cudaMalloc(&data, share * free_memory())) return 1;
    size_t left = free_memory(), used = 0, n = allocate_work_buffers(item_bytes, 4, buffers);
    if (!n || cudaGetLastError()) return 2;
    for (int i = 0; i < 4; i++) {
      char* end = static_cast<char*>(buffers[i]) + n * item_bytes[i];
      if (size_t(buffers[i]) % 256 || (i < 3 && end > buffers[i + 1])) return 3;
      char last = 1;
      if (cudaMemcpy(end - 1, &last, 1, cudaMemcpyHostToDevice)) return 4;
      used += n * item_bytes[i];
    }
    std::printf("%zu %zu\n", left, used);
    if (cudaFree(buffers[0]) || free_memory() != left || cudaFree(data)) return 5;
  }
  return 0;
}

// Prints what 10,000 blocks of 400 B cost from cudaMalloc, and from a flat buffer.
int flat() {
  size_t start = free_memory();
  void* block;
  for (int i = 0; i < 10000; i++)
    if (cudaMalloc(&block, 400)) return 1;
  size_t middle = free_memory();
  FlatBuffer buffer(10000 * 400);
  for (int i = 0; i < 10000; i++)
    if (!(block = buffer.allocate(400))) return 2;
  std::printf("%zu %zu\n", start - middle, middle - free_memory());
  char last[400] = {};
  return cudaMemcpy(block, last, sizeof last, cudaMemcpyHostToDevice);
}

// Prints what small blocks keep reserved after large ones are freed: in the same pool, and in one of their own.
int pools() {
  cudaMemPool_t usual, own;
  if (cudaDeviceGetDefaultMemPool(&usual, 0) || create_long_lived_pool(&own)) return 1;
  for (cudaMemPool_t pool : {usual, own}) {
    size_t start = free_memory();
    std::vector<void*> large(64), small(64);
    for (int i = 0; i < 64; i++)
      if (cudaMallocAsync(&large[i], 8 << 20, 0) || cudaMallocFromPoolAsync(&small[i], 64 << 10, pool, 0)) return 2;
    for (void* block : large) cudaFreeAsync(block, 0);
    cudaDeviceSynchronize();
    std::printf("%zu\n", start - free_memory());
    for (void* block : small) cudaFreeAsync(block, 0);
    cudaDeviceSynchronize();
  }
  return cudaGetLastError();
}

int fill() {
  fill_gpu();
  std::printf("%zu\n", free_memory());
  return cudaGetLastError();
}

__device__ unsigned failed;
__global__ void take_a_block(size_t size) {
  if (!malloc(size)) atomicAdd(&failed, 1);
}

// Prints how many threads get no block.
int use_heap(int threads, size_t size) {
  take_a_block<<<threads, 1>>>(size);
  unsigned count;
  cudaMemcpyFromSymbol(&count, failed, sizeof count);
  std::printf("%u\n", count);
  return cudaGetLastError();
}

int main(int, char** words) {
  std::string task = words[1];
  if (task == "sizing") return size_buffers();
  if (task == "flat") return flat();
  if (task == "pools") return pools();
  if (task == "fill") return fill();
  if (task == "heap" && set_heap_limit()) return 1;
  if (task == "what-if") {
#include "what-if.h"
  }
  return use_heap(std::atoi(words[2]), std::atoll(words[3]));
}
