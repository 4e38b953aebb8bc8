"""How each library words a failed allocation. `wording.py` has the notation.

A new form is an entry here, its advice in `advice.py`, and a sample in tests/data/errors/samples.toml.
The figures that a wording can name:

    request    the size that failed                   total      the GPU's memory
    allocated  in use in the pool                     free       free on the GPU
    cached     reserved but unallocated               used       not free on the GPU
    reserved   allocated and cached together          own        used by this process
    graphs     idle in private pools, in `allocated`  process    used by a process, perhaps this one
    limit      the most that the pool may reserve     available  what was left of a budget
    program    all that a compiled program needs
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Form:
    library: str  # a key of LIBRARIES
    openings: list[str]  # any one of them starts the message
    details: Sequence[str] = ()  # each may follow
    cause: str = ""  # where the wording alone proves it
    why: str = ""
    fix: str = ""  # in place of the library's advice
    warning: bool = False  # the program carries on
    out_of_memory: bool = True  # false for an error that only reads like one
    ends_line: bool = False  # with more on its line, the opening means something else
    implied: dict[str, int] = field(default_factory=dict)  # figures that go without saying


def host(library: str, *openings: str, **options: Any) -> Form:
    why = "The allocation that failed was of host memory (RAM), not the GPU's."
    return Form(library, list(openings), cause="host-memory", why=why, **options)


# Words of failure that report none.
HARMLESS = Form(
    "",
    [
        "except <torch.|torch.cuda.|cupy.cuda.memory.|><OutOf|>MemoryError",
        "out of memory in str(",
        "CUDA OOMs",  # a row of torch.cuda.memory_summary()
        "if you <are running|run> out of memory",
        "if out-of-memory error occurs",  # vLLM, at every start
        "cannot allocate memory in static TLS block",
    ],
)

OTHER_STATUS = (
    "<cudaErrorNotSupported|cudaErrorIllegalAddress|cudaErrorLaunchFailure|cudaErrorInvalidValue|cudaErrorNoDevice"
    "|cudaErrorInsufficientDriver|cudaErrorInitializationError|cudaErrorDevicesUnavailable|cudaErrorUnknown"
    "|cudaErrorAssert|cudaErrorMisalignedAddress|cudaErrorECCUncorrectable|cudaErrorStreamCapture"
    "|CUDA_ERROR_NOT_|CUDA_ERROR_ILLEGAL_|CUDA_ERROR_LAUNCH_|CUDA_ERROR_INVALID_|CUDA_ERROR_NO_DEVICE|CUDA_ERROR_UNKNOWN"
    "|illegal memory access|unspecified launch failure|operation not supported|device-side assert|misaligned address"
    "|driver version is insufficient|no CUDA-capable device|CUDA-capable device(s) is/are busy>"
)

# CUDA's own words, which any library may pass on.
STATUS = Form(
    "",
    [
        "<CUDA|HIP|CUDA driver|CUDA runtime> error<:| (2) :> out of memory",
        "Triton Error [<CUDA|HIP>]: * out of memory",
        "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "<hip|cuda|>ErrorOutOf<|Device>Memory",
        "ALLOC_FAILED",
        "ALLOCATION_FAILED",
        "<thrust::|rmm::|cudf/|cupy/|gpu_hist>…std::bad_alloc",
    ],
)
BARE_HOST = host("", "std::bad_alloc", "bad allocation", "MemoryError", ends_line=True)

# Any library's words. The request is looked for on the line.
VAGUE = Form(
    "",
    [
        "out of memory",
        "out of <GPU|device|CUDA|video> memory",
        "out-of-memory",
        "<CUDA|GPU> OOM",
        "OUT_OF_<DEVICE_|>MEMORY",
        "bad_alloc",
        "MemoryError",
        "not enough <GPU |device |CUDA |free |>memory",
        "insufficient <GPU |device |CUDA |>memory",
        "<not enough|insufficient|out of> VRAM",
        "memory allocation <error|failed|failure>",
        "failed to <cuda|hip>Malloc",
        "<cuda|hip>Malloc<|Async|Managed><|(*)> failed",
    ],
)
# Ports and nodes are allocated too: these count only beside a size, or a word for memory.
UNSURE = Form(
    "",
    [
        "<fail|failed|fails|unable|tried> to <|m>alloc",
        "<cannot|could not|couldn't|can't> <allocate|malloc>",
        "<error|failed|OOM> <when|while|> allocating",
        "could not be allocated",
        "allocation <of *|> fail",
        "<alloc|allocator> fail",
        "allocating * failed",
    ],
)

GENERAL = STATUS, VAGUE, UNSURE

# Where two match the same words, the first counts.
FORMS = [
    HARMLESS,
    # Errors that only read like out of memory.
    Form(
        "",
        [
            "out of resource: shared memory, Required: {request}, Hardware limit: {limit}",
            "OutOfMemoryError: out of resource",
            "out of resource: shared memory",
        ],
        cause="unknown",
        why="A Triton kernel needs more shared memory, the small store on each multiprocessor, than this GPU has. "
        "That is not device memory.",
        fix="Lower the kernel's block sizes or num_stages. If the kernel is a library's, update that library or choose "
        "another backend. A smaller batch will not help.",
        out_of_memory=False,
    ),
    Form(
        "",
        [
            f"CUDA error (failed to allocate {{request}}) at: … {OTHER_STATUS}",
            f"allocation returned the error code {OTHER_STATUS}",
            f"to allocate {{request}} * {OTHER_STATUS}",
            f"cudaMalloc * {OTHER_STATUS}",
            f"cuMemAlloc * {OTHER_STATUS}",
        ],
        cause="unknown",
        why="The allocation failed with a CUDA status that is not out of memory.",
        fix="Look up that status. After an illegal address or a launch failure every CUDA call fails: find the faulty "
        "kernel with compute-sanitizer. Otherwise check the driver, and that the GPU supports this kind of memory.",
        out_of_memory=False,
    ),
    # Host memory.
    host(
        "torch",
        "DefaultCPUAllocator: <can't allocate|not enough> memory: you tried to allocate {request}",
        "DefaultCPUAllocator: <can't allocate|not enough> memory",
    ),
    host(
        "xla",
        "Allocator (<gpu_host_bfc|cuda_host_bfc|xla_gpu_host_bfc|mklcpu|cpu>) ran out of memory trying to allocate "
        "{request}",
        "OOM when allocating tensor with shape[*] and type * on *device:CPU:",
        "failed to alloc {request} on host",
        "could not allocate pinned host memory of size<:|> {request}",
    ),
    host(
        "ggml",
        "cpu_buffer_type_alloc_buffer: failed to allocate buffer of size {request}",
        "failed to allocate <CPU|CPU_*|CUDA_Host|ROCm_Host> buffer of size {request}",
        "unable to allocate <CPU|CPU_*|CUDA_Host|ROCm_Host> buffer",
        "insufficient memory (attempted to allocate {request}",
    ),
    host("ggml", "failed to allocate {request} of pinned memory", warning=True),
    host(
        "ollama",
        "requires more system memory ({request}) than is available ({available})",
        "too large for system requested={request} available={available}",
    ),
    host("nccl", "Failed to CUDA host alloc {request}", "NCCL WARN Failed to malloc {request}"),
    host(
        "nccl",
        "creating shared memory segment /dev/shm/* (size {request})",
        "failed to extend /dev/shm/* to {request}",
        fix="Enlarge /dev/shm (in Docker, --shm-size), or set NCCL_SHM_DISABLE=1.",
    ),
    host("paddle", "Fail to alloc memory of {request} size"),
    host("xgboost", "bad_malloc: Failed to allocate {request}"),
    host("cupy", "runtime.hostAlloc … cudaErrorMemoryAllocation"),
    host(
        "",
        "Unable to allocate {request} for an array",
        "memory allocation of {request} failed note: run with RUST_BACKTRACE",
        "<cudaMallocHost|cudaHostAlloc><|(*)> <failed|returned> * out of memory",
        "<cuMemHostAlloc|cuMemAllocHost> <failed|results in> * OUT_OF_MEMORY",
        "out of memory ; GPU=… expr=<cudaMallocHost|cudaHostAlloc>",  # ONNX Runtime
        "HOST_ALLOCATION_FAILED",
        "unable to mmap {request} from file … Cannot allocate memory",
        "OSError: [Errno 12]",
        "Cannot allocate memory (<os error |>12)",
        "The paging file is too small",
        "Out of memory: Kill<ed|> process",
        "<oom-kill|oom_kill> event",
        "oom-kill:constraint",
        "invoked oom-killer",
        "Reason: OOMKilled",
        "OOMKilled: true",
        "due to the node running low on memory",  # Ray
        "OutOfMemoryError: Java heap space",
        "fatal error: runtime: out of memory",  # Go
    ),
    # PyTorch.
    Form("torch", ["Tried to allocate more than {request}"]),
    Form(
        "torch-mps",
        ["MPS backend out of memory"],
        ["MPS allocated: {allocated}", "max allowed: {limit}", "Tried to allocate {request}"],
        cause="cap",
        why="PyTorch has reached the share of this Mac's RAM that it lets the GPU have.",
    ),
    Form(
        "torch",
        ["preemptively rejected because it would exceed"],
        ["Requested size: {request}"],
        cause="cap",
        why="PyTorch rejected the request at its per_process_memory_fraction.",
    ),
    Form(
        "torch",
        ["NVML_SUCCESS == * INTERNAL ASSERT FAILED at … CUDACachingAllocator"],
        cause="unknown",
        why="PyTorch asks NVML for the figures of an out-of-memory error, and here that failed too. "
        "On a MIG slice or a Jetson this assertion usually means out of memory.",
    ),
    Form(
        "torch",
        ["Tried to allocate {request} (<GPU|NPU>"],
        [
            "; {total} total capacity",
            "; {allocated} already allocated",
            "; {free} free",
            "; {limit} allowed",
            "; {reserved} reserved in total",
            "; {cached} cached",
        ],
    ),
    Form(
        "torch",
        [
            "Tried to allocate {request}. GPU",
            "<CUDA out of memory.|HIP out of memory.|OutOfMemoryError:> Tried to allocate {request}",
        ],
        [
            "total <capacity|capacty> of {total}",
            "of which {free} is free",
            "this process has {own} memory in use",
            "Process # has {process} memory in use",
            "<.|;> {limit} allowed",
            "allocated memory {allocated} is allocated",
            "with {graphs} allocated in private pools",
            "and {cached} is reserved by PyTorch",
        ],
    ),
    Form(
        "torch",
        ["failed with OOM on device # while trying to <allocate|map> {request} (free: {free}, total: {total})"],
        warning=True,
    ),
    Form(
        "torch-async",
        [
            "Allocation on device # would exceed allowed memory",
            "<OutOfMemoryError:|Exception Message:> Allocation on device",
        ],
        [
            "Currently allocated : {allocated}",
            "Requested : {request}",
            "Device limit : {total}",
            "Free (according to CUDA): {free}",
            "memory fraction) : {limit}",
        ],
    ),
    Form("torch-async", ["Allocation on device"], ends_line=True),
    # Inference servers and runtimes.
    Form(
        "sglang",
        ["Not enough memory. Please try to increase --mem-fraction-static"],
        cause="cap",
        why="Within SGLang's share of the GPU, the weights leave nothing for a KV cache.",
    ),
    Form(
        "vllm-start",
        ["Free memory on device * ({free_gib}/{total}) on startup is less than … (#, {request})"],
        implied={"allocated": 0, "reserved": 0},
    ),
    Form(
        "vllm",
        [
            "{request} KV cache is needed, which is larger than the available KV cache memory ({available})",
            "larger than the maximum number of tokens that can be stored in KV cache",
            "No available memory for the cache blocks",
            "not enough GPU memory available to serve even a single token",
        ],
        cause="shortage",
        why="The weights and activations leave too little for the KV cache of one request of max_model_len.",
        fix="Lower max_model_len, or raise gpu_memory_utilization. If that is not enough, use a quantized model, or "
        "more GPUs with tensor_parallel_size.",
    ),
    Form(
        "ggml",
        [
            "allocating {request} on device #: cudaMalloc failed: out of memory",
            "failed to allocate <CUDA|ROCm|Vulkan># buffer of size {request}",
            "Device memory allocation of size {request} failed",
            "unable to allocate <CUDA#|ROCm#|Vulkan#|backend> buffer",
        ],
    ),
    Form("ollama", ["memory layout cannot be allocated", "requires more system memory than is currently available"]),
    Form(
        "onnxruntime",
        ["Available memory of {available} is smaller than requested bytes of {request}"],
        cause="cap",
        why="ONNX Runtime's arena has reached its memory limit.",
    ),
    Form("onnxruntime", ["Failed to allocate memory for requested buffer of size {request}"]),
    Form(
        "tensorrt",
        [
            "Requested amount of <GPU |>memory ({request}) could not be allocated",
            "OutOfMemory (Requested size was {request}",
            "Error Code 2: OutOfMemory",
            "Cuda Runtime (out of memory)",
        ],
    ),
    Form(
        "tensorrt",
        ["Tactic Device request: {request} Available: {available}"],
        ["due to <insufficient memory|oom error> on requested size of #"],  # the same request, in MiB
        cause="shortage",
        why="A tactic needs more device memory than is available.",
        warning=True,
    ),
    Form("tensorrt", ["due to <insufficient memory|oom error> on requested size of {request}"], warning=True),
    # Other libraries.
    Form(
        "cupy",
        [
            "Out of memory allocating {request} (allocated so far: {reserved}",
            "out of memory to allocate {request} (total",
        ],
        ["limit set to: {limit}"],
    ),
    Form(
        "xgboost",
        ["Memory allocation error on worker"],
        ["Free memory: {free}", "Requested memory: {request}"],
    ),
    Form(
        "rmm",
        ["Exceeded memory limit (failed to allocate {request}", "Exceeded memory limit"],
        cause="cap",
        why="RMM's limiting adaptor has reached its limit.",
    ),
    Form(
        "rmm",
        [
            "Not enough room to grow, current/max/try size = {reserved}, {limit}, {request}",
            # The pool names its limit even when it was the driver that had no memory.
            "Maximum pool size exceeded (failed to allocate {request}): … cudaErrorMemoryAllocation",
            "CUDA error (failed to allocate {request}",
        ],
    ),
    Form(
        "rmm",
        [
            "Maximum <pool|allocation> size exceeded (failed to allocate {request}",
            "[Upstream {request}][FAILURE maximum pool size exceeded",
            "Maximum <pool|allocation> size exceeded",
        ],
        ["current/max/try size = {reserved}, {limit},"],
        cause="cap",
        why="RMM's pool could not grow.",
    ),
    Form("rmm", ["bad_alloc: <out_of_memory|CUDA error at|RMM failure>"]),
    Form(
        "xla", ["ran out of memory trying to allocate {request} * The caller indicates that this is not"], warning=True
    ),
    Form(
        "xla",
        ["RESOURCE_EXHAUSTED: Out of memory allocating {request}"],
        fix="JAX's CPU backend words it this way: see whether jax.devices() lists the GPU.",
    ),
    Form(
        "xla",
        ["<cuMem|cudaM>allocAsync failed to allocate {request}"],
        # The limit is left out: this allocator prints one, but only the driver enforces one.
        ["Free memory/Total memory: {free}/{total}", "Stats: Limit: # InUse: {allocated}"],
    ),
    Form(
        "xla",
        # Only in GiB: a program of a few MiB fails because something else has filled the pool.
        ["<request for|trying to allocate> {request} … BufferAssignment stats … total allocation: {program_gib}GiB"],
        cause="shortage",
        why="The total allocation of the compiled XLA program is more than its pool could give it.",
    ),
    Form(
        "xla",
        [
            "ran out of memory trying to allocate {request}",
            "Out of memory while trying to allocate {request}",
            "Failed to allocate request for {request}",
            "Stats: Limit: {limit} InUse: {allocated}",
            "OOM when allocating tensor",
        ],
    ),
    Form(
        "xla",
        ["size of input/output arguments ({request}) exceeds the base limit ({available})"],
        cause="shortage",
        why="A compiled function's arguments and results alone are larger than XLA's pool.",
        warning=True,
    ),
    Form(
        "paddle",
        ["Cannot allocate {request} memory on GPU … memory usage is limited to {limit}"],
        cause="cap",
        why="FLAGS_gpu_memory_limit_mb does not allow the request.",
    ),
    Form(
        "paddle",
        [
            "Cannot allocate {request} <memory on GPU|GPU memory>",
            "enforce allocating * available failed, {request} * {free}",
        ],
        [", {used} memory has been allocated", "available memory is <only |>{free}"],
    ),
    Form("nccl", ["Failed to CUDA <calloc async|calloc|malloc> {request}", "Cuda failure <2|> 'out of memory'"]),
    Form(
        "julia",
        ["Out of GPU memory trying to allocate {request}"],
        [
            "Effective GPU memory usage: #% ({used}/{total})",
            "Memory pool usage: {allocated} ({reserved} reserved)",
            "allocator usage: {reserved} (capped at {limit})",
            "hard = {limit}",
        ],
    ),
    Form("blender", ["System is out of GPU <and shared host |>memory", "Out of memory in CUDA queue enqueue"]),
    Form("", ["bad_alloc * get_temporary_buffer failed"]),  # thrown by host code
    Form(
        "",
        ["get_temporary_buffer failed"],
        cause="device-heap",
        why="Thrust, called inside a kernel, could not get its scratch space from the device heap.",
    ),
    # Any library.
    STATUS,
    BARE_HOST,
    VAGUE,
    UNSURE,
]
