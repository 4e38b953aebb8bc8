"""What is kept out of a published site."""

import json
from base64 import b64encode

import pytest
from made_results import save

from gpumemlab.report.public import Scrubber, notebook_page
from gpumemlab.report.site import build_site

TOKEN = "hf_0123456789abcdef"
SOURCE = "/data/someone/in.csv"


def published(site):
    return b"".join(path.read_bytes() for path in site.report.parent.rglob("*") if path.is_file()).decode(
        errors="ignore"
    )


def notebook(*cells):
    cells = [
        {"cell_type": "code", "id": str(n), "metadata": {}, "execution_count": 1, "source": source, "outputs": outputs}
        for n, (source, outputs) in enumerate(cells)
    ]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}).encode()


def printed(text):
    return {"output_type": "stream", "name": "stderr", "text": text}


@pytest.mark.parametrize(
    "text",
    [
        SOURCE,
        f"Read {SOURCE}.",
        f"file={SOURCE},1",
        f"({SOURCE})",
        "/data/someone",
        "in /data/someone/ now",
        "see /home/someone.x for it",
        "see /home/ada someone/x.py",
        "'/data/Smith, someone/x y.csv'",
        "~/someone/x",
        r"C:\Users\someone\x.csv",
        r'"C:\\Program Files (x86)\\someone\\x.csv"',
        r"on \\someone\share\x.csv",
        "<td>/data/someone/x</td>",
        "sim:/data/someone/profile.json",
        "lost tcp://someone:8786 again",
        "http://someone.example.org:8888/lab",
        "https://me:someone@example.org/x",
        "https://example.org/x?token=someone",
        "s3://someone/x.csv",
    ],
)
def test_folders_and_addresses_are_cut(text):
    once = Scrubber().text(text)
    assert "someone" not in once and Scrubber().text(once) == once


@pytest.mark.parametrize(
    "text",
    [
        "before / after update / run 2",
        "1 / 2 of a/b/c and/or 3 GiB/s",
        "x = (a + b)/c/d  // a/b",
        '"/".join(parts) + "/"',
        "</b></p>",
        "data/in.csv and ../data/in.csv",
        "https://docs.nvidia.com/cuda/index.html#a",
        'src="data:image/jpeg;base64,/9j/4A+/ab/cd=="',
        r'print("a\nb\n")',
    ],
)
def test_other_text_stays(text):
    assert Scrubber().text(text) == text


def test_a_path_keeps_its_files_name_and_namesakes_stay_apart():
    first, second = Scrubber().data(["/a/in.csv", "read /b/in.csv at 3 GiB/s"])
    assert first.endswith("/in.csv") and second.endswith("/in.csv at 3 GiB/s") and first not in second
    assert Scrubber().text("/a/b took 3333 B").endswith("] took 3333 B")


def test_no_file_of_a_site_has_a_folder_or_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    text = f"read {SOURCE} with {TOKEN}"
    fields = {
        "parameters": {"source": SOURCE, "label": text},
        "findings": {"note": text, SOURCE: 1},
        "summary": [text],
        "advice": [text],
        "code": text,
        "question": text,
        "skipped": {text: text},
        "tables": {"t": [{"file": SOURCE, text: text}]},
        "files": {"notebook.html": f"<p>{text}</p>".encode()},
    }
    save(tmp_path, **fields)
    site = build_site([tmp_path])
    assert "in.csv" in published(site) and "someone" not in published(site) and TOKEN not in published(site)
    assert published(build_site([site.report.parent])) == published(site)


@pytest.mark.parametrize("fields", [{"error": "KeyError", "cell": 3}, {"format_version": 2}])
def test_a_failure_is_published_by_its_type_and_cell(tmp_path, fields):
    old_page = {"notebook.html": b"hunter2"} if "format_version" in fields else {}
    run = save(tmp_path, status="failed", reason="KeyError: hunter2", files=old_page, **fields)
    copy = tmp_path / "report/runs" / run.id
    copy.mkdir(parents=True)
    (copy / "notebook.html").write_text("hunter2, as an earlier release published it")
    text = published(build_site([tmp_path]))
    assert "hunter2" not in text and ("KeyError in cell 3" if "cell" in fields else "KeyError") in text


def test_a_notebooks_page_has_no_failures_text_and_keeps_its_pictures(tmp_path):
    picture = b64encode(b"\xff\xd8\xff" + bytes([251, 255, 191]) * 9).decode()
    shown = {"output_type": "display_data", "metadata": {}, "data": {"image/jpeg": picture, "text/plain": "figure"}}
    error = {"output_type": "error", "ename": "KeyError", "evalue": "hunter2", "traceback": ["hunter2"]}
    executed = notebook(
        (f'source = f"{SOURCE}{{x}}"', [printed(f"warning in {SOURCE}"), shown]),
        ("fail()", [printed("hunter2"), error]),
    )
    banner = {
        "cell_type": "markdown",
        "id": "b",
        "metadata": {"tags": ["papermill-error-cell-tag"]},
        "source": "hunter2",
    }
    stored = json.loads(executed)
    executed = json.dumps(stored | {"cells": [banner, *stored["cells"]]}).encode()
    page = notebook_page(executed, save(tmp_path), "").decode()
    assert "hunter2" not in page and "someone" not in page
    assert "KeyError" in page and "warning in" in page and picture in page
