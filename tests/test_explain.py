import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, cli

from gpumemlab import explain

SAMPLES = sorted((DATA / "errors").iterdir())
OLD = "RuntimeError: CUDA out of memory. Tried to allocate {} (GPU 0; 8.00 GiB total capacity; {})"
NEW = (
    "HIP out of memory. Tried to allocate {}. GPU 0 has a total capacty of 16.00 GiB of which {} is free. {} Of the "
    "allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated. If reserved but "
    "unallocated memory is large try setting max_split_size_mb to avoid fragmentation."
)
WSL = "Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use."


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize(
    "prefix",
    ["", "[rank0]: ", "2027-01-02 10:00:01,123 ERROR ", "\x1b[36m(Worker pid=12)\x1b[0m ", "E   ", "web_1  | "],
)
def test_real_messages_however_they_are_pasted(path, prefix):
    text, noise = path.read_text(), "step 12: loss 0.3, 4 GiB allocated\n" * 4000
    for lines in text.splitlines(), textwrap.wrap(text, 47), [text[at : at + 80] for at in range(0, len(text), 80)]:
        paste = "".join(f"{prefix}{line}\r\n" for line in lines)
        assert explain(paste).cause == explain(noise + paste + noise).cause == path.name.split(".")[0]


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        (
            "shortage",
            OLD.format("2.00 GiB", "6.00 GiB already allocated; 1.00 GiB free; 6.50 GiB reserved in total by PyTorch"),
        ),
        ("fragmentation", OLD.format("2.00 GiB", "4.00 GiB already allocated; 1.00 GiB free; 2.50 GiB cached")),
        (
            "other-process",
            OLD.format("20.00 MiB", "1.00 GiB already allocated; 3.00 MiB free; 1.10 GiB reserved in total by PyTorch"),
        ),
        (
            "spill",
            OLD.format("1.00 GiB", "13.00 GiB already allocated; 0 bytes free; 14.00 GiB reserved in total by PyTorch"),
        ),
        (
            "cap",
            OLD.format(
                "2.00 MiB",
                "990.00 MiB already allocated; 6.00 GiB free; 1000.00 MiB allowed; 990.00 MiB reserved in total by PyTorch",
            ),
        ),
        (
            "shortage",
            NEW.format("2.00 GiB", "1.00 GiB", "Process 7 has 15.00 GiB memory in use.", "14.00 GiB", "100.00 MiB"),
        ),
        (
            "other-process",
            NEW.format(
                "2.00 GiB",
                "1.00 GiB",
                "Process 7 has 12.00 GiB memory in use. Process 9 has 3.00 GiB memory in use.",
                "2.50 GiB",
                "0 bytes",
            ),
        ),
        ("shortage", NEW.format("2.00 GiB", "0 bytes", WSL, "14.00 GiB", "100.00 MiB")),
        ("spill", NEW.format("2.00 GiB", "0 bytes", WSL, "22.00 GiB", "100.00 MiB")),
        ("shortage", NEW.format("2.00 GiB", "1.00 GiB", "90.00 GiB allowed;", "14.00 GiB", "100.00 MiB")),
        (
            "unknown",
            "Out of memory allocating 1,000 bytes (allocated so far: 512 bytes, limit set to: 1,000,000 bytes).",
        ),
        ("unknown", "CUDA out of memory. Tried to allocate 20.00 MiB. GPU"),
        (
            "unknown",
            "'thrust::system::detail::bad_alloc'\n  what():  std::bad_alloc: cudaErrorMemoryAllocation: out of memory",
        ),
        ("unknown", "what():  std::bad_alloc: temporary_buffer::allocate: get_temporary_buffer failed"),
        (
            "unknown",
            "OOM when allocating tensor with shape[64,512] and type float on /device:GPU:0 by allocator GPU_0_bfc",
        ),
        ("unknown", "ValueError: bad shape"),
        ("host-memory", "failed to alloc 17179869184 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        (
            "host-memory",
            "Allocator (gpu_host_bfc) ran out of memory trying to allocate 4.00GiB (rounded to 4294967296)",
        ),
        (
            "host-memory",
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 40000000000 bytes. Error code 12",
        ),
        ("host-memory", "Unable to allocate 74.5 GiB for an array with shape (100000, 100000) and data type float64"),
        (
            "cap",
            "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB\nStats:\nLimit: 2147483648\nInUse: 2000000000",
        ),
    ],
)
def test_causes(cause, text):
    assert explain(text).cause == cause


def test_the_stock_hint_is_not_repeated_against_the_figures():
    found = explain((DATA / "errors/shortage.torch.txt").read_text())
    assert "11.34 GiB short" in found.evidence and "expandable_segments" not in repr(found)


def test_an_exception_a_file_and_standard_input():
    text = (path := DATA / "errors/cap.cupy.txt").read_text()
    assert explain(MemoryError(text)).cause == "cap"
    assert cli("explain", path, "--json").json["cause"] == cli("explain", "--json", input=text).json["cause"] == "cap"


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.integers(0, 400), st.integers(0, 30), st.text("0.,9 GB;\n(²", max_size=8))
def test_a_mangled_message_never_crashes_it(path, at, length, patch):
    text = path.read_text()
    assert explain(text[:at] + patch + text[at + length :]).evidence
