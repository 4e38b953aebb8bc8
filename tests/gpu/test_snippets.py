"""The C++ that we print, compiled and run."""

import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup
from support import DATA

import gpumemlab
from gpumemlab.experiments import NAMES
from gpumemlab.model.sizes import MiB
from gpumemlab.widgets.what_if import heap_view

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]
THREADS, BLOCK_BYTES = 8, 3_686_400


def printed_snippets(profile, folder):
    """The experiments run on a simulator of this GPU, which is quicker, and prints the same code."""
    (folder / "profile.json").write_text(profile.to_json())
    device = f"sim:{folder / 'profile.json'}"
    parameters = {
        "allocation-sweep": {"allocators": "malloc", "sizes": 400},
        "device-heap": {"threads": THREADS, "block_size": BLOCK_BYTES},
        "fragmentation": {"allocators": "malloc", "patterns": "every-other"},
    }
    snippets = {"what-if": BeautifulSoup(heap_view(profile, THREADS, BLOCK_BYTES), "html.parser").pre.text}
    for name in NAMES:
        experiment = getattr(gpumemlab, name.replace("-", "_"))
        if code := experiment(device, **parameters.get(name, {})).record.code:
            snippets[name] = code
    return snippets


def test_the_snippets_compile_and_do_what_they_say(profile, tmp_path):
    snippets = printed_snippets(profile, tmp_path)
    assert snippets.keys() == {*NAMES, "what-if"} - {"launch-cost", "multi-gpu"}
    for name, code in snippets.items():
        (tmp_path / f"{name}.h").write_text(code)
    program = tmp_path / "snippets"
    source = DATA / "programs" / "snippets.cu"
    subprocess.run(["nvcc", "-arch=native", f"-I{tmp_path}", source, "-o", program], check=True)

    def figures(*words):
        return list(map(int, subprocess.check_output([program, *map(str, words)]).split()))

    sizing = figures("sizing")
    shares = [used / left for left, used in zip(sizing[::2], sizing[1::2], strict=True)]
    print("The buffers use", ", ".join(f"{share:.2%}" for share in shares), "of what the data leaves.")
    assert len(shares) == 4 and min(shares) >= 0.99

    many, flat = figures("flat")
    assert flat == 4 * MiB < many

    together, apart = figures("pools")
    assert apart < together / 2

    [left] = figures("fill")
    assert left < 8 * MiB

    assert figures("default", THREADS, BLOCK_BYTES) != [0]
    assert figures("heap", THREADS, BLOCK_BYTES) == [0]
    assert figures("what-if", THREADS, BLOCK_BYTES) == [0]
