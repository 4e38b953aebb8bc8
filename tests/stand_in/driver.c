/* A stand-in for the CUDA driver, CUPTI and NVML: two GPUs of 1 GiB that hand out addresses and count their memory.
 * It is built on NVIDIA's own headers, which is what checks the numbers and layouts that recorder.c declares. */
#include <cuda.h>
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MiB = 1 << 20, GPU_BYTES = 1024 * MiB, PAGE = 2 * MiB, CONTEXT_BYTES = 66 * MiB, DRIVER_BYTES = 10 * MiB };
enum { MULTIPROCESSORS = 4, THREADS_PER_MULTIPROCESSOR = 2048 };
enum { MOST_BLOCKS = 1 << 18, FIRST_ADDRESS = 1 << 30, SPACING = 512, HOST = 2 };

static struct { size_t size; int gpu; } blocks[MOST_BLOCKS];
static struct { size_t allocated, hidden, stack_limit, heap_limit; int has_context, has_heap; } gpus[3];
static size_t lowest_free, graph_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current, capturing, in_callback;

static size_t used(int gpu) { return (gpus[gpu].allocated + PAGE - 1) / PAGE * PAGE + gpus[gpu].hidden; }
static size_t neighbours(void);
static size_t free_bytes(int gpu) { return GPU_BYTES - DRIVER_BYTES - used(gpu) - neighbours(); }

/* ---- CUPTI. A context is its GPU's ordinal plus one. */

static CUpti_CallbackFunc callback;
static char enabled[CUPTI_CB_DOMAIN_SIZE][CUPTI_DRIVER_TRACE_CBID_SIZE];
#define NAMED(name) [CUPTI_DRIVER_TRACE_CBID_##name] = #name
static const char *NAMES[CUPTI_DRIVER_TRACE_CBID_SIZE] = {
    NAMED(cuMemAlloc_v2), NAMED(cuMemFree_v2), NAMED(cuMemFreeAsync), NAMED(cuMemAllocPitch_v2), NAMED(cuMemAllocManaged),
    NAMED(cuMemAllocAsync), NAMED(cuMemAllocFromPoolAsync), NAMED(cuMemPoolCreate), NAMED(cuMemGetDefaultMemPool),
    NAMED(cuMemCreate), NAMED(cuMemRelease), NAMED(cuMemMap), NAMED(cuMemUnmap), NAMED(cuMemRetainAllocationHandle),
    NAMED(cuDevicePrimaryCtxRetain), NAMED(cuDevicePrimaryCtxReset_v2), NAMED(cuCtxSetLimit), NAMED(cuLaunchKernel),
    NAMED(cuArrayCreate_v2), NAMED(cuArrayDestroy), NAMED(cuStreamCreate), NAMED(cuGraphAddNode_v2), NAMED(cuGraphLaunch),
    NAMED(cuMemcpyHtoD_v2), NAMED(cuModuleGetFunction),
};

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *subscriber, CUpti_CallbackFunc function, void *data) {
    if (callback || getenv("STAND_IN_CUPTI_TAKEN")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    if (getenv("STAND_IN_CUPTI_TOO_NEW")) return CUPTI_ERROR_NOT_INITIALIZED;
    *subscriber = (CUpti_SubscriberHandle)&callback;
    callback = function;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle subscriber) {
    memset(enabled, 0, sizeof enabled);
    callback = NULL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle who, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    enabled[domain][id] = on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    return id < CUPTI_DRIVER_TRACE_CBID_SIZE && (*name = NAMES[id]) ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *gpu) { *gpu = (size_t)context - 1; return CUPTI_SUCCESS; }

static CUcontext context(void) { return (CUcontext)(size_t)(current + 1); }

static void tell(CUpti_CallbackDomain domain, CUpti_CallbackId id, void *data) {
    in_callback++;
    if (enabled[domain][id]) callback(NULL, domain, id, data);
    in_callback--;
}

static void tell_resource(CUpti_CallbackId id) { tell(CUPTI_CB_DOMAIN_RESOURCE, id, &(CUpti_ResourceData){context()}); }

static CUresult outside_callbacks(void) {
    if (in_callback) abort();
    return CUDA_SUCCESS;
}

/* A call that changes the GPU's memory goes to the kernel, which takes a while. */
#define TRACED_KERNEL(name, kernel, work, ...) \
    name##_params params = {__VA_ARGS__}; \
    CUresult status = outside_callbacks(); \
    CUpti_CallbackData data = {CUPTI_API_ENTER, #name, &params, &status, kernel, context()}; \
    tell(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, &data); \
    size_t before = used(0) + used(1); \
    status = (work); \
    if (used(0) + used(1) != before) usleep(30); \
    data.callbackSite = CUPTI_API_EXIT; \
    tell(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, &data); \
    return status
#define TRACED(name, work, ...) TRACED_KERNEL(name, NULL, work, __VA_ARGS__)

/* ---- NVML. A handle is its GPU's ordinal plus one. */

struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long used; unsigned instances[2]; };

/* Another process, which grows whenever this one does. */
static size_t neighbours(void) { return getenv("STAND_IN_NEIGHBOUR") ? 100 * MiB + used(0) / 2 : 0; }

int nvmlInit_v2(void) { return getenv("STAND_IN_NO_NVML") != NULL; }
int nvmlDeviceGetHandleByUUID(char *uuid, size_t *handle) { *handle = uuid[4] - '0' + 1; return 0; }

int nvmlDeviceGetMemoryInfo_v2(size_t handle, struct memory *memory) {
    if (memory->version != 0x02000028) return 25;
    *memory = (struct memory){memory->version, GPU_BYTES, DRIVER_BYTES, free_bytes(handle - 1)};
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, struct process *list) {
    unsigned pid = getenv("STAND_IN_CONTAINER") ? 5000000 : getpid();
    *count = 0;
    if (neighbours()) list[(*count)++] = (struct process){5000001, neighbours()};
    if (!gpus[handle - 1].has_context) return 0;
    list[(*count)++] = (struct process){pid, used(handle - 1)};
    if (getenv("STAND_IN_TWIN")) list[(*count)++] = (struct process){5000002, 300 * MiB}; /* started at the same time */
    return 0;
}

/* ---- The driver. */

static CUresult hide(long size) {
    if (size > (long)free_bytes(current)) return CUDA_ERROR_OUT_OF_MEMORY;
    gpus[current].hidden += size;
    return CUDA_SUCCESS;
}

/* The lowest free address, so that addresses are used again at once. */
static CUresult take(unsigned long long *address, size_t size, int gpu) {
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int fits = size <= free_bytes(gpu);
    if (fits) {
        while (blocks[lowest_free].size) lowest_free++;
        blocks[lowest_free].size = size;
        blocks[lowest_free].gpu = gpu;
        gpus[gpu].allocated += size;
        *address = FIRST_ADDRESS + lowest_free * SPACING;
    }
    pthread_mutex_unlock(&lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult give_back(CUdeviceptr address) {
    if (!address) return CUDA_SUCCESS;
    size_t index = (address - FIRST_ADDRESS) / SPACING;
    if (index >= MOST_BLOCKS || !blocks[index].size) return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    gpus[blocks[index].gpu].allocated -= blocks[index].size;
    blocks[index].size = 0;
    if (index < lowest_free) lowest_free = index;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static CUresult make_context(void) {
    if (gpus[current].has_context) return CUDA_SUCCESS;
    gpus[current] = (typeof(*gpus)){gpus[current].allocated, CONTEXT_BYTES, 1024, 8 * MiB, 1};
    tell_resource(CUPTI_CBID_RESOURCE_CONTEXT_CREATED);
    return CUDA_SUCCESS;
}

static CUresult end_context(void) {
    tell_resource(CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING);
    for (size_t index = 0; index < MOST_BLOCKS; index++)
        if (blocks[index].gpu == current) give_back(FIRST_ADDRESS + index * SPACING);
    gpus[current].hidden = gpus[current].has_context = 0;
    return CUDA_SUCCESS;
}

/* Here it also makes the context current. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice gpu) {
    current = gpu;
    TRACED(cuDevicePrimaryCtxRetain, make_context(), result, gpu);
}
CUresult cuDevicePrimaryCtxReset(CUdevice gpu) { TRACED(cuDevicePrimaryCtxReset_v2, end_context(), gpu); }

/* Here it also makes a context on the first GPU. */
CUresult cuInit(unsigned flags) {
    static _Atomic int calls;
    if (calls++) return outside_callbacks();
    char *path = getenv("CUDA_INJECTION64_PATH");
    if (path) ((int (*)(void))dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
    return cuDevicePrimaryCtxRetain(NULL, 0);
}

CUresult cuCtxSetCurrent(CUcontext context) { current = (size_t)context - 1; return outside_callbacks(); }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice gpu) {
    for (int i = 0; i < 16; i++) uuid->bytes[i] = 16 * gpu + i;
    return gpu < 2 ? outside_callbacks() : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = MULTIPROCESSORS;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) *value = THREADS_PER_MULTIPROCESSOR;
    else return CUDA_ERROR_INVALID_VALUE;
    return outside_callbacks();
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    *value = limit == CU_LIMIT_STACK_SIZE ? gpus[current].stack_limit : gpus[current].heap_limit;
    return limit == CU_LIMIT_STACK_SIZE || limit == CU_LIMIT_MALLOC_HEAP_SIZE ? outside_callbacks() : CUDA_ERROR_INVALID_VALUE;
}

static CUresult set_limit(CUlimit limit, size_t value) {
    if (limit == CU_LIMIT_MALLOC_HEAP_SIZE) gpus[current].heap_limit = value;
    if (limit != CU_LIMIT_STACK_SIZE) return CUDA_SUCCESS;
    CUresult status = hide((value - gpus[current].stack_limit) * MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR);
    if (!status) gpus[current].stack_limit = value;
    return status;
}
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { TRACED(cuCtxSetLimit, set_limit(limit, value), limit, value); }

static CUresult launch(size_t module_bytes, size_t stack_bytes, int calls_malloc) {
    if (module_bytes) {
        hide(module_bytes);
        tell_resource(CUPTI_CBID_RESOURCE_MODULE_LOADED);
    }
    if (calls_malloc && !gpus[current].has_heap++) hide(gpus[current].heap_limit);
    if (stack_bytes > gpus[current].stack_limit) usleep(1000);
    return stack_bytes > gpus[current].stack_limit ? set_limit(CU_LIMIT_STACK_SIZE, stack_bytes) : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    TRACED(cuModuleGetFunction, CUDA_SUCCESS, kernel, module, name);
}

/* cuLaunchKernel, for a kernel with these needs. */
CUresult cudaLaunchStandIn(const char *symbol, size_t module_bytes, size_t stack_bytes, int calls_malloc) {
    TRACED_KERNEL(cuLaunchKernel, symbol, launch(module_bytes, stack_bytes, calls_malloc), NULL);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { TRACED(cuMemAlloc_v2, take(address, size, current), address, size); }
CUresult cuMemFree(CUdeviceptr address) { TRACED(cuMemFree_v2, give_back(address), address); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { TRACED(cuMemFreeAsync, give_back(address), address, stream); }

CUresult cuMemAllocPitch(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned item) {
    TRACED(cuMemAllocPitch_v2, take(address, (*pitch = (width + 511) / 512 * 512) * height, current), address, pitch, width, height, item);
}
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    TRACED(cuMemAllocManaged, take(address, size, HOST), address, size, flags);
}

static CUresult add_graph_node(size_t size) {
    graph_bytes += size;
    tell_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
    return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { capturing = 1; return CUDA_SUCCESS; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { capturing = 0; return CUDA_SUCCESS; }
CUresult cuGraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *kind) {
    TRACED(cuGraphAddNode_v2, add_graph_node(kind->alloc.bytesize), node, graph, after, edges, count, kind);
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { TRACED(cuGraphLaunch, hide(graph_bytes), graph, stream); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    TRACED(cuMemAllocAsync, capturing ? add_graph_node(size) : take(address, size, current), address, size, stream);
}

static int place(CUmemAllocationType type, CUmemLocation location) {
    if (type == CU_MEM_ALLOCATION_TYPE_MANAGED) return HOST;
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN) return location.localized.deviceId;
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : HOST;
}
/* A pool's handle is a serial number, with its place in the last digit. */
static CUresult make_pool(CUmemoryPool *pool, int place) {
    static size_t pools;
    *pool = (CUmemoryPool)(++pools * 10 + place);
    return CUDA_SUCCESS;
}
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *kind) {
    TRACED(cuMemPoolCreate, make_pool(pool, place(kind->allocType, kind->location)), pool, kind);
}
CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    TRACED(cuMemGetDefaultMemPool, make_pool(pool, place(type, *location)), pool, location, type);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    TRACED(cuMemAllocFromPoolAsync, take(address, size, (size_t)pool % 10), address, size, pool, stream);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags) {
    TRACED(cuMemCreate, kind->requestedHandleTypes ? CUDA_ERROR_NOT_PERMITTED : take(handle, size, place(kind->type, kind->location)), handle, size, kind, flags);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { TRACED(cuMemRelease, give_back(handle), handle); }
CUresult cuMemUnmap(CUdeviceptr address, size_t size) { TRACED(cuMemUnmap, CUDA_SUCCESS, address, size); }
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    TRACED(cuMemMap, CUDA_SUCCESS, address, size, offset, handle, flags);
}
/* The caller puts the answer in `handle` beforehand. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    TRACED(cuMemRetainAllocationHandle, CUDA_SUCCESS, handle, address);
}

/* An array's handle is its size, which is its width. */
CUresult cuArrayCreate(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape) {
    TRACED(cuArrayCreate_v2, hide((long)(*array = (CUarray)shape->Width)), array, shape);
}
CUresult cuArrayDestroy(CUarray array) { TRACED(cuArrayDestroy, hide(-(long)array), array); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { TRACED(cuStreamCreate, hide(PAGE), stream, flags); }
/* A call that nobody expects to take memory. */
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { TRACED(cuMemcpyHtoD_v2, hide(size), to, from, size); }
