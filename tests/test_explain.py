import gzip
import io
import json
import re
import textwrap
import tomllib
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, cli, script

from gpumemlab import InputError, explain
from gpumemlab.model.sizes import GiB, MiB, parse_size
from gpumemlab.programs.cause import Figures, find_cause
from gpumemlab.programs.errors.advice import LIBRARIES
from gpumemlab.programs.errors.failures import find_failures
from gpumemlab.programs.errors.forms import FORMS, HARMLESS
from gpumemlab.programs.errors.recognise import is_out_of_memory

ERRORS = DATA / "errors"
REAL = {path.stem: path.read_text() for path in sorted(ERRORS.glob("*.txt"))}
SAMPLES = [sample for group in tomllib.loads((ERRORS / "samples.toml").read_text()).values() for sample in group]
NOISE = "step 12: event logged, allocating buffers, 4 GiB memory allocated\n" * 5_000
WSL_USE = 17179869184
BARE = "RuntimeError: CUDA error: out of memory"
LOOKALIKES = [
    "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
    "No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 131072",
    "MemoryError: std::bad_alloc: CUDA error (failed to allocate 64 bytes) at: async.cpp:43: cudaErrorIllegalAddress",
    'Solver failed to allocate memory for "rhs". The Cuda allocation returned the error code "cudaErrorNoDevice".',
    "cudaMalloc failed: an illegal memory access was encountered",
    "failed to allocate 2.00G (2147483648 bytes) from device: CUDA_ERROR_LAUNCH_FAILED",
]


def torch_error(request, free, live, cached, own=None, processes=(), graphs=0, limit=None, total=80):
    """Sizes are in GiB."""
    parts = [f"CUDA out of memory. Tried to allocate {request:.4f} GiB."]
    parts.append(f"GPU 0 has a total capacty of {total} GiB of which {free} GiB is free.")
    parts += [f"Process 7{number} has {held} GiB memory in use." for number, held in enumerate(processes)]
    if own is not None:
        parts.append(f"Including non-PyTorch memory, this process has {own} GiB memory in use.")
    if limit:
        parts.append(f"{limit} GiB allowed;")
    parts.append(f"Of the allocated memory {live} GiB is allocated by PyTorch,")
    if graphs:
        parts.append(f"with {graphs} GiB allocated in private pools (e.g., CUDA Graphs),")
    parts.append(f"and {cached} GiB is reserved by PyTorch but unallocated.")
    return " ".join(parts)


@pytest.mark.parametrize(("cause", "request_size", "text"), SAMPLES, ids=[sample[2][-50:] for sample in SAMPLES])
def test_each_wording_gives_its_cause_and_request(cause, request_size, text):
    if isinstance(request_size, str):
        request_size = None if request_size == "none" else parse_size(request_size)
    for paste in text, json.dumps({"message": text}), text + "\n" + NOISE:
        answer = explain(paste)
        assert (answer.found, answer.cause, answer.figures.get("request_bytes")) == (True, cause, request_size)
        assert not answer.earlier


def test_each_form_has_a_sample_and_advice():
    texts = [*REAL.values(), *(sample[2] for sample in SAMPLES), *LOOKALIKES]
    seen = {failure.form for text in texts for failure in find_failures(text)}
    assert [form.openings for form in FORMS if form not in seen] == [HARMLESS.openings]
    assert {form.library for form in FORMS} <= set(LIBRARIES)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[rank0]: ",
        "2027-01-02 10:00:01,123 ERROR ",
        "\x1b[36m(Worker pid=12)\x1b[0m ERROR 09-03 11:03:37 [core.py:712] ",
        "E   ",
        "web_1  | ",
    ],
)
def test_real_messages_however_they_are_wrapped(name, prefix):
    text = REAL[name]
    for lines in text.splitlines(), textwrap.wrap(text, 47), [text[at : at + 80] for at in range(0, len(text), 80)]:
        answer = explain("".join(f"{prefix}{line}\r\n" for line in lines))
        assert (answer.cause, answer.figures) == (name.split(".")[0], explain(text).figures)


def test_colours_escaped_as_json():
    coloured = re.sub(r"\d+\.\d+", lambda number: f"\x1b[1;36m{number[0]}\x1b[0m", REAL["cap.torch"])
    lines = [json.dumps({"log": line + "\n"}) for line in coloured.splitlines()]
    assert explain("\n".join(lines)) == explain(json.dumps(lines)) == explain(REAL["cap.torch"])


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("shortage", torch_error(4, free=1, live=78, cached=0.5, own=79)),
        ("shortage", torch_error(0.02, free=0.008, live=79.4, cached=0.03, own=79.99)),  # a cache under 1%
        ("shortage", torch_error(0.02, free=0.5, live=78, cached=0.9, own=79.5)),  # nearly full
        ("shortage", torch_error(0.1, free=0.01, live=78, cached=0, own=79.99)),  # only a context outside
        ("shortage", torch_error(50, free=1, live=68, cached=0, own=69, processes=[10])),  # too small to help
        ("shortage", torch_error(90, free=70, live=9, cached=0, limit=40)),
        ("shortage", torch_error(4, free=1, live=78, cached=0.1, limit=80)),
        ("shortage", torch_error(4, free=1, live=78, cached=0.1, processes=[79])),  # the process is this one
        ("shortage", torch_error(4, free=0, live=78, cached=0.1, own=WSL_USE)),
        ("fragmentation", torch_error(4, free=1, live=70, cached=8, own=79)),
        ("fragmentation", torch_error(4, free=1, live=70, cached=8, own=0)),
        ("refused-with-room", torch_error(0.002, free=60, live=10, cached=9, own=20)),
        ("other-process", torch_error(4, free=1, live=38, cached=1, own=40, processes=[39])),
        ("other-process", torch_error(4, free=1, live=30, cached=1, processes=[47, 32])),
        ("other-process", torch_error(4, free=1, live=5, cached=0, processes=[73])),  # this one is not listed
        ("other-process", torch_error(4, free=1, live=30, cached=1)),
        ("outside-pool", torch_error(4, free=1, live=5, cached=0, processes=[79])),
        ("outside-pool", torch_error(4, free=1, live=78, cached=0, own=79, graphs=30)),
        ("bad-size", torch_error(131072, free=70, live=9, cached=0)),
        ("spill", torch_error(4, free=0, live=90, cached=0.1, own=WSL_USE)),
        ("unknown", torch_error(4, free=0, live=90, cached=0.1, own=79)),
        ("unknown", torch_error(4, free=0, live=90, cached=0.1, processes=[79])),
        ("unknown", torch_error(4, free=100, live=9, cached=0.1)),
        ("unknown", torch_error(4, free=60, live=50, cached=0.1)),
    ],
)
def test_the_account_decides(cause, text):
    assert explain(text).cause == cause


def test_the_account_is_shown_and_every_covering_part_named():
    answer = explain(torch_error(4, free=1, live=30, cached=8, own=40, processes=[39]))
    outside, others = "this process outside the pool", "other processes"
    assert answer.account == {"live": 30 * GiB, "cached": 8 * GiB, outside: 2 * GiB, others: 39 * GiB, "free": GiB}
    assert re.search("other processes .39 GiB.*reserved but unallocated .8 GiB", answer.evidence)
    assert "nvidia-smi" in answer.fix and "expandable_segments" in answer.fix
    assert "49%" in repr(answer) and "39 GiB" in answer._repr_html_()


def test_a_limit_on_a_full_gpu_is_not_the_whole_fix():
    assert "not enough" in explain(torch_error(10, free=4, live=75, cached=0, limit=76)).evidence


def test_the_stock_hint_is_not_repeated_against_the_figures():
    answer = explain(REAL["shortage.torch"])
    assert "11.34 GiB short" in answer.evidence and "expandable_segments" not in repr(answer)


@pytest.mark.parametrize(
    "before", ["x = x.to(device, non_blocking=pin_memory)", "docker run --oom-kill-disable", "pinned = True"]
)
def test_a_word_nearby_is_not_host_memory(before):
    assert explain(f"{before}\nRuntimeError: CUDA error: out of memory").cause == "unknown"


@pytest.mark.parametrize("text", ["I get a CUDA out of memory error.", "RuntimeError: GPU out-of-memory error"])
def test_the_words_memory_error_are_not_pythons_exception(text):
    answer = explain(text)
    assert (answer.found, answer.cause) == (True, "unknown")


def test_ram_that_runs_out_after_a_caught_error_is_the_cause():
    answer = explain(
        REAL["cap.torch"] + "moving to the CPU\nTraceback (most recent call last):\n  x = [0] * n\nMemoryError"
    )
    assert (answer.cause, answer.earlier) == ("host-memory", ["4 GiB failed (cap)"])


@pytest.mark.parametrize("between", ["", "caught; retrying\n", NOISE * 6], ids=["nothing", "a line", "a long run"])
@pytest.mark.parametrize("fatal", ["unknown.cupy", "unknown.cuda-runtime", "shortage.torch"])
def test_the_last_error_is_explained_and_earlier_ones_mentioned(fatal, between):
    answer = explain(REAL["cap.torch"] + between + REAL[fatal])
    assert answer.figures == explain(REAL[fatal]).figures
    assert answer.earlier == ["4 GiB failed (cap)"] and "4 GiB failed (cap)" in repr(answer)


@pytest.mark.parametrize(
    "after",
    [
        "RuntimeError: CUDA out of memory occurred when warming up sampler",
        "Summary: CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0",
        "ggml_cuda_host_malloc: failed to allocate 700 MiB of pinned memory",
    ],
)
def test_an_echo_or_a_warning_does_not_replace_the_error(after):
    answer = explain(REAL["cap.torch"] + "cleaning up\n" * 50 + after)
    assert (answer.cause, answer.earlier) == ("cap", [])


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("(EngineCore_0 pid=1) " + REAL["shortage.torch"], "gpu_memory_utilization"),
        ("ERROR [multiproc_executor.py:671] " + REAL["shortage.torch"], "gpu_memory_utilization"),
        ("No available memory for the cache blocks.", "max_model_len"),
        ("torch.OutOfMemoryError: Allocation on device", "_dump_snapshot"),
        ("failed to allocate CUDA0 buffer of size 9000000", "--n-gpu-layers"),
        ("ollama[12]: failed to allocate CUDA0 buffer of size 9000000", "num_ctx"),
        ("what(): std::bad_alloc: cudaErrorMemoryAllocation", "gpumemlab trace"),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU", "_dump_snapshot"),
    ],
)
def test_advice_is_for_the_program_in_use(text, advice):
    answer = explain(text)
    assert advice in answer.fix
    assert not re.search("gpumemlab.plan|ledger|gpumemlab run", answer.fix)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ValueError: unsupported layout of memory",
        "failed to allocate a port",
        "~\0",
        "Xid 48: uncorrectable memory error",
        "|            CUDA OOMs: 0            |        cudaMalloc retries: 0         |",
        "If out-of-memory error occurs during cudagraph capture, consider decreasing `gpu_memory_utilization`.",
        "    except torch.cuda.OutOfMemoryError:",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "RESOURCE_EXHAUSTED: Quota exceeded for requests per minute",
        "cannot allocate port for GPU worker",
        "could not allocate a tensor parallel group on cuda:1",
    ],
)
def test_text_with_no_error_gets_the_table_of_symptoms(text):
    answer = explain(text)
    assert (answer.cause, answer.found, answer.experiment) == ("unknown", False, None)
    assert "gpumemlab run device-heap" in repr(answer)
    assert not is_out_of_memory(RuntimeError(text))


def test_fit_and_explain_agree_on_every_sample():
    texts = [*REAL.values(), *(sample[2] for sample in SAMPLES)]
    assert [text for text in texts if not is_out_of_memory(Exception(text))] == []
    assert is_out_of_memory(MemoryError())


def test_an_error_that_memory_led_to():
    def step(how):
        try:
            raise RuntimeError("CUDA error: out of memory")
        except RuntimeError as error:
            if how == "implicit":
                raise KeyError("step")  # noqa: B904
            raise KeyError("step") from (error if how == "explicit" else None)

    for how, expected in ("explicit", True), ("implicit", True), ("hidden", False):
        with pytest.raises(KeyError) as raised:
            step(how)
        assert is_out_of_memory(raised.value) == explain(raised.value).found == expected
    assert is_out_of_memory(ExceptionGroup("workers", [ValueError(), MemoryError()]))


def test_a_bug_met_while_handling_an_old_error_is_still_a_bug():
    def search():
        with pytest.raises(ZeroDivisionError) as raised:
            _ = 1 / 0
        return raised.value

    try:
        raise MemoryError
    except MemoryError:
        bug = search()
    assert isinstance(bug.__context__, MemoryError) and not is_out_of_memory(bug)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_and_streams(tmp_path, encoding, pack):
    content = pack(f"café\n{REAL['cap.cupy']}".encode(encoding))
    path = tmp_path / "job output"
    path.write_bytes(content)
    assert explain(path) == explain(str(path)) == explain(io.BytesIO(content)) == explain(REAL["cap.cupy"])


def test_the_command():
    from_file = cli("explain", ERRORS / "cap.cupy.txt", "--json").json
    assert from_file == cli("explain", "--json", input=REAL["cap.cupy"]).json
    assert (from_file["cause"], from_file["experiment"]) == ("cap", "buffer-sizing")
    assert from_file["figures"] == {"request_bytes": GiB, "reserved_bytes": GiB + 512, "limit_bytes": 2 * GiB}


def test_a_trace_is_replayed_and_a_log_of_like_words_is_not():
    trace = io.BytesIO(b"op,id,size\nalloc,a,1073741824\nalloc,b,1073741824\n")
    assert explain(trace, capacity="1.5 GiB", device="sim:h100").cause == "shortage"
    assert explain(io.BytesIO(b"op=3 id=7 size=512\n" + REAL["cap.cupy"].encode())).cause == "cap"


def test_the_error_can_be_passed_by_name():
    assert explain(error=REAL["cap.cupy"]).cause == "cap"


def test_wrong_arguments_are_refused():
    with pytest.raises(InputError, match="cannot read"):
        explain("no-such.log")
    with pytest.raises(InputError, match="snapshot or trace"):
        explain(REAL["cap.cupy"], capacity="8 GiB")


def test_a_file_that_is_no_log_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "weights.pt", "w") as archive:
        archive.writestr("log", BARE)
    (tmp_path / "config.json").write_text('{"layers": 12}')
    profile = {"schemaVersion": 1, "traceEvents": [{"name": "[OutOfMemory]"}, {"name": "cudaMalloc failed"}]}
    (tmp_path / "profile.json.gz").write_bytes(gzip.compress(json.dumps(profile).encode()))
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    kinds = {"weights.pt": "zip", "config.json": "JSON", "profile.json.gz": "profiler", "picture.png": "binary"}
    for name, kind in kinds.items():
        with pytest.raises(InputError, match=f"{name} is .*{kind}"):
            explain(tmp_path / name)
    assert cli("explain", tmp_path / "weights.pt").returncode == 2
    (tmp_path / "log.json").write_text(json.dumps({"message": BARE}))
    assert explain(tmp_path / "log.json").found


@pytest.mark.parametrize("text", LOOKALIKES)
def test_an_error_that_only_reads_like_one(text):
    answer = explain(text)
    assert (answer.cause, answer.found, answer.experiment) == ("unknown", False, None)
    assert "not an out-of-memory error" in repr(answer).splitlines()[0]
    assert not is_out_of_memory(RuntimeError(text))


def test_a_bare_status_gets_a_checklist_and_the_symptoms():
    answer = explain(BARE)
    assert "cannot tell" in repr(answer).splitlines()[0]
    assert "another process" in answer.steps[0] and "pin_memory" in answer.fix
    assert "allocation-sweep" in repr(answer) and "decreasing-block" in repr(answer)
    assert "pin_memory" in explain(f"Linux 5.15-microsoft-standard-WSL2\n{BARE}").steps[0]


@pytest.mark.parametrize(
    ("text", "experiment"),
    [
        ("cudaMallocManaged(&rows[i], 400) returns cudaErrorMemoryAllocation", "allocation-sweep"),
        ("Why do 100,000 calls to cudaMallocManaged take 6 GB?", "allocation-sweep"),
        ("cudaMemGetInfo(&free, &total);\ncudaMalloc(&p, free);\nout of memory", "decreasing-block"),
    ],
)
def test_the_questions_of_the_notebooks_point_to_them(text, experiment):
    answer = explain(text)
    assert answer.experiment == experiment and f"gpumemlab run {experiment}" in answer.fix


FRAGMENTED = REAL["fragmentation.torch"]


@pytest.mark.parametrize(
    ("text", "wanted", "unwanted"),
    [
        (r"C:\Users\me\sim.exe: cudaMalloc failed: out of memory", "Task Manager", "gpumemlab trace"),
        (rf'File "D:\env\lib\x.py"\n{FRAGMENTED}', "max_split_size_mb", "expandable_segments:True"),
        (f"/mnt/c/work/train.py\n{FRAGMENTED}", "under WSL", "Set PYTORCH_CUDA_ALLOC_CONF=expandable"),
        ("ggml_metal_init: error: failed to allocate buffer, size = 900 MiB", "Activity Monitor", "trace|nvidia|pinn"),
        ("hipErrorOutOfMemory", "rocm-smi", "nvidia-smi|CUDA|gpumemlab"),
        (torch_error(4, free=1, live=30, cached=1).replace("CUDA", "HIP"), "HIP_VISIBLE", "nvidia-smi|CUDA|gpumemlab"),
        ("System is out of GPU memory", "textures", "gpumemlab|pinned"),
        (f"sglang/srt/layers.py\n{REAL['shortage.torch']}", "mem-fraction-static", "checkpointing"),
        (f"uvicorn/server.py\n{REAL['shortage.torch']}", "inference_mode", "checkpointing"),
        (f"loss.backward()\n{REAL['shortage.torch']}", "checkpointing", "inference_mode"),
        (f"!!! Exception during processing !!! {BARE}", "--disable-pinned-memory", "gpumemlab trace|snapshot"),
    ],
)
def test_advice_fits_the_platform_and_the_program(text, wanted, unwanted):
    shown = repr(explain(text))
    assert wanted in shown and not re.search(unwanted, shown)


def test_a_usual_cache_is_not_offered_as_the_way_out():
    answer = explain(torch_error(0.02, free=0.008, live=79.2, cached=0.2, own=79.99))
    assert answer.cause == "shortage" and "covered" not in answer.evidence


def test_a_message_and_a_recording_of_one_state_have_one_cause():
    message = explain(torch_error(1, free=300 / 1024, live=76, cached=2, own=78.5, total=79.2))
    state = Figures(request=GiB, allocated=76 * GiB, reserved=78 * GiB, free=300 * MiB)
    assert message.cause == find_cause(state).cause == "fragmentation"


def test_the_cell_magic_takes_any_quotes():
    cell = '    """Docstring."""\n' + "    '''\n" + REAL["cap.cupy"]
    shell = "from IPython import InteractiveShell; shell = InteractiveShell.instance(); shell.run_cell('%load_ext gpumemlab')"
    assert "Cause: cap" in script(f"{shell}; shell.run_cell({'%%explain' + chr(10) + cell!r})")


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.sampled_from([*REAL.values(), *(sample[2] for sample in SAMPLES)]),
    st.integers(0, 400),
    st.integers(0, 30),
    st.text("0.,9-e+ GB;\n(²İ\x1c", max_size=8),
)
def test_a_mangled_message_never_crashes_it(text, at, length, patch):
    assert repr(explain(text[:at] + patch + text[at + length :])).startswith("Cause: ")
