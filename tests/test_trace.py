"""`trace`, with the real recorder in programs that are linked to a stand-in for the driver and CUPTI."""

import csv
import os
import signal
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from support import TESTS, cli, start, wait_for

import gpumemlab
from gpumemlab.programs.record import injection
from gpumemlab.programs.record.lines import function_name

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")

MiB = 1 << 20
INCLUDES = "".join(
    f"#include <{name}.h>\n" for name in ["cuda", "pthread", "signal", "stdio", "sys/wait", "sys/resource", "unistd"]
)
MAIN = "CUdeviceptr a, b;\nint main(int count, char **words) {{ cuInit(0);\n{}\n}}\n"


class Toolchain:
    def __init__(self, folder):
        self.folder, self.driver = folder, folder / "libcuda.so.1"
        self.headers = distribution("nvidia-cuda-cupti").locate_file("nvidia/cu13/include")
        self.compile(TESTS / "stand_in" / "driver.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", self.driver)
        (folder / "libcupti.so.13").symlink_to(self.driver)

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
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def build(toolchain):
    return toolchain.build


def rows(path, *columns):
    with open(path, newline="") as file:
        return [" ".join(row.get(column) or "-" for column in columns) for row in csv.DictReader(file)]


def traced_rows(program, *columns):
    [path] = gpumemlab.trace(program).files
    return rows(path, *columns)


def test_every_kind_of_call_is_recorded_with_its_line_stream_and_gpu(build):
    body = """size_t pitch; CUmemAllocationProp kind = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1}};
    cuMemAlloc(&a, 100);
    cuMemAllocPitch(&b, &pitch, 1000, 10, 4);
    cuMemAllocManaged(&b, 300, CU_MEM_ATTACH_GLOBAL);
    cuMemAllocAsync(&b, 400, (CUstream)0x7000);
    cuMemFreeAsync(b, (CUstream)0x7000);
    cuMemAllocFromPoolAsync(&b, 500, (CUmemoryPool)1, (CUstream)0x6000);
    cuMemCreate(&b, 2 << 20, &kind, 0);
    cuMemRelease(b);
    cuMemAlloc(&b, 1L << 40);
    cuCtxSetCurrent((CUcontext)1); cuMemFree(a);"""
    assert traced_rows(build(body), "gpu", "op", "size", "allocator", "stream", "where", "free") == [
        "0 alloc 100 malloc 0 app.c:11 -",
        "0 alloc 10240 malloc 0 app.c:12 -",
        "0 alloc 300 managed 0 app.c:13 -",
        "0 alloc 400 async 1 app.c:14 -",
        "0 free 400 - - - -",
        f"0 refused {1 << 40} malloc 0 app.c:19 {(1 << 30) - 10640}",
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
    cuDevicePrimaryCtxReset(0); cuMemAlloc(&a, 2048);
    cuDevicePrimaryCtxReset(0);"""
    traced = gpumemlab.trace(build(body))
    assert rows(traced.files[0], "op", "size") == ["alloc 1024", "free 1024", "alloc 2048"]
    assert "app.c:10 never freed 1 KiB, which a reset" in repr(traced)


def test_the_answer_says_what_it_leaves_out(build):
    traced = gpumemlab.trace(build("CUarray array; cuArrayCreate(&array, 0); cuMemAlloc(&a, 1);"))
    assert "Left out: 1 CUDA array or graph allocation from app.c:10" in repr(traced)


def test_the_verdict_names_waste_leaks_and_refusals_and_the_program_keeps_its_streams(build):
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
    assert any("app.c:11 makes 100,000 blocks of 400 B; one flat block saves 10 MiB" in line for line in said)
    assert any("app.c:12" in line and "never freed" in line.lower() for line in said)
    assert any("app.c:13" in line and "refused" in line for line in said)
    assert sorted(os.listdir()) == ["app", "app.c", "app.csv"]


@pytest.mark.parametrize(("size", "cause"), [("2L << 30", "shortage"), ("-4096", "bad-size")])
def test_a_refusal_gets_the_cause_that_explain_gives(build, size, cause):
    traced = gpumemlab.trace(build(f"cuMemAlloc(&a, 1 << 20); cuMemAlloc(&b, {size});"))
    assert gpumemlab.explain(traced.files[0]).cause == cause
    assert repr(traced).splitlines()[1].startswith(f"Cause of the refusal: {cause}. ")


def test_in_a_notebook_the_verdict_leads_and_names_stay_text(build):
    traced = gpumemlab.trace(build("cuMemAlloc(&a, 8);", source="<b>.c"))
    page = traced._repr_html_()
    assert "<b>.c" not in page
    assert page.index("&lt;b&gt;.c:10") < page.index(str(traced.files[0]))


def test_managed_blocks_replay_on_the_windows_card(build):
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
    assert len(traced.verdicts) == 2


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
    (left / "mine.notes").touch()
    assert traced_rows([left], "size", "where") == ["8 app.c:10"]
    assert os.listdir(left) == ["mine.notes"]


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


def test_a_full_disk_stops_the_trace_but_not_the_program(build):
    body = """signal(SIGXFSZ, SIG_IGN); setrlimit(RLIMIT_FSIZE, &(struct rlimit){300000, 300000});
    for (int i = 0; i < 5000; i++) cuMemAlloc(&a, 8);"""
    traced = gpumemlab.trace(build(body))
    assert (traced.exit_code, len(rows(traced.files[0]))) == (0, 4096)
    assert "traced only in part" in repr(traced)


def test_the_trace_stops_at_the_limit(build, monkeypatch):
    monkeypatch.setattr(injection, "MAX_EVENTS", 10)
    traced = gpumemlab.trace(build("for (int i = 0; i < 20; i++) cuMemAlloc(&a, 8);"))
    assert len(rows(traced.files[0])) == 10
    assert "limit of 10 events" in repr(traced)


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


def test_a_python_program_is_blamed_at_its_own_lines(toolchain):
    Path("job é.py").write_text(PYTHON.format("CDLL"))
    [path] = gpumemlab.trace([sys.executable, "job é.py", toolchain.driver]).files
    assert rows(path, "size", "where") == ["1 job é.py:6", "2 job é.py:5"]


def test_a_call_that_holds_the_gil_is_recorded_too(toolchain):
    Path("job.py").write_text(PYTHON.format("PyDLL"))
    assert traced_rows([sys.executable, "job.py", toolchain.driver], "size") == ["1", "2"]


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


def test_no_file_of_the_user_is_replaced(build):
    program = build("cuMemAlloc(&a, 8);")
    assert gpumemlab.trace(program).files != gpumemlab.trace(program).files
    for out in "app", "app.c", ".", "/dev/null":
        with pytest.raises(gpumemlab.InputError, match="cannot write the trace"):
            gpumemlab.trace([program, "app.c"], out=out)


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
    built = injection.built_recorder()
    monkeypatch.setenv("PATH", "")
    assert injection.built_recorder() == built


def test_other_platforms_and_missing_programs_are_refused(monkeypatch):
    with pytest.raises(gpumemlab.InputError, match="cannot run ./absent: No such file"):
        gpumemlab.trace("./absent")
    assert os.listdir() == []
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(gpumemlab.RunError, match="only on Linux"):
        gpumemlab.trace("app.exe")


@pytest.mark.parametrize(
    "place",
    [
        "packages/nvidia/cu13/lib/libcupti.so.13",
        "packages/nvidia/cuda_cupti/lib/libcupti.so.12",
        "conda/lib/libcupti.so.13",
        "toolkit/extras/CUPTI/lib64/libcupti.so.12",
        "toolkit/lib64/libcupti.so.11.8",
    ],
)
def test_cupti_is_found_where_each_installer_puts_it(monkeypatch, tmp_path, place):
    monkeypatch.delenv("GPUMEMLAB_CUPTI")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "packages")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setattr(injection, "SYSTEM_ROOTS", [])
    for name in "PATH", "CONDA_PREFIX", "CUDA_PATH", "LD_LIBRARY_PATH":
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    with pytest.raises(gpumemlab.RunError, match="CUPTI library, which was not found"):
        injection.find_cupti()
    (tmp_path / place).parent.mkdir(parents=True)
    (tmp_path / place).touch()
    assert injection.find_cupti() == str(tmp_path / place)
