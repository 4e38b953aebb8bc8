import gzip
import os
import pickle
import struct
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA

from gpumemlab import InputError
from gpumemlab.model.trace import AccountRow, FailedAllocation, Trace
from gpumemlab.programs.analyse.readers.frames import NO_FRAME, user_line
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.readers.traces import is_trace, parse_traces, write_trace, write_traces
from gpumemlab.programs.analyse.sources import read_trace

CLEAN = "op,id,size\nalloc,a,1048577\nalloc,b,2000\nfree,a,1048577\nalloc,c,512\n"


def read_traces(path):
    return parse_traces(path.read_text(), path.name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeffMy trace,,\n,,\n"
        + CLEAN.replace("op,id,size", "OP, Id ,Size (bytes)").replace("alloc", "Alloc")
        + ",,\n\n",
        CLEAN.replace("1048577", '"1,048,577"').replace("2000", '"2,000"').rstrip(),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1048577", "1.048.577").replace("512", "512,00"),
        "size,note,op,id\n1048577,x,alloc,a\n2000.0,,alloc,b\n,,free,a\n512,,alloc,c\n",
        CLEAN.replace("free,a,1048577", "free,a"),
        CLEAN.replace("\n", ",H100,default\n").replace("size,H100,default", "size,gpu,stream"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("alloc,b", '# a "note, with, many, commas, here\nop,id,size\nalloc,b'),
        CLEAN.replace("512", "512,,"),
        CLEAN.replace(",a,", ', "a"  , ').replace("512", '"512" '),
        CLEAN.replace("size\n", "size\n# a note\n").replace("\n", "\r"),
        ("Größen\n" + CLEAN).encode("cp1252"),
        gzip.compress(CLEAN.encode(), mtime=0),  # it becomes the test's id, on which all workers must agree
        CLEAN.replace("alloc,c", "free,0x0,0\nfree,(nil),\nfree,0,\nalloc,0x0,0\nalloc,0x0,0\nalloc,c"),
    ],
)
def test_a_trace_as_people_save_it(write, text):
    assert list(read_trace(write(text)).rows()) == list(read_trace(write(CLEAN)).rows())


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("free,z,1\n", "not allocated"),
        ("alloc,b,1\n", "allocated again"),
        ("alloc,d,-4\n", "negative"),
        ("alloc,d", "cut off"),
        ("free,b,20", "cut off"),
        ("all", "cut off"),
        ("alloc,d,1.07E+09\n", "lost digits"),
        ("alloc,d,4.000\n", "could be 4 or 4000"),
        ('alloc,"d,1\n', "quotation mark"),
        ("alloc,d,1,024\n", "separator in a number"),
    ],
)
def test_a_bad_line_is_named(write, last, message):
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        read_trace(write(CLEAN + last))


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*'01.,;"\n\0-e ²٣', "alloc,", "free,", "a,", "op,id,size\n"]), max_size=14).map("".join)
)
def test_no_text_crashes_the_reader(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text(CLEAN + text, encoding="utf-8")
    with suppress(InputError):
        assert min(read_trace(path).sizes) >= 0


@pytest.mark.parametrize(
    ("ending", "may_be_cut"), [("alloc,d,40", True), ("alloc,d,40\n", False), ("free,c,512", False)]
)
def test_a_cut_that_would_not_show_is_suspected(write, ending, may_be_cut):
    assert read_traces(write(CLEAN + ending)).may_be_cut == may_be_cut


def test_rmm_logs_a_failure_and_streams(write):
    log = "Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x7f00,600,0x0\n1,0,allocate failure,0x0,400,0x5a\n"
    trace = read_trace(write(log))
    assert (trace.streams, trace.failures) == ([0], [FailedAllocation(1, 400, stream=0x5A)])


def test_all_that_a_trace_holds_survives_a_file(tmp_path):
    trace, other = Trace(), Trace()
    trace.allocate("a", 400, "my, app.cu:12", "managed", 7, 2)
    trace.steps.append(1)
    trace.fail(2**64 - 1, "app.cu:13", "async", 7, free_bytes=1234)
    trace.free("a")
    trace.trims.append(2)
    trace.deleted_pools[2] = 2
    trace.account += [AccountRow("context", 552_599_552), AccountRow("unexplained", -4096, "app.cu:3")]
    other.account.append(AccountRow("graphs", 1 << 30, "f<int, 2>"))
    write_trace(tmp_path / "one.csv", trace)
    write_traces(tmp_path / "two.csv", {1: trace, 3: other})
    assert read_trace(tmp_path / "one.csv") == trace
    assert read_traces(tmp_path / "two.csv").by_gpu == {1: trace, 3: other}


def test_no_text_of_a_trace_is_written_as_a_formula(tmp_path):
    trace = Trace(account=[AccountRow("=cause", -1, "=kernel")])
    trace.allocate("=id", 1, "=line", "=allocator")
    trace.free("=id")
    trace.fail(1, "=line", "=allocator")
    write_trace(tmp_path / "trace.csv", trace)
    text = (tmp_path / "trace.csv").read_text()
    assert text.count("'=") == text.count("=") == 8


def test_a_block_is_freed_on_its_own_gpu(write):
    by_gpu = read_traces(write("op,id,size,gpu\nalloc,a,1,0\nalloc,b,2,cuda:1\nfree,a,,1\n")).by_gpu
    assert [list(trace.unfreed) for trace in by_gpu.values()] == [[], ["b"]]


def test_a_trace_is_told_from_a_log(write):
    assert is_trace(write(CLEAN, "trace.log")) and is_trace(write(gzip.compress(pickle.dumps({})), "snapshot"))
    assert not is_trace(write("op=3 id=7 size=512\nCUDA out of memory\n"))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_is_read(write, protocol):
    data = [{"name": "r" * (n % 300), "size": 7**n % 2**60, "frames": [(n, 0.5, None)]} for n in range(400)]
    assert load_pickle(write(pickle.dumps(data, protocol))) == data


def test_a_pickle_runs_no_code(write, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="holds only data"):
        load_pickle(write(pickle.dumps([Trap()])))
    assert not (tmp_path / "ran").exists()


LOAD_UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from gpumemlab import InputError
from gpumemlab.programs.analyse.readers.pickles import load_pickle

resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
limits = resource.getrlimit(resource.RLIMIT_DATA)
try:
    load_pickle(Path(sys.argv[1]))
except InputError as error:
    print(error)
assert resource.getrlimit(resource.RLIMIT_DATA) == limits
print(Path("/proc/self/status").read_text().partition("VmPeak:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap a process's growth")
@pytest.mark.parametrize(
    "damage",
    [
        pickle.LONG_BINPUT + struct.pack("<I", 100_000_000),  # which takes 16 bytes for each index below it
        pickle.PUT + b"100000000\n",
        pickle.BINBYTES + struct.pack("<I", 1_600_000_000),
        pickle.BINUNICODE8 + struct.pack("<Q", 1_600_000_000),
    ],
    ids=["index", "index as text", "length of bytes", "length of text"],
)
def test_a_small_damaged_pickle_takes_no_gigabytes(write, damage):
    path = write(pickle.PROTO + b"\x04" + pickle.EMPTY_LIST + damage + pickle.STOP, "damaged.pickle")
    output = subprocess.check_output([sys.executable, "-c", LOAD_UNDER_A_CAP, path], text=True)
    message, peak_kib = output.splitlines()
    assert "damaged.pickle is not a readable PyTorch snapshot: it is damaged" in message
    assert int(peak_kib) < 1 << 20


LINEAR = "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py", 5, "forward"
LIBRARY = "/env/lib/python3.12/site-packages/timm/vit.py", 6, "forward"
NATIVE = "CUDACachingAllocator.cpp", 0, "c10::cuda::malloc(unsigned long)"


@pytest.mark.parametrize(
    ("stack", "line"),
    [
        ([NATIVE, LINEAR, LIBRARY, ("/home/me/net.py", 7, "forward"), ("/home/me/train.py", 8, "main")], "net.py:7"),
        ([LINEAR, LIBRARY, ("/usr/lib/python3.12/threading.py", 9, "run")], "vit.py:6"),
        ([(r"C:\Python\Lib\site-packages\torch\_tensor.py", 1, "f"), (r"C:\Users\me\run.py", 3, "g")], "run.py:3"),
        ([("/tmp/torchinductor_me/ab/cab.py", 90, "call"), ("/home/me/torch/train.py", 4, "main")], "train.py:4"),
        ([("/tmp/torchinductor_me/ab/cab.py", 90, "call"), (LINEAR[0], 2, "backward")], "backward pass"),
        ([NATIVE, ("??", 0, "torch::autograd::generated::MmBackward0::apply(x)")], "backward pass (MmBackward0)"),
        ([NATIVE, ("/src/app.cpp", 12, "step(at::Tensor)")], "app.cpp:12"),
        ([("/home/me/net/__init__.py", 2, "f")], "net/__init__.py:2"),
        ([], NO_FRAME),
    ],
)
def test_the_line_is_the_users_own(stack, line):
    assert user_line([dict(zip(("filename", "line", "name"), frame, strict=True)) for frame in stack]) == line


def test_a_trace_that_an_earlier_release_wrote_opens_whole(tmp_path):
    stored = DATA / "traces" / "stored" / "two-gpus.csv"
    first, second = read_traces(stored).by_gpu.values()
    assert list(first.rows()) == [("alloc", "a", 400), ("alloc", "0x7f00", 3 << 30), ("free", "a", 400)]
    assert (first.where, first.allocators) == (["my, app.cu:12", "train.py:7"], ["managed", "torch"])
    assert (first.streams, first.pools, first.steps, first.trims) == ([7, 0], [0, 2], [2], [3])
    assert first.failures == [FailedAllocation(2, 1 << 40, "app.cu:13", "async", 7, 1234)]
    assert list(second.rows()) == [("alloc", "a", 9)] == list(read_trace(stored, gpu=3).rows())
    assert read_trace(stored) == first
    write_traces(tmp_path / "again.csv", {0: first, 3: second})
    assert (tmp_path / "again.csv").read_text() == stored.read_text()
