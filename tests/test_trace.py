"""`trace`, with the real recorder in programs that are linked to a stand-in for the driver, CUPTI and NVML."""

import _ctypes
import csv
import os
import pickle
import signal
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from support import DATA, TESTS, cli, script, start, wait_for

import gpumemlab
from gpumemlab.programs.record import tracing
from gpumemlab.programs.record.lines import function_name

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")

MiB = 1 << 20
INCLUDES = "".join(
    f"#include <{name}.h>\n" for name in ["cuda", "pthread", "signal", "stdio", "sys/wait", "sys/resource", "unistd"]
)
CONTEXT_BYTES, DRIVER_BYTES = 66 * MiB, 10 * MiB  # the stand-in's
MAIN = "CUdeviceptr a, b; int cudaLaunchStandIn(const char *, size_t, size_t, int);\nint main(int count, char **words) {{ cuInit(0);\n{}\n}}\n"


class Toolchain:
    def __init__(self, folder):
        self.folder, self.driver = folder, folder / "libcuda.so.1"
        self.headers = distribution("nvidia-cuda-cupti").locate_file("nvidia/cu13/include")
        self.compile(TESTS / "stand_in" / "driver.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", self.driver)
        (folder / "libcupti.so.13").symlink_to(self.driver)
        (folder / "libnvidia-ml.so.1").symlink_to(self.driver)

    def compile(self, *words):
        subprocess.run(["gcc", f"-I{self.headers}", *words], check=True)

    def build(self, body, before="", options=("-g",), source="app.c"):
        """In the current folder. The body starts at line 10, and `before` at line 100."""
        Path(source).write_text(f"{INCLUDES}#line 100\n{before}\n#line 8\n{MAIN.format(body)}")
        self.compile(source, *options, self.driver, f"-Wl,-rpath,{self.folder}", "-pthread", "-o", "app")
        return "./app"


@pytest.fixture(scope="module")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("stand in"))


@pytest.fixture(autouse=True)
def on_the_stand_in(own_home, toolchain, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMEMLAB_CUPTI", str(toolchain.folder / "libcupti.so.13"))
    monkeypatch.setenv("GPUMEMLAB_HOME", str(toolchain.folder / "home"))  # so that the recorder is built once
    monkeypatch.setenv("LD_LIBRARY_PATH", str(toolchain.folder))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def build(toolchain):
    return toolchain.build


def rows(path, *columns):
    with open(path, newline="") as file:
        events = [row for row in csv.DictReader(file) if row["op"] != "account"]
    return [" ".join(row.get(column) or "-" for column in columns) for row in events]


def traced_rows(program, *columns):
    [path] = gpumemlab.trace(program).files
    return rows(path, *columns)


def test_every_kind_of_call_is_recorded_with_its_line_stream_and_gpu(build):
    body = """size_t pitch; CUmemAllocationProp kind = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1}}; CUmemoryPool pool;
    cuMemAlloc(&a, 100);
    cuMemAllocPitch(&b, &pitch, 1000, 10, 4);
    cuMemAllocManaged(&b, 300, CU_MEM_ATTACH_GLOBAL);
    cuMemAllocAsync(&b, 400, (CUstream)0x7000);
    cuMemFreeAsync(b, (CUstream)0x7000);
    cuMemGetDefaultMemPool(&pool, &kind.location, 1); cuMemAllocFromPoolAsync(&b, 500, pool, (CUstream)0x6000);
    cuMemCreate(&b, 2 << 20, &kind, 0);
    cuMemRelease(b);
    cuMemAlloc(&b, 1L << 40);
    cuDevicePrimaryCtxRetain(0, 1); cuMemFree(a);"""
    assert traced_rows(build(body), "gpu", "op", "size", "allocator", "stream", "where", "free") == [
        "0 alloc 100 malloc 0 app.c:11 -",
        "0 alloc 10240 malloc 0 app.c:12 -",
        "0 alloc 300 managed 0 app.c:13 -",
        "0 alloc 400 async 1 app.c:14 -",
        "0 free 400 - - - -",
        f"0 refused {1 << 40} malloc 0 app.c:19 {(1 << 30) - DRIVER_BYTES - CONTEXT_BYTES - 2 * MiB}",
        "0 free 100 - - - -",
        "1 alloc 500 async 2 app.c:16 -",
        f"1 alloc {2 * MiB} virtual 0 app.c:17 -",
        f"1 free {2 * MiB} - - - -",
    ]


def test_calls_that_change_nothing_leave_no_row(build):
    body = """CUmemAllocationProp shared = {.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC, .location = {1, 0}};
    CUmemAllocationProp on_host = {.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
    cuMemFree(0); cuMemFree(12345); cuMemAlloc(&a, 0); cuMemCreate(&a, 2 << 20, &shared, 0);
    cuMemCreate(&a, 2 << 20, &on_host, 0); cuMemMap(4096, 2 << 20, 0, a, 0); cuMemRelease(a);
    cuMemAlloc(&a, 7); cuMemFree(a); cuMemFree(a);"""
    assert traced_rows(build(body), "op", "size") == ["alloc 7", "free 7"]


def test_virtual_memory_lasts_until_its_last_handle_and_mapping_are_gone(build):
    body = """CUmemAllocationProp kind = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    cuMemCreate(&a, 1000, &kind, 0); cuMemMap(8000, 1000, 0, a, 0); cuMemRelease(a);
    cuMemCreate(&a, 2000, &kind, 0); cuMemMap(9000, 2000, 0, a, 0); cuMemRetainAllocationHandle(&a, (void *)9000);
    cuMemRelease(a); cuMemAlloc(&b, 1); cuMemUnmap(8000, 3000); cuMemAlloc(&b, 2); cuMemRelease(a);"""
    expected = ["alloc 1000", "alloc 2000", "alloc 1", "free 1000", "alloc 2", "free 2000"]
    assert traced_rows(build(body), "op", "size") == expected


def test_a_reset_frees_blocks_and_hides_no_leak(build):
    body = """cuMemAlloc(&a, 1024);
    cuDevicePrimaryCtxReset(0); cuDevicePrimaryCtxRetain(0, 0); cuMemAlloc(&a, 2048);
    cuDevicePrimaryCtxReset(0);"""
    traced = gpumemlab.trace(build(body))
    assert rows(traced.files[0], "op", "size") == ["alloc 1024", "free 1024", "alloc 2048"]
    assert account(traced) == {"context": CONTEXT_BYTES, "allocations": 2048, "waste": 2 * MiB - 2048}


def account(traced):
    """As it was stored."""
    found = gpumemlab.cost(traced.files[0], device="sim:h100").to_dict()
    assert found["process_peak_bytes"] == (sum(found["account"].values()) if found["account"] else None)
    return found["account"]


def places(traced):
    return {row.cause: row.where for row in gpumemlab.read_trace(traced.files[0]).account}


HIDDEN = """CUarray first, second; CUstream stream; cuMemAlloc(&a, 3 << 20);
cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 40 << 20); cudaLaunchStandIn("_Z4deepPfi", 30 << 20, 17 << 10, 0);
cudaLaunchStandIn("_ZN4grid5innerIfEEvv", 0, 0, 1);
cuArrayCreate(&first, &(CUDA_ARRAY_DESCRIPTOR){.Width = 20 << 20});
cuArrayCreate(&second, &(CUDA_ARRAY_DESCRIPTOR){.Width = 6 << 20}); cuArrayDestroy(first);
cuStreamCreate(&stream, 0);
cuStreamBeginCapture(stream, 0); cuMemAllocAsync(&b, 50 << 20, stream); cuStreamEndCapture(stream, 0);
cuGraphAddNode(0, 0, 0, 0, 0, &(CUgraphNodeParams){.alloc.bytesize = 10 << 20}); cuGraphLaunch(0, stream);
cuMemcpyHtoD(0, 0, 4 << 20);
cuMemFree(a);"""
HIDDEN_MIB = {"context": 66, "allocations": 3, "waste": 1, "modules": 30, "stacks": 128, "heap": 40, "arrays": 6}
HIDDEN_MIB |= {"streams": 2, "graphs": 60, "unexplained": 4}


@pytest.mark.parametrize("beside", ["", "NEIGHBOUR", "NEIGHBOUR CONTAINER", "TWIN"])
def test_the_account_has_each_cause_with_its_line_and_none_of_a_neighbours_memory(build, monkeypatch, beside):
    for name in beside.split():
        monkeypatch.setenv(f"STAND_IN_{name}", "1")
    traced = gpumemlab.trace(build(HIDDEN))
    assert account(traced) == {cause: size * MiB for cause, size in HIDDEN_MIB.items()}
    assert places(traced) == {
        "context": "app.c:9",
        "allocations": "app.c:10",
        "waste": "app.c:10",
        "modules": "deep at app.c:11",
        "stacks": "deep at app.c:11",
        "heap": "inner at app.c:12",
        "arrays": "app.c:14",
        "streams": "app.c:15",
        "graphs": "app.c:17",
        "unexplained": "cuMemcpyHtoD_v2 at app.c:18",
    }
    assert "340 MiB" in repr(traced).splitlines()[0] and "cudaLimitStackSize" in repr(traced)
    assert rows(traced.files[0], "op", "size") == [f"alloc {3 * MiB}", f"free {3 * MiB}"]


@pytest.mark.parametrize("trouble", ["NO_NVML", "CONTAINER TWIN"])
def test_memory_that_cannot_be_told_from_a_neighbours_is_not_guessed(build, monkeypatch, trouble):
    for name in trouble.split():
        monkeypatch.setenv(f"STAND_IN_{name}", "1")
    traced = gpumemlab.trace(build(HIDDEN))
    assert not account(traced)
    assert "cannot tell" in repr(traced).splitlines()[0].lower()


def test_the_account_counts_in_the_memory_that_a_gpu_needs(build):
    [path] = gpumemlab.trace(build(HIDDEN)).files
    overhead = gpumemlab.cost(path, device="sim:h100", gpu_memory="2GiB").overhead_bytes
    assert 336 * MiB < overhead <= (336 + 481) * MiB
    assert gpumemlab.cost(path, device="sim:h100", gpu_memory=overhead + 4 * MiB).fits
    assert not gpumemlab.cost(path, device="sim:h100", gpu_memory=overhead + 2 * MiB).fits


def test_a_program_with_no_allocation_has_an_account_and_its_failed_launch_leads(build):
    traced = gpumemlab.trace(build('cuCtxSetLimit(0, 2048); cudaLaunchStandIn("_Z4deepv", 0, 1 << 20, 0);'))
    assert account(traced) == {"context": CONTEXT_BYTES, "stacks": 8 * MiB}
    first_line = repr(gpumemlab.cost(traced.files[0], device="sim:h100")).splitlines()[0]
    assert "Out of memory" in first_line and "deep at app.c:10" in first_line


@pytest.mark.parametrize(
    ("look_up", "where"), [('cuModuleGetFunction(0, 0, "deep");', "deep at app.c:11"), ("", "app.c:12")]
)
def test_a_kernel_that_first_runs_after_thousands_of_launches_is_billed_too(build, look_up, where):
    body = f"""for (int i = 0; i < 3000; i++) cudaLaunchStandIn("_Z5quietv", 0, 0, 0);
    {look_up} cudaLaunchStandIn("_Z4deepv", 0, 3072, 0);
    cuMemAlloc(&a, 2 << 20);"""
    traced = gpumemlab.trace(build(body))
    assert account(traced) == {"context": CONTEXT_BYTES, "stacks": 16 * MiB, "allocations": 2 * MiB}
    assert places(traced)["stacks"] == where


def test_only_pools_on_a_gpu_count_as_its_memory(build):
    body = """CUmemoryPool host, managed; cuDevicePrimaryCtxRetain(0, 1);
    cuMemPoolCreate(&host, &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA}});
    cuMemGetDefaultMemPool(&managed, &(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ALLOCATION_TYPE_MANAGED);
    cuMemAllocFromPoolAsync(&a, 100 << 20, host, 0); cuMemAllocFromPoolAsync(&a, 200 << 20, managed, 0);
    CUmemLocation domain = {CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN, .localized = {1, 3}};
    cuMemCreate(&a, 2 << 20, &(CUmemAllocationProp){.location = domain}, 0);"""
    traced = gpumemlab.trace(build(body))
    assert rows(traced.files[0], "gpu", "allocator", "size") == [f"1 managed {200 * MiB}", f"1 virtual {2 * MiB}"]
    assert gpumemlab.cost(traced.files[0], device="sim:h100", gpu=1).process_peak_bytes == CONTEXT_BYTES + 2 * MiB


def test_a_trace_that_the_release_stored_opens():
    found = gpumemlab.cost(DATA / "programs" / "released-trace.csv", device="sim:h100").to_dict()
    assert (found["requested_peak_bytes"], found["process_peak_bytes"]) == (3 * MiB + 400, None)


def test_the_verdict_names_waste_unfreed_blocks_and_failures_and_the_program_keeps_its_streams(build):
    body = """static CUdeviceptr small[100000]; putchar(getchar()); fputs("own error\\n", stderr); puts(words[1]);
    for (int i = 0; i < 100000; i++) cuMemAlloc(&small[i], 400);
    cuMemAlloc(&a, 3 << 20);
    cuMemAlloc(&a, 1L << 40); cuMemAlloc(&a, 1); cuMemFree(a);
    for (int i = 0; i < 100000; i++) cuMemFree(small[i]);
    return 7;"""
    done = cli("trace", "--out", "app.csv", "--", build(body), "--help", input="x")
    assert (done.returncode, done.stdout) == (7, "x--help\n")
    assert done.stderr.startswith("own error\n")
    said = done.stderr.splitlines()
    assert any("app.c:11" in line and "100,000 blocks" in line for line in said)
    assert [row["where"] for row in gpumemlab.cost("app.csv", device="sim:h100").never_freed] == ["app.c:12"]
    assert any("app.c:13" in line and "1 TiB" in line for line in said)
    assert sorted(os.listdir()) == ["app", "app.c", "app.csv"]


@pytest.mark.parametrize(("size", "cause"), [("2L << 30", "shortage"), ("-4096", "bad-size")])
def test_a_failed_allocation_gets_the_cause_that_explain_gives(build, size, cause):
    traced = gpumemlab.trace(build(f"cuMemAlloc(&a, 1 << 20); cuMemAlloc(&b, {size});"))
    assert gpumemlab.explain(traced.files[0]).cause == traced.analysis.cause == cause


def test_in_a_notebook_the_verdict_leads_and_names_stay_text(build):
    traced = gpumemlab.trace(build("cuMemAlloc(&a, 8);", source="<b>.c"))
    page = traced._repr_html_()
    assert "<b>.c" not in page
    assert page.index("&lt;b&gt;.c:10") < page.index(str(traced.files[0]))


def test_managed_blocks_replay_on_the_windows_gpu(build):
    traced = gpumemlab.trace(build("for (int i = 0; i < 1000; i++) cuMemAllocManaged(&a, 400, 1);"))
    assert gpumemlab.cost(traced.files[0], device="sim:rtx2070-windows").peak_bytes == 1000 * 65_536


def test_threads_that_swap_addresses_keep_their_order(build):
    worker = """void *work(void *size) { CUdeviceptr block;
    for (int i = 0; i < 5000; i++) { cuMemAlloc(&block, (size_t)size); cuMemFree(block); } return 0; }"""
    body = """pthread_t threads[4]; for (long i = 0; i < 4; i++) pthread_create(&threads[i], 0, work, (void *)(i + 1));
    for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);"""
    found = traced_rows(build(body, worker), "op", "size")
    for size in "1234":
        assert [row for row in found if row.endswith(size)] == [f"alloc {size}", f"free {size}"] * 5000


def test_children_have_their_own_traces(build):
    body = """if (count > 1) return cuMemAlloc(&a, 22);
    cuMemAlloc(&a, 111);
    if (!fork()) { cuMemFree(a); cuMemAlloc(&a, 3); execl("./app", "app", "child", NULL); }
    wait(0); cuMemAlloc(&a, 444);"""
    traced = gpumemlab.trace(["sh", "-c", build(body)], out="both.csv")
    assert [rows(path, "op", "size") for path in traced.files] == [["alloc 111", "alloc 444"], ["alloc 22"]]
    assert traced.files[0] == Path("both.csv")
    assert len(traced.analysis.gpus) == 2


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_a_crash_or_kill_loses_nothing(build, number):
    body = f"setrlimit(RLIMIT_CORE, &(struct rlimit){{0, 0}}); for (int i = 0; i < 5000; i++) cuMemAlloc(&a, 8); raise({number});"
    traced = gpumemlab.trace(build(body))
    assert rows(traced.files[0], "size", "where") == ["8 app.c:10"] * 5000
    assert traced.exit_code == 128 + number
    assert f"ended by signal {number}" in repr(traced)


WAITS = 'cuMemAlloc(&a, 8); puts("ready"); fflush(stdout); getchar(); cuMemAlloc(&a, 9);'


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_tracer_goes_to_the_program(build, number):
    program = build(f"signal({number}, leave); {WAITS}", "void leave(int number) { _exit(40); }")
    with start("trace", "--out", "app.csv", "--", program, stdin=subprocess.PIPE, start_new_session=True) as tracer:
        tracer.stdout.readline()
        tracer.send_signal(number)
        assert tracer.wait() == 40
    assert rows("app.csv", "size") == ["8"]


def test_events_outlive_a_kill_of_the_tracer_too(build):
    with start("trace", "--", build(WAITS), stdin=subprocess.PIPE, start_new_session=True) as tracer:
        tracer.stdout.readline()
        os.killpg(tracer.pid, signal.SIGKILL)
        tracer.stdout.read()
    [left] = Path().glob("*.recording")
    (left / "mine.events").touch()
    assert traced_rows([left], "size", "where") == ["8 app.c:10"]
    assert os.listdir(left) == ["mine.events"]


def test_a_process_that_outlives_the_command_keeps_its_events(build):
    build(
        'cuMemAlloc(&a, 8); fopen("ready", "w"); while (access("go", F_OK)) usleep(1000); cuMemAlloc(&a, 9); fopen("done", "w");'
    )
    try:
        traced = gpumemlab.trace(["sh", "-c", "./app & until [ -e ready ]; do sleep 0.01; done"])
    finally:
        Path("go").touch()
    assert "still runs" in repr(traced)
    wait_for(Path("done").exists)
    assert traced_rows(list(Path().glob("*.recording")), "size") == ["8", "9"]


def test_a_limit_on_file_size_stops_the_trace_but_not_the_program(build):
    build("for (int i = 0; i < 50000; i++) cuMemAlloc(&a, 8); return 3;")
    traced = gpumemlab.trace(["bash", "-c", "ulimit -f 100; ./app"])
    assert traced.exit_code == 3 and 1000 < len(rows(traced.files[0])) < 3000
    assert "traced only in part" in repr(traced).splitlines()[0]

    traced = gpumemlab.trace(["bash", "-c", "ulimit -f 0; ./app"])
    assert (traced.exit_code, traced.files) == (3, [])
    assert "not traced" in repr(traced)


def test_the_trace_stops_at_the_limit(build, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_EVENTS", 50)
    traced = gpumemlab.trace(build("for (int i = 0; i < 100; i++) cuMemAlloc(&a, 8);"))
    assert 30 < len(rows(traced.files[0])) < 50
    assert "limit" in repr(traced).splitlines()[0]


LIBRARY = """namespace thrust { namespace detail {
template <class T> struct storage { CUdeviceptr at; __attribute__((INLINE)) storage(int n) { cuMemAlloc(&at, n); asm(""); } };
} }
namespace grid { template <class T> __attribute__((noinline)) void fill(T n) { thrust::detail::storage<T> cells(n); asm(""); } }"""


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ("-g -O0 -DINLINE=noinline", "app.cpp:103"),
        ("-g -O2 -DINLINE=always_inline", "app.cpp:103"),
        ("-g -O2 -DINLINE=always_inline -no-pie", "app.cpp:103"),
        ("-O2 -DINLINE=noinline", "grid::fill"),
        ("-O2 -DINLINE=noinline -s", "app"),
    ],
)
def test_the_blame_skips_library_frames(build, options, where):
    traced = gpumemlab.trace(build("grid::fill(5);", LIBRARY, ["-fno-exceptions", *options.split()], "app.cpp"))
    assert rows(traced.files[0], "where") == [where]
    assert ("build with -g" in repr(traced)) == ("-g" not in options)


@pytest.mark.parametrize("sites", [3, 40])
def test_stacks_that_differ_only_in_the_caller_are_told_apart(build, sites):
    calls = "".join(f"\nthrust::detail::storage<int>{{{line}}};" for line in range(11, 11 + sites))
    options = ["-g", "-DINLINE=noinline", "-fno-exceptions"]
    program = build(f"for (int i = 0; i < 3; i++) {{ {calls} }}", LIBRARY, options, "app.cpp")
    assert traced_rows(program, "size", "where") == [f"{line} app.cpp:{line}" for line in range(11, 11 + sites)] * 3


@pytest.mark.parametrize(("options", "where"), [(["-g"], "app.c:10"), ([], "main")])
def test_the_blame_skips_a_statically_linked_library(toolchain, options, where):
    Path("fft.c").write_text(
        "#include <cuda.h>\nCUdeviceptr at; void x7() { cuMemAlloc(&at, 8); } void cufftPlan1d() { x7(); }"
    )
    toolchain.compile("-c", "fft.c")
    program = toolchain.build("cufftPlan1d();", "void cufftPlan1d();", [*options, "fft.o"])
    assert traced_rows(program, "where") == [where]


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("std::vector<int, std::allocator<int> > grid::cells<a<b>, 2>(int (*)(int)) const", "grid::cells"),
        ("(anonymous namespace)::load(char const*) [clone .constprop.0]", "load"),
        ("main::{lambda(int)#1}::operator()(int) const", "main::{lambda#1}::operator"),
        ("??", ""),
    ],
)
def test_function_names_are_short(signature, name):
    assert function_name(signature) == name


PYTHON = """import ctypes, threading, sys
driver = ctypes.{}(sys.argv[1])
driver.cuInit(0)
def take(size):
    driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), size)
driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 1)
threading.Thread(target=take, args=[2]).start()
"""


@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def test_a_python_program_is_blamed_at_its_own_lines(toolchain, loader):
    Path("job é.py").write_text(PYTHON.format(loader))
    [path] = gpumemlab.trace([sys.executable, "job é.py", toolchain.driver]).files
    assert rows(path, "size", "where") == ["1 job é.py:6", "2 job é.py:5"]


def test_no_finalizer_of_the_program_runs_on_another_thread(toolchain, capfd):
    job = """
import gc
threads = []
class Resource:
    def __del__(self):
        threads.append(threading.get_ident())
def take_at(depth):
    return take_at(depth - 1) if depth else take(100)
gc.set_threshold(5)
for turn in range(600):
    resource = Resource()
    resource.cycle = resource
    take_at(turn % 7)
del resource
gc.collect()
print(threads.count(threading.get_ident()), gc.isenabled())
"""
    Path("job.py").write_text(PYTHON.format("CDLL").rpartition("threading.Thread")[0] + job)
    gpumemlab.trace([sys.executable, "job.py", toolchain.driver])
    assert capfd.readouterr().out == "600 True\n"


def test_a_lock_that_the_gils_holder_waits_for_is_no_deadlock(toolchain):
    library = """pthread_mutex_t lock; volatile int wanted;
    void take(void) { pthread_mutex_lock(&lock); cuInit(0); puts(""); fflush(stdout); while (!wanted); CUdeviceptr at; cuMemAlloc(&at, 8); pthread_mutex_unlock(&lock); }
    void want(void) { wanted = 1; pthread_mutex_lock(&lock); }"""
    toolchain.build("", library, ["-g", "-shared", "-fPIC"])
    Path("job.py").write_text(
        "import ctypes, threading\nthreading.Thread(target=ctypes.CDLL('./app').take).start()\ninput()\nctypes.PyDLL('./app').want()"
    )
    with start("trace", "--out", "job.csv", "--", sys.executable, "job.py", stdin=subprocess.PIPE) as tracer:
        tracer.stdout.readline()
        tracer.communicate("\n", timeout=60)
    assert rows("job.csv", "size", "where") == ["8 app.c:101"]


def test_only_an_earlier_trace_is_ever_replaced(build):
    program = build("cuMemAlloc(&a, 8);")
    assert gpumemlab.trace(program).files != gpumemlab.trace(program).files
    assert gpumemlab.trace(program, "old.csv").files == gpumemlab.trace(program, "old.csv").files == [Path("old.csv")]
    Path("data.csv").write_text("name,size\nbolt,4\n")
    Path("model.pickle").write_bytes(pickle.dumps({"weights": [1, 2]}))
    for out in "app", "app.c", ".", "/dev/null", "data.csv", "model.pickle":
        with pytest.raises(gpumemlab.InputError, match="cannot write the trace"):
            gpumemlab.trace(program, out=out)


@pytest.mark.parametrize("words", [["./app", "log.csv"], ["./app", "--to=./log.csv"], ["sh", "-c", "./app >log.csv"]])
def test_a_file_that_the_command_names_is_not_taken_for_the_trace(words):
    with pytest.raises(gpumemlab.InputError, match="the command itself"):
        gpumemlab.trace(words, out="log.csv")


def test_the_programs_own_output_survives(build):
    program = build('cuMemAlloc(&a, 8); fputs("results", fopen("mine.csv", "w"));')
    [path] = gpumemlab.trace(program, out="mine.csv").files
    assert (Path("mine.csv").read_text(), rows(path, "size")) == ("results", ["8"])
    redirected = f"{sys.executable} -m gpumemlab trace --out log -- ./app > log"
    assert subprocess.run(redirected, shell=True, capture_output=True).returncode == 2


def test_a_program_that_never_used_cuda_gets_one_sentence():
    done = cli("trace", "--", "sh", "-c", "exit 5")
    assert (done.returncode, os.listdir()) == (5, [])
    assert done.stderr.startswith("sh never used CUDA") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("STAND_IN_CUPTI_TAKEN", "1", "another profiler holds CUPTI"),
        ("STAND_IN_CUPTI_TOO_NEW", "1", "CUPTI does not start"),
        ("GPUMEMLAB_CUPTI", __file__, "CUPTI does not load"),
        ("GPUMEMLAB_CUPTI", _ctypes.__file__, "CUPTI does not load"),
    ],
)
def test_a_program_runs_on_when_cupti_fails(build, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    traced = gpumemlab.trace(build("return 4 + cuMemAlloc(&a, 8);"))
    [sentence] = repr(traced).splitlines()
    assert (traced.exit_code, traced.files) == (4, [])
    assert said in sentence


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("PATH", "", "needs a C compiler"),
        ("CC", "false", "false cannot build the recorder"),
        ("GPUMEMLAB_CUPTI", "nowhere.so", "nowhere.so, which is no file"),
        ("CUDA_INJECTION64_PATH", "other.so", "another profiler is attached"),
    ],
)
def test_what_is_missing_is_said_before_the_program_runs(monkeypatch, tmp_path_factory, variable, value, said):
    monkeypatch.setenv("GPUMEMLAB_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(gpumemlab.RunError, match=said):
        gpumemlab.trace(["/bin/sh", "-c", "> ran"])
    assert os.listdir() == []


def test_a_built_recorder_needs_no_compiler(monkeypatch):
    built = tracing.built_recorder()
    monkeypatch.setenv("PATH", "")
    assert tracing.built_recorder() == built


def test_other_platforms_and_missing_programs_are_refused(monkeypatch):
    with pytest.raises(gpumemlab.InputError, match="cannot run ./absent: No such file"):
        gpumemlab.trace("./absent")
    assert os.listdir() == []
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(gpumemlab.RunError, match="only on Linux"):
        gpumemlab.trace("app.exe")


def test_cupti_is_found_without_being_named(monkeypatch):
    monkeypatch.delenv("GPUMEMLAB_CUPTI")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    found = script("from gpumemlab.programs.record.tracing import find_cupti; print(find_cupti())")
    assert Path(found.strip()).is_file() and "libcupti.so" in found


@pytest.fixture
def job(toolchain, monkeypatch):
    """Traces Python code that may import the stand-ins for PyTorch and CuPy, in a Python that lacks gpumemlab."""
    toolchain.build("", "int take(size_t size) { CUdeviceptr at; return cuMemAlloc(&at, size); }", ["-shared", "-fPIC"])
    monkeypatch.setenv("STAND_IN_POOL", str(Path("app").rename("libc10_cuda.so").absolute()))
    pools = TESTS / "stand_in_pools"
    monkeypatch.setenv("PYTHONPATH", f"{pools}/torch_only/site-packages:{pools}/site-packages:{Path.cwd()}")

    def traced(code, **options):
        Path("job.py").write_text(f"import ctypes, os, sys; MiB = 1 << 20\n{code}")
        return gpumemlab.trace([sys._base_executable, "job.py"], **options)

    return traced


TRAINING = """import torch
assert not torch.state.started
weights, optimizer = torch.empty(20 * MiB), torch.SGD()
torch.pool.cuStreamCreate(None, 0); torch.pool.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 8 * MiB)
while True:
    torch.empty(40 * MiB)
    optimizer.step()
"""


@pytest.mark.parametrize(("out", "suffix"), [(None, ".pickle"), ("job.csv", ".csv")])
def test_a_pytorch_job_is_recorded_inside_and_outside_its_pool_for_some_steps(job, out, suffix):
    traced = job(TRAINING, steps=3, out=out)
    [path] = traced.files
    assert (traced.exit_code, path.suffix) == (0, suffix)
    inside = gpumemlab.read_trace(path)
    assert (len(inside.steps), inside.where) == (3, ["job.py:4", *["job.py:7"] * 3])
    assert account(traced) == {"context": CONTEXT_BYTES, "pool": 60 * MiB, "allocations": 8 * MiB, "streams": 2 * MiB}
    assert gpumemlab.cost(path, device="sim:h100").allocator == "torch"


@pytest.mark.parametrize("ending", ["raise", "os._exit(1)"])
def test_a_job_that_dies_of_out_of_memory_is_saved(job, ending):
    traced = job(
        f"import torch\nkept = torch.empty(800 * MiB)\ntry: torch.empty(400 * MiB)\nexcept Exception: {ending}"
    )
    found = gpumemlab.explain(traced.files[0])
    assert (traced.exit_code, traced.files[0].suffix, found.cause) == (1, ".pickle", "shortage")


def test_each_process_has_a_file_however_it_ends(job):
    traced = job("""import multiprocessing, threading, torch
def rank(size):
    kept = torch.empty(size * MiB)
    if size == 40:
        lock = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(lock)
        threading.Timer(0.1, os.kill, [os.getpid(), 15]).start()
        ctypes.CDLL(None).pthread_mutex_lock(lock)  # for ever, as in a collective with a dead rank
ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[size]) for size in (20, 40)]
for each in ranks: each.start()
for each in ranks: each.join()
assert [each.exitcode for each in ranks] == [0, -15]""")
    assert traced.exit_code == 0 and {path.suffix for path in traced.files} == {".pickle"}
    assert [list(gpumemlab.read_trace(path).sizes) for path in traced.files] == [[40 * MiB], [20 * MiB]]


def test_a_job_keeps_its_own_way_of_ending(job):
    traced = job("""import multiprocessing, signal, time, torch
kept = torch.empty(20 * MiB)
with multiprocessing.get_context("fork").Pool(1) as pool:  # its end sends the worker a SIGTERM
    pool.apply(os.getpid)
earlier = signal.signal(15, lambda *details: (earlier(*details), time.sleep(0.2), sys.exit(7)))
os.kill(os.getpid(), 15)
time.sleep(60)""")
    assert (traced.exit_code, [path.suffix for path in traced.files]) == (7, [".pickle"])


def test_the_users_own_sitecustomize_history_and_profiler_work(job):
    Path("sitecustomize.py").write_text("MINE = 7")
    traced = job("""import sitecustomize, torch
assert sitecustomize.MINE == 7 and not any("injected" in folder for folder in sys.path)
for _ in range(5): torch.empty(20 * MiB)
torch.cuda.memory._record_memory_history(max_entries=100)
kept = torch.empty(20 * MiB)
assert len(torch.cuda.memory._snapshot()["device_traces"][0]) == 1
torch.cuda.memory._record_memory_history(None)
assert torch.autograd.profiler._prepare_profiler() == 0""")
    assert traced.exit_code == 0 and len(gpumemlab.read_trace(traced.files[0]).sizes) == 5
    assert "profiler" in repr(traced).splitlines()[0]


def test_a_profiler_that_starts_before_cuda_gets_cupti(job):
    traced = job("""import torch
take_cupti = torch.pool.cuptiSubscribe
torch.pool.cuptiSubscribe = lambda *details: torch.init() or take_cupti(*details)
assert torch.autograd.profiler._prepare_profiler() == 0
kept = torch.empty(20 * MiB)""")
    assert traced.exit_code == 0 and traced.analysis.requested_peak_bytes == 20 * MiB
    assert traced.analysis.process_peak_bytes is None


def test_cupys_pool_is_recorded_in_every_thread(job):
    traced = job("""import cupy, threading
ctypes.CDLL("libcuda.so.1").cuInit(0)
kept = cupy.empty(1000)
threading.Thread(target=lambda: cupy.empty(2000)).start()""")
    expected = ["alloc 1000 cupy-pool job.py:4", "alloc 2000 cupy-pool job.py:5", "free 2000 - -"]
    assert rows(traced.files[0], "op", "size", "allocator", "where") == expected


@pytest.mark.parametrize("steps", [0, -1, 1.5])
def test_a_bad_number_of_steps_is_rejected(steps):
    with pytest.raises(gpumemlab.InputError, match="steps"):
        gpumemlab.trace("true", steps=steps)


def test_rules_that_cannot_be_measured_set_no_budget(build):
    traced = gpumemlab.trace(build("cuMemAlloc(&a, 8); cuMemAlloc(&b, 2L << 30);"))
    assert "sim:h100" in traced.notes[-1]
    assert traced.analysis.fits is False
