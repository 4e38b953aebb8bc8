/* The CUDA driver loads this library into a traced program. It only writes events, for events.py to read.
 *
 * Each process makes one file in $GPUMEMLAB_EVENTS, with a line for each event and tabs between the fields. Each line
 * is written at once, so the file outlives a crash or a kill.
 *
 * CUPTI does not allow CUDA calls in its callbacks. They read NVML, and a thread of our own asks the driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FIND(library, function) (function = dlsym(library, #function))

/* ---- What is needed of CUPTI's, the driver's, NVML's and Python's ABI, so that building takes no header. */

enum { DRIVER_DOMAIN = 1, RESOURCE_DOMAIN = 3, API_ENTER = 0, CUPTI_IS_TAKEN = 39 };
enum { CONTEXT_CREATED = 1, CONTEXT_DESTROY_STARTING = 2, MODULE_LOADED = 6, GRAPHNODE_CREATED = 13 };
struct call { int site; char *name; uint64_t *arguments; int *status; char *kernel; uint64_t context; };
static int (*cuptiSubscribe)(void **, void *, void *), (*cuptiUnsubscribe)(void *);
static int (*cuptiEnableCallback)(uint32_t, void *, int, uint32_t);
static int (*cuptiGetCallbackName)(int, uint32_t, const char **), (*cuptiGetDeviceId)(uint64_t, int *);

enum { OUT_OF_MEMORY = 2, STACK_LIMIT = 0, HEAP_LIMIT = 2, MULTIPROCESSORS = 16, THREADS_PER_MULTIPROCESSOR = 39 };
struct location { int type, id; };
struct properties { int type, handle_types; struct location location; }; /* how a pool's and cuMemCreate's start */
static int (*cuInit)(int), (*cuDeviceGetUuid_v2)(void *, int), (*cuDeviceGetAttribute)(int *, int, int);
static int (*cuCtxSetCurrent)(uint64_t), (*cuCtxGetLimit)(uint64_t *, int);

struct memory { unsigned version; uint64_t total, reserved, free, used; };
struct process { unsigned pid; uint64_t used; unsigned instances[2]; };
enum { MEMORY_VERSION = 2 << 24 | sizeof(struct memory) };
static int (*nvmlInit_v2)(void), (*nvmlDeviceGetHandleByUUID)(char *, void **);
static int (*nvmlDeviceGetMemoryInfo_v2)(void *, struct memory *);
static int (*nvmlDeviceGetComputeRunningProcesses_v3)(void *, unsigned *, struct process *);

#define WEAK __attribute__((weak)) /* null unless the program is Python */
WEAK int Py_IsInitialized(void), PyGILState_Ensure(void), PyFrame_GetLineNumber(void *);
WEAK void *PyThreadState_GetUnchecked(void), *_PyThreadState_UncheckedGet(void); /* the same, from and before 3.13 */
WEAK int PyGC_Disable(void), PyGC_Enable(void);
WEAK void PyGILState_Release(int), Py_DecRef(void *), *PyGILState_GetThisThreadState(void);
WEAK void *PyThreadState_GetFrame(void *), *PyFrame_GetBack(void *), *PyFrame_GetCode(void *);
WEAK void *PyObject_GetAttrString(void *, char *), *PyUnicode_EncodeFSDefault(void *);
WEAK void PyErr_Fetch(void **, void **, void **), PyErr_Restore(void *, void *, void *);
WEAK char *PyBytes_AsString(void *);

/* ---- The file. No failure to write may reach the program. */

enum { MOST_BYTES = 1 << 30 }; /* MOST_EVENTS is defined by tracing.py, which builds this */
static int file;
static atomic_int stopped;
static const char STATE[] = "state\t%-12s\n"; /* the first line, rewritten in place: that works on a full disk too */

static void stop(const char *reason) {
    char line[32];
    if (atomic_exchange(&stopped, 1)) return;
    (void)!pwrite(file, line, snprintf(line, sizeof line, STATE, reason), 0);
}

static void __attribute__((format(printf, 1, 2))) write_line(const char *format, ...) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static uint64_t lines, bytes;
    char *line;
    va_list values;
    va_start(values, format);
    int length = vasprintf(&line, format, values);
    va_end(values);
    if (length < 0) return;

    pthread_mutex_lock(&lock);
    struct rlimit limit; /* writing past it would kill the program with SIGXFSZ */
    getrlimit(RLIMIT_FSIZE, &limit);
    if (!bytes && (uint64_t)length > limit.rlim_cur) stopped = 1;
    if (lines++ == MOST_EVENTS || bytes > MOST_BYTES) stop("limit");
    if (bytes + length > limit.rlim_cur) stop("unwritable");
    if (!stopped && write(file, line, length) != length) stop("unwritable");
    bytes += length;
    pthread_mutex_unlock(&lock);
    free(line);
}

/* ---- Threads of our own. */

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Whether the thread ended in time. */
static int joined(pthread_t thread, int milliseconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t later = deadline.tv_nsec + milliseconds * 1000000L;
    deadline.tv_sec += later / 1000000000;
    deadline.tv_nsec = later % 1000000000;
    return !pthread_timedjoin_np(thread, NULL, &deadline);
}

static _Atomic pthread_t asking; /* the thread that is asking the driver, if there is one */
static pthread_mutex_t asking_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int is_asking;
enum { ASKING_MILLISECONDS = 10000 };

static void finish_asking(void) {
    if (!asking) return;
    pthread_mutex_lock(&asking_lock);
    if (asking && !joined(asking, ASKING_MILLISECONDS)) pthread_detach(asking);
    asking = 0;
    pthread_mutex_unlock(&asking_lock);
}

static void start_asking(void *(*question)(void *), uint64_t context) {
    pthread_t thread;
    pthread_mutex_lock(&asking_lock);
    if (!asking && !pthread_create(&thread, NULL, question, (void *)context)) asking = thread;
    pthread_mutex_unlock(&asking_lock);
}

/* ---- Stacks. */

enum { MOST_FRAMES = 128, RECENT_STACKS = 16, NEARBY_SLOTS = 8, GIL_MILLISECONDS = 250 };

static void print_attribute(FILE *text, void *code, char *name) {
    void *value = PyObject_GetAttrString(code, name), *bytes = value ? PyUnicode_EncodeFSDefault(value) : NULL;
    fputc('\t', text);
    for (char *letter = bytes ? PyBytes_AsString(bytes) : ""; *letter; letter++)
        fputc(*letter == '\t' || *letter == '\n' ? ' ' : *letter, text);
    Py_DecRef(bytes);
    Py_DecRef(value);
}

/* Needs the GIL. No Python code runs here, and the collector is off, so no finalizer of the program runs either. */
static char *python_frames(void *thread) {
    char *frames = NULL;
    size_t length;
    FILE *text = open_memstream(&frames, &length);
    if (!text) return NULL;
    void *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    int collects = PyGC_Disable();
    for (void *frame = PyThreadState_GetFrame(thread), *caller; frame; frame = caller) {
        void *code = PyFrame_GetCode(frame);
        print_attribute(text, code, "co_filename");
        fprintf(text, "\t%d", PyFrame_GetLineNumber(frame));
        print_attribute(text, code, "co_name");
        caller = PyFrame_GetBack(frame);
        Py_DecRef(code);
        Py_DecRef(frame);
    }
    if (collects) PyGC_Enable();
    PyErr_Restore(error[0], error[1], error[2]);
    fclose(text);
    return frames;
}

/* Whichever of the two threads sets `claimed` second frees this. */
struct errand { void *thread; char *frames; atomic_int claimed; };

static void *fetch_python_frames(void *argument) {
    struct errand *errand = argument;
    int gil = PyGILState_Ensure();
    if (atomic_exchange(&errand->claimed, 1)) free(errand);
    else errand->frames = python_frames(errand->thread);
    PyGILState_Release(gil);
    return NULL;
}

/* This thread may hold a lock that the GIL's holder waits for. So another takes the GIL, and may be given up on. */
static char *python_stack(void) {
    void *thread = PyGC_Disable && Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    if (!thread) return NULL;
    int has_gil = thread == (PyThreadState_GetUnchecked ?: _PyThreadState_UncheckedGet)();
    if (has_gil) return python_frames(thread);
    pthread_t helper;
    struct errand *errand = calloc(1, sizeof *errand);
    if (!errand) return NULL;
    errand->thread = thread;
    if (!pthread_create(&helper, NULL, fetch_python_frames, errand) && !joined(helper, GIL_MILLISECONDS)) {
        if (!atomic_exchange(&errand->claimed, 1)) {
            pthread_detach(helper);
            return NULL;
        }
        pthread_join(helper, NULL);
    }
    char *frames = errand->frames;
    free(errand);
    return frames;
}

/* `kept_at` is where each return address lies in the thread's stack. */
struct stack { void *top; int depth; uintptr_t returns[MOST_FRAMES], *kept_at[MOST_FRAMES]; };

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *frame, void *argument) {
    struct stack *stack = argument;
    uintptr_t *kept_at = (uintptr_t *)_Unwind_GetCFA(frame) - 1;
    if ((void *)kept_at < stack->top || !_Unwind_GetIP(frame)) return _URC_NO_REASON;
    stack->returns[stack->depth] = _Unwind_GetIP(frame);
    stack->kept_at[stack->depth++] = kept_at;
    return stack->depth < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Unwinding is most of the cost of tracing. A recent stack is this one if each return address is still in its place. */
static __attribute__((noinline)) struct stack *native_stack(void) {
    static __thread struct stack recent[RECENT_STACKS];
    static __thread unsigned unwound;
    void *top = __builtin_frame_address(0);
    for (struct stack *stack = recent; stack < recent + RECENT_STACKS; stack++) {
        if (stack->top != top) continue;
        int same = 0;
        while (same < stack->depth && *stack->kept_at[same] == stack->returns[same]) same++;
        if (same == stack->depth) return stack;
    }
    struct stack *stack = &recent[unwound++ % RECENT_STACKS];
    stack->top = top;
    stack->depth = 0;
    _Unwind_Backtrace(add_frame, stack);
    return stack;
}

static void write_native(uint64_t number, const struct stack *stack) {
    char *frames = NULL;
    size_t length;
    FILE *text = open_memstream(&frames, &length);
    if (!text) return;
    for (int i = 0; i < stack->depth; i++) {
        Dl_info info;
        struct link_map *module;
        char path[PATH_MAX];
        if (!dladdr1((void *)stack->returns[i], &info, (void **)&module, RTLD_DL_LINKMAP)) continue;
        if (!realpath(*module->l_name ? module->l_name : "/proc/self/exe", path) || strpbrk(path, "\t\n")) continue;
        fprintf(text, "\t%s\t%lu", path, stack->returns[i] - module->l_addr);
    }
    fclose(text);
    write_line("native\t%lu%s\n", number, frames);
    free(frames);
}

static uint64_t mixed(uint64_t hash, uint64_t value) { return (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15; }

/* A number for the caller's stack. Its frames are written when it is first seen. */
static uint64_t note_stack(void) {
    static _Atomic uint64_t seen[(1 << 16) + NEARBY_SLOTS];
    struct stack *native = native_stack();
    char *python = python_stack();
    uint64_t hash = 1;
    for (int i = 0; i < native->depth; i++) hash = mixed(hash, native->returns[i]);
    for (char *letter = python; letter && *letter; letter++) hash = mixed(hash, *letter);
    _Atomic uint64_t *slot = &seen[hash >> 48];
    for (int tries = 1; tries < NEARBY_SLOTS && *slot && *slot != hash; tries++) slot++;
    if (*slot != hash) {
        write_native(hash, native);
        if (python) write_line("python\t%lu%s\n", hash, python);
        *slot = hash;
    }
    free(python);
    return hash;
}

/* ---- Measuring the process's memory. */

enum { MOST_GPUS = 64, MOST_PROCESSES = 256 };
struct processes { unsigned count; struct process each[MOST_PROCESSES]; };
static struct gpu {
    void *nvml;
    struct processes *earlier; /* those that used it before this process could */
    unsigned pid;              /* this process's, as NVML knows it; 0 while it is not measured */
    uint64_t used, free;       /* at the last reading: by this process, and on the whole GPU */
} gpus[MOST_GPUS];
static _Atomic int64_t last_reading;
static pthread_mutex_t measuring = PTHREAD_MUTEX_INITIALIZER;

static int list_processes(struct gpu *gpu, struct processes *list) {
    list->count = MOST_PROCESSES;
    return !nvmlDeviceGetComputeRunningProcesses_v3(gpu->nvml, &list->count, list->each);
}

static struct memory memory_of(struct gpu *gpu) {
    struct memory memory = {MEMORY_VERSION};
    if (!gpu->nvml || nvmlDeviceGetMemoryInfo_v2(gpu->nvml, &memory)) memory.free = -1;
    return memory;
}

static int gpu_of(uint64_t context) {
    int ordinal;
    return !context || cuptiGetDeviceId(context, &ordinal) || ordinal >= MOST_GPUS ? 0 : ordinal;
}

static void *ask_for_gpus(void *unused) {
    is_asking = 1;
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    int has_nvml = nvml && FIND(nvml, nvmlInit_v2) && FIND(nvml, nvmlDeviceGetHandleByUUID) &&
                   FIND(nvml, nvmlDeviceGetMemoryInfo_v2) && FIND(nvml, nvmlDeviceGetComputeRunningProcesses_v3) &&
                   !nvmlInit_v2();
    cuInit(0); /* waits for the program's own call, which is loading this library */
    unsigned char bytes[16];
    for (int ordinal = 0; ordinal < MOST_GPUS && !cuDeviceGetUuid_v2(bytes, ordinal); ordinal++) {
        struct gpu *gpu = &gpus[ordinal];
        char uuid[48] = "GPU", *end = uuid + 3;
        for (int i = 0; i < 16; i++) {
            int starts_a_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
            end += sprintf(end, starts_a_group ? "-%02x" : "%02x", bytes[i]);
        }
        if (has_nvml && !nvmlDeviceGetHandleByUUID(uuid, &gpu->nvml)) {
            struct processes *earlier = malloc(sizeof *earlier);
            if (earlier && list_processes(gpu, earlier)) gpu->earlier = earlier;
        }
        write_line("gpu\t%d\t%s\n", ordinal, uuid);
    }
    return NULL;
}

/* A launch may grow the stacks or set the heap aside, and only the limits tell which. */
static void *ask_for_limits(void *context) {
    is_asking = 1;
    int ordinal = gpu_of((uint64_t)context), multiprocessors, threads;
    uint64_t stack, heap;
    if (cuCtxSetCurrent((uint64_t)context) || cuCtxGetLimit(&stack, STACK_LIMIT) || cuCtxGetLimit(&heap, HEAP_LIMIT) ||
        cuDeviceGetAttribute(&multiprocessors, MULTIPROCESSORS, ordinal) ||
        cuDeviceGetAttribute(&threads, THREADS_PER_MULTIPROCESSOR, ordinal))
        return NULL;
    write_line("limits\t%d\t%lu\t%d\t%lu\n", ordinal, stack, multiprocessors * threads, heap);
    return NULL;
}

/* In a container NVML may know this process by another pid. It is then the only one that is new with its context. */
static void find_own_pid(struct gpu *gpu) {
    struct processes now;
    if (gpu->pid || !gpu->earlier || !list_processes(gpu, &now)) return;
    unsigned newcomers = 0, newcomer = 0;
    for (struct process *process = now.each; process < now.each + now.count; process++) {
        int is_new = 1;
        for (unsigned i = 0; i < gpu->earlier->count; i++) is_new &= gpu->earlier->each[i].pid != process->pid;
        if (!is_new) continue;
        newcomers++;
        newcomer = process->pid;
        if (newcomer == (unsigned)getpid()) gpu->pid = newcomer;
    }
    if (newcomers == 1) gpu->pid = newcomer;
}

/* The change in the process's memory. The whole GPU's figure is five times as quick to read, so it is tried first. */
static int64_t read_change(struct gpu *gpu) {
    struct processes now;
    uint64_t free = memory_of(gpu).free, before = gpu->used;
    if (free == gpu->free || !list_processes(gpu, &now)) return 0;
    gpu->free = free;
    gpu->used = 0;
    for (struct process *process = now.each; process < now.each + now.count; process++)
        if (process->pid == gpu->pid && process->used != UINT64_MAX) gpu->used = process->used;
    return gpu->used - before;
}

/* Writes each GPU's change, and returns whether there was one. */
static int measure(const char *call, const char *kernel, uint64_t handle) {
    int changed = 0;
    last_reading = nanoseconds();
    for (int ordinal = 0; ordinal < MOST_GPUS; ordinal++) {
        if (!gpus[ordinal].pid) continue;
        pthread_mutex_lock(&measuring);
        int64_t change = read_change(&gpus[ordinal]);
        if (change < 0) write_line("measured\t%d\t%ld\t%s\t%lu\t0\t\n", ordinal, change, call, handle);
        pthread_mutex_unlock(&measuring); /* before the stack, which may wait for the GIL */
        if (change > 0)
            write_line("measured\t%d\t%ld\t%s\t%lu\t%lu\t%s\n", ordinal, change, call, handle, note_stack(), kernel);
        changed |= change != 0;
    }
    return changed;
}

/* ---- The driver's calls. */

enum kind {
    IGNORED, OTHER, LAUNCH, NEW_KERNEL, NEW_ARRAY, END_OF_ARRAY, NEW_POOL, POOL_AT,
    FREE, RELEASE, RETAIN, MAP, UNMAP,
    MALLOC, PITCHED, MANAGED, ASYNC, FROM_POOL, CREATE, /* the allocations come last */
};

/* The first pattern that matches a call's name gives the layout of its arguments. */
static const struct { char *pattern; enum kind kind; } KINDS[] = {
    {"cuMemAlloc_v2", MALLOC}, {"cuMemAllocPitch_v2", PITCHED}, {"cuMemAllocManaged", MANAGED},
    {"cuMemAllocAsync*", ASYNC}, {"cuMemAllocFromPoolAsync*", FROM_POOL}, {"cuMemCreate", CREATE},
    {"cuMemFree_v2", FREE}, {"cuMemFreeAsync*", FREE}, {"cuMemRelease", RELEASE},
    {"cuMemRetainAllocationHandle", RETAIN}, {"cuMemMap", MAP}, {"cuMemUnmap", UNMAP},
    {"cuMemPoolCreate", NEW_POOL}, {"cuMemGet*MemPool", POOL_AT},
    {"cu*Array*Create*", NEW_ARRAY}, {"cu*ArrayDestroy", END_OF_ARRAY},
    {"cuLaunch*Kernel*", LAUNCH}, {"cuLibraryGetKernel", NEW_KERNEL}, {"cuModuleGetFunction", NEW_KERNEL},
    /* Frequent calls that take no memory, but for a module that they load, which CUPTI reports by itself. */
    {"cuInit", IGNORED}, {"cuCtxGet*", IGNORED}, {"cuCtx*Current*", IGNORED}, {"cuDevice*Get*", IGNORED},
    {"cuStreamGet*", IGNORED}, {"cuStreamIsCapturing*", IGNORED}, {"cu*Query*", IGNORED}, {"cuPointerGet*", IGNORED},
    {"cuGet*", IGNORED}, {"cuTensorMap*", IGNORED}, {"cuThreadExchange*", IGNORED}, {"cuKernelGetName", IGNORED},
    {"cu*GetAttribute*", IGNORED}, {"cuOccupancy*", IGNORED}, {"cuEventRecord*", IGNORED},
    {"cuStreamWaitEvent*", IGNORED},
    {"*", OTHER},
};
static const char *ALLOCATORS[] = {
    [MALLOC] = "malloc", [PITCHED] = "malloc", [MANAGED] = "managed", [ASYNC] = "async", [FROM_POOL] = "async",
    [CREATE] = "virtual",
};
static enum kind kinds[4096]; /* by CUPTI's number for the call */

/* To take memory or give it back, the driver must go to the kernel. A call that is quicker than this did not. */
enum { QUICK_NANOSECONDS = 20000 };

static atomic_int allocating; /* how many threads are inside an allocation */
static __thread struct { int64_t start; const char *kernel; int made_a_graph_node, ended_a_context; } current;

/* A kernel takes memory only at its first launch, and CUPTI's callback slows every launch. So a long run of
 * launches that took nothing turns theirs off, until the program looks up a new kernel or its memory changes. */
enum { QUIET_LAUNCHES = 2000, GROWING_LAUNCH_NANOSECONDS = 500000 };
static void *subscriber;
static atomic_int quiet_launches, ignores_launches;

static void watch_launches(int on) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    quiet_launches = 0;
    if (ignores_launches != on || pthread_mutex_trylock(&lock)) return;
    for (unsigned id = 0; id < COUNT(kinds); id++)
        if (kinds[id] == LAUNCH) cuptiEnableCallback(on, subscriber, DRIVER_DOMAIN, id);
    ignores_launches = !on;
    pthread_mutex_unlock(&lock);
}

/* For every call but an allocation. While another thread allocates, a change is most likely its own. */
static void measure_call(const char *name, const char *kernel, uint64_t handle, uint64_t context) {
    if (allocating || !measure(name, kernel, handle)) return;
    watch_launches(1);
    if (context) start_asking(ask_for_limits, context);
}

static void write_pool(uint64_t handle, int type, struct location location) {
    write_line("pool\t%lu\t%d\t%d\t%d\n", handle, type, location.type, location.id);
}

/* Every allocating call starts with where to put the result, and most go on with the size. */
static void write_allocation(enum kind kind, const struct call *call) {
    const uint64_t *arguments = call->arguments;
    int failed = *call->status, ordinal = gpu_of(call->context);
    uint64_t size = arguments[1], stream = 0, pool = 0;
    if (kind == PITCHED) size = (failed ? arguments[2] : *(uint64_t *)arguments[1]) * arguments[3];
    if (kind == ASYNC) stream = arguments[2];
    if (kind == FROM_POOL) pool = arguments[2], stream = arguments[3];
    if (kind == CREATE) { /* as if from a pool with these properties */
        struct properties *properties = (struct properties *)arguments[2];
        write_pool(pool = pthread_self(), properties->type, properties->location);
    }
    const char *allocator = ALLOCATORS[kind];
    uint64_t stack = note_stack();
    if (failed)
        write_line("failed\t%s\t%d\t%lu\t%lu\t%lu\t%lu\t%ld\n", allocator, ordinal, pool, size, stream, stack,
                   memory_of(&gpus[ordinal]).free);
    else
        write_line("alloc\t%s\t%d\t%lu\t%lu\t%lu\t%lu\t%lu\t%lu\n", allocator, ordinal, pool, size, stream, stack,
                   *(uint64_t *)arguments[0], call->context);
}

static void before_call(enum kind kind, const struct call *call) {
    const uint64_t *arguments = call->arguments;
    finish_asking(); /* this call may end the context that it asks about */
    if (ignores_launches && nanoseconds() - last_reading > GROWING_LAUNCH_NANOSECONDS) {
        measure_call("cuLaunchKernel", "", 0, call->context); /* so that this call is not billed for one of those */
        finish_asking();
    }
    if (kind == NEW_KERNEL) watch_launches(1);
    /* Written before the call, because after it another thread may be given the same address. */
    if (kind == FREE) write_line("free\t%lu\n", arguments[0]);
    if (kind == RELEASE) write_line("release\t%lu\n", arguments[0]);
    if (kind == UNMAP) write_line("unmap\t%lu\t%lu\n", arguments[0], arguments[1]);
    if (kind >= MALLOC) allocating++;
    current.kernel = kind == LAUNCH ? call->kernel : NULL;
    current.made_a_graph_node = current.ended_a_context = 0;
    current.start = nanoseconds();
}

static void after_call(enum kind kind, const struct call *call) {
    int64_t took = nanoseconds() - current.start;
    const uint64_t *arguments = call->arguments;
    const char *kernel = current.kernel ?: "";
    int status = *call->status;
    uint64_t handle = kind == END_OF_ARRAY ? arguments[0] : 0;
    if (!status) {
        if (kind == NEW_ARRAY) handle = *(uint64_t *)arguments[0];
        if (kind == MAP) write_line("map\t%lu\t%lu\n", arguments[0], arguments[3]);
        if (kind == RETAIN) write_line("retain\t%lu\n", *(uint64_t *)arguments[0]);
        if (kind == POOL_AT) write_pool(*(uint64_t *)arguments[0], arguments[2], *(struct location *)arguments[1]);
        if (kind == NEW_POOL) {
            struct properties *properties = (struct properties *)arguments[1];
            write_pool(*(uint64_t *)arguments[0], properties->type, properties->location);
        }
    }
    if (kind >= MALLOC) {
        /* A captured allocation takes nothing until its graph is launched. */
        if (status ? status == OUT_OF_MEMORY : !current.made_a_graph_node) write_allocation(kind, call);
        if (took > QUICK_NANOSECONDS) measure(call->name, "", 0);
        allocating--;
        return;
    }
    if (status == OUT_OF_MEMORY)
        write_line("failed_call\t%d\t%s\t%lu\t%s\n", gpu_of(call->context), call->name, note_stack(), kernel);
    int may_change_limits = (kind == LAUNCH || kind == OTHER) && !current.ended_a_context;
    if (took > QUICK_NANOSECONDS) measure_call(call->name, kernel, handle, may_change_limits ? call->context : 0);
    if (kind == LAUNCH && ++quiet_launches > QUIET_LAUNCHES) watch_launches(0);
    current.kernel = NULL;
}

static void on_resource(uint32_t id, uint64_t context) {
    if (id == GRAPHNODE_CREATED) current.made_a_graph_node = 1;
    if (id == MODULE_LOADED && !allocating) measure("module", current.kernel ?: "", 0);
    if (id == CONTEXT_DESTROY_STARTING) {
        current.ended_a_context = 1;
        write_line("context_ends\t%lu\n", context);
    }
    if (id == CONTEXT_CREATED) {
        pthread_mutex_lock(&measuring);
        find_own_pid(&gpus[gpu_of(context)]);
        pthread_mutex_unlock(&measuring);
        measure("context", "", 0);
    }
}

static void on_callback(void *unused, int domain, uint32_t id, const struct call *call) {
    if (stopped || is_asking) return;
    int programs_errno = errno;
    if (domain == RESOURCE_DOMAIN) on_resource(id, *(uint64_t *)call);
    else if (call->site == API_ENTER) before_call(kinds[id], call);
    else after_call(kinds[id], call);
    errno = programs_errno;
}

/* ---- Starting and stopping. */

static int has_left;

/* CUPTI serves one tool at a time. sitecustomize.py calls this before the program's own profiler starts. */
void gpumemlab_leave_cupti(void) {
    has_left = 1;
    if (!subscriber) return;
    finish_asking();
    stop("profiler");
    cuptiUnsubscribe(subscriber);
    subscriber = NULL;
}

/* A forked child cannot use CUDA, and must not write in its parent's file. */
static void after_fork(void) { stopped = 1; asking = 0; subscriber = NULL; }

static int subscribe(void) {
    int status = cuptiSubscribe(&subscriber, on_callback, NULL);
    if (status) subscriber = NULL;
    const int resources[] = {CONTEXT_CREATED, CONTEXT_DESTROY_STARTING, MODULE_LOADED, GRAPHNODE_CREATED};
    for (unsigned i = 0; i < COUNT(resources) && !status; i++)
        status = cuptiEnableCallback(1, subscriber, RESOURCE_DOMAIN, resources[i]);
    for (unsigned id = 1; id < COUNT(kinds) && !status; id++) {
        const char *name;
        if (cuptiGetCallbackName(DRIVER_DOMAIN, id, &name) || !name) continue;
        int row = 0;
        while (fnmatch(KINDS[row].pattern, name, 0)) row++;
        kinds[id] = KINDS[row].kind;
        if (kinds[id] != IGNORED) cuptiEnableCallback(1, subscriber, DRIVER_DOMAIN, id);
    }
    return status;
}

int InitializeInjection(void) {
    const char *folder = getenv("GPUMEMLAB_EVENTS"), *cupti_path = getenv("GPUMEMLAB_CUPTI");
    if (!folder || !cupti_path) return 1;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d-%ld.events", folder, getpid(), nanoseconds());
    file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0) {
        fprintf(stderr, "gpumemlab: process %d is not traced, as it cannot write in %s: %m\n", getpid(), folder);
        return 1;
    }
    fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK}); /* tells that the process still runs */
    pthread_atfork(NULL, NULL, after_fork);
    write_line(STATE, "recording");
    write_line("program\t%.*s\n", (int)strcspn(program_invocation_short_name, "\t\n"), program_invocation_short_name);

    /* A program that has loaded its own CUPTI must not get a second. */
    void *cupti = dlopen(basename(cupti_path), RTLD_LAZY | RTLD_NOLOAD) ?: dlopen(cupti_path, RTLD_LAZY);
    void *driver = cupti ? dlopen("libcuda.so.1", RTLD_LAZY) : NULL;
    int found = driver && FIND(cupti, cuptiSubscribe) && FIND(cupti, cuptiUnsubscribe) &&
                FIND(cupti, cuptiEnableCallback) && FIND(cupti, cuptiGetCallbackName) && FIND(cupti, cuptiGetDeviceId) &&
                FIND(driver, cuInit) && FIND(driver, cuDeviceGetUuid_v2) && FIND(driver, cuDeviceGetAttribute) &&
                FIND(driver, cuCtxSetCurrent) && FIND(driver, cuCtxGetLimit);
    if (!found) {
        stop("unloadable");
        return 1;
    }
    int status = has_left ? CUPTI_IS_TAKEN : subscribe();
    if (status) {
        stop(status == CUPTI_IS_TAKEN ? "taken" : "no_start");
        return 1;
    }
    start_asking(ask_for_gpus, 0);
    atexit(finish_asking);
    return 1;
}
