"""The notebooks' cells, run in this process: a kernel for each would take many times as long."""

import ast
import os
import re
import shutil
import subprocess
import sys

import matplotlib
import nbformat
import pytest
from matplotlib import pyplot
from support import TESTS, script, stand_in

import gpumemlab
from gpumemlab.device.targets import SIMULATED
from gpumemlab.experiments import NAMES, find

ROOT = TESTS.parent
NOTEBOOKS = ROOT / "notebooks"
pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


def cells_of(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells


def fenced(text, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_cells(name, **parameters):
    """The notebook's variables at its end, with the titles of the plots that its own cells drew."""
    matplotlib.use("agg")
    variables = {"__name__": "__main__", "display": repr}
    for cell in cells_of(name):
        if cell.cell_type == "code":
            exec(cell.source, variables)
        if "parameters" in cell.metadata.get("tags", ()):
            variables |= parameters
    variables["titles"] = [pyplot.figure(number).axes[0].get_title() for number in pyplot.get_fignums()]
    pyplot.close("all")
    return variables


@pytest.mark.parametrize("device", SIMULATED)
@pytest.mark.parametrize("name", NAMES)
def test_every_experiment_on_every_device(tmp_path, capsys, name, device):
    variables = run_cells(name, device=device, out=tmp_path)
    result = gpumemlab.open_result(*tmp_path.iterdir())
    if result.status == "skipped":
        assert "has no figures" in result.reason and "Skipped: " in capsys.readouterr().out
    else:
        assert result.findings and set(result.record.plots) <= set(find(name).plots)
        assert len(variables["titles"]) == 1 and variables["titles"][0].endswith("(simulated)")
    if device == "sim:h100":
        assert result.status == "ok" and set(result.record.plots) == set(find(name).plots)


@pytest.mark.parametrize("device", SIMULATED)
def test_start_works_on_every_device(capsys, device):
    run_cells("start", device=device)
    assert "ten blocks cost" in capsys.readouterr().out


def test_start_leads_to_every_notebook():
    links = set(re.findall(r"\]\((.*?\.ipynb)\)", "".join(cell.source for cell in cells_of("start"))))
    assert links == {path.name for path in NOTEBOOKS.glob("*.ipynb")} - {"start.ipynb"}


@pytest.mark.parametrize("device", SIMULATED)
def test_the_template_saves_a_result_that_opens(tmp_path, device):
    run_cells("your-experiment", device=device, out=tmp_path, size="1 KiB", count="2,048")
    result = gpumemlab.open_result(*tmp_path.iterdir())
    assert result.findings == {"blocks": 2048, "cost_bytes": 2 << 20} and len(result.tables["costs"]) == 2048
    assert "2,048 blocks of 1,024 B" in result.plot().alt and "data:image/png" in result.show("costs")


def test_the_template_stops_at_a_refusal(tmp_path):
    run_cells("your-experiment", device="sim:h100", out=tmp_path, size="1 GiB")
    assert gpumemlab.open_result(*tmp_path.iterdir()).findings == {"blocks": 78, "cost_bytes": 78 << 30}


@pytest.mark.parametrize(("name", "own"), [("fragmentation", "my_pattern"), ("decreasing-block", "my_loop")])
def test_a_readers_own_function_runs_as_the_notebook_says(tmp_path, name, own):
    variables = run_cells(name, device="sim:gtx690-windows", out=tmp_path)
    (example,) = fenced("".join(cell.source for cell in cells_of(name)))
    exec(example, variables)
    assert variables["mine"].status == "ok" and own in repr(variables["mine"])


def test_no_cell_fills_a_shared_gpu_unless_allowed(tmp_path):
    code = """
from test_notebooks import run_cells
for name in "decreasing-block", "buffer-sizing":
    for allow_fill in False, True:
        variables = run_cells(name, allow_fill=allow_fill)
        print("=", variables["result"].status, bool(variables["rows"]))
variables = run_cells("fragmentation", allocators="malloc", patterns="whole-pages")
print("=", variables["result"].status, bool(variables["rows"]))
"""
    lines = script(code, env=stand_in(display=1, uuid=f"GPU-cells-{os.getpid()}"), cwd=tmp_path).splitlines()
    assert [line for line in lines if line.startswith("=")] == ["= skipped False", "= ok True"] * 2 + ["= ok True"]
    assert sum(line.startswith("Skipped: this step would fill") for line in lines) == 2


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_follows_its_model(name):
    cells = cells_of(name)
    (cell,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(cell.source).body}
    assert (values.pop("device"), values.pop("out")) == ("auto", "results")
    experiment = find(name)
    assert values.keys() == experiment.parameters.model_fields.keys()
    assert experiment.parse(values) == experiment.parse({})
    source = "".join(cell.source for cell in cells)
    assert all(f'"{key}": {key}' in source for key in values)
    (by_hand,) = (cell.source for cell in cells if "gpumemlab.gpu(" in cell.source and cell.cell_type == "code")
    assert 5 <= len([line for line in by_hand.splitlines() if line]) <= 15
    assert source.index("gpumemlab.gpu(device, allow_fill=allow_fill)") < source.index("result.tables[")


def test_every_plot_by_hand_has_alt_text():
    cells = [cell for name in [*NAMES, "your-experiment"] for cell in cells_of(name) if cell.cell_type == "code"]
    alt_texts = [cell.metadata.get("alt") for cell in cells if "pyplot.show()" in cell.source]
    assert len(alt_texts) >= 8 and all(alt_texts)


def test_notebooks_are_stored_without_outputs():
    cells = [cell for path in NOTEBOOKS.glob("*.ipynb") for cell in cells_of(path.stem)]
    assert cells and not any(cell.get("outputs") for cell in cells)


def test_the_manuals_new_experiment_passes_the_tests(tmp_path):
    for folder in "gpumemlab", "notebooks", "tests", "benchmarks", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    manual = (ROOT / "docs/adding-an-experiment.md").read_text(encoding="utf-8")
    module, stub_line, *sources = fenced(manual)
    (tmp_path / "gpumemlab/experiments/two_blocks.py").write_text(module, encoding="utf-8")
    with (tmp_path / "gpumemlab/__init__.pyi").open("a", encoding="utf-8") as stub:
        stub.write(stub_line)
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata["tags"] = ["parameters"]
    template = nbformat.read(NOTEBOOKS / "your-experiment.ipynb", 4)
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=template.metadata), tmp_path / "notebooks/two-blocks.ipynb"
    )
    start = nbformat.read(NOTEBOOKS / "start.ipynb", 4)
    start.cells[0].source += "".join(fenced(manual, "markdown"))
    nbformat.write(start, tmp_path / "notebooks/start.ipynb")

    # Every test that is run for each experiment, and those that look at all modules or notebooks at once.
    chosen = "two-blocks or test_architecture or leads_to_every or without_outputs or no_plotting_library"
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-m", "not gpu", "-k", chosen, "tests"]
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert "PASSED tests/test_notebooks.py::test_every_experiment_on_every_device[two-blocks-sim:h100]" in done.stdout
