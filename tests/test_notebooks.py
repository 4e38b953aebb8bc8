"""The notebooks' cells, run in this process: a kernel for each would take many times as long."""

import ast
import os
import re
import shutil

import matplotlib
import nbformat
import pytest
from matplotlib import pyplot
from measured import measure
from support import DATA, TESTS, script, stand_in

import gpumemlab
from gpumemlab.device.devices import SIMULATED
from gpumemlab.experiments import NAMES, find
from gpumemlab.model.sizes import KiB, MiB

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


def by_hand(name, device="sim:h100", **edits):
    """The variables after the by-hand cell and its plot, with the values that a reader would edit replaced."""
    matplotlib.use("agg")
    _, measuring, plotting, *_ = (cell.source for cell in cells_of(name) if cell.cell_type == "code")
    for variable, value in edits.items():
        measuring, count = re.subn(rf"(?m)^{variable} = .*", f"{variable} = {value!r}", measuring)
        assert count == 1
    variables = {"__name__": "__main__", "device": device, "allow_fill": False}
    exec(f"{measuring}\n{plotting}", variables)
    pyplot.close("all")
    return variables


@pytest.mark.parametrize("allocator", ["malloc", "async", "pinned", "cupy-pool", "torch", "torch-expandable"])
def test_costs_by_hand_are_the_experiments_with_every_allocator(allocator):
    sizes = [5000, 513 * KiB, MiB + 1, 3 * MiB, 20 * MiB, 40 * MiB, 300 * MiB]
    costs = by_hand("allocation-sweep", my_allocator=allocator, my_sizes=sizes)["costs"]
    swept = measure("allocation-sweep", allocators=allocator, sizes=sizes).rows("sweep")
    assert list(costs.values()) == pytest.approx([row["cost_bytes"] for row in swept], rel=0.03)


@pytest.mark.parametrize(
    ("allocator", "size", "stranded_halfway"),
    [("malloc", "1.5 MiB", 16 * MiB), ("malloc", "2 MiB", 0), ("cupy-pool", "2 MiB", 0), ("torch", "1 MiB", 32 * MiB)]
    + [("async", "512 KiB", 16 * MiB), ("pinned", "512 KiB", 16 * MiB)],
)
def test_fragmentation_by_hand_at_other_sizes(allocator, size, stranded_halfway):
    rows = by_hand("fragmentation", my_allocator=allocator, my_size=size)["rows"]
    gaps = [row["reserved"] - row["allocated"] for row in rows]
    assert min(gaps) == gaps[-1] == 0 and gaps[31] == stranded_halfway


@pytest.mark.parametrize(("threads", "limit", "failed"), [(256, "8 MiB", 178), (256, "32 MiB", 0), (1, "1 MiB", 0)])
def test_the_heap_by_hand_at_other_threads(threads, limit, failed):
    rows = by_hand("device-heap", my_threads=threads, my_limit=limit)["rows"]
    assert rows[1]["got null"] == failed and all(0 <= row["got null"] <= threads for row in rows)


@pytest.mark.parametrize(("start", "halvings", "last"), [("1 GiB", 99, 1), ("800 MiB", 2, 200 * MiB)])
def test_the_descent_by_hand_from_other_starts(start, halvings, last):
    rows = by_hand("decreasing-block", my_start=start, my_halvings=halvings)["rows"]
    assert rows[-1]["failed block"] == last and rows[-1]["free memory"] < last + 5 * MiB


@pytest.mark.parametrize(
    ("device", "data", "fits"), [("sim:h100", 0, 99), ("sim:h100", 50, 99), ("sim:gtx690-windows", 0, 65)]
)
def test_buffers_by_hand_beside_other_data(device, data, fits):
    assert by_hand("buffer-sizing", device, my_data_percent=data, my_step_percent=1)["rows"][-1] == {"fits": fits}


def test_launch_cost_by_hand_with_a_falling_stack():
    start, _, large, default = by_hand("launch-cost", my_stack_limits=["64 KiB", 1020])["used"].values()
    assert (large - start, default - start) == (63 * KiB * 270_336, 0)


@pytest.mark.parametrize(("device", "other"), [("sim:gtx690-sli", MiB), ("sim:gtx690-windows", 0)])
def test_mirroring_by_hand_with_a_small_block(device, other):
    assert by_hand("multi-gpu", device, my_size=400)["drops"] == {"cuda:0": MiB, "cuda:1": other}


def compared(folder, **parameters):
    run_cells("allocator-comparison", **{"device": "sim:h100", "out": folder, "blocks": 300} | parameters)
    return gpumemlab.open_result(max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns))


def test_the_comparison_gives_peaks_and_no_time_on_the_simulator(tmp_path):
    result = compared(tmp_path, median_size="1 MiB + 1 B", sigma=0, lifetime=0)
    assert result.record.experiment == "allocator-comparison" and result.tables["runs"].seconds.isna().all()
    assert result.findings.pop("requested_peak_bytes") == MiB + 1
    peaks = {"malloc": 2, "async": 32, "cupy-pool": 2, "torch": 20, "torch-expandable": 20}
    assert result.findings == {name: {"peak_bytes": peak * MiB} for name, peak in peaks.items()}
    assert "2 MiB, with malloc, cupy-pool" in result.record.summary[0]


def test_the_comparison_follows_its_seed(tmp_path):
    first, again, other = (compared(tmp_path, allocators="torch", seed=seed).findings for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("file", "allocator", "peak"),
    [("rmm-log.csv", "malloc", 608_174_080), ("resnet18-snapshot.pickle.gz", "torch", 2_814_377_984)],
)
def test_the_comparison_plays_a_recording_to_its_measured_peak(tmp_path, file, allocator, peak):
    result = compared(tmp_path, trace=str(DATA / "traces" / file), allocators=[allocator])
    assert result.findings[allocator]["peak_bytes"] == pytest.approx(peak, rel=0.05)


def test_the_comparison_cannot_tell_where_nothing_fits(tmp_path):
    result = compared(tmp_path, median_size="1 TiB", sigma=0, allocators="malloc, rmm-pool")
    assert result.record.summary[0].startswith("Cannot tell") and "malloc" not in result.findings


def test_the_comparison_times_a_gpu(tmp_path):
    code = """
from test_notebooks import run_cells
runs = run_cells("allocator-comparison", allocators="malloc", blocks=50)["runs"]
print(len(runs), runs.seconds.min() > 0)
"""
    assert script(code, env=stand_in(uuid=f"GPU-compared-{os.getpid()}"), cwd=tmp_path).endswith("3 True\n")


@pytest.mark.parametrize("device", SIMULATED)
@pytest.mark.parametrize("name", NAMES)
def test_every_experiment_on_every_device(tmp_path, capsys, name, device):
    variables = run_cells(name, device=device, out=tmp_path)
    plots = {plot.name for plot in find(name).plots}
    result = gpumemlab.open_result(*tmp_path.iterdir())
    if result.status == "skipped":
        assert "has no figures" in result.reason and "Skipped: " in capsys.readouterr().out
    else:
        assert result.findings and set(result.record.plots) <= plots
        assert len(variables["titles"]) == 1 and variables["titles"][0].endswith("(simulated)")
    if device == "sim:h100":
        assert result.status == "ok" and set(result.record.plots) == plots


@pytest.mark.parametrize("device", SIMULATED)
def test_start_works_on_every_device(capsys, device):
    run_cells("start", device=device)
    assert "10 blocks add up to 20,971,530 B" in capsys.readouterr().out


def test_start_leads_to_every_notebook():
    links = set(re.findall(r"\]\((.*?\.ipynb)\)", "".join(cell.source for cell in cells_of("start"))))
    assert links == {path.name for path in NOTEBOOKS.glob("*.ipynb")} - {"start.ipynb"}


@pytest.mark.parametrize("device", SIMULATED)
def test_the_template_saves_a_result_that_opens(tmp_path, device):
    run_cells("your-experiment", device=device, out=tmp_path, size="1 KiB", count="2,048")
    result = gpumemlab.open_result(*tmp_path.iterdir())
    assert result.findings == {"blocks": 2048, "cost_bytes": 2 << 20} and len(result.tables["costs"]) == 2048
    assert "2,048 blocks of 1,024 B" in result.plot().alt and "data:image/png" in result.show("costs")


def test_the_template_stops_when_out_of_memory(tmp_path):
    run_cells("your-experiment", device="sim:h100", out=tmp_path, size="1 GiB")
    assert gpumemlab.open_result(*tmp_path.iterdir()).findings == {"blocks": 78, "cost_bytes": 78 << 30}


@pytest.mark.parametrize(
    ("name", "own"),
    [("fragmentation", "my_pattern"), ("decreasing-block", "my_loop"), ("allocation-sweep", "flat-buffer")],
)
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
    assert cells[-1].source == "result.advice"
    assert source.index("gpumemlab.gpu(device, allow_fill=allow_fill)") < source.index("result.tables[")


def test_every_plot_by_hand_has_alt_text():
    cells = [
        cell
        for name in [*NAMES, "your-experiment", "allocator-comparison"]
        for cell in cells_of(name)
        if cell.cell_type == "code"
    ]
    alt_texts = [cell.metadata.get("alt") for cell in cells if "pyplot.show()" in cell.source]
    assert len(alt_texts) >= 8 and all(alt_texts)


def test_notebooks_are_stored_without_outputs():
    cells = [cell for path in NOTEBOOKS.glob("*.ipynb") for cell in cells_of(path.stem)]
    assert cells and not any(cell.get("outputs") for cell in cells)


def test_the_manuals_new_experiment_runs(tmp_path):
    shutil.copytree(ROOT / "gpumemlab", tmp_path / "gpumemlab", ignore=shutil.ignore_patterns("__pycache__"))
    module, stub_line, *_ = fenced((ROOT / "docs/adding-an-experiment.md").read_text(encoding="utf-8"))
    (tmp_path / "gpumemlab/experiments/two_blocks.py").write_text(module, encoding="utf-8")
    with (tmp_path / "gpumemlab/__init__.pyi").open("a", encoding="utf-8") as stub:
        stub.write(stub_line)
    code = """
import gpumemlab.experiments
gpumemlab.experiments.NAMES.append("two-blocks")
result = gpumemlab.two_blocks("sim:h100", size="1 MiB + 1 B", out="results")
print(result.findings["cost_bytes"], *result.record.plots)
"""
    assert script(code, cwd=tmp_path).split() == [str(4 * MiB), "cost"]


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    for example in fenced((ROOT / "docs/experiments.md").read_text(encoding="utf-8")):
        exec(example, variables)
    assert variables["holes"].findings["malloc"]["stranded_bytes"] == 20 * MiB
