"""A user's notebook as an experiment."""

import os
from pathlib import Path

import nbformat
import pytest
from support import MINE, cli, write_notebook

import gpumemlab
from gpumemlab import InputError
from gpumemlab.batch.notebooks import NOTEBOOKS, open_notebook
from gpumemlab.batch.parameters import cell_with
from gpumemlab.batch.sweep_file import Grid

SETUP = 'device = "auto"\nout = "results"\n'


def test_it_runs_and_its_page_names_no_folder(tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 3")
    extra = "import os, neighbour\nprint(os.getcwd(), out)\nprint('before / after', neighbour.FACTOR * 1111)"
    path = write_notebook(tmp_path / "My Idea.ipynb", *MINE, extra)
    done = cli("run", path, "-p", "Size", "1 KiB", "--device", "sim:h100", "--out", tmp_path / "results", "--json")
    assert done.json["experiments"]["my-idea"]["findings"] == {"cost_bytes": 10 << 20}, done.stderr
    tables = gpumemlab.load_results(tmp_path / "results")
    assert list(tables["runs"]["parameters.size"]) == list(tables["my-idea.costs"]["size"]) == [1024]
    (page,) = Path(done.json["folder"]).glob("my-idea-*/notebook.html")
    html = page.read_text(encoding="utf-8")
    assert "NVIDIA H100 80GB HBM3" in html and ">simulated<" in html
    assert "before / after 3333" in html and str(tmp_path) not in html and "/tmp/" not in html


def test_its_figures_are_printed_and_its_page_has_no_dead_link(tmp_path):
    text = "[notes](a/b.md) ![sketch](gone.png) [home](https://example.org)"
    write_notebook(tmp_path / "mine.ipynb", *MINE, f"from IPython.display import Markdown\nMarkdown({text!r})")
    done = cli("run", "mine.ipynb", "-p", "size", "1 KiB", "--device", "sim:h100", cwd=tmp_path)
    assert "\n  cost: 10 MiB\n" in done.stdout
    (page,) = tmp_path.glob("results/*/mine-*/notebook.html")
    assert '<p>notes [sketch] <a href="https://example.org">home</a></p>' in page.read_text(encoding="utf-8")


def test_an_edited_copy_runs_as_edited(tmp_path):
    notebook = nbformat.read(NOTEBOOKS / "multi-gpu.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += '\nsize = "10 MiB"\ndevice = "sim:gtx690-sli"'
    notebook.cells.append(
        nbformat.v4.new_code_cell(
            "with gpumemlab.gpu(device) as gpu:\n    pass\ngpu.save(out, findings={'devices': 'mine'})"
        )
    )
    nbformat.write(notebook, tmp_path / "multi-gpu.ipynb")
    found = cli("run", "multi-gpu.ipynb", "--json", cwd=tmp_path).json["experiments"]["multi-gpu"]
    assert found["findings"] == {"independent": False, "devices": 2, "devices-2": "mine"}
    assert list(gpumemlab.load_results(tmp_path / "results")["runs"]["parameters.size"]) == ["10 MiB"]


def test_what_goes_wrong_in_it_is_its_status(tmp_path):
    write_notebook(tmp_path / "exits.ipynb", SETUP, "import sys; sys.exit(0)")
    write_notebook(tmp_path / "raises.ipynb", SETUP + "data = '/no/ada/a.csv'", "open('/no/' + 'bob/missing')")
    write_notebook(tmp_path / "skips.ipynb", SETUP, "import gpumemlab; raise gpumemlab.Skipped('not here')")
    done = cli("run", "exits.ipynb", "raises.ipynb", "skips.ipynb", "--device", "sim:h100", "--json", cwd=tmp_path)
    exits, raises, skips = done.json["experiments"].values()
    assert done.returncode == 1 and (exits["status"], raises["status"]) == ("failed", "failed")
    assert "saved no result" in exits["reason"] and "bob/missing" in raises["reason"]
    (folder,) = tmp_path.glob("results/*/raises-*")
    assert gpumemlab.open_result(folder).record.public_reason == "FileNotFoundError in cell 2"
    assert "/no/bob" not in (folder / "notebook.html").read_text(encoding="utf-8")
    assert (skips["status"], skips["reason"]) == ("skipped", "not here")


def test_a_value_derived_in_the_parameters_cell_follows_the_given_one(tmp_path):
    saves = "import gpumemlab\nwith gpumemlab.gpu(device) as gpu:\n    gpu.save(out, findings={'total': total})"
    write_notebook(tmp_path / "derived.ipynb", SETUP + "size = 400\ntotal = size * 4", saves)
    done = cli("run", "derived.ipynb", "-p", "size", "1 MiB", "--device", "sim:h100", "--json", cwd=tmp_path)
    assert done.json["experiments"]["derived"]["findings"] == {"total": 4 << 20}


@pytest.mark.parametrize(
    "source",
    [
        "note = 'é'; size = 1; total = size * 4  # é",
        "size: int = (\n  1\n)\nif size > 2:\n    total = size * 4",
        "size, other = 1, 4\r\ntotal = size * other",
        "size = other = 4\ntotal = 0\ntotal += size * other",
    ],
)
def test_however_the_cell_is_written(source):
    names = {}
    exec(cell_with(source, {"size": 5}), names)
    assert names["total"] == 20


def test_a_notebook_that_ignores_its_device_fails(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", MINE[0], MINE[1].replace("gpu(device)", "gpu('sim:h100')"))
    done = cli("run", "mine.ipynb", "--device", "sim:h200", "--json", cwd=tmp_path)
    found = done.json["experiments"]["mine"]
    assert (done.returncode, found["status"], found["findings"]) == (1, "failed", {}) and "sim:h100" in found["reason"]


def test_the_allocator_comparison_is_found_by_name_and_runs_where_it_is_asked_for(tmp_path):
    notebook = open_notebook("Allocator_Comparison", tmp_path)
    assert (notebook.name, notebook.folder) == ("allocator-comparison", str(tmp_path)) and "seed" in notebook.defaults


def test_names_in_any_script_stay_apart(tmp_path):
    paths = [str(write_notebook(tmp_path / f"{name}.ipynb", *MINE)) for name in ("碎片", "显存 实验")]
    done = cli("run", *paths, "--device", "sim:h100", "--json", cwd=tmp_path)
    assert list(done.json["experiments"]) == ["碎片", "显存-实验"]
    assert {"碎片.costs", "显存-实验.costs"} < set(gpumemlab.load_results(tmp_path / "results"))


def test_a_misspelt_parameter_is_refused_before_anything_runs(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", *MINE)
    done = cli("run", "mine.ipynb", "-p", "siez", "1", cwd=tmp_path)
    assert done.returncode == 2 and "did you mean 'size'" in done.stderr and os.listdir(tmp_path) == ["mine.ipynb"]


@pytest.mark.parametrize(
    ("default", "typed", "value"),
    [
        ("400", "3,686,400", 3_686_400),
        ("400", "2 MiB + 1 B", 2_097_153),
        ("400", "-3", -3),
        ("1", "0.5", 0.5),
        ("0.1", "1e-3", 0.001),
        ("1", "1e-3", 0.001),
        ("0.5", "1,000", 1000),
        ("400", "None", None),
        ("[[1, 2]]", "[[1,2],[3,4]]", [[1, 2], [3, 4]]),
        ("{'a': 1}", '{"a": "1 KiB", "b": true}', {"a": 1024, "b": True}),
        ("True", "false", False),
        ("'a=b'", '007"; import os #', '007"; import os #'),
        ("[1, 2]", "[400, 1 KiB]", [400, 1024]),
        ("('a', 'b')", "1", ["1"]),
        ("4 * 1024", "8 KiB", 8192),
        ("None", "async", "async"),
        ("{'a': 1}", {"a": "2", "b": "x"}, {"a": 2, "b": "x"}),
    ],
)
def test_a_value_takes_the_type_of_its_default(tmp_path, default, typed, value):
    notebook = open_notebook(str(write_notebook(tmp_path / "mine.ipynb", f"{SETUP}%time\nx: object = {default}")))
    parsed = notebook.parse([("x", typed)])["x"]
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(("default", "typed"), [("400", "big"), ("400", "1.000"), ("True", "maybe"), ("[1]", "1,500")])
def test_a_doubtful_value_is_refused(tmp_path, default, typed):
    notebook = open_notebook(str(write_notebook(tmp_path / "mine.ipynb", f"{SETUP}x = {default}")))
    with pytest.raises(InputError, match=f"mine: x: .*{typed}"):
        notebook.parse([("x", typed)])


@pytest.mark.parametrize(("source", "message"), [("device = 'auto'", "has no 'out'"), ("x = = 1", "line 1 of the")])
def test_an_unusable_parameters_cell(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        open_notebook(str(write_notebook(tmp_path / "mine.ipynb", source)))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"nbformat": 4}', '{"nbformat": 99, "cells": []}'])
def test_a_file_that_is_no_notebook(tmp_path, text):
    (tmp_path / "mine.ipynb").write_text(text)
    with pytest.raises(InputError, match="mine.ipynb"):
        open_notebook("mine.ipynb", tmp_path)


def test_an_axis_keeps_its_empty_text_and_its_null(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", f"{SETUP}settings = 'a'")
    runs = 'runs: [{experiment: mine.ipynb, axes: {settings: ["", null, "null", b]}}]'
    (tmp_path / "sweep.yml").write_text(f"devices: sim:h100\n{runs}")
    assert [job.given["settings"] for job in Grid(tmp_path / "sweep.yml").jobs()] == ["", None, "null", "b"]


def test_changing_it_makes_a_new_run_and_saving_it_does_not(tmp_path):
    def keys():
        return [job.key for job in Grid(tmp_path / "sweep.yml").jobs()]

    (tmp_path / "sweep.yml").write_text("devices: sim:h100\nruns: [{experiment: mine.ipynb, axes: {size: [1, 2]}}]")
    path = write_notebook(tmp_path / "mine.ipynb", *MINE)
    first = keys()
    notebook = nbformat.read(path, 4)
    notebook.cells[1].outputs = [nbformat.v4.new_output("stream", text="ran")]
    nbformat.write(notebook, path)
    assert keys() == first and len(set(first)) == 2
    write_notebook(path, *MINE, "print()")
    assert not set(keys()) & set(first)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("lib/inner.py", True), ("lib/__init__.py", True), ("fill.cu", True), ("in.csv", True), ("unused.py", False)],
)
def test_a_file_that_it_uses_makes_a_new_run(tmp_path, name, counts):
    def key():
        (job,) = Grid({"devices": "sim:h100", "runs": [{"experiment": str(path)}]}).jobs()
        return job.key

    path = write_notebook(tmp_path / "mine.ipynb", SETUP + "data = 'in.csv'", "import helper")
    (tmp_path / "helper.py").write_text("from lib import inner\nKERNEL = open('fill.cu').read()")
    (tmp_path / "lib").mkdir()
    (tmp_path / name).write_text("# before")
    os.utime(tmp_path / name, (0, 0))
    before = key()
    (tmp_path / name).write_text("# after")
    assert (key() != before) == counts


def test_run_and_save_make_the_same_name(tmp_path):
    with gpumemlab.gpu("sim:h100") as gpu:
        saved = gpu.save(tmp_path / "results", name="Mon Idée")
    notebook = open_notebook(str(write_notebook(tmp_path / "Mon Idée.ipynb", *MINE)))
    assert gpumemlab.open_result(saved).record.experiment == notebook.name == "mon-idee"
