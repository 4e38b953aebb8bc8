/* The CUDA driver loads this library into a traced program. It only writes events, for events.py to read.
 *
 * Each process makes two files in $GPUMEMLAB_EVENTS. NAME.events is an array of `struct event`, written through a
 * shared mapping so that it outlives a crash or a kill. NAME.notes has a line of text for what is said only once.
 * MOST_EVENTS is defined by injection.py, which builds this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

/* The little of CUPTI's and the driver's ABI that is needed, so that building takes no CUDA header. */
enum { DRIVER_DOMAIN = 1, RESOURCE_DOMAIN = 3, CONTEXT_DESTROY_STARTING = 2, API_ENTER = 0 };
enum { OUT_OF_MEMORY = 2, LOCATION_DEVICE = 1, POINTER_DEVICE_ORDINAL = 9 };
struct call { int site; char *name; uint64_t *arguments; int *status; char *symbol; uint64_t context; };
struct properties { int type, handle_types, location, gpu; };
static int (*cuCtxGetDevice)(int *), (*cuDeviceGetUuid)(void *, int);
static int (*cuMemGetInfo)(uint64_t *, uint64_t *), (*cuPointerGetAttribute)(void *, int, uint64_t);

/* These are null unless the program is Python. */
#define WEAK __attribute__((weak))
WEAK int Py_IsInitialized(void), PyGILState_Check(void), PyGILState_Ensure(void);
WEAK void PyGILState_Release(int), Py_DecRef(void *), *PyGILState_GetThisThreadState(void), *PyDict_New(void);
WEAK void *PyRun_StringFlags(char *, int, void *, void *, void *), *PyDict_GetItemString(void *, char *);
WEAK void *PyObject_CallFunction(void *, char *, ...);
WEAK char *PyBytes_AsString(void *);
enum { PY_FILE_INPUT = 257 };

enum op { NONE, MALLOC, MANAGED, ASYNC, CREATE, FREE, RELEASE, RETAIN, MAP, UNMAP, CONTEXT_ENDS, UNSIZED };
#define UNKNOWN UINT64_MAX
/* `detail` is the free memory at a refusal, and the handle in a mapping. */
struct event { uint64_t address, size, stream, context, stack, detail; int32_t gpu, status; uint64_t op; };

/* What each driver call does, by CUPTI's number for it. */
enum { PITCHED = 244, FROM_POOL = 611, FROM_POOL_PER_THREAD = 612, CALLS = 639 };
static const enum op OPS[CALLS] = {
    [243] = MALLOC, [PITCHED] = MALLOC, [371] = MANAGED,                             /* cuMemAlloc, Pitch, Managed */
    [598] = ASYNC, [599] = ASYNC, [FROM_POOL] = ASYNC, [FROM_POOL_PER_THREAD] = ASYNC,         /* cuMemAllocAsync */
    [245] = FREE, [600] = FREE, [601] = FREE,                                        /* cuMemFree, cuMemFreeAsync */
    [549] = CREATE, [550] = RELEASE, [551] = MAP, [552] = UNMAP, [565] = RETAIN,                /* virtual memory */
    [272] = UNSIZED, [274] = UNSIZED, [347] = UNSIZED, [638] = UNSIZED,  /* CUDA arrays, cuGraphAddMemAllocNode */
};

enum { CHUNK_EVENTS = 4096, CHUNK_BYTES = CHUNK_EVENTS * sizeof(struct event) };
enum { MOST_FRAMES = 128, RECENT_STACKS = 16, MOST_GPUS = 256 };
static int events_file, notes_file;
static _Atomic int stopped;

static void stop(void) { stopped = 1; }

static void append(struct event event, enum op op) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct event *chunk;
    static size_t count;
    pthread_mutex_lock(&lock);
    if (!stopped && count == MOST_EVENTS) {
        stop();
        dprintf(notes_file, "limit %zu\n", count);
    }
    if (!stopped && count % CHUNK_EVENTS == 0) {
        off_t start = count * sizeof event;
        if (chunk) munmap(chunk, CHUNK_BYTES);
        chunk = mmap(NULL, CHUNK_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, events_file, start);
        /* Unreserved, a full disk would kill the program with SIGBUS. */
        if (chunk == MAP_FAILED || posix_fallocate(events_file, start, CHUNK_BYTES)) stop();
        if (stopped) dprintf(notes_file, "unwritable\n");
    }
    if (!stopped) {
        struct event *slot = &chunk[count++ % CHUNK_EVENTS];
        *slot = event;
        __atomic_store_n(&slot->op, op, __ATOMIC_RELEASE); /* last, so that a kill leaves no half event */
    }
    pthread_mutex_unlock(&lock);
}

static void *ask_python(void *thread) {
    static void *globals;
    int gil = PyGILState_Ensure();
    if (!globals) {
        globals = PyDict_New();
        Py_DecRef(PyRun_StringFlags(getenv("GPUMEMLAB_PYTHON") ?: "", PY_FILE_INPUT, globals, globals, NULL));
    }
    void *stack_of = PyDict_GetItemString(globals, "stack_of");
    void *answer = stack_of ? PyObject_CallFunction(stack_of, "k", thread) : NULL;
    char *stack = answer ? strdup(PyBytes_AsString(answer)) : NULL;
    Py_DecRef(answer);
    PyGILState_Release(gil);
    return stack;
}

/* This thread may hold a lock that the GIL's holder waits for. So another takes the GIL, and has a second to do it. */
static char *python_stack(void) {
    if (!Py_IsInitialized || !Py_IsInitialized() || !PyGILState_GetThisThreadState() || PyGILState_Check()) return NULL;
    pthread_t helper;
    void *stack = NULL;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 1;
    if (pthread_create(&helper, NULL, ask_python, (void *)pthread_self())) return NULL;
    if (pthread_timedjoin_np(helper, &stack, &deadline)) pthread_detach(helper);
    return stack;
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

static uint64_t mixed(uint64_t hash, uint64_t value) { return (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15; }

/* A number for the caller's stack. Its frames are written when it is first seen. */
static uint64_t note_stack(void) {
    static _Atomic uint64_t seen[1 << 16];
    struct stack *native = native_stack();
    char *python = python_stack();
    uint64_t hash = 1;
    for (int i = 0; i < native->depth; i++) hash = mixed(hash, native->returns[i]);
    for (char *letter = python; letter && *letter; letter++) hash = mixed(hash, *letter);
    if (seen[hash >> 48] != hash) {
        if (python) dprintf(notes_file, "python %lu %s\n", hash, python);
        for (int i = 0; i < native->depth; i++) {
            Dl_info info;
            struct link_map *module;
            char path[PATH_MAX];
            if (!dladdr1((void *)native->returns[i], &info, (void **)&module, RTLD_DL_LINKMAP)) continue;
            if (!realpath(*module->l_name ? module->l_name : "/proc/self/exe", path)) continue;
            dprintf(notes_file, "frame %lu %d %lu %s\n", hash, i, native->returns[i] - module->l_addr, path);
        }
        seen[hash >> 48] = hash;
    }
    free(python);
    return hash;
}

static void note_gpu(int gpu) {
    static _Atomic char seen[MOST_GPUS];
    uint64_t uuid[2];
    if (gpu < 0 || gpu >= MOST_GPUS || seen[gpu] || cuDeviceGetUuid(uuid, gpu)) return;
    dprintf(notes_file, "gpu %d %016lx%016lx\n", gpu, be64toh(uuid[0]), be64toh(uuid[1]));
    seen[gpu] = 1;
}

/* Every allocating call starts with where to put the result, and most go on with the size. */
static void on_request(uint32_t id, const uint64_t *arguments, struct event event) {
    enum op op = OPS[id];
    uint64_t total;
    event.size = arguments[1];
    if (!event.status) event.address = *(uint64_t *)arguments[0];
    if (id == PITCHED) event.size = (event.status ? arguments[2] : *(uint64_t *)arguments[1]) * arguments[3];
    if (op == ASYNC) event.stream = id == FROM_POOL || id == FROM_POOL_PER_THREAD ? arguments[3] : arguments[2];
    cuCtxGetDevice(&event.gpu);
    if (event.status && cuMemGetInfo(&event.detail, &total)) event.detail = UNKNOWN;
    if (op == ASYNC && !event.status) cuPointerGetAttribute(&event.gpu, POINTER_DEVICE_ORDINAL, event.address);
    if (op == CREATE) {
        struct properties *properties = (struct properties *)arguments[2];
        if (properties->location != LOCATION_DEVICE) return;
        event.gpu = properties->gpu;
    }
    note_gpu(event.gpu);
    event.stack = note_stack();
    append(event, op);
}

static void on_call(void *unused, int domain, uint32_t id, const struct call *call) {
    if (stopped) return;
    if (domain == RESOURCE_DOMAIN) {
        append((struct event){.context = *(uint64_t *)call}, CONTEXT_ENDS);
        return;
    }
    enum op op = OPS[id];
    const uint64_t *arguments = call->arguments;
    if (call->site == API_ENTER) {
        /* Written before the call, because after it another thread may be given the same address. */
        if (op == FREE || op == RELEASE) append((struct event){.address = arguments[0]}, op);
        if (op == UNMAP) append((struct event){.address = arguments[0], .size = arguments[1]}, op);
    } else if (op == MALLOC || op == MANAGED || op == ASYNC || op == CREATE) {
        if (*call->status && *call->status != OUT_OF_MEMORY) return;
        on_request(id, arguments, (struct event){.context = call->context, .status = *call->status});
    } else if (!*call->status) {
        if (op == MAP) append((struct event){.address = arguments[0], .detail = arguments[3]}, op);
        if (op == RETAIN) append((struct event){.address = *(uint64_t *)arguments[0]}, op);
        if (op == UNSIZED) append((struct event){.stack = note_stack()}, op);
    }
}

static int create(const char *folder, struct timespec now, const char *suffix, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%ld%09ld-%d.%s", folder, now.tv_sec, now.tv_nsec, getpid(), suffix);
    return open(path, flags | O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

int InitializeInjection(void) {
    const char *folder = getenv("GPUMEMLAB_EVENTS"), *cupti_path = getenv("GPUMEMLAB_CUPTI");
    if (!folder || !cupti_path) return 1;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    events_file = create(folder, now, "events", 0);
    notes_file = create(folder, now, "notes", O_APPEND);
    if (events_file < 0 || notes_file < 0) {
        fprintf(stderr, "gpumemlab: process %d is not traced, as it cannot write in %s: %m\n", getpid(), folder);
        return 1;
    }
    fcntl(events_file, F_SETLK, &(struct flock){.l_type = F_WRLCK}); /* tells that the process still runs */
    dprintf(notes_file, "program %s\n", program_invocation_short_name);
    pthread_atfork(NULL, NULL, stop); /* a forked child cannot use CUDA, and must not write in these files */

    /* A program that has loaded its own CUPTI must not get a second. */
    void *cupti = dlopen(basename(cupti_path), RTLD_LAZY | RTLD_NOLOAD) ?: dlopen(cupti_path, RTLD_LAZY);
    void *driver = cupti ? dlopen("libcuda.so.1", RTLD_LAZY) : NULL;
    if (!driver) {
        dprintf(notes_file, "unloadable %s\n", dlerror());
        return 1;
    }
    cuCtxGetDevice = dlsym(driver, "cuCtxGetDevice");
    cuDeviceGetUuid = dlsym(driver, "cuDeviceGetUuid_v2");
    cuMemGetInfo = dlsym(driver, "cuMemGetInfo_v2");
    cuPointerGetAttribute = dlsym(driver, "cuPointerGetAttribute");
    int (*subscribe)(void **, void *, void *) = dlsym(cupti, "cuptiSubscribe");
    int (*enable)(uint32_t, void *, int, uint32_t) = dlsym(cupti, "cuptiEnableCallback");
    void *subscriber;
    int status = subscribe(&subscriber, on_call, NULL);
    if (!status) status = enable(1, subscriber, RESOURCE_DOMAIN, CONTEXT_DESTROY_STARTING);
    for (int id = 0; id < CALLS && !status; id++)
        if (OPS[id]) status = enable(1, subscriber, DRIVER_DOMAIN, id);
    dprintf(notes_file, "cupti %d\n", status);
    return 1;
}
