"""What to do about each cause, for the program and the platform that a log shows.

Advice is sentences by key: a cause, a check, or a part that other sentences quote in braces. A library, a program built
on it and a platform each replace the sentences that they know better. An empty one does not apply.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

SYMPTOMS = """
gpumemlab run allocation-sweep  # many small or managed blocks use far more than their size
gpumemlab run decreasing-block  # a block smaller than free memory fails, or all of it is requested
gpumemlab run fragmentation     # freeing does not give memory back
gpumemlab run device-heap       # malloc, new or Thrust fails inside a kernel
gpumemlab run launch-cost       # memory is gone before the first array
gpumemlab run multi-gpu         # allocating on one GPU takes memory from another
gpumemlab run buffer-sizing     # you need the largest buffers that fit"""

GENERAL = {
    "shortage": "Allocate less at once, or use a larger GPU.",
    "fragmentation": "Allocate long-lived buffers first, and reuse the large ones.",
    "cap": "Raise or remove the limit.",
    "other-process": "Find the other processes with {monitor} and stop them, or choose another GPU with {visible}. "
    "If there are none, another library in this process has the memory.",
    "outside-pool": "Find what else in this process uses the GPU (JAX, TensorFlow, CuPy, NCCL, captured graphs), and "
    "limit it. JAX takes most of the GPU unless XLA_PYTHON_CLIENT_PREALLOCATE=false, and TensorFlow unless "
    "TF_FORCE_GPU_ALLOW_GROWTH=true.",
    "refused-with-room": "Check, in this order: that {host} is not full; that no limit is set which the message leaves "
    "out ({quotas}); and the driver (update it, or reboot).",
    "bad-size": "Find where the size is computed: look for an overflow, a negative or uninitialised length, an "
    "unintended broadcast, or ranks that disagree on what they exchange.",
    "device-heap": "Raise cudaLimitMallocHeapSize before the first launch, or replace nested sorts with CUB's "
    "segmented sort.",
    "host-memory": "Use less host or pinned memory, or give the job more RAM.",
    "spill": "Size the job to the GPU: the driver hides the overflow in slow host memory.",
    # The checks for an unknown cause.
    "check own": "Watch the GPU's memory in {monitor} while the program runs. If the program fills it, it is too "
    "large for this GPU. {shortage}",
    "check others": "Look at {monitor} before the program starts. If much is in use, another process has it, such as "
    "an earlier run or a notebook: stop that one, or choose another GPU with {visible}.",
    "check pinned": "If the GPU is not full, suspect pinned host memory, which fails in the same words. "
    "{pinned} If the error goes, that was the cause; also see that {host} is not full.",
    "check first": "",
    "record": "{trace}",
    # Parts.
    "monitor": "nvidia-smi",
    "visible": "CUDA_VISIBLE_DEVICES",
    "host": "host RAM",
    "quotas": "ulimit -v, MPS, a vGPU or container quota",
    "pinned": "Turn pinning off (cudaMallocHost, cudaHostRegister, or a data loader's pin_memory).",
    "segments": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "split size": "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128.",
    "snapshot": "To see which tensors use the memory, call torch.cuda.memory._record_memory_history() at the start and "
    'torch.cuda.memory._dump_snapshot("oom.pickle") where the error is caught. Then run: gpumemlab explain oom.pickle',
    "trace": "To see which lines use the memory, run: gpumemlab trace -- COMMAND",
    "notebooks": f"# If the CUDA code is yours, a notebook explains each of these:{SYMPTOMS}",
    "run experiment": "To see this at work on your GPU, run: gpumemlab run",
    "experiment": "",  # the one that the log points to, where its figures name no cause
}


@dataclass(frozen=True)
class Advice:
    sentences: dict[str, str]
    signs: str = ""  # a pattern, in lower case, that a log of this program or platform matches
    built_on: tuple[str, ...] = ()  # the libraries whose errors it passes on


# Its user sets options, and has no allocations of their own to record or experiment on.
READY_MADE = {"record": "", "run experiment": ""}
WITH_TORCH = r"(?s)\A(?=.*torch).*"  # before signs that mean nothing in a log without PyTorch
ON_TORCH = "torch", "torch-async", "nccl"

TORCH = {
    "shortage": "Lower the batch size or the size of the input. In training, also try autocast and activation "
    "checkpointing; in inference, torch.inference_mode().",
    "fragmentation": "{segments}",
    "cap": "Raise or remove the limit: torch.cuda.set_per_process_memory_fraction, or per_process_memory_fraction in "
    "PYTORCH_CUDA_ALLOC_CONF.",
    "pinned": "Set pin_memory=False in data loaders and offloading.",
    "record": "{snapshot}",
}
VLLM_SHARED = "Stop the other processes that {monitor} lists, or lower gpu_memory_utilization to what they leave."

# The first whose signs match counts, so programs come before the libraries that they are built on.
LIBRARIES = {
    "sglang": Advice(
        {
            **READY_MADE,
            "shortage": "Lower --mem-fraction-static to leave more beside the KV cache, or lower "
            "--chunked-prefill-size.",
            "fragmentation": "{shortage}",
            "outside-pool": "Lower --mem-fraction-static or --cuda-graph-max-bs, to leave more for graphs and NCCL.",
            "cap": "Raise --mem-fraction-static. If it is near 1 already, the weights are too large: use a quantized "
            "model, or more GPUs with --tp.",
        },
        signs=r"sglang|mem.fraction.static",
        built_on=ON_TORCH,
    ),
    "vllm": Advice(
        {
            **READY_MADE,
            "shortage": "Lower gpu_memory_utilization to leave more beside the KV cache, or lower max_num_seqs or "
            "max_model_len.",
            "fragmentation": "{shortage}",
            "other-process": VLLM_SHARED,
            "outside-pool": "Lower gpu_memory_utilization to leave more for graphs and NCCL, or set enforce_eager, "
            "which captures no graphs.",
            "pinned": "Lower swap_space and cpu_offload_gb, which are pinned.",
        },
        signs=r"vllm[/\\]|\(enginecore|\(vllmworker|worker_tp|multiproc_executor\.py|max_num_seqs",
        built_on=ON_TORCH,
    ),
    "vllm-start": Advice(
        {
            **READY_MADE,
            "shortage": "Lower gpu_memory_utilization, a share of the whole GPU, to below the share that is free.",
            "refused-with-room": "{shortage}",
            "other-process": VLLM_SHARED,
        }
    ),
    "comfyui": Advice(
        {
            **READY_MADE,
            "shortage": "Lower the resolution or the batch size, or start ComfyUI with --lowvram or --reserve-vram.",
            "pinned": "Start ComfyUI with --disable-pinned-memory.",
            "record": "For a message with more figures, start ComfyUI with --disable-cuda-malloc.",
        },
        signs=r"comfyui|!!! exception during processing",
        built_on=ON_TORCH,
    ),
    "webui": Advice(
        {**READY_MADE, "shortage": "Lower the resolution or the batch size, or start the web UI with --medvram."},
        signs=r"stable-diffusion-webui",
        built_on=ON_TORCH,
    ),
    "blender": Advice(
        {
            **READY_MADE,
            "shortage": "Under Simplify, limit the textures and the subdivision; use a smaller tile size; leave the "
            "rendered viewport before you render; or render on the CPU.",
            "visible": "the render devices in Preferences",
            "check pinned": "",
        },
        signs=r"blender|cycles[/\\]",
    ),
    "ollama": Advice(
        {
            **READY_MADE,
            "shortage": "Lower num_ctx (for the server, OLLAMA_CONTEXT_LENGTH), OLLAMA_NUM_PARALLEL or num_gpu (the "
            "layers on the GPU), or use a smaller model or quantization.",
            "host-memory": "Use a smaller model or quantization, lower num_ctx, or add RAM or swap.",
            "pinned": "Set GGML_CUDA_NO_PINNED=1.",
        },
        signs=r"ollama|llama runner",
        built_on=("ggml",),
    ),
    "ggml": Advice(
        {
            **READY_MADE,
            "shortage": "Lower --n-gpu-layers, --ctx-size or --ubatch-size, or use a smaller quantization.",
            "host-memory": "Use a smaller quantization, lower --ctx-size, or add RAM or swap.",
            "pinned": "Set GGML_CUDA_NO_PINNED=1.",
        },
        signs=r"ggml|llama\.cpp",
    ),
    "xgboost": Advice(
        {
            **READY_MADE,
            "shortage": "Build the data as a QuantileDMatrix, lower max_bin or max_depth, or use external memory.",
        },
        signs=r"xgboost",
    ),
    "onnxruntime": Advice(
        {
            **READY_MADE,
            "shortage": "Use a smaller batch or input, or {arena} and cudnn_conv_use_max_workspace to 0.",
            "cap": "Raise or remove gpu_mem_limit, or {arena}.",
            "arena": "set the CUDA provider's arena_extend_strategy to kSameAsRequested",
        },
        signs=r"onnxruntime",
    ),
    "tensorrt": Advice(
        {
            **READY_MADE,
            "shortage": "Lower the largest shapes in the optimization profile, or the builder's workspace with "
            "setMemoryPoolLimit (in trtexec, --memPoolSize=workspace:N).",
        },
        signs=r"\[trt\]|\[tensorrt\]",
    ),
    "paddle": Advice(
        {
            "shortage": "Lower the batch or input size. The message does not say who uses the GPU: see whether "
            "{monitor} lists other processes.",
            "cap": "Raise or unset FLAGS_gpu_memory_limit_mb.",
        }
    ),
    "nccl": Advice(
        {
            **READY_MADE,
            "shortage": "NCCL allocates outside the framework's pool: leave more free, or lower NCCL_BUFFSIZE.",
        },
        signs=r"nccl warn",
    ),
    "torch-training": Advice(
        {
            **TORCH,
            "shortage": "Lower the batch size (gpumemlab.fit finds the largest) and accumulate gradients, or use "
            "autocast or activation checkpointing.",
        },
        signs=WITH_TORCH + r"(\.backward\(|optimizer\.step|training_step|trainer\.(train|fit)\()",
        built_on=("torch",),
    ),
    "torch-inference": Advice(
        {
            **TORCH,
            "shortage": "Lower the batch size, the sequence length or the resolution, or load the model in half "
            "precision or quantized. Run it under torch.inference_mode().",
        },
        signs=WITH_TORCH + r"(\.generate\(|in generate\b|uvicorn|fastapi|gradio|text_generation_server"
        r"|tritonserver|torchserve|lmdeploy|tensorrt_llm|diffusers[/\\]+pipelines|inference)",
        built_on=("torch",),
    ),
    "torch": Advice(TORCH, signs=r"torch[/\\.]|cuda_launch_blocking|runtimeerror: (cuda|hip) error"),
    "torch-async": Advice(
        {**TORCH, "record": "Take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF. {snapshot}"}
    ),
    "torch-mps": Advice(
        {
            **READY_MADE,
            "cap": "Lower the batch size or the resolution, or use a smaller or quantized model. "
            "PYTORCH_MPS_HIGH_WATERMARK_RATIO raises the limit, but the Mac will then swap, and can freeze.",
        }
    ),
    "cupy": Advice(
        {
            "shortage": "Work in smaller pieces: gpumemlab.plan or gpumemlab.fit gives the largest that fits.",
            "cap": "Raise or remove the limit: CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit.",
        },
        signs=r"cupy",
    ),
    "rmm": Advice(
        {
            "cap": "Raise the pool's maximum_pool_size, or the limiting adaptor's allocation_limit. With none set, "
            "the limit is the GPU's memory: work in smaller pieces."
        }
    ),
    "xla": Advice(
        {
            "shortage": "Lower the batch size, or let the pool have more of the GPU: {limit}.",
            "cap": "Raise the limit: {limit}.",
            "limit": "XLA_CLIENT_MEM_FRACTION in JAX (XLA_PYTHON_CLIENT_MEM_FRACTION in older releases), or the "
            "memory_limit of TensorFlow's LogicalDeviceConfiguration",
        },
        signs=r"jax|tensorflow|resource_exhausted",
    ),
    "julia": Advice(
        {
            "fragmentation": "Call CUDA.reclaim() before the large allocation.",
            "cap": "Raise or unset JULIA_CUDA_HARD_MEMORY_LIMIT (JULIA_CUDA_MEMORY_LIMIT in older releases).",
        }
    ),
    "managed-blocks": Advice(
        {
            "check first": "Count the calls to cudaMallocManaged. Each can cost far more than its size (64 KiB on "
            "Windows), so many small ones fill a GPU: allocate one flat buffer, and use offsets into it.",
            "experiment": "allocation-sweep",
        },
        signs=r"cudamallocmanaged|cumemallocmanaged",
    ),
    "all-free-memory": Advice(
        {
            "check first": "See whether the size comes from cudaMemGetInfo. The largest block is always smaller than "
            "free memory, on Windows by much: step the size down until an allocation succeeds.",
            "experiment": "decreasing-block",
        },
        signs=r"cudamemgetinfo|cumemgetinfo",
    ),
    "": Advice({}),
}

NOT_CUDA = {"trace": "", "notebooks": "", "run experiment": ""}

# Each one whose signs match counts, in this order.
PLATFORMS = [
    Advice({"monitor": "tegrastats", "host": "RAM, which the GPU shares,"}, signs=r"jetson|\btegra|nvmapmem"),
    Advice(
        {
            **NOT_CUDA,
            "monitor": "rocm-smi",
            "visible": "HIP_VISIBLE_DEVICES",
            "quotas": "ulimit -v, or a container's quota",
            "segments": "Set PYTORCH_HIP_ALLOC_CONF=expandable_segments:True. If this build warns that it has none, "
            "try max_split_size_mb:128 instead.",
        },
        signs=r"\bhip\b|hiperror|hipmalloc|\brocm",
    ),
    Advice(
        {
            "monitor": "Task Manager",
            "host": "RAM or the page file",
            "quotas": "a vGPU's quota",
            "segments": "{split size} PyTorch has no expandable segments on Windows.",
            "trace": "",
        },
        signs=r"\b[c-z]:(\\+|/)\w\w|\\site-packages\\|\.exe\b|\.dll\b|\bwindows\b|\bwin ?(10|11|32|64)\b|\bwddm\b",
    ),
    Advice(
        {
            "check first": "WSL allows little pinned host memory, which fails in the same words. {pinned} "
            "If the error goes, that was the cause.",
            "check pinned": "",
            "host": "WSL's RAM (memory= in .wslconfig)",
            "segments": "{split size} Be wary of expandable_segments:True: under WSL it can itself fail, with "
            "a CUDA driver error.",
            "trace": "",
        },
        signs=r"\bwsl|microsoft-standard|/mnt/[cd]/|17179869184\.00 gib memory in use",
    ),
    Advice(
        {
            **NOT_CUDA,
            "monitor": "Activity Monitor",
            "check others": "Close other applications: on a Mac the GPU shares RAM with them.",
            "check pinned": "",
            "record": "",
        },
        signs=r"mps backend|\bmlx\b|kiogpucommandbuffer|ggml_metal|\[metal|metal::|\bmtl[a-z]*buffer"
        r"|\bmacos\b|/opt/homebrew",
    ),
]


def advice_for(speaker: str, log: str) -> dict[str, str]:
    """`speaker` printed the message, and need not be the program that the user runs."""
    lower = log.lower()
    sentences = GENERAL | LIBRARIES[speaker].sentences
    for program in LIBRARIES.values():
        could_pass_it_on = speaker in ("", *program.built_on)
        if could_pass_it_on and program.signs and re.search(program.signs, lower):
            sentences |= program.sentences
            break
    for platform in PLATFORMS:
        if re.search(platform.signs, lower):
            sentences |= platform.sentences
    # Twice, since a check quotes a fix, which quotes a part.
    return {key: text.format_map(sentences).format_map(sentences) for key, text in sentences.items()}
