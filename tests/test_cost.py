import gzip
import os
import pickle
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.store.traces import read_trace

CLEAN = "op,id,size\nalloc,a,1048577\nalloc,b,2000\nfree,a,1048577\nalloc,c,512\n"
SNAPSHOT = gzip.decompress((DATA / "traces/resnet18-snapshot.pickle.gz").read_bytes())


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def cost(trace, allocator=None, device="sim:h100"):
    return gpumemlab.cost(trace, allocator, device)


def trace_of(*sizes, free=()):
    trace = Trace()
    for name, size in enumerate(sizes):
        trace.allocate(name, size)
    for name in free:
        trace.free(name)
    return trace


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
    (path := tmp_path_factory.getbasetemp() / "fuzz.csv").write_text(CLEAN + text, encoding="utf-8")
    with suppress(InputError):
        assert min(read_trace(path).sizes) >= 0


def test_each_part_is_where_it_belongs():
    assert cost(trace_of(2 * MiB + 1)).parts == {
        "requested": 2 * MiB + 1, "rounding": 511, "page_tails": 2 * MiB - 512, "stranded_gaps": 0, "pool_cache": 0,
    }  # fmt: skip
    halves = cost(trace_of(MiB + 512, MiB + 512, 100))
    assert halves.parts["stranded_gaps"] == 2 * MiB - 1536 and halves.worst_sizes[0]["size_bytes"] == MiB + 512
    (cached := trace_of(4 * MiB, free=[0])).allocate("larger", 6 * MiB)
    assert cost(cached, "cupy-pool").parts["pool_cache"] == 4 * MiB


@pytest.mark.parametrize("allocator", H100.allocators)
@given(seed=st.integers(0, 1000))
def test_the_parts_add_up(allocator, seed):
    priced = cost(random_trace(seed, 150, 30 * MiB, GiB), allocator)
    assert sum(priced.parts.values()) == priced.peak_bytes and min(priced.parts.values()) >= 0


def test_the_first_refusal_is_named():
    priced = cost(trace_of(GiB, 0, 700_000_000, 800_000_000), device="sim:gtx690-windows")
    assert priced.first_refused == {"event": 4, "id": 3, "size_bytes": 800_000_000} and "does not fit" in repr(priced)
    assert "<img" in priced._repr_html_()


def test_the_command_writes_a_timeline_whose_text_stays_text(write, tmp_path):
    trace = write("op,id,size\nalloc,=1+1,400\nfree,=1+1,\n")
    done = cli("cost", trace, "--device", "sim:h100", "--timeline", tmp_path / "t.csv", "--json")
    assert (done.json["peak_bytes"], done.json["requested_peak_bytes"]) == (2 * MiB, 400)
    assert (tmp_path / "t.csv").read_text().splitlines()[1:] == [
        f"alloc,'=1+1,400,400,{2 * MiB},predicted",
        "free,'=1+1,400,0,0,predicted",
    ]
    assert cli("cost", trace, "--timeline", trace).returncode == 2 and "used" not in trace.read_text()


def test_an_rmm_log():
    assert cost(DATA / "traces/rmm-log.csv").peak_bytes == 608_174_080


def test_a_snapshot_is_recorded_unless_something_else_is_named(write):
    path = write(SNAPSHOT, "snapshot")
    recorded = gpumemlab.cost(path)
    assert (recorded.peak_bytes, recorded.requested_peak_bytes) == (2_814_377_984, 1_676_732_695)
    assert recorded.origin == "recorded" and sum(recorded.parts.values()) == recorded.peak_bytes
    assert cost(path, "malloc").peak_bytes < recorded.peak_bytes and cost(path).origin == "predicted"
    assert list(cost(path).used) == list(recorded.used)


@pytest.mark.parametrize("kept", [0, 100, 1500])
def test_a_snapshot_whose_history_starts_mid_run(write, kept):
    snapshot = pickle.loads(SNAPSHOT)
    whole = gpumemlab.cost(write(SNAPSHOT, "whole.pickle"))
    history = snapshot["device_traces"][0]
    del history[: len(history) - kept]
    priced = gpumemlab.cost(write(pickle.dumps(snapshot), "cut.pickle"))
    assert (priced.requested[-1], priced.used[-1]) == (whole.requested[-1], whole.used[-1])
    assert sum(priced.parts.values()) == priced.peak_bytes and min(priced.parts.values()) >= 0


def test_a_snapshot_runs_no_code(write, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in pickle.dumps({"segments": [Trap()]}), SNAPSHOT[:5000], pickle.dumps(3):
        with pytest.raises(InputError, match="not a readable"):
            gpumemlab.cost(write(content, "bad.pickle"))
    assert not (tmp_path / "ran").exists()
