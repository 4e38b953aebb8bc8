"""What the user of each library can do about each cause."""

from __future__ import annotations

from dataclasses import dataclass, field

SNAPSHOT = (
    "take a snapshot: call torch.cuda.memory._record_memory_history() at the start, and "
    'torch.cuda.memory._dump_snapshot("oom.pickle") where the error is caught. Then run gpumemlab explain oom.pickle.'
)
TRACE = "run gpumemlab trace --out trace.csv -- {command} (Linux only), then gpumemlab explain trace.csv."

# For a library that has no advice of its own on the cause.
FIXES = {
    "shortage": "Ask for less at once, or use a larger GPU.",
    "fragmentation": "Allocate long-lived buffers first, and reuse the large ones.",
    "cap": "Raise or remove the limit.",
    "other-process": "Find the other processes with nvidia-smi and stop them, or choose another GPU with "
    "CUDA_VISIBLE_DEVICES. If there are none, another library in this process holds the memory.",
    "outside-pool": "Find what else in this process uses the GPU (JAX, TensorFlow, CuPy, NCCL, CUDA graphs), and "
    "limit it. JAX takes most of the card unless XLA_PYTHON_CLIENT_PREALLOCATE=false, and TensorFlow unless "
    "TF_FORCE_GPU_ALLOW_GROWTH=true.",
    "refused-with-room": "Check, in this order: that host RAM or Windows' page file is not full; that no cap is set "
    "which the message leaves out (ulimit -v, MPS, a vGPU or container quota); and the driver (update it, or reboot).",
    "bad-size": "Find where the size is computed: look for an overflow, a negative or uninitialised length, an "
    "unintended broadcast, or ranks that disagree on what they exchange.",
    "device-heap": "Raise cudaLimitMallocHeapSize before the first launch, or replace nested sorts with CUB's "
    "segmented sort.",
    "host-memory": "Use less host or pinned memory, or give the job more RAM.",
    "spill": "Size the job to the card: Windows and WSL hide the overflow in slow host memory.",
}


@dataclass(frozen=True)
class Library:
    fixes: dict[str, str] = field(default_factory=dict)  # by cause; that for a shortage also eases an unknown one
    proof: str = TRACE.format(command="COMMAND")  # the step that would show the cause
    signs: tuple[str, ...] = ()  # words in a log that show it is running
    built_on: tuple[str, ...] = ()  # libraries whose errors it passes on
    ready_made: bool = False  # its user sets options, and writes no allocations to experiment on


TORCH_LIMIT = "Raise or remove the limit set by torch.cuda.set_per_process_memory_fraction."
TORCH_LESS = "Lower the batch size (gpumemlab.fit finds the largest), or use autocast or activation checkpointing."
TORCH_SEGMENTS = (
    "On Linux, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Windows and some ROCm builds ignore that: "
    "there, try PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128."
)
VLLM_LESS = "Lower gpu_memory_utilization to leave room beside the KV cache, or lower max_num_seqs or max_model_len."
VLLM_START = "Lower gpu_memory_utilization, a share of the whole card, to below the share that is free."
VLLM_SHARED = "Stop the other processes that nvidia-smi lists, or lower gpu_memory_utilization to what they leave."
XLA_LIMIT = (
    "XLA_CLIENT_MEM_FRACTION in JAX (XLA_PYTHON_CLIENT_MEM_FRACTION in older releases), or the memory_limit of "
    "TensorFlow's LogicalDeviceConfiguration"
)
ORT_ARENA = "set the CUDA provider's arena_extend_strategy to kSameAsRequested"

# Programs come before the libraries that they are built on.
LIBRARIES = {
    "vllm": Library(
        {
            "shortage": VLLM_LESS,
            "fragmentation": VLLM_LESS,
            "other-process": VLLM_SHARED,
            "outside-pool": "Lower gpu_memory_utilization to leave room for CUDA graphs and NCCL, or set "
            "enforce_eager, which captures no graphs.",
        },
        signs=("vllm/", "vllm\\", "(enginecore", "(vllmworker", "worker_tp", "multiproc_executor.py", "max_num_seqs"),
        built_on=("torch", "nccl"),
        ready_made=True,
    ),
    "vllm-start": Library(
        {"shortage": VLLM_START, "refused-with-room": VLLM_START, "other-process": VLLM_SHARED}, ready_made=True
    ),
    "vllm-cache": Library(
        {
            "shortage": "Lower max_model_len, or raise gpu_memory_utilization. If that is not enough, use a "
            "quantized model, or more GPUs with tensor_parallel_size."
        },
        ready_made=True,
    ),
    "comfyui": Library(
        {"shortage": "Lower the resolution or the batch size, or start ComfyUI with --lowvram or --reserve-vram."},
        proof="start ComfyUI with --disable-cuda-malloc, and explain the fuller message that PyTorch then prints.",
        signs=("comfyui",),
        built_on=("torch-async",),
        ready_made=True,
    ),
    "ollama": Library(
        {
            "shortage": "Lower num_ctx (for the server, OLLAMA_CONTEXT_LENGTH), OLLAMA_NUM_PARALLEL or num_gpu (the "
            "layers on the GPU), or use a smaller model or quantization.",
            "host-memory": "Use a smaller model or quantization, lower num_ctx, or add RAM or swap.",
        },
        proof=TRACE.format(command="ollama serve"),
        signs=("ollama", "llama runner"),
        built_on=("ggml",),
        ready_made=True,
    ),
    "ggml": Library(
        {
            "shortage": "Lower --n-gpu-layers, --ctx-size or --ubatch-size, or use a smaller quantization.",
            "host-memory": "Use a smaller quantization, lower --ctx-size, or add RAM or swap.",
        },
        signs=("ggml", "llama.cpp"),
        ready_made=True,
    ),
    "xgboost": Library(
        {"shortage": "Build the data as a QuantileDMatrix, lower max_bin or max_depth, or use external memory."},
        signs=("xgboost",),
        ready_made=True,
    ),
    "onnxruntime": Library(
        {
            "shortage": f"Use a smaller batch or input, or {ORT_ARENA} and cudnn_conv_use_max_workspace to 0.",
            "cap": f"Raise or remove gpu_mem_limit, or {ORT_ARENA}.",
        },
        signs=("onnxruntime",),
        ready_made=True,
    ),
    "tensorrt": Library(
        {
            "shortage": "Lower the largest shapes in the optimization profile, or the builder's workspace with "
            "setMemoryPoolLimit (in trtexec, --memPoolSize=workspace:N)."
        },
        signs=("[trt]", "[tensorrt]"),
        ready_made=True,
    ),
    "paddle": Library(
        {
            "shortage": "Lower the batch or input size. The message does not say who holds the card: see whether "
            "nvidia-smi lists other processes.",
            "cap": "Raise or unset FLAGS_gpu_memory_limit_mb.",
        }
    ),
    "nccl": Library(
        {"shortage": "NCCL allocates beside the framework's pool: leave it room, or lower NCCL_BUFFSIZE."},
        signs=("nccl warn",),
        ready_made=True,
    ),
    "torch": Library(
        {"shortage": TORCH_LESS, "fragmentation": TORCH_SEGMENTS, "cap": TORCH_LIMIT},
        proof=SNAPSHOT,
        signs=("torch/", "torch\\", "torch.", "cuda_launch_blocking", "runtimeerror: cuda error"),
    ),
    "torch-async": Library(
        {"shortage": TORCH_LESS, "cap": TORCH_LIMIT},
        proof="turn off cudaMallocAsync, which records no history (start ComfyUI with --disable-cuda-malloc; "
        f"elsewhere, take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF), and {SNAPSHOT}",
    ),
    "cupy": Library(
        {
            "shortage": "Work in smaller pieces: gpumemlab.plan or gpumemlab.fit gives the largest that fits.",
            "cap": "Raise or remove the limit: CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit.",
        },
        signs=("cupy",),
    ),
    "rmm": Library({"cap": "Raise the pool's maximum_pool_size, or the limiting adaptor's allocation_limit."}),
    "xla": Library(
        {
            "shortage": f"Lower the batch size, or let the pool have more of the card: {XLA_LIMIT}.",
            "cap": f"Raise the limit: {XLA_LIMIT}.",
        },
        signs=("jax", "tensorflow", "resource_exhausted"),
    ),
    "julia": Library(
        {
            "fragmentation": "Call CUDA.reclaim() before the large allocation.",
            "cap": "Raise or unset JULIA_CUDA_HARD_MEMORY_LIMIT (JULIA_CUDA_MEMORY_LIMIT in older releases).",
        }
    ),
    "": Library(),
}


def library_in_use(speaker: str, log: str) -> Library:
    """The program that the user runs, which need not be the library that printed the message."""
    lower = log.lower()
    for library in LIBRARIES.values():
        could_pass_it_on = speaker in ("", *library.built_on)
        if could_pass_it_on and any(sign in lower for sign in library.signs):
            return library
    return LIBRARIES[speaker]
